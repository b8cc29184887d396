import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, check_on_htp, htp_values, make_model, normal, op_counts, rewritten

import qnnconv

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X = normal(5, 4, 3)
LENGTHS = np.int32([5, 2, 0, 3])


def layer(op, attributes="", sides=1, rest="b, lengths, h0", hidden=6):
    width = GATES[op] * hidden
    outputs = "y h c" if op == "LSTM" else "y h"
    nodes = f"{outputs.replace(' ', ', ')} = {op}<hidden_size={hidden}{attributes}>(x, w, r, {rest})"
    weights = {"w": normal(sides, width, 3, scale=0.5), "r": normal(sides, width, hidden, scale=0.4)}
    weights |= {"b": normal(sides, 2 * width, scale=0.3), "p": normal(sides, 3 * hidden, scale=0.5)}
    states = {"h0": normal(sides, 4, hidden, seed=1, scale=0.5), "c0": normal(sides, 4, hidden, seed=2)}
    return nodes, dict(x=X, lengths=LENGTHS, **states), outputs, weights


@pytest.mark.parametrize("op", GATES)
def test_both_directions_with_run_time_lengths(op):
    nodes, inputs, outputs, weights = layer(op, ', direction="bidirectional"', sides=2)
    check_on_htp(nodes, inputs, outputs, **weights)


@pytest.mark.parametrize(
    ("op", "attributes", "rest"),
    [
        ("LSTM", ', direction="reverse"', "b, lengths, h0, c0, p"),
        ("LSTM", ", clip=0.4", "b, , h0, c0"),
        ("LSTM", ", input_forget=1", "b, , h0, c0"),
        ("LSTM", ', activations=["leakyrelu", "Softsign", "Elu"], activation_alpha=[0.3, 0.7]', "b"),
        ("GRU", ", linear_before_reset=1", "b, lengths, h0"),
        ("GRU", ', clip=0.4, direction="reverse"', ", , h0"),
        ("GRU", ', activations=["HardSigmoid", "Softplus"], activation_alpha=[0.3], activation_beta=[0.4]', "b"),
        ("RNN", ', activations=["Relu"], clip=0.8', "b"),
        ("RNN", ', activations=["ScaledTanh"], activation_alpha=[0.7], activation_beta=[1.5]', "b"),
        ("RNN", ', activations=["Affine"], activation_alpha=[0.7], activation_beta=[0.1]', "b"),
        ("RNN", ', activations=["LeakyRelu"], activation_alpha=[0.2]', "b"),
        ("RNN", ', activations=["ThresholdedRelu"], activation_alpha=[0.2]', "b"),
    ],
)  # fmt: skip
def test_attributes(op, attributes, rest):
    nodes, inputs, outputs, weights = layer(op, attributes, rest=rest)
    rewritten([], nodes, inputs, outputs, **weights)


def test_batch_first_layout():
    nodes, _inputs, outputs, weights = layer("GRU", ", layout=1", rest="b")
    model = make_model(nodes, {"x": X}, outputs, **weights)
    expected = ReferenceEvaluator(model).run(None, {"x": X})
    assert_close(htp_values(model, {"x": X}), dict(zip("yh", expected)))


def test_inputs_of_all_steps_share_one_product_for_each_gate():
    nodes, inputs, outputs, weights = layer("LSTM", rest="b, , h0")
    assert op_counts(rewritten([], nodes, inputs, outputs, **weights))["Conv2d"] == GATES["LSTM"] * (1 + len(X))


def test_reverse_sequence():
    nodes = "y = ReverseSequence(x, lengths)  z = ReverseSequence<batch_axis=0, time_axis=1>(x, fixed)"
    check_on_htp(nodes, {"x": X, "lengths": np.int64([5, 2, 1, 3])}, "y z", fixed=[4, 1, 2, 3, 4])


def test_weights_given_at_run_time_are_not_tried_at_sizes_that_saturate_every_gate(tmp_path):
    shapes = {
        "x": (1, 2, 4),
        "w": (1, 12, 4),
        "r": (1, 12, 3),
        "b": (1, 24),
        "h": (1, 2, 3),
        "c": (1, 2, 3),
        "p": (1, 9),
    }
    inputs = {name: normal(*shape) for name, shape in shapes.items()}
    model = make_model("all, y = LSTM<hidden_size=3>(x, w, r, b, , h, c, p)", inputs)
    assert qnnconv.convert(model, tmp_path / "m.bin").input_ranges["w"].checked[1] < 4096
