import numpy as np
import pytest
from support import assert_like_cpu, check_on_htp, cpu_values, htp_values, make_model, normal
from support.closeness import APPROXIMATION_FLOOR, FLOOR
from support.nodes import Fixed, Node, check_nodes

import qnnconv

SIZES = np.geomspace(1e-3, 6e4, 150)
EVERYWHERE = np.concatenate([-SIZES, [0], SIZES])
DOMAINS = {
    "Exp": EVERYWHERE[EVERYWHERE < 11],
    "Expm1": EVERYWHERE[EVERYWHERE < 11],
    "Log": SIZES,
    "Log1p": EVERYWHERE[EVERYWHERE > -1],
    "Tan": np.linspace(-1.4, 1.4, 99),
    "Acosh": SIZES + 1,
    "Asinh": EVERYWHERE,
    "Atanh": np.linspace(-0.999, 0.999, 99),
    "Round": np.arange(-9, 9, 0.25),
    **dict.fromkeys(["Asin", "Acos"], np.linspace(-1, 1, 99)),
    **dict.fromkeys(["Sinh", "Cosh"], EVERYWHERE[abs(EVERYWHERE) < 11]),
    **dict.fromkeys(["Atan", "Softplus", "Softsign", "Mish", "Elu", "Celu", "Selu", "Erf", "Tanh"], EVERYWHERE),
}


def check_each_value(nodes, inputs, outputs, opset=21, floor=FLOOR, **constants):
    """The inputs reach the chip unrounded, so however large the terms are, they excuse no error over 1e-3."""
    inputs = {name: np.float16(x).astype(np.float32) for name, x in inputs.items()}
    model = make_model(nodes, inputs, outputs, opset, **constants)
    got = htp_values(model, inputs)
    for name, want in cpu_values(model, inputs).items():
        np.testing.assert_allclose(got[name], want, 1e-2, 1e-3, err_msg=name)
    assert_like_cpu(got, model, inputs, floor=floor)


@pytest.mark.parametrize("op", DOMAINS)
def test_functions_over_their_whole_domain(op):
    floor = APPROXIMATION_FLOOR if op in ("Asin", "Atan", "Elu", "Selu") else FLOOR
    check_each_value(f"y = {op}(x)", {"x": DOMAINS[op]}, "y", 29 if op in ("Expm1", "Log1p") else 22, floor)


def test_powers_and_remainders():
    nodes = """
        power = Pow(base, exponent)  seventh = Pow(base, seven)  decay = Pow(half, steps)
        floored = Mod<fmod=1>(multiples, divisors)
    """
    inputs = {"base": [-2, -2, -2, 0, 0, 3, 1e-3, -1.5, 0.5], "exponent": [2, 3, 0, 0, 2, -1, 30, -3, 200]}
    inputs |= {"steps": [0, 1.5, -10, 300, 60000], "divisors": np.arange(1, 41)}
    inputs["multiples"] = np.arange(-40, 41).reshape(-1, 1) * inputs["divisors"] + np.arange(40) % 2 / 2
    check_each_value(nodes, inputs, "power seventh decay floored", seven=7.0, half=0.5)


@pytest.mark.parametrize("axes", [[0], [1], [3], [1, 2], [0, 1, 2, 3]])
def test_reductions(axes):
    ops = ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
    nodes = " ".join(f"{op} = Reduce{op}(x, axes)" for op in ops) + " Prod = ReduceProd(near_one, axes)"
    inputs = {"x": normal(3, 19, 11, 37), "near_one": (1 + normal(3, 5, 2, 3) / 8)}
    check_on_htp(nodes, inputs, " ".join(ops) + " Prod", axes=axes)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_ops_along_an_axis(axis):
    nodes = f"""
        running = CumSum(x, axis)  remaining = CumSum<exclusive=1, reverse=1>(x, axis)
        soft = Softmax<axis={axis}>(x)  log_soft = LogSoftmax<axis={axis}>(x)  hard = Hardmax<axis={axis}>(x)
        leaky = PRelu(x, slopes)  moving = PRelu(x, given)  least = ArgMin<axis={axis}>(x)
    """
    x = np.round(normal(3, 19, 11, 70) * 16) / 4
    slopes = normal(x.shape[axis], *[1] * (3 - axis))
    outputs = "running remaining soft log_soft hard leaky moving least"
    check_on_htp(nodes, {"x": x, "given": slopes}, outputs, axis=axis, slopes=slopes)


