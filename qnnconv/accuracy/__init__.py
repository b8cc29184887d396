"""Whether a binary computes what the model does."""
