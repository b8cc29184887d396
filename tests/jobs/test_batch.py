import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from markdown_it import MarkdownIt

import qnnconv
from qnnconv.jobs.memory import Budget

JOB = '[[job]]\nmodel = "digits.onnx"\n'


@pytest.fixture
def batch(cli, digits, tmp_path):
    def run(text, *flags, into="out"):
        (tmp_path / "jobs.toml").write_text(text)
        return cli("batch", tmp_path / "jobs.toml", "-o", tmp_path / into, *flags)

    return run


def jobs_in(report):
    return {job["name"]: job for job in json.loads(report.read_text())["jobs"]}


def test_the_example_passes_and_then_comes_from_the_cache(tmp_path):
    manifest = Path(__file__).parents[2] / "models/jobs.toml"
    first, second = (qnnconv.batch(manifest, tmp_path / folder) for folder in "ab")
    assert [outcome.problems for outcome in first + second] == [[]] * 2 * len(first)
    assert [outcome.result.cached for outcome in first + second] == [False] * len(first) + [True] * len(first)
    for built, restored in zip(first, second):
        assert Path(built.result.output).read_bytes() == Path(restored.result.output).read_bytes()
    assert qnnconv.inspect(tmp_path / "b/digits-QCS6490-w8a8/digits.bin").soc_names == ["QCS6490"]
    assert (tmp_path / "b/digits-SA8255-fp16/report.html").is_file()


def test_each_gate_turns_the_run_red_and_the_other_jobs_go_on(batch, tmp_path):
    gates = {
        "good": "max_time_ms = 5",
        "slow": "max_time_ms = 0.001",
        "big": "max_size_mb = 0.001",
        "noisy": "min_snr = 200",
    }
    text = '[defaults]\nsoc = "SA8255"\n' + "".join(f'{JOB}name = "{name}"\n{gate}\n' for name, gate in gates.items())
    run = batch(text + '[[job]]\nmodel = "lost.onnx"', "--junit", tmp_path / "junit.xml", "-j", 1)
    assert run.exit_code == 1
    assert "1 of 5 jobs passed" in run.output
    assert [path.parent.name for path in tmp_path.glob("out/*/*")] == ["good-SA8255-fp16"]
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("5", "4")
    expected = [
        "ms, above max_time_ms = 0.001",
        "MB, above max_size_mb = 0.001",
        "below 200 dB",
        "lost.onnx does not exist",
    ]
    for failure, line in zip(suite.iterfind("testcase/failure"), expected, strict=True):
        assert line in failure.get("message")
        assert line in run.output
        assert line in (tmp_path / "out/summary.md").read_text()


def test_regressions_are_measured_against_an_earlier_report(batch, tmp_path):
    text = JOB + 'soc = "SA8255"\nmax_regression_percent = 5'
    assert "was not checked" in batch(text, into="old").output
    report = json.loads((baseline := tmp_path / "old/report.json").read_text())
    assert batch(text, "--baseline", baseline).exit_code == 0
    result = report["jobs"][0]["result"]
    result["estimate"]["cycles"] = round(result["estimate"]["cycles"] / 1.25)
    result["size_bytes"] = round(result["size_bytes"] / 1.04)
    baseline.write_text(json.dumps(report))
    assert batch(text, "--baseline", baseline).exit_code == 1
    assert jobs_in(tmp_path / "out/report.json")["digits-SA8255-fp16"]["problems"] == [
        "estimated cycles grew by 25% since the baseline, above max_regression_percent = 5"
    ]
    assert (tmp_path / "out/digits-SA8255-fp16/digits.bin").is_file()  # the earlier one
    assert "would overwrite" in batch(text, "--baseline", baseline, into="old").output
    assert "not a report.json" in batch(text, "--baseline", tmp_path / "jobs.toml").output


def test_shards_share_out_every_job_once(batch, tmp_path):
    text = "".join(f'{JOB}name = "n{number}"\n' for number in range(3))
    assert [batch(text, "--shard", f"{index}/4", "-j", 1).exit_code for index in range(6)] == [2, 0, 0, 0, 0, 2]
    assert "of 2 jobs" in batch(text, "--shard", "1/2", into="halves").output
    names = [name for report in sorted(tmp_path.glob("out/report-*of4.json")) for name in jobs_in(report)]
    assert names == [f"n{number}-SM8550-fp16" for number in range(3)]


def test_no_output_replaces_a_source_of_any_job(batch, digits, tmp_path):
    (other := tmp_path / "out/digits-SM8550-fp16/digits.bin").parent.mkdir(parents=True)
    other.write_bytes(digits.read_bytes())
    assert "would overwrite" in batch(f'{JOB}[[job]]\nname = "b"\nmodel = "{other.as_posix()}"').output
    assert "would overwrite" in batch(JOB, "--junit", digits, into="b").output
    assert "two of the outputs" in batch(JOB, "--junit", tmp_path / "c/report.json", into="c").output
    assert other.read_bytes() == digits.read_bytes()


def test_a_crash_or_a_time_out_stops_one_job_only(digits, tmp_path, eventually):
    (tmp_path / "jobs.toml").write_text(f'{JOB}name = "a"\n{JOB}name = "b"\ntimeout_seconds = 0\n{JOB}name = "c"')
    command = [sys.executable, "-m", "qnnconv", "batch", "jobs.toml", "-o", "out", "-j", "1"]
    with psutil.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as run:
        eventually(lambda: [each for each in run.children() if "qnnconv.jobs.worker" in each.cmdline()])[0].kill()
        assert run.wait() == 1
    crashed, late, fine = jobs_in(tmp_path / "out/report.json").values()
    assert [job["status"] for job in (crashed, late, fine)] == ["error", "error", "passed"]
    assert "crashed" in crashed["problems"][0]
    assert "longer than timeout_seconds" in late["problems"][0]


def test_names_stay_text_in_every_summary(batch, hostile_model, tmp_path):
    text = "".join(f'[[job]]\nmodel = "{hostile_model(op).name}"\nname = "{op} [`a](b)_"\n' for op in ("Relu", "Nope"))
    run = batch(text, "--junit", tmp_path / "junit.xml")
    assert "1 of 2 jobs passed" in run.output
    assert "<img" in run.output
    assert not {"\x1b", "\x07", "\u202e"} & set(run.output)
    cases = ElementTree.parse(tmp_path / "junit.xml").findall("testsuite/testcase")
    assert all("<img src=x onerror=alert(1)>]]>&amp;" in case[0].text for case in cases)
    page = MarkdownIt("commonmark").enable("table").render((tmp_path / "out/summary.md").read_text())
    assert "&lt;img" in page
    assert "<td><code>Nope [`a](b)_-SM8550-fp16</code></td>" in page
    assert not any(tag in page for tag in ("<img", "<a ", "<h1", "\x1b"))


def test_jobs_overlap_only_as_far_as_the_memory_budget_allows():
    budget, running, seen, pair = Budget(100), [], [], threading.Barrier(2)

    def job(need):
        with budget.holding(need):
            running.append(need)
            if need == 50:
                pair.wait(60)  # which only two at once can pass
            threading.Event().wait(0.01)
            seen.append(list(running))
            running.remove(need)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(job, [50, 50, 500, 80, 80, 30, 30, 500]))
    assert all(sum(needs) <= 100 or needs == [500] for needs in seen)
