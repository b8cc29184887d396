"""Lowering of quantized graphs: FakeQuantize ops become the encodings of integer tensors."""

from qnnconv.passes.legalize.quantized.assign import assign_codes
from qnnconv.passes.legalize.quantized.decompose import rules
from qnnconv.passes.legalize.quantized.integer_only import refuse_float_arithmetic
from qnnconv.passes.quantize.integer_forms import has_integer_form

__all__ = ["assign_codes", "has_integer_form", "refuse_float_arithmetic", "rules"]
