"""Whole numbers that pass through a float type."""

import numpy as np
from support import check_on_htp, cpu_values, htp_values, make_model, normal
from support.closeness import APPROXIMATION_FLOOR

IDS = np.array([0, 7, 2049, 4095, 30521, 50255, 50256, 50257, 151935, -2051])


def test_index_arithmetic():
    nodes = """
        real = Cast<to=1>(ids)
        ratio = Div(real, width)  row = Floor(ratio)  rows = Cast<to=7>(row)  truncated = Cast<to=7>(ratio)
        start = Mul(row, width)  column = Sub(real, start)  columns = Cast<to=7>(column)
        halved = Mul(real, half)  up = Ceil(halved)  halves = Cast<to=7>(up)
        is_end = Equal(real, end)  past = Less(between, real)
        rest = Mod<fmod=1>(real, width)  rests = Cast<to=6>(rest)  best = ArgMax(real)
    """
    outputs = "rows truncated columns halves is_end past rests best"
    check_on_htp(nodes, {"ids": IDS}, outputs, width=7.0, half=0.5, end=50256.0, between=50256.25)


def test_positions_counted_in_floats():
    nodes = "real = Cast<to=1>(mask)  counts = CumSum(real, axis)  kept = Mul(counts, real)  y = Cast<to=7>(kept)"
    check_on_htp(nodes, {"mask": np.arange(6000).reshape(1, -1) % 5 > 0}, axis=1)


def test_logarithmic_buckets():
    nodes = """
        real = Cast<to=1>(distance)  ratio = Div(real, eight)  log = Log(ratio)  share = Div(log, span)
        scaled = Mul(share, eight)  bucket = Cast<to=7>(scaled)  y = Min(bucket, last)
    """
    distances = np.append(np.arange(1, 600), 70000)
    check_on_htp(nodes, {"distance": distances}, eight=8.0, span=float(np.log(16)), last=15)


def test_rotary_angles_and_time_steps():
    frequencies = (10000.0 ** -np.linspace(0, 1, 16)).astype(np.float32)
    nodes = """
        real = Cast<to=1>(positions)  angles = MatMul(column, real)  turned = Transpose<perm=[0, 2, 1]>(angles)
        both = Concat<axis=2>(turned, turned)  cosines = Cos(both)
        phases = Mul(steps, row)  sines = Sin(phases)
    """
    inputs = {"positions": IDS.clip(max=60000).reshape(1, 1, -1), "steps": [[999.0], [500.5], [0.25]]}
    check_on_htp(
        nodes, inputs, "cosines sines", column=frequencies.reshape(1, -1, 1), row=frequencies, floor=APPROXIMATION_FLOOR
    )


def test_durations_add_up_beyond_fp16():
    nodes = "lengths = Exp(x)  whole = Ceil(lengths)  ends = CumSum(whole, axis)  y = Less(frames, ends)"
    inputs = {"x": np.float32(np.log(np.arange(40) * 7 + 0.5)).reshape(-1, 1)}
    check_on_htp(nodes, inputs, axis=0, frames=np.arange(4000, 5000, dtype=np.float32))


def test_points_become_indices_and_weights():
    nodes = """
        at = Mul(x, size)  whole = Floor(at)  part = Sub(at, whole)  px, py = Split<axis=1, num_outputs=2>(whole)
        row = Mul(py, size)  flat = Add(row, px)  index = Cast<to=7>(flat)
        near = Round(at)  nearest = Cast<to=6>(near)  truncated = Cast<to=7>(at)
    """
    inputs = {"x": np.float32((np.random.default_rng(0).integers(-3000, 3000, (32, 2)) + np.array([0.2, 0.7])) / 3000)}
    model = make_model(nodes, inputs, "index nearest truncated part", size=3000.0)
    got = htp_values(model, inputs, input_ranges={"x": (-1, 1)})
    for name, want in cpu_values(model, inputs).items():
        np.testing.assert_allclose(got[name], want, rtol=0, atol=0.04, err_msg=name)


def test_rounded_formulas_of_large_integers():
    nodes = """
        real = Cast<to=1>(n)  scaled = Mul(real, thousand)  ratio = Div(scaled, rate)  ms = Cast<to=7>(ratio)
        share = Mul(real, factor)  up = Ceil(share)  count = Cast<to=7>(up)
    """
    inputs = {"n": [5, 16000, 70001, 3_000_008, 9_600_000]}
    check_on_htp(nodes, inputs, "ms count", thousand=1000.0, rate=16000.0, factor=0.375)


def test_near_ties_do_not_cost_a_lookup_its_exact_indices():
    inputs = {"x": np.float32(np.random.default_rng(0).random((1, 8, 8, 32)))}
    nodes = "unit = Clip(x, zero, most)  at = Mul(unit, size)  index = Cast<to=7>(at)  y = Gather(table, index)"
    model = make_model(nodes, inputs, zero=0.0, most=0.999, size=1000.0, table=normal(1000))
    assert np.isclose(htp_values(model, inputs)["y"], cpu_values(model, inputs)["y"], atol=0.01).mean() > 0.98


def test_products_beyond_int32_reach_a_float_output():
    inputs = {"a": np.int32([60000, -50000, 700]), "b": np.int32([60000, 70000, 90000])}
    model = make_model("wide = Cast<to=1>(a)  tall = Cast<to=1>(b)  y = Mul(wide, tall)", inputs)
    got = htp_values(model, inputs, input_ranges={"a": (-60000, 60000), "b": (0, 90000)})
    np.testing.assert_allclose(got["y"], [3.6e9, -3.5e9, 6.3e7], rtol=2e-3)
