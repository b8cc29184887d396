"""Sweep common ops over sizes, strides, dilations, groups and batches, and list those furthest above their floor.

usage: cliffs.py [PATTERN] [--rows N]

Each op runs between two 1×1 convolutions, and its cycles are what it adds to those. Its floor is the larger of its
multiply-adds at the chip's peak and one vector pass over its input and its result. Cycles are estimates for SA8255.
"""

import argparse
import fnmatch
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qnnconv import pipeline
from qnnconv.frontend.reader import read_model
from qnnconv.graph.cost import floor_cycles
from qnnconv.options import Options
from qnnconv.passes.optimize.tiles import TILE_SIZE, VECTOR_CYCLES
from qnnconv.passes.plan import Plan
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.estimator import Estimator
from qnnconv.sdk.toolchain import Toolchain

SOC = find_soc("SA8255")
SHAPES = ((1, 64, 56, 56), (1, 256, 30, 30), (1, 16, 128, 128), (4, 96, 28, 28), (32, 64, 8, 8))
PORT_CHANNELS = 32


class Case(NamedTuple):
    name: str
    op: str
    constants: tuple[Any, ...] = ()  # the op's further inputs; a tuple is the shape of random weights
    attributes: Mapping[str, Any] = {}


def cases(channels: int, height: int, width: int) -> Iterator[Case]:
    windows = [(k, s, 1) for k, s in itertools.product((1, 3, 5, 7), (1, 2, 4))] + [(3, 1, d) for d in (2, 4, 12, 36)]
    for (k, s, d), groups in itertools.product(windows, (1, 4, channels)):
        geometry = {"strides": [s, s], "dilations": [d, d], "pads": [k // 2 * d] * 4, "group": groups}
        yield Case(f"Conv k{k} s{s} d{d} g{groups}", "Conv", ((channels, channels // groups, k, k),), geometry)
    for k, s in ((2, 2), (3, 2), (4, 2), (4, 4)):
        geometry = {"strides": [s, s], "pads": [(k - s) // 2] * 4}
        yield Case(f"ConvTranspose k{k} s{s}", "ConvTranspose", ((channels, channels, k, k),), geometry)
    pools = [(k, s) for k in (2, 3, 4, 5, 7, 8, 10, 14, 19, 28) for s in sorted({1, 2, k // 2, k}) if k <= height]
    for op, (k, s) in itertools.product(("MaxPool", "AveragePool"), pools):
        geometry = {"kernel_shape": [k, k], "strides": [s, s], "pads": [k // 2 if s < 3 else 0] * 4}
        yield Case(f"{op} k{k} s{s}", op, (), geometry)
    for mode, scale in itertools.product(("nearest", "linear"), (0.5, 1.5, 2, 4)):
        yield Case(f"Resize {mode} x{scale}", "Resize", (None, np.float32([1, 1, scale, scale])), {"mode": mode})
    for op, axes in itertools.product(("ReduceMean", "ReduceMax"), ([2, 3], [2], [3])):
        yield Case(f"{op} {axes}", op, (np.array(axes),))
    for axis in (1, 2, 3):
        yield Case(f"Softmax {axis}", "Softmax", (), {"axis": axis})
    for mode in ("constant", "reflect", "edge"):
        yield Case(f"Pad {mode}", "Pad", (np.array([0, 0, 1, 1] * 2),), {"mode": mode})
    yield Case("Slice s2", "Slice", tuple(map(np.array, ([0, 1], [height, width], [2, 3], [2, 2]))))
    yield Case("InstanceNormalization", "InstanceNormalization", ((channels,), (channels,)))
    yield Case("GroupNormalization", "GroupNormalization", ((channels,), (channels,)), {"num_groups": 8})
    for op in ("Elu", "Gelu", "HardSigmoid", "LeakyRelu", "Mish", "Sigmoid", "Softplus", "Tanh"):
        yield Case(op, op)


def model_of(case: Case, shape: tuple[int, ...]) -> onnx.ModelProto:
    rng, channels = np.random.default_rng(0), shape[1]
    values = [(channels, PORT_CHANNELS, 1, 1), (PORT_CHANNELS, channels, 1, 1), *case.constants]
    arrays = [
        rng.standard_normal(v, np.float32) / np.float32(np.sqrt(np.prod(v[1:]))) if isinstance(v, tuple) else v
        for v in values
    ]
    names = ["" if array is None else f"c{at}" for at, array in enumerate(arrays)]
    nodes = [
        helper.make_node("Conv", ["x", "c0"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node(case.op, ["b", *names[2:]], ["c"], **case.attributes),
        helper.make_node("Clip", ["c", "low"], ["d"]),
        helper.make_node("Conv", ["d", "c1"], ["e"]),
        helper.make_node("GlobalMaxPool", ["e"], ["y"]),
    ]
    weights = [numpy_helper.from_array(a, name) for a, name in zip([*arrays, np.float32(-1)], [*names, "low"]) if name]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (shape[0], PORT_CHANNELS, *shape[2:]))
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    return helper.make_model(
        helper.make_graph(nodes, "case", [x], [y], weights), opset_imports=[helper.make_opsetid("", 21)]
    )


def measure(case: Case, shape: tuple[int, ...], estimator: Estimator, folder: Path) -> tuple[int, int, int]:
    """The cycles, the floor, and how many values the op reads and writes."""
    onnx.save(model_of(case, shape), path := folder / "case.onnx")
    graph, samples = pipeline.load(read_model(path), Options())
    values = graph.named["b"].size + graph.named["c"].size
    pipeline.run_stages(graph, Plan(SOC), samples)
    return estimator.cycles(graph) or 0, floor_cycles(graph), values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*")
    parser.add_argument("--rows", type=int, default=30)
    args, rows = parser.parse_args(), []
    with Toolchain() as toolchain, Estimator(SOC, 3, toolchain) as estimator, tempfile.TemporaryDirectory() as folder:
        for shape in SHAPES:
            around, _, _ = measure(Case("", "Identity"), shape, estimator, Path(folder))
            for case in cases(*shape[1:]):
                if fnmatch.fnmatch(case.name, args.pattern):
                    cycles, floor, values = measure(case, shape, estimator, Path(folder))
                    floor = max(floor, VECTOR_CYCLES * values // TILE_SIZE)
                    rows.append(((cycles - around) / floor, cycles - around, case.name, shape))
    print(f"{len(rows)} cases; the median is {np.median([row[0] for row in rows]):.1f} times its floor")
    for ratio, cycles, name, shape in sorted(rows, reverse=True)[: args.rows]:
        print(f"{ratio:7.1f}x {cycles:12,}  {name} of {list(shape)}")


if __name__ == "__main__":
    main()
