import contextlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qnnconv.cli.convert import convert
from qnnconv.errors import UsageError
from qnnconv.jobs.manifest import KEYS, read_manifest
from qnnconv.jobs.values import read_table

JOB = '[[job]]\nmodel = "m.onnx"\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "jobs.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_manifest(tmp_path / "jobs.toml", Path("out"))

    return read


def test_jobs_are_models_times_socs_times_precisions(read, tmp_path):
    np.save(tmp_path / "c.npy", [3, 4])
    jobs = read("""
        [defaults]
        soc = ["sm8650", "Snapdragon 8 Elite"]
        max_size_mb = 5
        [[job]]
        model = 'nets\\mön key.onnx'
        precision = ["fp16", "w8a8"]
        calibration = "data/list.txt"
        min_snr = 25
        [[job]]
        name = "b"
        model = "m.onnx"
        soc = "SA8255"
        max_size_mb = 1.5
        output = "b.dlc"
        input_shapes = { x = [1, 3] }
        constants = { a = [[1, 2]], c = "c.npy" }
    """)
    names = [f"mön key-{soc}-{precision}" for soc in ("SM8650", "SM8750") for precision in ("fp16", "w8a8")]
    assert [job.name for job in jobs] == [*names, "b-SA8255-fp16"]
    assert jobs[0].model == tmp_path / "nets/mön key.onnx"
    assert [job.options.calibration for job in jobs[:2]] == [None, tmp_path / "data/list.txt"]
    assert [(job.max_size_mb, job.options.verify) for job in jobs[3:]] == [(5, None), (1.5, None)]
    assert jobs[4].options.output == Path("out/b-SA8255-fp16/b.dlc")
    assert jobs[4].options.input_shapes == {"x": [1, 3]}
    assert jobs[4].options.constants["c"].tolist() == [3, 4]


def test_every_convert_option_is_a_key_that_takes_what_the_command_line_does():
    for parameter in convert.params:
        assert parameter.name in KEYS
        if choices := getattr(parameter.type, "choices", None):
            assert read_table({parameter.name: choices[-1]}, KEYS, Path()) == {parameter.name: choices[-1]}
        elif getattr(parameter, "is_flag", False):
            assert read_table({parameter.name: True}, KEYS, Path()) == {parameter.name: True}


def test_verbose_is_a_switch_or_a_level(read):
    assert [read(f"{JOB}verbose = {value}")[0].options.verbose for value in ("true", "2")] == [1, 2]


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(b"\xef\xbb\xbf\r\n# note\r\n" + JOB.replace("\n", "\r\n").encode()) == read(JOB)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "input-shape = {}", "job 1: unknown key 'input-shape'. Did you mean 'input_shapes'"),
        (JOB + "no_cache = true", "Did you mean 'cache'"),
        ("[defaults]\nmax_size = 1\n" + JOB, r"\[defaults\]: unknown key 'max_size'. Did you mean 'max_size_mb'"),
        ('[[jobs]]\nmodel = "m"', "Did you mean 'job'"),
        ('[job]\nmodel = "m"', "job must be a list where each item is a table"),
        (JOB + 'verify = "yes"', "verify must be true or false, not 'yes'"),
        (JOB + "max_size_mb = true", "max_size_mb must be a number"),
        (JOB + "max_size_mb = nan", "max_size_mb must be a number"),
        (JOB + "max_size_mb = -1", "max_size_mb must not be negative"),
        (JOB + "inputs = 3", "inputs must be a path"),
        (JOB + "dims = { n = 1.5 }", "dims must be a table where each value is a whole number"),
        (JOB + 'outputs = "y"', "outputs must be a list"),
        (JOB + 'constants = { a = "1" }', "numbers or the path of an .npy file"),
        (JOB + "constants = { a = [[1], [2, 3]] }", "numbers or the path of an .npy file"),
        (JOB + 'constants = { a = "no.npy" }', "'no.npy' cannot be read"),
        (JOB + 'hub = "yes"', "one of 'profile', 'verify'"),
        (JOB + 'hub = "profile"\noutput = "m.dlc"', "hub takes a context binary"),
        (JOB + 'soc = ["SM8551"]', "unknown SoC 'SM8551'"),
        (JOB + "soc = []", "soc is an empty list"),
        (JOB + 'precision = "../../x"', "precision"),
        (JOB + "max_time_ms = 1", "SM8550 has no estimator"),
        (JOB + 'name = "../up"', "name must be a plain file name"),
        (JOB + 'report = "/tmp/r.json"', "report must be a plain file name"),
        (JOB + JOB + 'name = "M"', "2 jobs are called"),
        ("[[job]]", "it has no `model`"),
        ("", r"no \[\[job\]\]"),
        ("format = 2\n" + JOB, "reads format 1"),
        (JOB + "soc = SM8550", "not TOML.*line 3"),
        (JOB.encode("utf-16"), "not TOML in UTF-8"),
        ("a = " + "[" * 5000, "not TOML"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


LEAVES = st.sampled_from(
    ["1", "-1", "1.5", "inf", "true", '""', '"."', '"a\\u0000"', '"SA8255"', "1979-05-27", "9" * 400]
)
VALUES = st.recursive(LEAVES, lambda each: each.map("[{}]".format) | each.map("{{ a = {} }}".format), max_leaves=3)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(key=st.sampled_from(sorted(KEYS)), value=VALUES)
def test_any_value_gives_jobs_inside_the_folder_or_a_usage_error(tmp_path_factory, key, value):
    table = {"model": '"m.onnx"', key: value}
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_text("\n".join(["[[job]]", *(f"{key} = {value}" for key, value in table.items())]))
    with contextlib.suppress(UsageError):
        assert all(
            job.options.output.resolve().parent.parent == path.parent for job in read_manifest(path, path.parent)
        )
