"""Each erratum's reproducers, with the workaround on and off.

On a new SDK, a failure of `test_workaround_off` says that a fault has gone, or come back.
"""

from pathlib import Path

import numpy as np
import pytest
from passes.errata.reproducers import REPRODUCERS, rules_disabled
from support import assert_like_cpu, cpu_values

import qnnconv
from qnnconv.graph.errata import ERRATA, TRIED_SDKS
from qnnconv.passes.errata.catalogue import errata_page
from qnnconv.sdk.compiler import version_of
from qnnconv.sdk.toolchain import Toolchain

CASES = [
    pytest.param(name, case, id=f"{name}-{at}") for name in REPRODUCERS for at, case in enumerate(REPRODUCERS[name])
]
MIN_SLOWDOWN = 3  # for a fault that costs only time


@pytest.fixture(scope="module")
def tried_sdk():
    """The installed SDK is expected to behave as the last one up to it that the errata were tried on."""
    with Toolchain().process() as process:
        installed = version_of(process.call("build_id"))
    return max(sdk for sdk in TRIED_SDKS if sdk <= installed)


def assert_right(case, binary):
    got = qnnconv.run(binary, case.inputs)
    if case.atol is None:
        assert_like_cpu(got, case.model, case.inputs)
    else:
        np.testing.assert_allclose(got["y"], cpu_values(case.model, case.inputs)["y"], rtol=0, atol=case.atol)


def symptom_without(name, case, binary):
    """What goes wrong with the workaround off, or None."""
    try:
        with rules_disabled(name):
            result = qnnconv.convert(case.model, binary, **case.options | {"verify": False})
    except (qnnconv.SdkError, qnnconv.UnsupportedModel) as error:
        assert isinstance(error, qnnconv.SdkError) or "the SDK rejects" in str(error)
        return str(error)
    assert name not in result.rewrites
    if repairs := [note for note in result.notes if "is repaired by" in note]:  # the SDK crashed or refused
        return repairs[0]
    if case.slow:
        slowdown = result.estimate.cycles / qnnconv.convert(case.model, binary, **case.options).estimate.cycles
        return f"{slowdown:.0f} times the cycles" if slowdown >= MIN_SLOWDOWN else None
    try:
        assert_right(case, binary)
    except (AssertionError, qnnconv.SdkError) as error:
        return str(error)
    return None


@pytest.mark.parametrize(("name", "case"), CASES)
def test_workaround_on(name, case, tmp_path):
    assert name in qnnconv.convert(case.model, tmp_path / "m.bin", **case.options).rewrites
    assert_right(case, tmp_path / "m.bin")


@pytest.mark.parametrize(("name", "case"), CASES)
def test_workaround_off(name, case, tmp_path, tried_sdk):
    seen, symptom = ERRATA[name].seen, symptom_without(name, case, tmp_path / "m.bin")
    if seen.reproduces and tried_sdk in seen.sdks:
        assert symptom, f"this SDK does not need {name} here"
    else:
        assert not symptom


def test_every_erratum_has_a_reproducer_for_the_chip_that_it_was_seen_on():
    assert set(ERRATA) == set(REPRODUCERS)
    for name, erratum in ERRATA.items():
        assert erratum.seen.chip in (None, REPRODUCERS[name][0].options["soc"]), name


@pytest.mark.parametrize("name", ERRATA)
def test_text_is_a_workaround_and_then_a_fault(name):
    workaround, fault = " ".join(ERRATA[name].text.split()).split(". ", 1)
    assert " -> " in workaround
    assert fault.endswith(".")


def test_the_manuals_page_is_current():
    page = (Path(__file__).parents[3] / "docs/reference/errata.md").read_text("utf-8")
    assert page == errata_page(), "python -m qnnconv.passes.errata.catalogue > docs/reference/errata.md"