def test_reductions_over_nothing():
    ops = ["Sum", "Prod", "Max", "Min", "L2", "LogSumExp"]
    nodes = "none = Slice(x, zero, zero, axes) " + " ".join(f"{op} = Reduce{op}(none, axes)" for op in ops)
    model = make_model(nodes + " y = Neg(x)", inputs := {"x": normal(2, 3)}, " ".join(ops) + " y", zero=[0], axes=[1])
    got = htp_values(model, inputs)
    assert [got[op].tolist() for op in ops] == [[[each]] * 2 for each in (0, 1, -np.inf, np.inf, 0, -np.inf)]


def test_determinants():
    x = normal(6, 5, 5)
    x[0, :, 0], x[1, 0, 0] = 0, 0
    check_on_htp("y = Det(x)", {"x": x})


def test_counting_ngrams():
    nodes = """y = TfIdfVectorizer<min_gram_length=1, max_gram_length=2, max_skip_count=2, mode="TFIDF",
        ngram_counts=[0, 3], ngram_indexes=[4, 0, 2, 1, 3], pool_int64s=[1, 2, 3, 1, 2, 3, 3],
        weights=[0.5, 1.0, 1.5, 2.0, 2.5]>(x)"""
    check_on_htp(nodes, {"x": np.random.default_rng(0).integers(0, 4, (3, 20))})


def test_long_running_sums_do_not_drift():
    check_each_value("y = CumSum(x, axis)", {"x": np.full((3000, 2), 0.1)}, "y", axis=0)


@pytest.mark.parametrize("length", [1, 2, 65, 70000])
def test_log_softmax_of_any_row(length):
    check_each_value("y = LogSoftmax(x)", {"x": normal(3, length) * [[0.01], [3], [3000]]}, "y")


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_infinities(dtype):
    nodes = "y = IsInf(x)  above = IsInf<detect_negative=0>(x)"
    check_on_htp(nodes, {"x": np.array([np.inf, -np.inf, 65504, 0, -1], dtype)}, "y above")


def test_written_out_exponentials_do_not_overflow():
    nodes = """
        e = Exp(x)  total = ReduceSum(e, axes)  softmax = Div(e, total)
        flat = ReduceSum<keepdims=0>(e, axes)  log_sum = Log(flat)  more = Add(e, one)  softplus = Log(more)
    """
    check_each_value(nodes, {"x": normal(3, 9, 5) * 20}, "softmax log_sum softplus", axes=[1], one=1.0)


def test_clips_whose_ranges_do_not_meet():
    nodes = "low = Min(x, two)  y = Max(low, three)  signs = Sign(bytes)"
    check_on_htp(nodes, {"x": normal(40) * 4, "bytes": np.uint8([0, 1, 200])}, "y signs", two=2.0, three=3.0)


def test_matrices_shared_by_a_reshaped_batch():
    inputs = {"x": normal(4, 48, 32), "w": normal(1, 6, 32, 32), "one": normal(32, 32)}
    nodes = "heads = Reshape(x, shape)  y = MatMul(heads, w)  z = MatMul(heads, one)"
    check_on_htp(nodes, inputs, "y z", shape=[4, 6, 8, 32])


@pytest.mark.parametrize("flags", [{}, {"exclusive": 1}, {"reverse": 1}])
def test_running_products(flags):
    x = 1 + normal(3, 11, 5) / 4
    integers = np.int32(normal(7, 3) * 2) | 1
    nodes = [Node("CumProd", each, Fixed(np.int64(axis)), **flags) for each, axis in ((x, 1), (x, -1), (integers, 0))]
    check_nodes(*nodes, opset=26)


def test_logarithms_of_sums():
    check_nodes(Node("ReduceLogSum", abs(normal(3, 11, 5)), Fixed(np.array([1]))))
    check_nodes(Node("LogCumSumExp", normal(3, 11, 5, scale=20), axis=1), opset=29)


def test_swish():
    check_nodes(Node("Swish", normal(4, 33)), Node("Swish", normal(4, 33), alpha=0.5), opset=24)


def test_logic():
    check_nodes(*(Node(op, np.array([[False], [True]]), np.array([False, True])) for op in ("And", "Or", "Xor")))


def test_dropout_keeps_everything():
    x = normal(3, 5)
    check_nodes(Node("Dropout", x, outputs=2), Node("Dropout", x, Fixed(np.float32(0)), Fixed(np.True_)))


def test_dropout_in_training_is_refused():
    model = make_model("y = Dropout(x, ratio, training)", {"x": normal(3, 5)}, ratio=0.5, training=True)
    (obstacle,) = qnnconv.check(model)
    assert "as in training" in obstacle.reason
