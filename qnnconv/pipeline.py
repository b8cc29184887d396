"""From a model to a graph that the SDK can compile."""

from typing import TYPE_CHECKING

from qnnconv.chips import find_soc
from qnnconv.frontend.reader import Model
from qnnconv.frontend.translate import translate
from qnnconv.graph import Graph
from qnnconv.lower import lower
from qnnconv.lower.exact import keep_whole_numbers
from qnnconv.options import Options
from qnnconv.passes import optimise, simplify

if TYPE_CHECKING:
    from qnnconv.quantize.quantizer import Quantizer


def quantizer_for(model: Model, options: Options) -> "Quantizer | None":
    if not options.quantizes:
        return None
    from qnnconv.quantize.quantizer import Quantizer

    return Quantizer(model, options)


def prepare(model: Model, options: Options, quantizer: "Quantizer | None" = None) -> Graph:
    quantizer = quantizer or quantizer_for(model, options)
    options.progress("Translating")
    graph = translate(quantizer.model if quantizer else model, options)
    options.progress("Optimising")
    keep_whole_numbers(graph)
    simplify(graph)
    optimise(graph)
    if quantizer:
        quantizer.quantize(graph)
    lower(graph, find_soc(options.soc))
    return graph
