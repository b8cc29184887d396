"""Race qnnconv against the peer: estimated cycles and SNR, and the time and memory of converting.

    python models/recipes.py CASES
    python benchmarks/race.py CASES [NAME...] [--repeat N] [--chart docs/reference/performance.svg]

The peer gets the optimisation level that gives it the fewest cycles; its SNR is that of its default level. Both
are kept in each case's folder. Time and memory are the best of N turns, so use an idle machine.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime

import numpy as np
import psutil

HERE = Path(__file__).parent
MEASURES = ("Estimated cycles", "Seconds", "Peak MB")


class Side(NamedTuple):
    cycles: int
    seconds: float
    megabytes: int
    uncosted_ops: int
    snr_db: float


class Row(NamedTuple):
    name: str
    peer: Side
    ours: Side
    floor_cycles: int
    sdk_seconds: float
    sdk_megabytes: int


class Cost(NamedTuple):
    seconds: float
    megabytes: int  # of all the processes together
    child_seconds: float  # the processor time of the busiest child, which for us is the SDK
    child_megabytes: int


def cost_of(command: list[Any]) -> Cost:
    start, total, child_seconds, child_bytes = time.perf_counter(), 0, 0.0, 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            children = process.children(recursive=True)
            sizes = [each.memory_info().rss for each in children]
            total, child_bytes = max(total, process.memory_info().rss + sum(sizes)), max([child_bytes, *sizes])
            child_seconds = max([child_seconds, *(sum(each.cpu_times()[:2]) for each in children)])
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - start, total >> 20, child_seconds, child_bytes >> 20)


def best_of(repeat: int, command: list[Any], stale: Path | None = None) -> Cost:
    costs = []
    for _ in range(repeat):
        for file in stale.iterdir() if stale else ():  # the peer overwrites no binary, and appends to its profile
            file.unlink()
        costs.append(cost_of(command))
    return Cost(*map(min, zip(*costs)))


def with_fixed_shapes(case: Path, target: Path) -> Path:
    """The peer takes no open dimensions."""
    import onnx
    from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

    model = onnx.load(case / "model.onnx")
    if all(dim.dim_value > 0 for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        return case / "model.onnx"
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_value <= 0:
                dim.Clear()
    for name, array in np.load(case / "inputs.npz").items():
        make_input_shape_fixed(model.graph, name, array.shape)
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    onnx.save(model, target)
    return target


def peer_estimate(folder: Path) -> tuple[int, int]:
    import peer

    return peer.estimate(folder)


def least_snr(case: Path, converted: Path) -> float:
    """Of our binary or of the peer's model, on the case's inputs, which neither converter has seen."""
    import onnxruntime as ort
    import peer

    import qnnconv
    from qnnconv.samples.snr import snr_db

    feeds = dict(np.load(case / "inputs.npz"))
    expected = ort.InferenceSession(case / "model.onnx", providers=["CPUExecutionProvider"]).run(None, feeds)
    ours = converted.suffix == ".bin"
    got = qnnconv.run(converted, feeds).values() if ours else peer.session(converted, {}, {}).run(None, feeds)
    return min(map(snr_db, expected, got))


def in_own_process(function: Any, *arguments: Any) -> Any:
    """In a process of its own, so that what it loads is not counted in later conversions' memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_peer(case: Path, scratch: Path, repeat: int) -> Side:
    model, kept = in_own_process(with_fixed_shapes, case, scratch / "fixed.onnx"), case / "peer.json"

    def convert(level: int, turns: int) -> tuple[Cost, Path]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        return best_of(turns, [sys.executable, HERE / "peer.py", model, folder, str(level)], folder), folder

    if not kept.exists():
        found = []
        for level in (1, 2, 3):
            with contextlib.suppress(subprocess.CalledProcessError):
                found.append((*in_own_process(peer_estimate, convert(level, 1)[1]), level))
        snr = in_own_process(least_snr, case, convert(0, 1)[1] / "peer_ctx.onnx")
        kept.write_text(json.dumps({"level": min(found)[2], "snr_db": snr}))
    best = json.loads(kept.read_text())
    cost, folder = convert(best["level"], repeat)
    cycles, uncosted = in_own_process(peer_estimate, folder)
    return Side(cycles, cost.seconds, cost.megabytes, uncosted, best["snr_db"])


def race(case: Path, repeat: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        scratch, inputs = Path(folder), np.load(case / "inputs.npz")
        shapes = [f"--input-shape={name}={','.join(map(str, x.shape))}" for name, x in inputs.items() if x.ndim]
        files = [case / "model.onnx", "-o", scratch / "model.bin", "--report", scratch / "report.json"]
        command = [sys.executable, "-m", "qnnconv", *files, "--soc", "SA8255", "--no-cache", "--no-verify", *shapes]
        cost, report = best_of(repeat, command), json.loads((scratch / "report.json").read_text())
        snr = in_own_process(least_snr, case, scratch / "model.bin")
        ours = Side(report["estimate"]["cycles"], cost.seconds, cost.megabytes, report["estimate"]["uncosted_ops"], snr)
        return Row(case.name, run_peer(case, scratch, repeat), ours, report["floor_cycles"], *cost[2:])


def ratios(row: Row) -> list[float]:
    return [theirs / mine for theirs, mine in zip(row.peer[:3], row.ours[:3])]


def line(row: Row) -> str:
    (peer, ours), gains = row[1:3], ratios(row)
    cells = [
        row.name,
        f"{peer.cycles / 1e6:.2f} / {ours.cycles / 1e6:.2f} = **{gains[0]:.2f}×**",
        f"{row.floor_cycles / 1e6:.2f}",
        f"{peer.uncosted_ops} / {ours.uncosted_ops}",
        f"{peer.snr_db} / {ours.snr_db}",
        f"{peer.seconds:.1f} / {ours.seconds:.1f} ({row.sdk_seconds:.1f})",
        f"{peer.megabytes} / {ours.megabytes} ({row.sdk_megabytes})",
    ]
    return f"| {' | '.join(cells)} |"


def draw(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "race"}
    figure, axes = plt.subplots(1, 3, figsize=(10, 1 + 0.3 * len(rows)), sharey=True, layout="constrained")
    for axis, title, column in zip(axes, MEASURES, zip(*map(ratios, rows))):
        axis.bar_label(axis.barh([row.name for row in rows], column, color="#3b6ea5"), fmt="%.1f×", padding=2)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.axvline(2, color="grey", linewidth=0.8, linestyle=":")
        axis.set(title=f"{title}: {statistics.geometric_mean(column):.2f}×", xlabel="the peer's / ours")
        axis.margins(x=0.2)
    axes[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_intermixed_args()
    cases = [args.cases / name for name in args.names] or sorted(x.parent for x in args.cases.glob("*/inputs.npz"))
    print("| Model | Million cycles | Floor | Uncosted ops | SNR, dB | Seconds (SDK) | Peak MB (SDK) |")
    print("|---" * 7 + "|")
    rows = []
    for case in cases:
        rows.append(race(case, args.repeat))
        print(line(rows[-1]), flush=True)
    cycles, seconds, memory = (f"**{statistics.geometric_mean(column):.2f}×**" for column in zip(*map(ratios, rows)))
    print(f"| Geometric mean | {cycles} | | | | {seconds} | {memory} |")
    gains = [ratios(row)[0] for row in rows]
    print(f"| Median, worst | **{statistics.median(gains):.2f}×**, **{min(gains):.2f}×** | | | | | |")
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
