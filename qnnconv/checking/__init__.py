"""Whether a binary computes what the model does: reference values, the emulator run, and the comparison by layer."""
