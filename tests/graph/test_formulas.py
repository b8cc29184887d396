import numpy as np
import pytest

from qnnconv.graph import Graph
from qnnconv.graph.formulas import find_formula, run_step
from qnnconv.graph.types import FLOAT32, INT32

POINTS = np.array([-2, 0.5, 3], np.float32)


@pytest.fixture
def x():
    return Graph().add_input("x", (2, 3), FLOAT32)


def any_step(step):
    return True


def test_formula_that_reads_its_argument_twice(x):
    formula = find_formula(x * (x * 2 + 1).apply("Tanh"), any_step)
    assert formula.argument is x
    assert sorted(step.op for step in formula.steps) == ["Add", "Mul", "Mul", "Tanh"]
    np.testing.assert_array_equal(formula.at(POINTS), POINTS * np.tanh(POINTS * 2 + 1))


def test_steps_keep_their_types(x):
    assert find_formula((x * 1.5).cast(INT32) / 2, any_step).at(POINTS).tolist() == [-1, 0, 2]


def test_search_stops_at_an_op_that_is_refused_or_not_elementwise(x):
    for argument in (x.apply("Exp"), x.apply("Softmax")):
        formula = find_formula(argument + 1, lambda step: step.op != "Exp")
        assert formula.argument is argument
        assert formula.at(POINTS).tolist() == [-1, 1.5, 4]


def test_steps_can_be_run_in_another_way(x):
    def without_floor(step, inputs):
        return inputs[0] if step.op == "Floor" else run_step(step, inputs)

    assert find_formula(x.apply("Floor") * 2, any_step).at(POINTS, without_floor).tolist() == [-4, 1, 6]


def test_what_is_no_formula_of_one_tensor(x):
    assert find_formula(x + x.apply("Softmax"), any_step) is None
    assert find_formula(x * np.array([1, 2, 3]), any_step) is None
    assert find_formula(x + np.ones((4, 2, 3)), any_step) is None


def test_limit_on_steps(x):
    y = (x + 1) * 2 - 3
    assert len(find_formula(y, any_step, max_steps=3).steps) == 3
    assert find_formula(y, any_step, max_steps=2) is None
