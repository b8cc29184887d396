"""Tests of single nodes. A binary costs far more than a node, so they share one where that changes none of them."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from qnnconv.frontend.reader import read_model
from qnnconv.frontend.translate import translate
from qnnconv.graph.interpret import interpret
from qnnconv.options import Options
from qnnconv.sdk.level import level_for
from support import FLOOR, as_arrays, assert_close, cpu_term_sizes, cpu_values, final_graph, htp_values, make_model


class Fixed(NamedTuple):
    """An input that is an initializer."""

    value: Any


class Node:
    def __init__(self, op, *inputs, outputs=1, **attributes):
        """`inputs` are arrays, Fixed or None. `outputs` is a count, or a flag for each."""
        self.domain, _, self.op = op.rpartition(".")
        self.inputs, self.attributes = inputs, attributes
        self.outputs = [True] * outputs if isinstance(outputs, int) else outputs

    def __repr__(self):
        shapes = [np.shape(x.value if isinstance(x, Fixed) else x) for x in self.inputs]
        return f"{self.op}{shapes} {self.attributes}"


def model_of(nodes, opset=21):
    """The model and its feeds."""
    feeds, constants, protos = {}, {}, []
    for index, node in enumerate(nodes):
        names = ["" if x is None else f"x{index}_{at}" for at, x in enumerate(node.inputs)]
        feeds |= {name: x for name, x in zip(names, node.inputs) if name and not isinstance(x, Fixed)}
        constants |= {name: x.value for name, x in zip(names, node.inputs) if isinstance(x, Fixed)}
        outputs = [f"y{index}_{at} of {node}" if wanted else "" for at, wanted in enumerate(node.outputs)]
        protos.append(helper.make_node(node.op, names, outputs, f"n{index}", domain=node.domain, **node.attributes))
    model = make_model("", feeds, "", opset)
    model.graph.node.extend(protos)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in as_arrays(constants).items())
    model.graph.output.extend(helper.make_empty_tensor_value_info(y) for node in protos for y in node.output if y)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, as_arrays(feeds)


def conversion_of(nodes, opset):
    """The SDK's optimisation level, and a count of the rewrites that were made and of the ops that the SDK gets."""
    graph = final_graph(model_of(nodes, opset)[0])
    ops = Counter((x.op, x.shape, x.dtype) for x in graph.order() if x.inputs)
    return level_for(graph), graph.rewrites + ops


def convert_alike(nodes, opset=21):
    """Whether each node is converted among the others as it is alone.

    Some choices are made for a whole graph, such as the level and whether to rescale, so one node can cure another.
    """
    level, together = conversion_of(nodes, opset)
    levels, alone = zip(*(conversion_of([node], opset) for node in nodes))
    return set(levels) == {level} and sum(alone, Counter()) == together


def check_nodes(*nodes, opset=21, reference=None, exactness=1e-3, floor=FLOOR):
    """The translation is exact in numpy, and the binary is close on the emulator.

    `reference` holds equivalent nodes, for ops that the CPU has no kernel for.
    """
    reference = reference or nodes
    if len(nodes) > 1 and not convert_alike(nodes, opset):
        for node, equivalent in zip(nodes, reference, strict=True):
            check_nodes(node, opset=opset, reference=[equivalent], exactness=exactness, floor=floor)
        return
    model, feeds = model_of(nodes, opset)
    on_cpu = model_of(reference, opset)
    expected, terms = cpu_values(*on_cpu), cpu_term_sizes(*on_cpu)
    assert_close(interpret(translate(read_model(model), Options()), feeds), expected, exactness, terms, floor)
    assert_close(htp_values(model, feeds), expected, terms=terms, floor=floor)
