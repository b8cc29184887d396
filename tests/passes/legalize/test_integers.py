import numpy as np
import pytest
from support import check_on_htp, htp_values, make_model

from qnnconv import QnnconvError

INT64 = np.iinfo(np.int64)


def integers(*shape, low=-(2**31) + 1, high=2**31, dtype=np.int32, seed=0):
    return np.random.default_rng([*shape, seed]).integers(low, high, shape).astype(dtype)


def check_against(expected, nodes, inputs, opset=21, **constants):
    got = htp_values(make_model(nodes, inputs, " ".join(expected), opset, **constants), inputs)
    for name, want in expected.items():
        np.testing.assert_array_equal(got[name], want, err_msg=name)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32])
def test_bits_and_wrapping(dtype):
    a, b = (integers(5, 67, dtype=dtype, seed=seed) for seed in (1, 2))
    shift = integers(67, low=0, high=a.itemsize * 8, dtype=dtype)
    nodes = """
        both = BitwiseAnd(a, b)  either = BitwiseOr(a, b)  differ = BitwiseXor(a, b)  inverse = BitwiseNot(a)
        low = BitwiseAnd(a, mask)  left = BitShift<direction="LEFT">(a, s)  right = BitShift<direction="RIGHT">(a, s)
        sum = Add(a, b)  difference = Sub(a, b)  product = Mul(a, b)
    """
    expected = {"both": a & b, "either": a | b, "differ": a ^ b, "inverse": ~a, "low": a & 15}
    expected |= {"left": a << shift, "right": a >> shift}
    if dtype != np.int32:
        expected |= {"sum": a + b, "difference": a - b, "product": a * b}
    check_against(expected, nodes, {"a": a, "b": b, "s": shift}, mask=dtype(15))


def test_division_of_negative_numbers():
    nodes = """
        by_power = Div(a, power)  by_tensor = Div(a, b)
        floored = Mod(a, b)  truncated = Mod<fmod=1>(a, b)  floored_by_power = Mod(a, power)
    """
    inputs = {"a": integers(9, 70), "b": integers(70, low=-50, high=50) * 2 + 1}
    check_on_htp(nodes, inputs, "by_power by_tensor floored truncated floored_by_power", power=np.int32(256))


def test_sums_and_searches_beyond_float32():
    x = integers(2, 37, 300, low=-(2**22), high=2**23)
    near = integers(5, 90, low=0, high=40) + 2**30
    nodes = """
        rows = ReduceSum(x, last)  columns = ReduceSum(x, middle)  running = CumSum(x, one)
        most = ArgMax<axis=1>(near)  least = ArgMin<axis=1>(near)  top, places = TopK(near, k)
    """
    expected = {"rows": x.sum(2, keepdims=True), "columns": x.sum(1, keepdims=True), "running": x.cumsum(1)}
    expected |= {"most": near.argmax(1)[:, None], "least": near.argmin(1)[:, None]}
    expected["places"] = np.argsort(-near, kind="stable")[:, :9]
    check_against(expected, nodes, {"x": x, "near": near}, last=[2], middle=[1], one=1, k=[9])


def test_ops_that_the_chip_has_only_for_floats():
    nodes = """
        negated = Neg(a)  rectified = Relu(a)  clipped = Clip(a, low, high)  mean = ReduceMean(a, axes)
        product = MatMul(a, b)  padded = Pad(a, pads, high)  power = Pow(a, e)  cube = Pow(a, high)
        positive = Greater(a, low)  picked = Gather<axis=1>(positive, e)  any = ReduceMax(positive, axes)
        same = Equal(positive, any)  framed = Pad(positive, pads)
    """
    inputs = {"a": integers(3, 40, low=-9, high=9), "b": integers(40, 7, low=-999, high=999)}
    inputs["e"] = integers(40, low=0, high=9)
    outputs = "negated rectified clipped mean product padded power cube picked any same framed"
    check_on_htp(nodes, inputs, outputs, low=np.int32(-2), high=np.int32(3), axes=[1], pads=[1, 2, 0, -3])


def test_constants_beyond_32_bits_that_change_nothing():
    nodes = (
        "clipped = Clip(x, least, most)  below = Less(x, mixed)  same = Equal(x, mixed)  rest = Mod<fmod=1>(x, most)"
    )
    x, mixed = np.array([2**31 - 1, -(2**31) + 1, 5, 0]), np.array([2**31, INT64.min, 5, 2**32])
    expected = {"clipped": x, "below": x < mixed, "same": x == mixed, "rest": x, "mixed": mixed}
    check_against(expected, nodes, {"x": x}, least=INT64.min, most=INT64.max, mixed=mixed)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(x, huge)",
        "y = Max(x, huge)",
        "once = Mul(x, prime)  y = Mul(once, prime)",
        "byte = Cast<to=2>(x)  wide = Cast<to=7>(byte)  shifted = Mul(wide, prime)  y = Mul(shifted, buckets)",
    ],
)
def test_what_leaves_32_bits_is_refused(nodes):
    inputs = {"x": [1, 2]}
    with pytest.raises(QnnconvError, match="32 bits"):
        htp_values(make_model(nodes, inputs, huge=2**40, prime=1000003, buckets=97), inputs)


def test_uint32_over_its_whole_range():
    signed = {"x": integers(9, 40), "w": integers(9, 40, seed=1) >> integers(40, low=0, high=28) | 1}
    a, b = (x.view(np.uint32) for x in signed.values())
    shift = integers(40, low=0, high=32, dtype=np.uint32)
    nodes = """
        a = Cast<to=12>(x)  b = Cast<to=12>(w)  sum = Add(a, b)  difference = Sub(a, b)  product = Mul(a, b)
        quotient = Div(a, b)  rest = Mod(a, b)  less = Less(a, b)  most = Max(a, b)  inverse = BitwiseNot(a)
        differ = BitwiseXor(a, b)  left = BitShift<direction="LEFT">(a, s)  right = BitShift<direction="RIGHT">(a, s)
        wide = Cast<to=7>(product)  bucket = Mod(wide, buckets)
    """
    expected = {"sum": a + b, "difference": a - b, "product": a * b, "quotient": a // b, "rest": a % b, "less": a < b}
    expected |= {"most": np.maximum(a, b), "inverse": ~a, "differ": a ^ b, "left": a << shift, "right": a >> shift}
    expected["bucket"] = a * b % 1000
    check_against(expected, nodes, signed | {"s": shift}, buckets=1000)


def test_gathering_short_rows_and_padding_twice():
    nodes = """
        boxes = Gather(table, at)  next = Add(x, one)  framed = Pad(next, pads, one)  floor = Max(framed, one)
        flags = Greater(x, one)  framed_flags = Pad(flags, pads, yes)
    """
    inputs = {"table": integers(500, 4), "at": integers(64, low=0, high=500), "x": integers(36, 20, low=0, high=9)}
    check_on_htp(nodes, inputs, "boxes framed floor framed_flags", one=np.int32(1), yes=True, pads=[0, 0, 2, 1])


def test_a_mask_times_itself():
    nodes = "rows = Reshape(mask, across)  columns = Reshape(mask, down)  y = Mul(rows, columns)"
    check_on_htp(nodes, {"mask": integers(3, 8, low=0, high=2)}, across=[3, 1, 1, 8], down=[3, 1, 8, 1])


def test_counts_up_to_the_last_that_fp16_holds():
    nodes = "ones = Cast<to=7>(flags)  y = ReduceSum(ones, axes)"
    check_on_htp(nodes, {"flags": np.arange(2048) < np.arange(0, 2100, 23)[:, None]}, axes=[1])
