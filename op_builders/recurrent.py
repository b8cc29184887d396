"""Recurrent layers, unrolled. The inputs of all steps go through each gate's weights in one convolution.

Gates stay apart, and the batch runs down the rows of an image: the HTP is slow at slicing channels, and at a wide row.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from op_builders.control_flow import stack, unstack
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.limits import require_steps
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]  # h, and for an LSTM c

# Each activation's alpha and beta, where it has them, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    "Relu": {}, "Tanh": {}, "Sigmoid": {}, "Softsign": {}, "Softplus": {},
    "LeakyRelu": {"alpha": 0.01}, "ThresholdedRelu": {"alpha": 1.0}, "Elu": {"alpha": 1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5}, "Affine": {"alpha": 1, "beta": 0},
    "ScaledTanh": {"alpha": 1, "beta": 1},
}  # fmt: skip
_NODES_PER_GATE = 4  # about what one step adds to the graph


class Cell(NamedTuple):
    """One direction of a layer. Each list has an entry for each gate."""

    r: list[Tensor]  # [hidden, hidden]
    r_bias: list[Tensor]
    peepholes: list[Tensor] | None
    activations: Sequence[Activation]

    def recall(self, gate: int, h: Tensor) -> Tensor:
        return _linear(h, self.r[gate])


def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fn.conv(x, fn.unsqueeze(w.transpose((1, 0)), [0, 1]), bias)


class RecurrentBuilder(OpBuilder):
    GATES: ClassVar[int]
    ACTIVATIONS: ClassVar[list[str]]
    STATES: ClassVar = 1

    def step(self, cell: Cell, projected: Sequence[Tensor], state: State) -> State:
        """`projected` is this step's input times each gate's weights, plus the biases."""
        raise NotImplementedError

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
        (steps, batch, _), hidden = x.shape, r.shape[2]
        self.require(steps and batch, "the input is empty")
        self.model.budget.spend(steps * len(backwards) * self.GATES * _NODES_PER_GATE)
        rows = (8, batch // 8) if batch % 8 == 0 else (batch, 1)
        starts = [
            unstack(fn.full(x, (len(backwards), batch, hidden), 0), 0) if given is None else unstack(given, layout)
            for given in (initial_h, initial_c)[: self.STATES]
        ]
        functions = self._activations(
            activations or self.ACTIVATIONS * len(backwards), alpha=iter(activation_alpha), beta=iter(activation_beta)
        )
        bias = fn.full(x, (len(backwards), 2 * self.GATES * hidden), 0) if bias is None else bias
        ends = None if lengths is None or (lengths.scalar or 0) >= steps else lengths.reshape((1, *rows, 1))
        runs = []
        for side, backward in enumerate(backwards):
            w_bias, r_bias = (_gates(half, hidden) for half in unstack(unstack(bias, 0)[side].reshape((2, -1)), 0))
            holes = None if peepholes is None else _gates(unstack(peepholes, 0)[side], hidden)
            own = functions[side * len(self.ACTIVATIONS) :][: len(self.ACTIVATIONS)]
            cell = Cell(_gates(unstack(r, 0)[side], hidden), r_bias, holes, own)
            biases = [a + b for a, b in zip(w_bias, r_bias)]
            if linear_before_reset:  # the reset gate then scales the last recurrent bias too
                biases[-1] = w_bias[-1]
            weights = zip(_gates(unstack(w, 0)[side], hidden), biases, strict=True)
            projected = [_linear(x.reshape((steps, *rows, -1)), *each) for each in weights]
            state = tuple(each[side].reshape((1, *rows, hidden)) for each in starts)
            y, *last = self._run(cell, projected, state, ends, backward)
            runs.append([y.reshape((steps, batch, hidden)), *(each.reshape((batch, hidden)) for each in last)])
        y, *finals = (stack(each, -3) for each in zip(*runs))
        return (y.transpose((2, 0, 1, 3)), *(each.transpose((1, 0, 2)) for each in finals)) if layout else (y, *finals)

    def _run(self, cell: Cell, projected: list[Tensor], state: State, ends: Tensor | None, backward: bool) -> State:
        """Every step's h, and the last state. Beyond its length an entry keeps its state, and gives zeros."""
        times, outputs = range(projected[0].shape[0]), dict[int, Tensor]()
        require_steps(len(times))
        for at in reversed(times) if backward else times:
            new = self.step(cell, [fn.slice_axis(gate, 0, at, at + 1) for gate in projected], state)
            if ends is not None:
                new = tuple(fn.where(ends > at, *pair) for pair in zip(new, state))
            state, outputs[at] = new, new[0]
        y = fn.concat([outputs[at] for at in times], 0)
        if ends is None:
            return y, *state
        return fn.where(ends > np.reshape(times, (-1, 1, 1, 1)), y, 0), *(fn.where(ends > 0, x, 0) for x in state)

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


def _gates(x: Tensor, hidden: int) -> list[Tensor]:
    return unstack(x.reshape((-1, hidden, *x.shape[1:])), 0)


@register("RNN")
class RnnBuilder(RecurrentBuilder):
    """Unrolled."""

    GATES: ClassVar = 1
    ACTIVATIONS: ClassVar = ["Tanh"]

    def step(self, cell: Cell, projected: Sequence[Tensor], state: State) -> State:
        return (cell.activations[0](self.clipped(cell.recall(0, state[0]) + projected[0])),)


@register("GRU")
class GruBuilder(RecurrentBuilder):
    """Unrolled."""

    GATES: ClassVar = 3
    ACTIVATIONS: ClassVar = ["Sigmoid", "Tanh"]

    def step(self, cell: Cell, projected: Sequence[Tensor], state: State) -> State:
        (h,), (gate, squash) = state, cell.activations
        keep, reset = (gate(self.clipped(cell.recall(each, h) + projected[each])) for each in (0, 1))
        past = reset * (cell.recall(2, h) + cell.r_bias[2]) if self.linear_before_reset else cell.recall(2, reset * h)
        candidate = squash(self.clipped(past + projected[2]))
        return (candidate + keep * (h - candidate),)


@register("LSTM")
class LstmBuilder(RecurrentBuilder):
    """Unrolled."""

    GATES: ClassVar = 4
    ACTIVATIONS: ClassVar = ["Sigmoid", "Tanh", "Tanh"]
    STATES: ClassVar = 2

    def step(self, cell: Cell, projected: Sequence[Tensor], state: State) -> State:
        (h, c), (gate, squash, emit) = state, cell.activations
        write, show, keep, candidate = (cell.recall(each, h) + x for each, x in enumerate(projected))

        def opening(x: Tensor, number: int, memory: Tensor) -> Tensor:
            return gate(self.clipped(x if cell.peepholes is None else x + cell.peepholes[number] * memory))

        write = opening(write, 0, c)
        c = (1 - write if self.input_forget else opening(keep, 2, c)) * c + write * squash(self.clipped(candidate))
        return opening(show, 1, c) * emit(c), c


@register("ReverseSequence")
class ReverseSequenceBuilder(OpBuilder):
    def build(self, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
        self.require({batch_axis, time_axis} == {0, 1}, "its batch and time axes must be 0 and 1")
        row = self.model.constant(np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]), lengths.dtype)
        time = fn.unsqueeze(self.model.constant(np.arange(x.shape[time_axis]), lengths.dtype), [batch_axis])
        ends, stride = fn.unsqueeze(lengths, [time_axis]), 1 if time_axis else x.shape[1]
        source = fn.where(time < ends, row + (ends - 1 - time * 2) * stride, row)
        return fn.take(x.reshape((row.size, *x.shape[2:])), source, 0)
