import numpy as np
import pytest
from onnx import numpy_helper
from support import assert_close, check_on_htp, cpu_values, make_model, normal, op_counts, rewritten

import qnnconv
from qnnconv.frontend.reader import read_model
from qnnconv.frontend.translate import translate
from qnnconv.options import Options

X = normal(2, 3)


def check_each(tmp_path, model, runs):
    """One binary on several inputs."""
    qnnconv.convert(model, tmp_path / "model.bin")
    with qnnconv.Session(tmp_path / "model.bin") as session:
        for inputs in runs:
            assert_close(session.run(inputs), cpu_values(model, inputs))


def only_obstacle(nodes, inputs, outputs="y", **constants):
    (obstacle,) = qnnconv.check(make_model(nodes, inputs, outputs, **constants))
    return obstacle


def test_if_on_a_shape_leaves_only_the_branch_taken():
    nodes = """n = Size(x)  many = Greater(n, five)
        y = If<then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Tanh(x) }>(many)"""
    assert op_counts(rewritten([], nodes, {"x": X}, five=5)) == {"Relu": 1}


def test_a_branch_not_taken_neither_aborts_nor_poisons(tmp_path):
    nodes = """inside = Less(i, three)
        y, q = If<
            then_branch = t () => (a, b) { row = Gather<axis=1>(x, i)  a = Identity(row)  b = Div(i, three) },
            else_branch = e () => (c, d) {
                top = ReduceMax<keepdims=0>(x, last)  f = Cast<to=1>(i)  l = Log(f)  r = Div(top, f)  c = Add(r, l)
                d = Div(three, i)
            }
        >(inside)
        again = If<
            then_branch = t () => (g) { g = Gather<axis=1>(x, i) },
            else_branch = e () => (h) { h = If<
                then_branch = t () => (k) { k = Gather<axis=1>(x, i) }, else_branch = e () => (m) { m = Neg(y) }
            >(inside) }
        >(inside)"""
    model = make_model(nodes, {"x": X, "i": 0}, "y q again", three=3, last=[1])
    check_each(tmp_path, model, [{"x": X, "i": np.array(i)} for i in (0, -2, 2, 3, 700)])


def test_a_branch_that_does_not_fit_the_shapes_fails_the_run_that_takes_it(tmp_path):
    nodes = """wide = Equal(rate, full)
        y = If<then_branch = t () => (a) { a = MatMul(x, w) },
               else_branch = e () => (b) { b = MatMul(x, half) }>(wide)"""
    inputs = {"x": X, "rate": np.array(16000)}
    model = make_model(nodes, inputs, full=16000, w=normal(3, 4), half=normal(2, 4))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "samples"
    result = qnnconv.convert(model, tmp_path / "model.bin", dims={"samples": 3})
    assert any("else branch" in note for note in result.notes)
    assert_close(qnnconv.run(tmp_path / "model.bin", inputs), cpu_values(model, inputs))
    with pytest.raises(qnnconv.SdkError):
        qnnconv.run(tmp_path / "model.bin", inputs | {"rate": np.array(8000)})


def test_a_valid_branch_that_cannot_be_converted_is_an_obstacle():
    nodes = """y = If<then_branch = t () => (a) { a = Relu(x) },
                      else_branch = e () => (b) { b = RandomNormalLike(x) }>(flag)"""
    assert only_obstacle(nodes, {"x": X, "flag": True}).op == "RandomNormalLike"


def test_branches_of_different_shapes_name_the_input_to_fix():
    nodes = "y = If<then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Transpose(x) }>(flag)"
    assert "'flag' with --constant" in only_obstacle(nodes, {"x": X, "flag": True}).cure
    assert qnnconv.check(make_model(nodes, {"x": X, "flag": True}), constants={"flag": False}) == []


def test_loops_and_scans():
    nodes = """
        y, rows = Loop<body = b (int64 i, bool c, float[2,3] v) => (c2, v2, row) {
            c2 = Identity(c)  f = Cast<to=1>(i)  v2 = Add(v, f)  row = Gather<axis=1>(v2, i) }>(three, yes, x)
        n, doubled = Loop<body = b (int64 i, bool c, int64 k, float[2,3] v) => (c2, k2, v2) {
            k2 = Add(k, three)  c2 = Less(k2, ten)  v2 = Add(v, v) }>(, yes, three, x)
        same, none = Loop<body = b (int64 i, bool c, float[2,3] v) => (c2, v2, float[2,3] row) {
            c2 = Identity(c)  v2 = Neg(v)  row = Abs(v) }>(zero, yes, x)
        x1 = Unsqueeze(x, first)
        joined = Concat<axis=0>(none, x1)
        total, sums = Scan<num_scan_inputs=2, scan_input_axes=[-1, 1], scan_input_directions=[1, 0],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[2] s, float[2] a, float[2] b) => (s2, out) { p = Mul(s, a)  s2 = Add(p, b)  out = Neg(s2) }
        >(start, x, y)"""
    constants = {"three": 3, "ten": 10, "zero": 0, "yes": True, "first": [0], "start": [1.0, 2.0]}
    check_on_htp(nodes, {"x": X}, "y rows n doubled same joined total sums", **constants)


