"""A decoder translated for a fixed number of tokens, and taken apart into what the host and each layer compute."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qnnconv.errors import Obstacle, QnnconvError, Refusal, UnsupportedModel
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.translate import translate
from qnnconv.graph import Array, Graph, Tensor
from qnnconv.graph.interpret import trace
from qnnconv.llm.attention import CachedAttention, find_attention
from qnnconv.llm.export import BRANCH, KINDS, LOGITS, MASK, POSITIONS, TOKENS, Export, past_name
from qnnconv.options import Options

GQA_POSITIONS = 9  # the place of position_ids among GroupQueryAttention's inputs


class Decoder:
    """The model's graph for the last `tokens` places of the context, where its own mask is a constant."""

    def __init__(self, export: Export, tokens: int, context: int) -> None:
        self.tokens, self.context = tokens, context
        self.graph = _translate(export, tokens, context - tokens)
        self.inputs = {str(x.name): x for x in self.graph.inputs}
        self.logits = self.graph.outputs[0].inputs[0]
        self.layers: list[CachedAttention] = []
        for layer in range(export.layers):
            with blaming(past_name(layer, "key"), "input"):
                self.layers.append(find_attention(*(self.inputs[past_name(layer, kind)] for kind in KINDS)))
        self._order = [tensor for tensor in self.graph.order() if not tensor.is_constant]
        self.positional = self._positional()
        self.embedding = self._embedding()
        self.final = self._final()
        self._results = {each.result: layer + 1 for layer, each in enumerate(self.layers)}
        self._stages = self._count_stages()

    def carried(self, layer: int) -> dict[str, Tensor]:
        """What is computed before this layer's attention and read after it: usually the residual stream alone."""
        found: dict[str, Tensor] = {}
        for tensor, stage in self._stages.items() if layer else ():
            readers = (self._stages.get(reader, 0) for reader in tensor.readers if reader not in self._results)
            if stage <= layer < max(readers, default=0) and tensor not in (self.embedding, *self.positional):
                found[f"hidden_{stage}_{sum(self._stages[x] == stage for x in found.values())}"] = tensor
        return found

    def position_tables(self) -> list[Array]:
        """A row for each position, computed in float32: a rotary angle in fp16 would be far off."""
        for tensor in self.graph.order(self.positional):
            if tensor.is_constant:
                tensor.content = tensor.value  # read once, not for every position
        rows: dict[Tensor, list[Array]] = {tensor: [] for tensor in self.positional}
        try:
            for start in range(0, self.context, self.tokens):
                positions = np.arange(start, start + self.tokens).clip(max=self.context - 1)
                for tensor, value in trace(self.graph, {POSITIONS: positions}, self.positional):
                    if tensor in rows:
                        rows[tensor].append(value.reshape(self.tokens, -1))
        except IndexError:
            raise QnnconvError(f"the model has fewer than {self.context} positions. Give a shorter --context") from None
        return [np.concatenate(each)[: self.context] for each in rows.values()]

    def _following(self, name: str) -> dict[Tensor, None]:
        """The tensors that depend on this input alone."""
        found = {self.inputs[name]: None}
        for tensor in self._order:
            if tensor.inputs and all(x.is_constant or x in found for x in tensor.inputs):
                found[tensor] = None
        return found

    def _positional(self) -> list[Tensor]:
        """What the rest of the graph reads of the positions: rotary factors, or a learned embedding."""
        own = self._following(POSITIONS)
        found = [tensor for tensor in own if any(reader not in own for reader in tensor.readers)]
        if not found or not all(tensor.is_float for tensor in found):
            raise QnnconvError(
                f"the model does not take its positions from {POSITIONS!r} as rotary factors or an embedding, "
                "so one graph cannot serve every place in the context"
            )
        return found

    def _embedding(self) -> Tensor | None:
        """The lookup of the tokens in a table, if the model begins with a plain one."""
        own = self._following(TOKENS)
        match [x for x in own if x.is_float and not any(y.is_float and y in own for y in x.inputs)]:
            case [Tensor("Gather", [table, indices]) as lookup] if table.rank == 2 and lookup.params["axis"] == 0:
                probe = np.arange(-self.tokens, 0) % table.shape[0]
                *_, (_, rows) = trace(self.graph, {TOKENS: probe}, [indices])
                return lookup if np.array_equal(rows.ravel(), probe) else None
        return None

    def _final(self) -> Tensor:
        """The input of the output layer."""
        tensor = self.logits
        while len(sources := [x for x in tensor.inputs if not x.is_constant]) == 1:
            if tensor.op == "MatMul" and sources[0] is tensor.inputs[0]:
                return sources[0]
            tensor = sources[0]
        raise QnnconvError(f"{LOGITS!r} does not come from an output layer with stored weights")

    def _count_stages(self) -> dict[Tensor, int]:
        """How many attention layers precede each tensor. The old cache and the ops inside attention are left out."""
        stages = {self.inputs[TOKENS]: 0, self.inputs[POSITIONS]: 0}
        for tensor in self._order:
            sources = [x for x in tensor.inputs if not x.is_constant]
            if tensor in self._results:
                stages[tensor] = self._results[tensor]
            elif sources and all(x in stages for x in sources):
                stages[tensor] = max(stages[x] for x in sources)
        return stages


@contextmanager
def blaming(node: str, op: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise UnsupportedModel([Obstacle(node, op, refusal.reason, refusal.cure)]) from None


def _translate(export: Export, tokens: int, past: int) -> Graph:
    feeds = export.feeds([0] * tokens, past)
    shapes = {name: export.cache_shape(name, past) for name in export.cache_names}
    shapes |= {name: value.shape for name, value in feeds.items()} | {POSITIONS: (1, tokens)}
    constants = {name: feeds[name] for name in (MASK, BRANCH) if name in feeds}
    return translate(_with_positions(export), Options(input_shapes=shapes, constants=constants))


def _with_positions(export: Export) -> Model:
    """GroupQueryAttention counts positions from the mask unless it is given them. The logits become the only output."""
    proto = pb.ModelProto()
    proto.CopyFrom(export.model.proto)
    del proto.graph.output[:]
    proto.graph.output.add(name=LOGITS)
    if POSITIONS not in export.inputs:
        proto.graph.input.add(name=POSITIONS).type.tensor_type.elem_type = pb.TensorProto.INT64
    for node in proto.graph.node:
        if node.op_type == "GroupQueryAttention" and any(a.name == "do_rotary" and a.i for a in node.attribute):
            node.input.extend([""] * (GQA_POSITIONS + 1 - len(node.input)))
            node.input[GQA_POSITIONS] = node.input[GQA_POSITIONS] or POSITIONS
    return export.model._replace(proto=proto)
