"""From a model to a graph that the SDK can compile."""

from qnnconv.chips import find_soc
from qnnconv.frontend.reader import Model
from qnnconv.frontend.translate import translate
from qnnconv.graph import Graph
from qnnconv.lower import lower
from qnnconv.options import Options
from qnnconv.passes import optimise, simplify


def prepare(model: Model, options: Options) -> Graph:
    options.progress("Translating")
    graph = translate(model, options)
    options.progress("Optimising")
    simplify(graph)
    optimise(graph)
    lower(graph, find_soc(options.soc))
    return graph
