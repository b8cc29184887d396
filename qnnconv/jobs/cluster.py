"""Running jobs on a Dask cluster. Every file travels with its task, so the machines need share no folder."""

import dataclasses
import os
import threading
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from qnnconv import __version__
from qnnconv.errors import QnnconvError, SdkError, UsageError
from qnnconv.files.staging import scratch_folder
from qnnconv.frontend.reader import Model
from qnnconv.jobs.local import LocalRunner, option_values
from qnnconv.jobs.manifest import Job
from qnnconv.jobs.memory import Budget
from qnnconv.options import READ, SAMPLES, WRITTEN, Options, named_paths
from qnnconv.outputs.delivery import deliver
from qnnconv.outputs.result import Result
from qnnconv.outputs.sources import source_files
from qnnconv.samples.input_lists import is_input_list, read_input_list

CONNECT_SECONDS, WORKER_SECONDS = 10, 120
Files = dict[str, bytes]  # by their paths in the task's folder


class ClusterRunner:
    slots = 64  # the scheduler queues what its workers have no thread for

    def __init__(self, address: str, budget: Budget) -> None:
        try:
            import distributed
        except ImportError:
            raise QnnconvError("Dask needs the `cluster` extra. In a checkout, run: pip install '.[cluster]'") from None
        # Dask would rather have large arguments scattered, but those are lost with the worker that holds them.
        warnings.filterwarnings("ignore", "Sending large graph")
        self._budget = budget
        self._closed = threading.Event()
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise QnnconvError(f"no Dask scheduler answers at {address}: {error}") from None

    def deliver(self, job: Job, keep: Collection[Path], accept: Callable[[Result], None]) -> Result:
        """The workers have the SDK, so it is they that keep a cache."""

        def build(model: Model, options: Options, draft: Path) -> Result:
            return self._build(job, source_files(model, options), options, draft)

        return deliver(job.model, dataclasses.replace(job.options, cache=False), build, keep, accept)

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _build(self, job: Job, sources: Mapping[str, list[Path]], options: Options, draft: Path) -> Result:
        targets = named_paths(options, WRITTEN) | {"output": draft}
        places = {name: f"made/{name}/{path.name}" for name, path in targets.items()}
        source_mb = sum(file.stat().st_size for files in sources.values() for file in files) / 1e6
        with self._budget.holding(3 * source_mb):  # for the files, and for the copies that sending them makes
            files: Files = {}
            for name, path in ({"model": job.model} | named_paths(options, READ)).items():
                places[name] = _pack(name, path, sources[name], files)
            values = option_values(options) | dict.fromkeys(places) | {"cache": job.options.cache}
            task = _Task(__version__, values, places, files, job.timeout_seconds)
            result, made = self._await(self._client.submit(task.run, pure=False))
        for name, content in made.items():
            _, field, file = name.split("/")
            if field != "report":  # we write our own, with the output's name here
                targets[field].with_name(file).write_bytes(content)
        return result

    def _await(self, future: Any) -> tuple[Result, Files]:
        """Dask runs the task again if its worker dies, and would wait for ever if there were no other."""
        from distributed import KilledWorker

        last_worker_seen = time.monotonic()
        while not self._closed.is_set():
            try:
                return future.result(timeout=2)
            except KilledWorker:
                raise SdkError("each worker that ran the job died") from None
            except TimeoutError:
                if self._client.nthreads():
                    last_worker_seen = time.monotonic()
                elif time.monotonic() - last_worker_seen > WORKER_SECONDS:
                    raise SdkError(f"the cluster has had no worker for {WORKER_SECONDS} s") from None
        raise QnnconvError("the batch was stopped")


def _pack(name: str, path: Path, group: Sequence[Path], files: Files) -> str:
    """Add what `path` leads to, laid out as it is here, and return where `path` will be."""
    if not path.exists():
        raise QnnconvError(f"{path} does not exist")
    root = os.path.commonpath([os.path.normpath(each.absolute().parent) for each in (path, *group)])
    places = {each: f"given/{name}/{Path(os.path.relpath(each, root)).as_posix()}" for each in (path, *group)}
    files |= {places[file]: file.read_bytes() for file in group}
    if name in SAMPLES and is_input_list(path):  # whose paths may be absolute
        lines = [" ".join(_entry(*each, path.parent) for each in sample) for sample in read_input_list(path)]
        files[places[path]] = "\n".join(lines).encode()
    return places[path]


def _entry(name: str, file: Path, home: Path) -> str:
    place = Path(os.path.relpath(file, home)).as_posix()
    return f"{name}:={place}" if name else f'"{place}"' if " " in place else place


@dataclasses.dataclass
class _Task:
    version: str
    values: dict[str, Any]
    places: dict[str, str]  # of the model, and of each file that an option names
    files: Files = dataclasses.field(repr=False)
    timeout: float | None

    def run(self) -> tuple[Result, Files]:
        """On a worker."""
        if self.version != __version__:
            raise UsageError(f"the worker has qnnconv {__version__}, but the client has {self.version}")
        with scratch_folder() as folder:
            for name, content in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            values: dict[str, Any] = self.values | {name: folder / place for name, place in self.places.items()}
            job = Job("", values.pop("model"), Options(**values), timeout_seconds=self.timeout)
            result = LocalRunner(Budget(0)).deliver(job, (), lambda result: None)
            made = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.glob("made/*/*")}
        return result, made
