"""Recurrent layers, unrolled. The inputs of all steps go through their weights in one product."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from op_builders.control_flow import stack, unstack
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]  # h, and for an LSTM c

# Each activation's alpha and beta, where it has them, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    "Relu": {}, "Tanh": {}, "Sigmoid": {}, "Softsign": {}, "Softplus": {},
    "LeakyRelu": {"alpha": 0.01}, "ThresholdedRelu": {"alpha": 1}, "Elu": {"alpha": 1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5}, "Affine": {"alpha": 1, "beta": 0},
    "ScaledTanh": {"alpha": 1, "beta": 1},
}  # fmt: skip
_NODES_PER_GATE = 4  # about what one step adds to the graph


class Cell(NamedTuple):
    """One direction of a layer."""

    r: Tensor  # [hidden, gates * hidden]
    r_bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]


class RecurrentBuilder(OpBuilder):
    ACTIVATIONS: ClassVar[list[str]]
    STATES: ClassVar = 1

    def step(self, cell: Cell, projected: Tensor, state: State) -> State:
        """`projected` is this step's input times its weights, plus the biases."""
        raise NotImplementedError

    def hoisted_bias(self, r_bias: Tensor) -> Tensor:
        """The part of the recurrent bias that can be added to the input's."""
        return r_bias

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else fn.clip(x, -self.clip, self.clip)

    def build(
        self,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        hidden_size: int | None = None,
        direction: str = "forward",
        layout: int = 0,
        clip: float | None = None,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        input_forget: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        self.clip, self.input_forget, self.linear_before_reset = clip, input_forget, linear_before_reset
        self.require(direction in ("forward", "reverse", "bidirectional"), f"direction {direction!r} is unknown")
        backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
        self.require(x.rank == w.rank == r.rank == 3 and w.shape[0] == len(backwards), "its inputs have wrong shapes")
        x = x.transpose((1, 0, 2)) if layout else x
        (steps, batch, _), (_, width, hidden) = x.shape, r.shape
        self.require(steps, "the sequence is empty")
        blank = fn.full(x, (batch, hidden), 0)
        starts = [
            [blank] * len(backwards) if given is None else unstack(given, 1 if layout else 0)
            for given in (initial_h, initial_c)[: self.STATES]
        ]
        functions = self._activations(
            activations or self.ACTIVATIONS * len(backwards), alpha=iter(activation_alpha), beta=iter(activation_beta)
        )
        biases = unstack(fn.full(x, (len(backwards), 2 * width), 0) if bias is None else bias, 0)
        runs = []
        for side, backward in enumerate(backwards):
            w_bias, r_bias = fn.split(biases[side], 0, [width, width])
            own = functions[side * len(self.ACTIVATIONS) :][: len(self.ACTIVATIONS)]
            holes = None if peepholes is None else unstack(peepholes, 0)[side]
            cell = Cell(unstack(r, 0)[side].transpose((1, 0)), r_bias, holes, own)
            projected = fn.matmul(x.reshape((steps * batch, -1)), unstack(w, 0)[side].transpose((1, 0)))
            projected = (projected + (w_bias + self.hoisted_bias(r_bias))).reshape((steps, batch, width))
            runs.append(self._run(cell, projected, tuple(each[side] for each in starts), lengths, backward))
        y, *finals = (stack(each, -3) for each in zip(*runs))
        return (y.transpose((2, 0, 1, 3)), *(each.transpose((1, 0, 2)) for each in finals)) if layout else (y, *finals)

    def _run(self, cell: Cell, projected: Tensor, state: State, lengths: Tensor | None, backward: bool) -> State:
        """Every step's h, and the last state. Beyond its length an entry keeps its state, and gives zeros."""
        inputs, outputs = unstack(projected, 0), dict[int, Tensor]()
        self.model.budget.spend(len(inputs) * _NODES_PER_GATE * cell.r.shape[1] // cell.r.shape[0])
        if lengths is not None and (lengths.scalar or 0) >= len(inputs):
            lengths = None
        for at in range(len(inputs))[:: -1 if backward else 1]:
            new = self.step(cell, inputs[at], state)
            if lengths is not None:
                new = tuple(fn.where(lengths.reshape((-1, 1)) > at, *pair) for pair in zip(new, state))
            state, outputs[at] = new, new[0]
        y = fn.concat([outputs[at] for at in range(len(inputs))], 0).reshape((len(inputs), *state[0].shape))
        if lengths is None:
            return y, *state
        within = lengths.reshape((1, -1, 1)) > np.arange(len(inputs)).reshape(-1, 1, 1)
        return fn.where(within, y, 0), *(fn.where(lengths.reshape((-1, 1)) > 0, each, 0) for each in state)

    def _activations(self, names: Sequence[str], **given: Iterator[float]) -> list[Activation]:
        """The lists of alphas and betas have entries only for the activations that take them."""
        spellings = {op.lower(): op for op in _PARAMETERS}
        found = []
        for name in names:
            self.require(name.lower() in spellings, f"activation {name!r} is unknown")
            op = spellings[name.lower()]
            found.append(self._activation(op, {key: next(given[key], usual) for key, usual in _PARAMETERS[op].items()}))
        return found

    def _activation(self, op: str, parameters: dict[str, Any]) -> Activation:
        if op == "Affine":
            return lambda x: x * parameters["alpha"] + parameters["beta"]
        if op == "ScaledTanh":
            return lambda x: (x * parameters["beta"]).apply("Tanh") * parameters["alpha"]
        return lambda x: self.call(op, x, **parameters)


def _plus_product(projected: Tensor, h: Tensor, r: Tensor) -> Tensor:
    return projected if h.scalar == 0 else fn.matmul(h, r) + projected


@register("RNN")
class RnnBuilder(RecurrentBuilder):
    """Unrolled."""

    ACTIVATIONS: ClassVar = ["Tanh"]

    def step(self, cell: Cell, projected: Tensor, state: State) -> State:
        return (cell.activations[0](self.clipped(_plus_product(projected, state[0], cell.r))),)


@register("GRU")
class GruBuilder(RecurrentBuilder):
    """Unrolled."""

    ACTIVATIONS: ClassVar = ["Sigmoid", "Tanh"]

    def hoisted_bias(self, r_bias: Tensor) -> Tensor:
        hidden = r_bias.size // 3
        return fn.pad_axis(fn.slice_axis(r_bias, 0, 0, -hidden), 0, 0, hidden) if self.linear_before_reset else r_bias

    def step(self, cell: Cell, projected: Tensor, state: State) -> State:
        (h,), (gate, squash), hidden = state, cell.activations, cell.r.shape[0]
        (x_gates, x_new), (r_gates, r_new) = (fn.split(each, 1, [2 * hidden, hidden]) for each in (projected, cell.r))
        update, reset = fn.split(gate(self.clipped(_plus_product(x_gates, h, r_gates))), 1, [hidden, hidden])
        if self.linear_before_reset:
            recalled = reset * (fn.matmul(h, r_new) + fn.slice_axis(cell.r_bias, 0, -hidden, None))
        else:
            recalled = fn.matmul(reset * h, r_new)
        candidate = squash(self.clipped(x_new + recalled))
        return (candidate + update * (h - candidate),)


@register("LSTM")
class LstmBuilder(RecurrentBuilder):
    """Unrolled."""

    ACTIVATIONS: ClassVar = ["Sigmoid", "Tanh", "Tanh"]
    STATES: ClassVar = 2

    def step(self, cell: Cell, projected: Tensor, state: State) -> State:
        (h, c), (gate, squash, emit), hidden = state, cell.activations, cell.r.shape[0]
        gates, candidate = fn.split(_plus_product(projected, h, cell.r), 1, [3 * hidden, hidden])
        if cell.peepholes is None:
            write, show, keep = fn.split(gate(self.clipped(gates)), 1, [hidden] * 3)
        else:
            (write, show, keep), holes = fn.split(gates, 1, [hidden] * 3), fn.split(cell.peepholes, 0, [hidden] * 3)
            write, keep = gate(self.clipped(write + holes[0] * c)), gate(self.clipped(keep + holes[2] * c))
        c = (1 - write if self.input_forget else keep) * c + write * squash(self.clipped(candidate))
        if cell.peepholes is not None:
            show = gate(self.clipped(show + holes[1] * c))
        return show * emit(c), c


@register("ReverseSequence")
class ReverseSequenceBuilder(OpBuilder):
    def build(self, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
        self.require({batch_axis, time_axis} == {0, 1}, "its batch and time axes must be 0 and 1")
        row = self.model.constant(np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]), lengths.dtype)
        time = fn.unsqueeze(self.model.constant(np.arange(x.shape[time_axis]), lengths.dtype), [batch_axis])
        ends, stride = fn.unsqueeze(lengths, [time_axis]), 1 if time_axis else x.shape[1]
        source = fn.where(time < ends, row + (ends - 1 - time * 2) * stride, row)
        return fn.take(x.reshape((row.size, *x.shape[2:])), source, 0)
