"""Lookup tables for float formulas that lead from one integer to another, such as T5's position buckets."""

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.exact_formulas import ExactFormulas
from qnnconv.graph.formulas import find_formula
from qnnconv.graph.integers import INT32_MAX, INT32_MIN, is_integer
from qnnconv.graph.ops import OPS
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FP16_MAX, INT32
from qnnconv.passes.canonicalize.whole_numbers.rounding import exactly_rounded
from qnnconv.passes.canonicalize.whole_numbers.whole import Integers, is_wide_float

LOWEST_ENTRY, MAX_ENTRY = -(2**13), 2**16  # a table is at most 288 kB; beyond them the formula is computed


def rules(integers: Integers, formulas: ExactFormulas, bounds: Bounds) -> Rules:
    found = Rules()

    @found("Cast", "Floor", "Ceil", "Round")
    def look_up_rounded_formula(y: Tensor) -> Tensor | None:
        """Floor(f(Cast(n))) -> Gather(table, n), for an elementwise f of integers n, and for any way of rounding."""
        x = y.inputs[0]
        if not is_wide_float(x) or (y.op == "Cast" and not is_integer(y.dtype)):
            return None
        formula = find_formula(x, lambda step: "encoding" not in step.params and integers(step) is None)
        if formula is None or not formula.steps or (whole := integers(formula.argument)) is None:
            return None
        low, high = bounds(whole)
        first, last = int(max(low, LOWEST_ENTRY)), int(min(high, MAX_ENTRY))
        if first > last:
            return None
        entries = np.nan_to_num(formula.at(np.arange(first, last + 1).astype(formula.argument.dtype)))
        rounding = np.trunc if y.op == "Cast" else OPS[y.op].evaluate
        table = y.graph.constant(np.clip(rounding(entries.astype(np.float64)), INT32_MIN, INT32_MAX), INT32)
        clipped = fn.clip(whole, first, last)
        result = fn.take(table, clipped - first, 0)
        if low < first or high > last:
            if (computed := exactly_rounded(y, formulas)) is None:
                computed = y.with_inputs(fn.clip(x, -FP16_MAX, FP16_MAX)).cast(INT32)
            result = fn.where(clipped.apply("Equal", whole), result, computed)
        return result.cast(y.dtype)

    return found
