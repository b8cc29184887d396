"""A time for a chip that has no estimator: the same graphs, compiled again for the nearest chip that has one."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from qnnconv.graph import Graph
from qnnconv.sdk.chips import Soc, estimator_for
from qnnconv.sdk.compiler import Estimate, compile_graphs
from qnnconv.sdk.toolchain import Toolchain

NO_ESTIMATE = "there is no estimated time"  # how the note of a failure begins
SILENT_SECONDS = 1  # a longer wait is reported as a step

Estimates = dict[str, Estimate | None]  # by graph


@contextlib.contextmanager
def estimating_nearest(
    graphs: Sequence[Graph], soc: Soc, level: int | None, toolchain: Toolchain
) -> Iterator[Callable[[], Estimates]]:
    """Compiles while the block runs, and stops when it ends. The function waits, and only notes a failure."""
    nearest, found = estimator_for(soc), Estimates()
    copies = [graph.copy()[0] for graph in graphs]  # compiling counts rewrites in the graph that it is given
    with Toolchain(toolchain.sdk) as own:

        def compile_() -> None:
            with contextlib.suppress(Exception):  # the binary is sound whatever happens here
                found.update(compile_graphs(copies, nearest, level, own, None).estimates)

        def wait() -> Estimates:
            thread.join(SILENT_SECONDS)
            if thread.is_alive():
                with toolchain.step(f"Estimating on {nearest.name}"):
                    thread.join()
            for graph in graphs:
                if not found.get(graph.name):
                    graph.notes.append(f"{NO_ESTIMATE}: {soc.name} has no estimator, and {nearest.name}'s gave none")
            return found

        (thread := threading.Thread(target=compile_, daemon=True)).start()
        yield wait
