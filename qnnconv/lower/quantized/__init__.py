"""Lowering of quantized graphs: Snaps become the encodings of integer tensors."""

from qnnconv.lower.quantized.assign import assign_codes
from qnnconv.lower.quantized.forms import has_integer_form
from qnnconv.lower.quantized.integer_only import refuse_float_arithmetic
from qnnconv.lower.quantized.written_out import rules

__all__ = ["assign_codes", "has_integer_form", "refuse_float_arithmetic", "rules"]
