"""Branches and loops. A binary has neither, so branches are inlined and loops are unrolled."""

from collections.abc import Sequence

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.frontend.builder import OpBuilder, Value, register
from qnnconv.frontend.conditional import InvalidPath
from qnnconv.frontend.limits import MAX_STEPS, require_steps
from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import needed_nodes, reads
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import resized


def truth(condition: Tensor) -> bool | None:
    """What a scalar condition is, if that is known when converting."""
    condition = condition.before("Reshape")
    if condition.is_constant:
        return bool(condition.value.item())
    if condition.op in ("And", "Or") and condition.inputs[1].scalar == (condition.op == "Or"):
        return condition.op == "Or"
    return None


def fixing(condition: Tensor) -> str:
    """The advice for a choice that the HTP cannot make at run time."""
    names = [repr(x.name) for x in condition.graph.order([condition]) if x.op == "Input" and x.size == 1]
    return f"Fix {' and '.join(names[:3])} with --constant, or use --cpu-fallback" if names else "Use --cpu-fallback"


def select(condition: Tensor, chosen: Value, otherwise: Value) -> Value:
    if chosen is otherwise:
        return chosen
    if isinstance(chosen, list) and isinstance(otherwise, list) and len(chosen) == len(otherwise):
        return [tensor_of(select(condition, *pair)) for pair in zip(chosen, otherwise)]
    if isinstance(chosen, Tensor) and isinstance(otherwise, Tensor) and _describe(chosen) == _describe(otherwise):
        return fn.where(condition, chosen, otherwise)
    either = f"{_describe(chosen)} or {_describe(otherwise)}"
    raise Refusal(f"its result is {either} by a run-time condition, and the HTP needs fixed shapes", fixing(condition))


def _describe(value: Value) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return "absent" if value is None else f"a sequence of {len(value)}"


