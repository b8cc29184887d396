"""Compiling the HTP's parts. A node that fails only now moves to the CPU, and the model is split again."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

from qnnconv.compiling import compile_model
from qnnconv.errors import Obstacle, QnnconvError, UnsupportedModel, UsageError
from qnnconv.options import Options
from qnnconv.partition.feeds import Feeds
from qnnconv.partition.plan import Part, Plan, blamed_nodes, make_plan
from qnnconv.partition.submodels import Crossing, submodel
from qnnconv.partition.survey import Survey
from qnnconv.pipeline import prepare
from qnnconv.result import Result
from qnnconv.sdk.process import SdkProcess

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


def compile_parts(survey: Survey, feeds: Feeds, options: Options, process: SdkProcess, like: Path) -> Split:
    """Each binary is named `like` that path, in a new folder beside it."""
    on_cpu, obstacles, done = set(survey.on_cpu), list(survey.obstacles), dict[Part, CompiledPart]()
    unused = [process]
    while True:
        plan = make_plan(survey, on_cpu)
        _require_allowed(plan, survey, options, obstacles)
        blamed, refused = set[int](), list[Obstacle]()
        for part in plan.parts:
            if part in done:
                continue
            model, inputs, outputs = submodel(survey, part)
            binary = Path(tempfile.mkdtemp(dir=like.parent), like.name).with_suffix(".bin")
            sdk = unused.pop() if unused else SdkProcess(process.sdk, options.verbose)
            try:
                with contextlib.closing(sdk):
                    result = compile_model(model, feeds.options_for(inputs), sdk, binary)
            except UnsupportedModel as error:
                refused += error.obstacles
                blamed |= blamed_nodes(survey, part, error.obstacles)
            else:
                done[part] = CompiledPart(binary, inputs, outputs, result)
        if not refused:
            return Split([done[part] for part in plan.parts], plan.cpu_nodes, obstacles)
        if not (options.cpu_fallback and blamed):
            raise UnsupportedModel(refused)
        on_cpu |= blamed
        obstacles += refused


def _require_allowed(plan: Plan, survey: Survey, options: Options, obstacles: list[Obstacle]) -> None:
    if plan.cpu_nodes and not (options.cpu_fallback or options.cpu_nodes):
        prepare(survey.source, options)  # raises, with all the obstacles to a plain binary
    if obstacles and not options.cpu_fallback:
        raise UnsupportedModel(obstacles)
    if not plan.parts:
        reasons = "".join(f"\n  {obstacle._replace(cure='')}" for obstacle in obstacles[:20])
        raise QnnconvError(f"no work is left for the HTP, so run the model as it is on the CPU{reasons}")
    if len(plan.parts) > 1 and (single := [name for name in _FOR_ONE_BINARY if getattr(options, name)]):
        option = single[0].replace("_", "-")
        raise UsageError(f"--{option} describes one binary, and the model is split into {len(plan.parts)}")
