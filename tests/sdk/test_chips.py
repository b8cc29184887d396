"""The table of chips, against the SDK, and the ways of naming one."""

import pytest

import qnnconv
from qnnconv.sdk.chips import SOCS, estimator_for, find_soc
from qnnconv.sdk.probes import unlisted_soc

# Some with fp16 and some without. Asking about every chip would take a quarter of a minute.
SAMPLE = ["SM8635", "SM7675", "SM8735", "SM7635", "SC8280X", "SM7450", "SA8540"]


@pytest.mark.parametrize("name", SAMPLE)
def test_the_table_agrees_with_the_sdk(name):
    listed = find_soc(name)
    asked = unlisted_soc(listed.model, None)
    assert (listed.arch, listed.fp16) == (asked.arch, asked.fp16)


def test_every_name_leads_to_its_own_chip():
    assert all(find_soc(name) is soc for soc in SOCS for name in (soc.name, *soc.aliases))


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("8s Gen 3", "SM8635"), ("SA8620P", "SA7255"), ("SM8650-AB", "SM8650"), ("sm8550p", "SM8550"),
        ("57", "SM8650"), (68, "SM8635"), ("8750", "SM8750"), ("8280", "SC8280X"), ("888", "SM8350"),
    ],
)  # fmt: skip
def test_other_names_and_bare_numbers(name, chip):
    assert find_soc(name).name == chip


def test_a_number_that_only_the_sdk_knows(digits, tmp_path):
    result = qnnconv.convert(digits, tmp_path / "m.bin", soc="66", verify=False)
    assert qnnconv.inspect(tmp_path / "m.bin").soc_model == find_soc(result.soc).model == 66


@pytest.mark.parametrize(
    ("name", "message"), [("8650", "SM8650 or SA8650"), ("31", "has no HTP"), ("999", "does not know SoC model 999")]
)
def test_numbers_that_name_no_one_chip(name, message):
    with pytest.raises(qnnconv.QnnconvError, match=message):
        find_soc(name)


@pytest.mark.parametrize("name", ["SM8655", "SM8250", "8 Gen 33"])
def test_no_chip_is_suggested_by_its_spelling(name):
    with pytest.raises(qnnconv.UsageError, match="unknown SoC") as refusal:
        find_soc(name)
    assert not any(soc.name in str(refusal.value) for soc in SOCS)


def test_the_nearest_estimator():
    nearest = {soc.arch: estimator_for(soc).name for soc in SOCS if not soc.has_estimator}
    assert nearest == {68: "SA8540", 69: "SA8255", 73: "SA8255", 75: "SA8255", 79: "SA8797", 81: "SA8797", 85: "SA8797"}
