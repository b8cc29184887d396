"""How close a result must be. Each value has an allowance of its own, so large values give small ones no slack.

    allowance = tolerance * (|value| + size of its terms) + floor

A sum whose terms cancel keeps their rounding errors, so it cannot be held to a share of itself. `term_sizes` finds
how large the terms of each value are. For an elementwise op that is about the size of the value.
"""

import numpy as np

FP16_MAX = float(np.finfo(np.float16).max)
SMALLEST_NORMAL = 2.0**-14  # below this, fp16's steps get no finer
FLOOR = 2.0**-20  # 16 of fp16's smallest steps
# Some functions are approximated with an error that does not shrink with the value. The emulator gave these.
APPROXIMATION_FLOOR = 2.5e-4  # Asin is off by 2e-4 near zero, and Atan, Elu, Selu and Sin of angles by up to 1e-4
GELU_FLOOR = 1e-3  # it is off by up to 9.3e-4 in its negative tail
NUDGE = 2.0**-10  # one step of fp16, as a share of the value
TRIALS = 8  # with these, about one size in a million comes out ten times too small


def term_sizes(compute, operands):
    """For each float output of `compute(operands)`, the root of the summed squares of each value's terms.

    Every element of the operands is nudged by about a step of fp16, and the outputs' movement is measured.
    That needs no knowledge of the ops, and nothing from qnnconv.
    """
    random = np.random.default_rng(0)
    exact = {name: y.astype(np.float64) for name, y in compute(operands).items() if y.dtype.kind == "f"}
    squares = dict.fromkeys(exact, 0.0)
    for _ in range(TRIALS if exact else 0):
        with np.errstate(all="ignore"):
            moved = compute({name: _nudged(x, random) for name, x in operands.items()})
            for name in exact:
                # A nudge may leave the op's domain, as for Asin(1). That says nothing about the terms.
                squares[name] += np.nan_to_num(moved[name] - exact[name], posinf=0, neginf=0) ** 2
    return {name: np.sqrt(total / TRIALS) / NUDGE for name, total in squares.items()}


def _nudged(x, random):
    if x.dtype.kind != "f":
        return x
    step = NUDGE * np.maximum(abs(x), SMALLEST_NORMAL)
    nudged = np.asarray(x + step * random.standard_normal(x.shape)).astype(x.dtype)
    # Zeros are exact, and values beyond fp16 are markers that models compare exactly.
    return np.where((x != 0) & (abs(x) < FP16_MAX), nudged, x)


def assert_close(got, expected, tolerance=1e-2, terms=None, floor=FLOOR):
    """Integers exactly, and floats within their allowance. Outputs are paired by position.

    `terms` comes from `term_sizes`. Without it, a value's terms are taken to be as large as the largest in its row.
    A larger `floor` is for ops that the HTP approximates with an error that does not shrink with the value.
    Neither gives a value more slack than the tolerance's share of the tensor's largest value.
    """
    assert len(got) == len(expected)
    for (name, want), have in zip(expected.items(), got.values()):
        assert have.shape == want.shape or (have.size == want.size and not 1 <= want.ndim <= 5), name
        have = have.reshape(want.shape)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(have, want, err_msg=name)
            continue
        want = want.astype(np.float64)
        size = np.where(np.isfinite(want), abs(want), 0)
        own_terms = _row_peaks(size) if terms is None else terms[name]
        slack = np.minimum(tolerance * own_terms + floor, tolerance * size.max(initial=0) + FLOOR)
        _assert_within(name, have, want, tolerance * size + slack)


def _row_peaks(size):
    """A row lies along the last axis that is longer than 1."""
    long_axes = [axis for axis, length in enumerate(size.shape) if length > 1]
    return size.max(tuple(long_axes[-1:]), keepdims=True)


def _assert_within(name, have, want, allowance):
    with np.errstate(invalid="ignore"):
        excess = np.nan_to_num(abs(have - want) / allowance, nan=np.inf)
        saturated = np.isinf(want) & (have * np.sign(want) >= FP16_MAX)  # the HTP has no infinity
    excess = np.where(saturated | (np.isnan(want) & np.isnan(have)), 0, excess)
    if wrong := np.count_nonzero(excess > 1):
        worst = np.unravel_index(excess.argmax(), excess.shape)
        raise AssertionError(
            f"{name}: {wrong} of {want.size} values are wrong. The worst, at {list(map(int, worst))}, "
            f"is {have[worst]:.6g} and not {want[worst]:.6g} ± {allowance[worst]:.3g}"
        )
