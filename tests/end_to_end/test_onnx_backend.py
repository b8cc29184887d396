"""ONNX's own node tests, from the installed package, on the emulator.

A fixed sample of them runs by default. ONNX_CASES=all runs every one, which takes several minutes.
"""

import hashlib
import os
import re
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from support import assert_close, cpu_values, htp_values, term_sizes
from support.closeness import APPROXIMATION_FLOOR, FLOOR, FP16_MAX, GELU_FLOOR, SMALLEST_NORMAL

import qnnconv

SAMPLE_SIZE = 100
SEED = "0"

# The cases feed every input at run time, even a Reshape's shape. Real models hold such settings as constants.
# These match OP.INPUT, with the names of the op's schema.
SETTINGS = re.compile(
    r"""
    \w+\.(ax[ei]s | (image_|block_|output_)?shape | sizes? | scales | roi | pads | constant_value | starts | ends
        | steps | split | repeats | dft_length | frame_(step|length) | target_type | \w+_scale | \w+_zero_point)
    | Clip\.(min|max) | ConstantOfShape\.input | Dropout\.(ratio|training_mode) | Loop\.(M|cond) | MelWeightMatrix\.\w+
    | OneHot\.(depth|values) | Range\.\w+ | STFT\.window | TopK\.K | Trilu\.k | Unpack\.count
    """,
    re.VERBOSE,
)
# These give random values, or shapes that depend on the data.
NOT_STATIC = re.compile(r"Bernoulli|Multinomial|Random\w+|Compress|ImageDecoder|NonMaxSuppression|NonZero|Unique")
FLOORS = {
    **dict.fromkeys(["Gelu", "GeGLU"], GELU_FLOOR),
    **dict.fromkeys(["Asin", "Atan", "Elu", "Selu"], APPROXIMATION_FLOOR),
    "GRU": 2.0**-11,  # fp16's step just below 1, where the gates saturate
}
# These round a result that the HTP has computed in its own way, so a near tie may go to the next code.
REQUANTIZING = ("QLinearMatMul", "DynamicQuantizeLinear")

# The names of the cases that are refused, and the reason that the error must give.
REFUSED = {
    r"bitcast_.*float32.*": "no way to reach a float's bits",
    r"not_\dd": "uses opset 1",
}
# The names of the cases that no arithmetic in fp16 can pass.
BEYOND_FP16 = [
    # Rounding their inputs to fp16 already changes the answer.
    r"(log)?softmax_large_number.*|log1p_near_negative_one.*|dynamicquantizelinear_min_adjusted.*",
    # These expansions themselves ask for 1 + 9e-5 as a float16. The one for opset 29 does not.
    r"logsoftmax_small_log_probability_float16_.*_expanded(_ver18)?",
]


class Case(NamedTuple):
    op: str
    model: onnx.ModelProto
    settings: dict
    data: dict
    expected: dict


def by_name(ports, values):
    arrays = [numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in values]
    return {port.name: x for port, x in zip(ports, arrays, strict=True)}


def chip_holds(x):
    """Whether an input or output has one of numpy's own types, and values within the HTP's fp16 or int32."""
    if not x.size or x.dtype.type.__module__ != "numpy":
        return False
    if x.dtype.kind == "f":
        return not x.any() or SMALLEST_NORMAL <= abs(x).max() <= FP16_MAX
    return x.dtype.kind in "biu" and (x.itemsize < 8 or np.array_equal(x.astype(np.int32), x))


def static_case(test, node):
    """None for what no static fp16 accelerator could run. `node` is the op under test, before any expansion."""
    graph = test.model.graph
    if node.domain == "ai.onnx.ml" or node.domain.endswith("training") or NOT_STATIC.fullmatch(node.op_type):
        return None
    if not all(port.type.HasField("tensor_type") for port in (*graph.input, *graph.output)):
        return None
    data, expected = map(by_name, (graph.input, graph.output), test.data_sets[0])
    schema = onnx.defs.get_schema(node.op_type, node.domain)
    roles = {name: formal.name for name, formal in zip(node.input, schema.inputs) if name in data}
    settings = {name: data.pop(name) for name, role in roles.items() if SETTINGS.fullmatch(f"{node.op_type}.{role}")}
    modes = [value for name, value in settings.items() if roles[name] == "training_mode"]
    modes += [attribute.i for attribute in node.attribute if attribute.name == "training_mode"]
    if any(modes) or not data or not all(map(chip_holds, (*data.values(), *expected.values()))):
        return None
    return Case(node.op_type, test.model, settings, data, expected)


def collect():
    with warnings.catch_warnings(action="ignore"):  # the cases overflow and divide by zero on purpose
        tests = {test.name.removeprefix("test_"): test for test in collect_testcases(None)}
    nodes = {name: tests[name.partition("_expanded")[0]].model.graph.node[0] for name in tests}
    return {name: case for name, test in tests.items() if (case := static_case(test, nodes[name]))}


def chosen_cases():
    names = [name for name in CASES if not re.fullmatch("|".join([*REFUSED, *BEYOND_FP16]), name)]
    if os.environ.get("ONNX_CASES") != "all":
        # The order is by a hash, so that the sample hardly changes when ONNX adds cases.
        names = sorted(names, key=lambda name: hashlib.sha256((SEED + name).encode()).digest())[:SAMPLE_SIZE]
    return sorted(names)


def terms_of(case):
    """By ONNX Runtime, which is fast. ONNX's own evaluator takes the cases that it rejects or shapes otherwise."""

    def by_runtime(data):
        return cpu_values(case.model, data | case.settings)

    def by_reference(data):
        return dict(zip(case.expected, ReferenceEvaluator(case.model).run(None, data | case.settings)))

    try:
        agrees = all(y.shape == case.expected[name].shape for name, y in by_runtime(case.data).items())
    except (Fail, InvalidArgument):
        agrees = False
    return term_sizes(by_runtime if agrees else by_reference, case.data)


CASES = collect()


@pytest.mark.parametrize("name", chosen_cases())
def test_values(name):
    case = CASES[name]
    got = htp_values(case.model, case.data, constants=case.settings)
    expected = dict(case.expected)
    if case.op in REQUANTIZING:
        codes = next(iter(expected))
        np.testing.assert_allclose(got.pop(codes).astype(int), expected.pop(codes).astype(int), rtol=0, atol=1)
    assert_close(got, expected, terms=terms_of(case), floor=FLOORS.get(case.op, FLOOR))


@pytest.mark.parametrize(
    ("name", "reason"), [(name, why) for name in CASES for names, why in REFUSED.items() if re.fullmatch(names, name)]
)
def test_known_refusals(name, reason):
    case = CASES[name]
    with pytest.raises(qnnconv.QnnconvError, match=reason):
        htp_values(case.model, case.data, constants=case.settings)


def test_the_filters_leave_most_ops():
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert len({case.op for case in CASES.values()}) > 0.75 * len(standard)
