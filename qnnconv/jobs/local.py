"""Building each job in a process of its own, so that a crash takes no other job with it."""

import dataclasses
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from qnnconv.errors import QnnconvError, SdkError, how_it_ended
from qnnconv.files.staging import scratch_folder
from qnnconv.jobs.manifest import Job
from qnnconv.jobs.memory import Budget, usable_cores
from qnnconv.options import Options
from qnnconv.outputs.cache.key import has_plug_ins
from qnnconv.outputs.delivery import deliver
from qnnconv.outputs.result import Result
from qnnconv.sdk.children import own_environment, start_child


def option_values(options: Options) -> dict[str, Any]:
    """The options that can be pickled for another process."""
    return {name: value for name, value in vars(options).items() if name != "progress"}


class LocalRunner:
    def __init__(self, budget: Budget) -> None:
        self.slots = usable_cores()  # how many jobs it takes at once
        self._budget = budget
        self._workers: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._closed = False

    def deliver(self, job: Job, keep: Collection[Path], accept: Callable[[Result], None]) -> Result:
        """A job that the cache has needs no process, unless finding that out runs a plug-in, which might crash."""
        worker_caches = job.options.cache and has_plug_ins()

        def build(_model: object, options: Options, draft: Path) -> Result:
            return self._build(job, dataclasses.replace(options, cache=worker_caches), draft)

        here = dataclasses.replace(job.options, cache=job.options.cache and not worker_caches)
        return deliver(job.model, here, build, keep, accept)

    def _build(self, job: Job, options: Options, draft: Path) -> Result:
        with self._budget.holding(job.memory_mb or 0), scratch_folder(draft.parent) as folder:
            (exchange := folder / "exchange").write_bytes(pickle.dumps((job.model, option_values(options), draft)))
            status = self._run([sys.executable, "-P", "-m", "qnnconv.jobs.worker", str(exchange)], job.timeout_seconds)
            if status:
                raise SdkError(f"the conversion crashed with {how_it_ended(status, ': set memory_mb')}")
            reply = pickle.loads(exchange.read_bytes())  # which our own worker wrote, in a private folder
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        """Stop the jobs that are running, and start no more."""
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.kill()

    def _run(self, command: list[str], timeout: float | None) -> int:
        with self._lock:
            if self._closed:
                raise QnnconvError("the batch was stopped")
            self._workers.add(worker := start_child(command, stdin=subprocess.PIPE, env=own_environment()))
        with worker:
            try:
                return worker.wait(timeout)
            except subprocess.TimeoutExpired:
                raise SdkError(f"the conversion took longer than timeout_seconds = {timeout:g}") from None
            finally:
                worker.kill()
                with self._lock:
                    self._workers.remove(worker)
