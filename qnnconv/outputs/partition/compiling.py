"""Compiling the HTP's parts. A node that fails only now moves to the CPU, and the model is split again."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from qnnconv.errors import Obstacle, QnnconvError, UnsupportedModel, UsageError
from qnnconv.options import Options
from qnnconv.outputs.binary import find_obstacles, write_binary
from qnnconv.outputs.partition.feeds import Feeds
from qnnconv.outputs.partition.grouping import Grouping, Part, blamed_nodes, group_nodes
from qnnconv.outputs.partition.submodels import Crossing, submodel
from qnnconv.outputs.partition.support import SupportAnalysis
from qnnconv.outputs.result import Result
from qnnconv.sdk.toolchain import Toolchain

_FOR_ONE_BINARY = ("dump_graph", "encodings", "save_encodings", "tune", "tuning")


class CompiledPart(NamedTuple):
    binary: Path
    inputs: list[Crossing]
    outputs: list[Crossing]
    result: Result


class Split(NamedTuple):
    parts: list[CompiledPart]
    cpu_nodes: list[int]
    obstacles: list[Obstacle]  # why nodes are on the CPU, where that was not the user's choice


def compile_parts(support: SupportAnalysis, feeds: Feeds, options: Options, toolchain: Toolchain, like: Path) -> Split:
    """Each binary is named `like` that path, in a new folder beside it."""
    on_cpu = set(support.on_cpu)
    obstacles = list(support.obstacles)
    done = dict[Part, CompiledPart]()
    while True:
        grouping = group_nodes(support, on_cpu)
        _require_allowed(grouping, support, options, obstacles)
        blamed, refused = set[int](), list[Obstacle]()
        for part in grouping.parts:
            if part in done:
                continue
            model, inputs, outputs = submodel(support, part)
            binary = Path(tempfile.mkdtemp(dir=like.parent), like.name).with_suffix(".bin")
            try:
                result, _ = write_binary(model, feeds.options_for(inputs), toolchain, binary)
            except UnsupportedModel as error:
                refused += error.obstacles
                blamed |= blamed_nodes(support, part, error.obstacles)
            else:
                done[part] = CompiledPart(binary, inputs, outputs, result)
        if not refused:
            return Split([done[part] for part in grouping.parts], grouping.cpu_nodes, obstacles)
        if not (options.cpu_fallback and blamed):
            raise UnsupportedModel(refused)
        on_cpu |= blamed
        obstacles += refused


def _require_allowed(grouping: Grouping, support: SupportAnalysis, options: Options, obstacles: list[Obstacle]) -> None:
    if grouping.cpu_nodes and not (options.cpu_fallback or options.cpu_nodes):
        obstacles = find_obstacles(support.source, options) or obstacles  # all those to a plain binary
    if obstacles and not options.cpu_fallback:
        raise UnsupportedModel(obstacles)
    if not grouping.parts:
        reasons = "".join(f"\n  {obstacle._replace(cure='')}" for obstacle in obstacles[:20])
        raise QnnconvError(f"no work is left for the HTP, so run the model as it is on the CPU{reasons}")
    if len(grouping.parts) > 1 and (single := [name for name in _FOR_ONE_BINARY if getattr(options, name)]):
        option = single[0].replace("_", "-")
        raise UsageError(f"--{option} describes one binary, and the model is split into {len(grouping.parts)}")
