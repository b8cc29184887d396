"""The whole way from a model to a binary: `load` translates it to a graph, and `build` does the rest.

    model.onnx -> translate -> STAGES -> compile -> model.bin
                  frontend/    passes/   sdk/

Every command that makes a binary comes through `build`. What differs between them is the `Plan`.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from qnnconv.errors import Obstacle, QnnconvError, UnsupportedModel
from qnnconv.frontend.reader import Model
from qnnconv.frontend.translate import PartlyTranslated, translate
from qnnconv.graph import Graph
from qnnconv.graph.debugging import listing, verify_graph
from qnnconv.options import Options
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.errata import avoid_errata
from qnnconv.passes.fp16 import guess_fp16_safe, make_fp16_safe
from qnnconv.passes.legalize import legalize
from qnnconv.passes.optimize import optimize
from qnnconv.passes.plan import Plan
from qnnconv.passes.quantize import quantize
from qnnconv.passes.storage import assign_storage
from qnnconv.passes.storage.lost_constants import refuse_lost_constants
from qnnconv.samples.samples import Samples
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.compiler import Binary, compile_graphs, shares_weights
from qnnconv.sdk.emulator import emulator_binary_path
from qnnconv.sdk.toolchain import Toolchain

Stage = Callable[[Graph, Plan, Samples], None]

STAGES: tuple[Stage, ...] = (
    canonicalize,  # one spelling for norms, activations, masks and QDQ pairs
    make_fp16_safe,  # nothing overflows or loses its digits in fp16
    optimize,  # the fastest forms and layouts
    quantize,  # calibrate, and mark the tensors that become integers
    legalize,  # only the ops, types and ranks that the HTP has
    avoid_errata,  # none of the forms that the SDK miscompiles
    assign_storage,  # each tensor takes its type on the chip: integer codes, fp16 or int32
)


def load(model: Model, options: Options) -> tuple[Graph, Samples]:
    """The model as a graph, with the inputs to try it on. Raises UnsupportedModel with every obstacle at once."""
    options.progress("Translating")
    if options.encodings is not None:
        from qnnconv.passes.quantize.aimet import with_encodings

        model = with_encodings(model, options.encodings, options.calibration is not None)
    try:
        graph = translate(model, options)
    except PartlyTranslated as error:
        raise UnsupportedModel([*error.obstacles, *_later_obstacles(error.rest, options)]) from None
    samples = Samples(graph, options.inputs, options.calibration, input_ranges=options.input_ranges)
    samples.read_hints(graph)
    return graph, samples


def build(
    graphs: Sequence[Graph], plan: Plan, samples: Sequence[Samples], toolchain: Toolchain, path: Path | None
) -> Binary:
    """Take each graph through the stages, and compile them into one binary at `path`. With no path, only estimate."""

    def compile_(final: Sequence[Graph], meanwhile: Callable[[], None] = lambda: None) -> Binary:
        return compile_graphs(final, plan.soc, plan.choices.level, toolchain, path, meanwhile)

    if len(graphs) == 1 and not plan.precision_of(graphs[0]).weights and graphs[0].stages_done < 2:
        # Running the samples takes about as long as compiling, and seldom changes the graph. So the SDK starts
        # on the graph as it would be without that, and is stopped if the samples do change it.
        guess, confirm = _guess(graphs[0], plan, samples[0], toolchain)
        with contextlib.suppress(_WrongGuess):
            return compile_([guess], confirm)
    for graph, own in zip(graphs, samples):
        run_stages(graph, plan, own, toolchain)
        refuse_lost_constants(graph, plan, own)
    binary = compile_(graphs)
    if path and plan.emulator_binary and shares_weights(graphs, plan.soc):
        compile_graphs(graphs, plan.soc, plan.choices.level, toolchain, emulator_binary_path(path), share_weights=False)
    return binary


def run_stages(
    graph: Graph, plan: Plan, samples: Samples, toolchain: Toolchain | None = None, until: Stage = STAGES[-1]
) -> None:
    """Rewrite a graph in place, by the stages that it has not been through yet, up to and including `until`."""
    graph.disabled_rules = plan.disabled_rules
    for stage in STAGES[graph.stages_done : STAGES.index(until) + 1]:
        if toolchain and stage is quantize and plan.precision_of(graph).activations:
            toolchain.progress("Calibrating")
        stage(graph, plan, samples)
        graph.stages_done += 1
        if toolchain and toolchain.verbose > 1:
            print(f"--- graph {graph.name!r} after {stage.__name__}", *listing(graph), sep="\n", file=sys.stderr)
        if os.environ.get("QNNCONV_VERIFY_GRAPHS"):
            verify_graph(graph, stage.__name__)


class _WrongGuess(Exception):
    pass


def _guess(graph: Graph, plan: Plan, samples: Samples, toolchain: Toolchain | None) -> tuple[Graph, Callable[[], None]]:
    """The final graph if the samples show nothing unexpected in fp16, and a function that raises if they do."""
    run_stages(graph, plan, samples, toolchain, until=canonicalize)
    guess, _ = graph.copy()
    guess_fp16_safe(guess, plan, samples)
    guess.stages_done += 1
    assumed_rewrites, earlier_notes = guess.rewrites.copy(), len(guess.notes)
    run_stages(guess, plan, samples, toolchain)

    def confirm() -> None:
        run_stages(graph, plan, samples, toolchain, until=make_fp16_safe)
        if graph.rewrites != assumed_rewrites:
            raise _WrongGuess
        refuse_lost_constants(guess, plan, samples)
        guess.notes += graph.notes[earlier_notes:]

    return guess, confirm


def _later_obstacles(rest: Graph, options: Options) -> list[Obstacle]:
    """What the stages would refuse among the nodes that could be translated, so that users learn of all at once."""
    try:
        _guess(rest, Plan(find_soc(options.soc, options.sdk)), Samples(rest), None)
    except QnnconvError as error:
        return error.obstacles if isinstance(error, UnsupportedModel) else []
    return []