def tensor_of(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise Refusal(f"the node is not valid: a value that must be a tensor is {_describe(value)}")
    return value


def stack(items: Sequence[Value], axis: int) -> Tensor:
    return fn.concat([fn.unsqueeze(tensor_of(item), [axis]) for item in items], axis)


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    require_steps(x.shape[fn.axis_of(x, axis)])
    return [fn.squeeze(fn.slice_axis(x, axis, at, at + 1), [axis]) for at in range(x.shape[axis])]


@register("If")
class IfBuilder(OpBuilder):
    """With a run-time condition both branches are computed, and must give the same shapes."""

    def build(
        self, condition: Tensor, *, then_branch: "pb.GraphProto", else_branch: "pb.GraphProto"
    ) -> tuple[Value, ...]:
        condition = condition.reshape(())
        if (known := truth(condition)) is not None:
            return tuple(self.scope.run_graph(then_branch if known else else_branch))
        valid, invalid = [], []
        for side, taken, branch in (("then", condition, then_branch), ("else", ~condition, else_branch)):
            noted, failures = len(self.model.obstacles), self.model.failures
            try:
                with self.model.graph.only_if(taken):
                    valid.append(self.scope.run_graph(branch))
            except InvalidPath as error:
                del self.model.obstacles[noted:]  # the branch is dropped, with whatever else was wrong in it
                self.model.failures = failures
                invalid.append((side, taken, error))
        if not valid:
            raise invalid[0][2]
        for side, taken, why in invalid:
            self.model.fail_run_if(taken)
            self.model.note(
                f"a run that takes the {side} branch of If {self.node.name or self.node.output[0]!r} fails, "
                f"as it does in ONNX Runtime, because that branch does not fit these shapes: {why}"
            )
        return tuple(select(condition, *pair) for pair in zip(valid[0], valid[-1], strict=True))


class Unrolling(OpBuilder):
    def step(self, body: "pb.GraphProto", inputs: Sequence[Value], steps_left: int) -> list[Value]:
        """One pass through the body. `steps_left` more will certainly follow."""
        budget = self.model.budget
        before = budget.nodes
        results = self.scope.run_graph(body, *inputs)
        budget.foresee((budget.nodes - before) * steps_left)
        return results


@register("Loop")
class LoopBuilder(Unrolling):
    """Unrolled. It needs a fixed trip count or upper bound; a run-time exit allows no scan outputs."""

    def build(
        self, limit: Tensor | None = None, condition: Tensor | None = None, *state: Value, body: "pb.GraphProto"
    ) -> tuple[Value, ...]:
        # Trailing inputs that are absent optionals were dropped.
        carried = [*state, *[None] * (len(self.node.input) - 2 - len(state))]
        count = len(carried)
        trips = MAX_STEPS + 1 if limit is None else self.ints(limit, "trip count")[0]
        going = self.model.constant(True) if condition is None else condition.reshape(())
        counted = _keeps_condition(body)
        results, rows = list(carried), list[list[Value]]()
        active: Tensor | None = None  # whether this step happens, once that is a question for run time
        for index in range(min(trips, MAX_STEPS + 1)):
            if (known := truth(going)) is False:
                break
            if known is None:
                active = going if active is None else active & going
                bounded = not index or trips <= MAX_STEPS or _has_constant_term(going)
                self._require_fixed_shapes(active, count, bounded)
            steps_left = trips - index - 1 if counted else 0
            require_steps(index + 1 + steps_left)
            inputs = [self.model.constant(index, np.int64), self.model.constant(True), *carried]
            try:
                with self.model.graph.only_if(active):
                    again, *outputs = self.step(body, inputs, steps_left)
            except InvalidPath as error:
                if active is None:
                    raise
                raise Refusal(f"step {index} does not fit these shapes: {error}", fixing(active)) from None
            going, fresh = tensor_of(again).reshape(()), outputs[:count]
            results = fresh if active is None else [select(active, *pair) for pair in zip(fresh, results, strict=True)]
            # Past the exit the state stands still, so it cannot overflow. Counters stay constant for shapes' sake.
            carried = [
                new if isinstance(new, Tensor) and new.is_constant else kept for new, kept in zip(fresh, results)
            ]
            rows.append(outputs[count:])
        return *results, *self._scan_outputs(body, rows, carried)

    def _require_fixed_shapes(self, active: Tensor, state_count: int, bounded: bool) -> None:
        if not bounded:
            reason = f"it stops on a run-time condition, and has no trip count within the limit of {MAX_STEPS:,} steps"
            raise Refusal(reason, fixing(active))
        if any(self.node.output[state_count:]):
            reason = "it stops on a run-time condition, so the length of its scan outputs depends on the data"
            raise Refusal(reason, fixing(active))

    def _scan_outputs(self, body: "pb.GraphProto", rows: list[list[Value]], state: list[Value]) -> list[Tensor]:
        if not any(self.node.output[len(state) :]):
            return []
        if rows:
            return [stack(column, 0) for column in zip(*rows)]
        trial = self.scope.run_graph(body, self.model.constant(0, np.int64), self.model.constant(True), *state)
        return [fn.slice_axis(stack([item], 0), 0, 0, 0) for item in trial[1 + len(state) :]]


def _has_constant_term(condition: Tensor) -> bool:
    """Whether it is like `error > tolerance and step < 10`, whose constant half will end the loop."""
    condition = condition.before("Reshape")
    return condition.op == "And" and condition.inputs[1].is_constant


def _keeps_condition(body: "pb.GraphProto") -> bool:
    """Whether the body only hands its condition on, as that of a `for` loop does."""
    visible = {name for node in body.node for name in reads(node)} | {body.output[0].name}
    nodes = needed_nodes(body.node, [body.output[0].name], visible)
    source = nodes[0].input[:1] if nodes else [body.output[0].name]
    return all(node.op_type == "Identity" for node in nodes) and list(source) == [body.input[1].name]


@register("Scan")
class ScanBuilder(Unrolling):
    """Unrolled."""

    def build(
        self,
        *inputs: Tensor,
        body: "pb.GraphProto",
        num_scan_inputs: int,
        directions: Sequence[int] = (),
        **layout: Sequence[int],
    ) -> tuple[Value, ...]:
        if self.opset >= 9:
            return tuple(self._scan(body, inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], **layout))
        # Opset 8 scans each entry of a batch, up to its own length, and pads the outputs with zeros.
        lengths, count = inputs[0], len(inputs) - 1 - num_scan_inputs
        batch, steps = inputs[-1].shape[:2]
        ends = [steps] * batch if lengths is None else self.ints(lengths, "list of sequence lengths")
        entries = []
        for end, *entry in zip(ends, *(unstack(x, 0) for x in inputs[1:]), strict=True):
            scanned = [fn.slice_axis(x, 0, 0, end) for x in entry[count:]]
            results = self._scan(body, entry[:count], scanned, scan_input_directions=directions)
            entries.append(results[:count] + [fn.pad_axis(tensor_of(y), 0, 0, steps - end) for y in results[count:]])
        return tuple(stack(column, 0) for column in zip(*entries))

    def _scan(
        self,
        body: "pb.GraphProto",
        state: Sequence[Value],
        scanned: Sequence[Tensor],
        scan_input_axes: Sequence[int] = (),
        scan_input_directions: Sequence[int] = (),
        scan_output_axes: Sequence[int] = (),
        scan_output_directions: Sequence[int] = (),
    ) -> list[Value]:
        zeros, count = [0] * (len(scanned) + len(body.output)), len(state)
        ways = list(zip(scanned, scan_input_axes or zeros, scan_input_directions or zeros))
        steps = list(zip(*(unstack(x, axis)[:: -1 if back else 1] for x, axis, back in ways), strict=True))
        rows = []
        for index, items in enumerate(steps):
            results = self.step(body, [*state, *items], len(steps) - index - 1)
            state = results[:count]
            rows.append(results[count:])
        if not steps:  # a trial step gives the shapes of the empty outputs
            blanks = [
                fn.squeeze(fn.full(x, resized(x.shape, fn.axis_of(x, axis), 1), 0), [axis]) for x, axis, _ in ways
            ]
            rows.append(self.step(body, [*state, *blanks], 0)[count:])
        columns = zip(zip(*rows), scan_output_axes or zeros, scan_output_directions or zeros)
        stacked = [(stack(column[:: -1 if back else 1], axis), axis) for column, axis, back in columns]
        return [*state, *(fn.slice_axis(y, axis, 0, len(steps)) for y, axis in stacked)]