def test_scan_of_opset_8():
    nodes = """total, sums = Scan<num_scan_inputs=1, directions=[1],
        body = b (float[3] s, float[3] a) => (float[3] s2, float[3] out) {
            s2 = Add(s, a)  out = Neg(s2) }>(ends, s0, x)"""
    rewritten([], nodes, {"s0": X, "x": normal(2, 4, 3)}, "total sums", opset=8, ends=[4, 2])


@pytest.mark.parametrize(("trips", "bound"), [("six", "Identity(small)"), ("", "And(small, early)")])
def test_loop_with_a_run_time_exit(tmp_path, trips, bound):
    nodes = f"""y, steps = Loop<body = b (int64 i, bool c, float[1] v, int64 k) => (c2, v2, k2) {{
        v2 = Mul(v, factor)  k2 = Add(k, one)  small = Less(v2, most)  early = Less(k2, six)  c2 = {bound}
    }}>({trips}, go, x, zero)"""
    model = make_model(nodes, {"x": [1.0], "go": True}, "y steps", factor=10.0, most=50.0, one=1, zero=0, six=6)
    runs = [(1, True), (70, True), (-0.001, True), (3, False)]
    check_each(tmp_path, model, [{"x": np.float32([x]), "go": np.array(go)} for x, go in runs])


@pytest.mark.parametrize(
    ("trips", "outputs", "reason"),
    [("six", "y, all", "scan outputs"), ("", "y", "no trip count"), ("n", "y", "trip count is only known at run time")],
)
def test_loops_without_fixed_shapes_are_refused(trips, outputs, reason):
    nodes = f"""{outputs} = Loop<body = b (int64 i, bool c, float[1] v) => (c2, v2, row) {{
        v2 = Add(v, v)  c2 = Less(v2, most)  row = Neg(v) }}>({trips}, yes, x)"""
    obstacle = only_obstacle(nodes, {"x": [1.0], "n": 3}, outputs.replace(",", ""), most=50.0, yes=True, six=6)
    assert reason in obstacle.reason and "--cpu-fallback" in obstacle.cure


def test_the_steps_of_a_loop_share_its_weights():
    nodes = """y = Loop<body = b (int64 i, bool c, float[1,200] v) => (c2, v2) {
        c2 = Identity(c)  w = Constant<value = float[1] {0}>()  v2 = MatMul(v, w) }>(three, yes, x)"""
    model = make_model(nodes, {"x": normal(1, 200)}, three=3, yes=True)
    model.graph.node[0].attribute[0].g.node[1].attribute[0].t.CopyFrom(numpy_helper.from_array(normal(200, 200)))
    assert sum(x.is_constant for x in translate(read_model(model), Options()).order()) == 1


def test_sequences_and_optionals():
    nodes = """
        columns = SplitToSequence<axis=1, keepdims=0>(x)
        pairs = SplitToSequence<axis=-1>(x, two)
        tail = SequenceAt(pairs, minus)
        picked = SequenceAt(columns, i)
        fewer = SequenceErase(columns, minus)
        more = SequenceInsert(fewer, picked, minus)
        scaled = SequenceMap<body = b (float[2] a, float[2] k) => (float[2] p) { p = Mul(a, k) }>(more, picked)
        empty = SequenceEmpty()
        count = SequenceLength(scaled)
        grown = Loop<body = b (int64 at, bool c, seq(float[2]) s) => (c2, s2) {
            c2 = Identity(c)  item = SequenceAt(scaled, at)  s2 = SequenceInsert(s, item) }>(count, yes, empty)
        y = ConcatFromSequence<axis=-1, new_axis=1>(grown)
        some = Optional(x)
        has = OptionalHasElement(some)
        z = If<then_branch = t () => (a) { a = OptionalGetElement(some) },
               else_branch = e () => (b) { b = Neg(x) }>(has)"""
    check_on_htp(nodes, {"x": X, "i": -2}, "y z tail count", two=2, minus=-1, yes=True)
