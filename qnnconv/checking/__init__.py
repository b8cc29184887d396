"""Whether a binary computes what the model does: reference values, the emulator run, and the comparison by layer."""

REFERENCE_THREAD = "qnnconv reference"  # the name of each thread that computes a model's right outputs
