"""Whole numbers that pass through a float type."""

import numpy as np
from support import check_on_htp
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
