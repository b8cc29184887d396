"""The files in version_1/ were written by the first release. They must stay readable, and be written the same."""

import json
from pathlib import Path

import numpy as np
import pytest

import qnnconv
from qnnconv.files.records import as_json, as_plain, from_plain
from qnnconv.jobs import summaries
from qnnconv.jobs.gates import read_baselines
from qnnconv.llm.manifest import read_manifest
from qnnconv.options import Options
from qnnconv.outputs.report import read_estimate, write_report
from qnnconv.outputs.result import Result
from qnnconv.samples.arrays import Port
from qnnconv.sdk.runtime import BinaryInfo
from qnnconv.search.tuning import read_tuning, write_tuning

STORED = Path(__file__).with_name("version_1")


def stored(name):
    return json.loads((STORED / name).read_text())


def keeps(new, old):
    """Whether everything that was stored is still written. A format may gain fields."""
    if isinstance(old, dict):
        return all(key in new and keeps(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(keeps, new, old)) if isinstance(old, list) else new == old


def test_a_report(tmp_path):
    assert vars(read_estimate(STORED / "report.json")) == stored("report.json")["estimate"]
    result = from_plain(Result, stored("report.json"))
    assert (result.inputs[0].shape, result.inputs[0].dtype.itemsize) == ((1, 1, 8, 8), 2)
    write_report(result, Options(), tmp_path / "report.json")
    assert keeps(json.loads((tmp_path / "report.json").read_text()), stored("report.json"))


def test_a_batch_report():
    jobs = stored("batch_report.json")["jobs"]
    [(name, figures)] = read_baselines([STORED / "batch_report.json"]).items()  # the second job failed
    assert (name, figures.size_bytes, figures.estimate.soc) == ("digits-SA8255-fp16", 106496, "SA8255")
    outcomes = [summaries.Outcome(**job | {"result": from_plain(Result, job["result"])}) for job in jobs]
    assert outcomes[0].result.layers.passed
    assert keeps(json.loads(summaries.as_json(outcomes)), stored("batch_report.json"))


def test_a_tuning_file(tmp_path):
    write_tuning(tmp_path / "tuning.json", read_tuning(STORED / "tuning.json"))
    assert keeps(json.loads((tmp_path / "tuning.json").read_text()), stored("tuning.json"))


def test_a_bundles_manifest(tmp_path):
    manifest = read_manifest(STORED)
    assert manifest.estimated_seconds("decode") == 68e-6
    manifest.write(tmp_path / "manifest.json")
    assert keeps(json.loads((tmp_path / "manifest.json").read_text()), stored("manifest.json"))


def test_what_inspect_prints():
    assert as_json(from_plain(BinaryInfo, stored("inspect.json")), {}) == (STORED / "inspect.json").read_text()


def test_numpy_numbers_and_a_name_that_is_not_unicode_survive():
    port = Port("caf\udce9", (np.int64(3),), np.dtype("uint8"), np.float32(0.5), np.int32(-3))
    assert from_plain(Port, json.loads(json.dumps(as_plain(port)))) == port


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "has format 2"), ({"size_bytes": "big"}, "size_bytes"), ({"estimate": None}, "has no estimate")],
)
def test_a_wrong_field_is_named(tmp_path, change, message):
    (tmp_path / "report.json").write_text(json.dumps(stored("report.json") | change))
    with pytest.raises(qnnconv.UsageError, match=message):
        read_estimate(tmp_path / "report.json")
