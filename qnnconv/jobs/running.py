"""A whole batch: choosing the jobs, running them side by side, and writing the summaries."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool  # unlike ThreadPoolExecutor's, its threads do not delay an exit on Ctrl-C
from pathlib import Path

from qnnconv.errors import BuilderCrash, QnnconvError, SdkError, UsageError
from qnnconv.files import PathLike
from qnnconv.files.staging import StagedFiles
from qnnconv.frontend.reader import read_model
from qnnconv.jobs import memory, summaries
from qnnconv.jobs.cluster import ClusterRunner
from qnnconv.jobs.gates import broken_gates, change_percent, read_baselines
from qnnconv.jobs.local import LocalRunner
from qnnconv.jobs.manifest import Job, read_manifest
from qnnconv.jobs.summaries import Outcome
from qnnconv.options import WRITTEN, named_paths
from qnnconv.outputs.report import Figures
from qnnconv.outputs.result import Result
from qnnconv.outputs.sources import option_files, source_files

Runner = LocalRunner | ClusterRunner
Outcomes = dict[str, Outcome]  # by the job's name
_DEVICES_AT_ONCE = 8


def batch(
    manifest: PathLike,
    output: PathLike,
    *,
    junit: PathLike | None = None,
    baselines: Sequence[PathLike] = (),
    shard: tuple[int, int] = (1, 1),
    jobs: int | None = None,
    memory_mb: float | None = None,
    scheduler: str | None = None,
    cache: bool = True,
    progress: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    """Run a manifest's jobs into the folder `output`. One that fails is an outcome, and raises nothing."""
    index, shards = shard
    if not 1 <= index <= shards:
        raise UsageError(f"there is no shard {index} of {shards}: they count from 1")
    everything = read_manifest(Path(manifest), Path(output))
    earlier = read_baselines(baselines)
    keep = {Path(manifest), *map(Path, baselines)}
    everything = [_with_memory_need(job, keep, cache) for job in everything]
    chosen = everything[index - 1 :: shards]
    part = f"-{index}of{shards}" if shards > 1 else ""
    views: list[tuple[PathLike, Callable[[list[Outcome]], str]]]
    views = [(Path(output, f"report{part}.json"), summaries.as_json)]
    views += [(Path(output, f"summary{part}.md"), summaries.as_markdown)]
    views += [(junit, summaries.as_junit)] if junit else []

    with StagedFiles(lambda: keep) as staged:
        written = [(staged.add(path), view) for path, view in views]
        for path in (path for job in chosen for path in named_paths(job.options, WRITTEN).values()):
            staged.reserve(path)
        outcomes = {job.name: Outcome(job.name) for job in chosen}
        budget = memory.Budget(memory_mb or memory.usable_mb())
        runner = LocalRunner(budget) if scheduler is None else ClusterRunner(scheduler, budget)
        largest_first = sorted(chosen, key=lambda job: -(job.memory_mb or 0))
        convert = functools.partial(_convert, runner, earlier, keep, outcomes)
        for_devices = []
        converters = ThreadPool(jobs or runner.slots)
        try:
            for job in converters.imap_unordered(convert, largest_first):
                if job.hub and outcomes[job.name].status == "passed":
                    for_devices.append(job)
                else:
                    progress(outcomes[job.name])
        finally:
            converters.terminate()  # which drops the jobs that have not started
            runner.close()
            converters.join()  # the others remove their drafts
        with ThreadPool(_DEVICES_AT_ONCE) as pool:
            for outcome in pool.imap_unordered(lambda job: _on_device(job, outcomes[job.name]), for_devices):
                progress(outcome)
        for draft, view in written:
            draft.write_text(view(list(outcomes.values())), encoding="utf-8")
    return list(outcomes.values())


def _with_memory_need(job: Job, keep: set[Path], cache: bool) -> Job:
    """The job with its need of memory filled in. Its sources join `keep`, so that no other job overwrites them."""
    sources = {"model": [job.model] if job.model.is_file() else []}
    with contextlib.suppress(QnnconvError, OSError):  # which the job will report
        sources |= option_files(job.options)
        sources |= source_files(read_model(job.model), job.options)
    keep.update(*sources.values())
    need = job.memory_mb or memory.expected_mb(sum(file.stat().st_size for file in sources["model"]))
    options = dataclasses.replace(job.options, cache=job.options.cache and cache)
    return dataclasses.replace(job, memory_mb=need, options=options)


def _convert(runner: Runner, earlier: Mapping[str, Figures], keep: set[Path], outcomes: Outcomes, job: Job) -> Job:
    outcome = outcomes[job.name]

    def judge(result: Result) -> None:
        outcome.result = result
        if job.name in earlier:
            outcome.change_percent = change_percent(result, earlier[job.name])
        elif job.max_regression_percent is not None:
            outcome.notes.append("no baseline has this job, so max_regression_percent was not checked")
        if broken := list(broken_gates(job, result, outcome.change_percent)):
            raise QnnconvError("\n".join(broken))

    with _recording(outcome):
        runner.deliver(job, keep, judge)
    return job


def _on_device(job: Job, outcome: Outcome) -> Outcome:
    from qnnconv import hub

    binary = Path(job.options.output or "")
    with _recording(outcome):
        if job.hub == "profile":
            outcome.device = hub.profile(binary, device=job.hub_device, sdk=job.options.sdk)
        else:
            outcome.device = hub.verify(binary, job.model, job.options, device=job.hub_device)
        if low := [f"{each.name!r} {each.snr_db} dB" for each in outcome.device.outputs if not each.passed]:
            raise QnnconvError(f"the SNR on {outcome.device.device} is too low: {', '.join(low)}")
    return outcome


@contextlib.contextmanager
def _recording(outcome: Outcome) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    except Exception as error:  # a fault of ours in one job must not stop the others either
        crashed = isinstance(error, SdkError | BuilderCrash) or not isinstance(error, QnnconvError)
        outcome.status = "error" if crashed else "failed"
        outcome.problems.append(str(error) if isinstance(error, QnnconvError | OSError) else repr(error))
    outcome.seconds = round(outcome.seconds + time.monotonic() - start, 3)
