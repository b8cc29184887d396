"""From a model to a graph that the SDK can compile."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from qnnconv.chips import find_soc
from qnnconv.errors import Obstacle, QnnconvError, UnsupportedModel
from qnnconv.frontend.diagnosis import diagnosed
from qnnconv.frontend.reader import Model
from qnnconv.frontend.translate import PartlyTranslated, translate
from qnnconv.graph import Array, Graph
from qnnconv.lower import lower
from qnnconv.lower.exact import keep_whole_numbers
from qnnconv.options import Options
from qnnconv.passes import optimise, simplify
from qnnconv.passes.speed.choices import Choices
from qnnconv.passes.speed.edges import change_edges
from qnnconv.passes.speed.fusion import unfuse_where_cheap

if TYPE_CHECKING:
    from qnnconv.quantize.quantizer import Quantizer


@diagnosed
def prepare(
    model: Model,
    options: Options,
    quantizer: "Quantizer | None" = None,
    before_lowering: Callable[[Graph], None] = lambda graph: None,
) -> Graph:
    """Every stage in turn. A conversion runs the same ones, but mends while the SDK already compiles."""
    quantizer = quantizer or quantizer_for(model, options)
    graph = simplified(quantizer.model if quantizer else model, options)
    mend(graph, options)
    finish(graph, options, saved_choices(options), quantizer, before_lowering)
    return graph


def simplified(model: Model, options: Options) -> Graph:
    options.progress("Translating")
    try:
        graph = translate(model, options)
    except PartlyTranslated as error:
        raise UnsupportedModel([*error.obstacles, *_later_obstacles(error.rest, options)]) from None
    simplify_for(graph, options)
    return graph


def simplify_for(graph: Graph, options: Options) -> None:
    keep_whole_numbers(graph)
    simplify(graph)
    if _stays_float(graph, options):
        unfuse_where_cheap(graph)


def mend(graph: Graph, options: Options) -> bool:
    """Cure what fp16 and the HTP's coarse activations would spoil, or refuse. Returns whether the graph changed."""
    from qnnconv.accuracy.coarseness import refine_activations
    from qnnconv.accuracy.overflow import find_overflow, repair

    outputs: list[Array] = []
    if findings := find_overflow(graph, options, outputs):
        repair(graph, findings)
    refined = _stays_float(graph, options) and refine_activations(graph, options, outputs)
    return refined or findings is not None


def speed_up(graph: Graph, options: Options, choices: Choices) -> None:
    optimise(graph, choices, integer=not _stays_float(graph, options))


def finish(
    graph: Graph,
    options: Options,
    choices: Choices,
    quantizer: "Quantizer | None" = None,
    before_lowering: Callable[[Graph], None] = lambda graph: None,
) -> None:
    speed_up(graph, options, choices)
    if quantizer:
        quantizer.quantize(graph)
    before_lowering(graph)
    change_edges(graph, options)
    lower(graph, find_soc(options.soc))


def quantizer_for(model: Model, options: Options) -> "Quantizer | None":
    if not options.quantizes:
        return None
    from qnnconv.quantize.quantizer import Quantizer

    return Quantizer(model, options)


def saved_choices(options: Options) -> Choices:
    if options.tuning is None:
        return Choices()
    from qnnconv.tuning import read_tuning

    return read_tuning(options.tuning)


def _later_obstacles(rest: Graph, options: Options) -> list[Obstacle]:
    """Those of the nodes that could be translated, so that users learn of all at once."""
    try:
        keep_whole_numbers(rest)
        simplify(rest)
        optimise(rest, Choices())
        lower(rest, find_soc(options.soc))
    except QnnconvError as error:
        return error.obstacles if isinstance(error, UnsupportedModel) else []
    return []


def _stays_float(graph: Graph, options: Options) -> bool:
    activations_quantized = options.precision not in ("fp16", "w8f16")
    return not activations_quantized and not any(tensor.op == "Snap" for tensor in graph.order())
