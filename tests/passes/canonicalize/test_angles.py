"""Sines of large angles."""

import numpy as np
import pytest
from support import cpu_values, final_graph, htp_values, make_model, normal

import qnnconv

FREQUENCIES = np.geomspace(1, 1e-3, 8, dtype=np.float32)
STEPS = np.float32(np.random.default_rng(0).uniform(0, 999, (70, 1)))
FRACTIONS = STEPS / 999
PITCH = np.float32(np.repeat([220.3, 0, 331.7, 180.1], 35)).reshape(1, 1, -1)
CONSTANTS = {
    "f": FREQUENCIES, "k": 1000.0, "turn": 2 * np.pi, "rate": 320.0, "one": 1.0, "last": -1, "low": 0.25,
    "b": normal(2, 8, scale=40), "w": normal(4, 8), "twice": [1.0, 1.0, 2.0], "batch": [70, 1],
}  # fmt: skip

ANGLES = {
    "many steps": ("a = Mul(t, f)", {"t": STEPS}),
    "flow time": ("s = Mul(t, k)  a = Mul(s, f)", {"t": FRACTIONS}),
    "reversed and clipped": ("r = Sub(one, t)  c = Max(r, low)  s = Mul(c, k)  a = Mul(s, f)", {"t": FRACTIONS}),
    "expanded and joined": (
        "e = Expand(t, batch)  real = Cast<to=1>(n)  c = Concat<axis=0>(e, real)  a = Mul(c, f)",
        {"t": [946.37], "n": [[1024], [30001]]},
    ),
    "fourier features": ("p = MatMul(t, b)  a = Mul(p, turn)", {"t": FRACTIONS.reshape(-1, 2)}),
    "run-time frequencies": ("r = Cast<to=1>(n)  a = Mul(r, t)", {"n": [[3], [2500]], "t": FREQUENCIES}),
    "learned phase": ("p = Mul(t, f)  l = MatMul(x, w)  h = Tanh(l)  a = Add(p, h)", {"t": STEPS, "x": normal(70, 4)}),
    "running sum": ("s = Div(t, rate)  r = Mod<fmod=1>(s, one)  c = CumSum(r, last)  a = Mul(c, turn)", {"t": PITCH}),
    "resized running sum": (
        's = Div(t, rate)  c = CumSum(s, last)  p = Mul(c, turn)  a = Resize<mode="linear">(p, , twice)',
        {"t": PITCH},
    ),
}


@pytest.mark.parametrize("name", ANGLES)
def test_large_angles_are_right_with_no_samples(name):
    nodes, inputs = ANGLES[name]
    model = make_model(f"{nodes}  y = Sin(a)", inputs, **CONSTANTS)
    np.testing.assert_allclose(htp_values(model, inputs)["y"], cpu_values(model, inputs)["y"], atol=0.02)


def test_tiny_angles_keep_their_digits():
    inputs = {"t": FRACTIONS / 100}
    model = make_model("a = Mul(t, f)  y = Sin(a)", inputs, f=FREQUENCIES[:2])
    np.testing.assert_allclose(htp_values(model, inputs)["y"], cpu_values(model, inputs)["y"], atol=2e-4)


def test_samples_decide_about_a_signal(tmp_path):
    model = make_model("y = Sin(x)", {"x": STEPS})
    assert not final_graph(model, inputs={"x": FRACTIONS}).rewrites["take_off_whole_turns"]
    qnnconv.convert(model, tmp_path / "m.bin", inputs={"x": STEPS * 3}, cache=False)
    got = qnnconv.run(tmp_path / "m.bin", {"x": STEPS * 3})
    np.testing.assert_allclose(got["y"], np.sin(STEPS * 3), atol=0.02)


@pytest.mark.parametrize("source", ["x = Identity(signal)", "x = MatMul(signal, w)"])
def test_snake_is_left_alone(source):
    nodes = f"{source}  a = Mul(x, alpha)  s = Sin(a)  bump = Mul(s, s)  low = Div(bump, alpha)  y = Add(x, low)"
    model = make_model(nodes, {"signal": normal(500, 8)}, w=normal(8, 8), alpha=np.float32(np.geomspace(0.1, 8, 8)))
    assert not final_graph(model).rewrites["take_off_whole_turns"]
