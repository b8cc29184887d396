"""Many single nodes in one model, since a binary costs far more than a node."""

from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from qnnconv.frontend.reader import read_model
from qnnconv.frontend.translate import translate
from qnnconv.graph.interpret import interpret
from qnnconv.options import Options
from support import as_arrays, assert_close, cpu_values, htp_values, make_model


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


def check_nodes(*nodes, opset=21, reference=None, exactness=1e-3):
    """The translation is exact in numpy, and the binary is close on the emulator.

    `reference` holds equivalent nodes, for ops that the CPU has no kernel for.
    """
    model, feeds = model_of(nodes, opset)
    expected = cpu_values(*model_of(reference or nodes, opset))
    assert_close(interpret(translate(read_model(model), Options()), feeds), expected, exactness)
    assert_close(htp_values(model, feeds), expected)
