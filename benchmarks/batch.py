"""Time a manifest of 12 jobs on one core, on two cores, and from the cache. Needs Linux and an idle machine.

python benchmarks/batch.py [MODEL.onnx ...]     (models with fixed input shapes; default: the sample)
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS, TURNS = 12, 3
SOCS = (
    "SA8255", "SM8550", "SM8650", "SM8750", "QCS9100", "SC8380XP",
    "SM8450", "SM8475", "QCS8275", "SA7255", "SXR2230P", "SXR2330P",
)  # fmt: skip


def manifest(models: list[Path]) -> str:
    """Each job differs from the others in its model or its chip, so none can use another's cache entry."""
    pairs = itertools.islice(itertools.product(SOCS, models), JOBS)
    return "".join(
        f'[[job]]\nname = "job{number}"\nmodel = {json.dumps(str(model.absolute()))}\nsoc = "{soc}"\n'
        for number, (soc, model) in enumerate(pairs)
    )


def seconds(folder: Path, cores: int, cache: str) -> float:
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "qnnconv", "batch", folder / "jobs.toml", "-o", folder / "out"],
        env=os.environ | {"QNNCONV_CACHE_DIR": str(folder / cache)},
        preexec_fn=lambda: os.sched_setaffinity(0, chosen),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start


def turn(text: str) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "jobs.toml").write_text(text, encoding="utf-8")
        return seconds(Path(name), 1, "first"), seconds(Path(name), 2, "second"), seconds(Path(name), 2, "second")


def main() -> None:
    text = manifest([*map(Path, sys.argv[1:])] or [Path(__file__).parents[1] / "models/digits.onnx"])
    one, two, cached = map(statistics.median, zip(*(turn(text) for _ in range(TURNS))))
    print(f"{text.count('[[job]]')} jobs, median of {TURNS} turns")
    print(f"One core        {one:6.2f} s")
    print(f"Two cores       {two:6.2f} s, {one / two:.2f} times as fast")
    print(f"From the cache  {cached:6.2f} s, {two / cached:.1f} times as fast as two cores")


if __name__ == "__main__":
    main()
