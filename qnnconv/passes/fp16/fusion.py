"""Which activations the HTP may fuse into the product before them.

Fused, an activation is free but comes from a coarse table: Gelu is then off by up to 0.004, Tanh by 0.008 and SiLU
by 0.017, three to thirty times more than alone. A Clip that changes nothing keeps the two apart, and is itself
fused.
"""

from collections.abc import Iterable

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.cost import macs

NEGLIGIBLE_SHARE = 0.03  # of all the values that a graph's products write
NEGLIGIBLE_SIZE = 2**14  # values; so few are cheap to unfuse in any graph
MANY_SILUS = 32
_BEYOND = 1e30  # at 65504 the Clip would change values that the overflow check can still rescale
_TABLES = ("Gelu", "Sigmoid", "Tanh")
# Later stages may fold these into the product.
_FUSES_THROUGH = (Trait.VIEW, "Slice", "Add", "Mul", "DepthToSpace", "PixelShuffle")


def unfuse_where_cheap(graph: Graph) -> None:
    """Unfuse each Sigmoid and Tanh, except on large thin maps. Unfuse Gelu and SiLU too if they see few values."""
    hidden = coarse_activations(graph)
    gates = [y for y in graph.order() if y.op in ("Sigmoid", "Tanh") and _follows_product(y.inputs[0])]
    written = sum(tensor.size for tensor in graph.order() if macs(tensor))
    few = sum(y.size for y in hidden) <= max(NEGLIGIBLE_SHARE * written, NEGLIGIBLE_SIZE)
    unfuse(graph, [y for y in gates if _silu_of(y) is None and not _is_thin_map(y)])
    unfuse(graph, hidden if few else [])


def unfuse_deep_silus(graph: Graph) -> None:
    """As the simulation mostly decides for a trained convolutional network with many SiLUs."""
    fused = coarse_activations(graph)
    if len(fused) >= MANY_SILUS and all(y.op == "Mul" and y.rank == 4 for y in fused):
        unfuse(graph, fused)


def unfuse_all(graph: Graph, write_out: bool) -> None:
    """For a model that has failed its check. With `write_out`, Gelu and Sigmoid take no table at all."""
    tables = [y for y in graph.order() if y.op in _TABLES]
    written_out = [y for y in tables if write_out and y.op != "Tanh"]
    unfuse(graph, [_silu_of(y) or y for y in tables if y not in written_out and _follows_product(y.inputs[0])])
    decompose_gelus(graph, [y for y in written_out if y.op == "Gelu"])
    for y in (y for y in written_out if y.op == "Sigmoid"):
        with graph.at(y.origin):
            graph.replace(y, y.inputs[0].apply("FineSigmoid"))


def coarse_activations(graph: Graph) -> list[Tensor]:
    """Each Gelu, and the product that ends each SiLU, that the HTP would fuse."""
    found = (y if y.op == "Gelu" else _silu_of(y) for y in graph.order() if y.op in ("Gelu", "Sigmoid"))
    return [y for y in found if y is not None and _follows_product(input_of(y))]


def input_of(activation: Tensor) -> Tensor:
    gate = next((x for x in activation.inputs if x.op == "Sigmoid" and activation.op == "Mul"), activation)
    return gate.inputs[0]


def unfuse(graph: Graph, activations: Iterable[Tensor]) -> None:
    """activation(product) -> activation(Clip(product))."""
    for y in activations:
        x = input_of(y)
        if x.op != "Clip":
            readers = [reader for reader in x.readers if reader is y or (reader in y.inputs and reader.op == "Sigmoid")]
            with graph.at(y.origin):
                graph.replace(x, fn.clip(x, -_BEYOND, _BEYOND), readers)
            graph.rewrites["unfuse_activation"] += 1


def apart_from_product(x: Tensor, reader: Tensor) -> Tensor:
    """The operand for an op that is being moved next to `x`, so that the move does not fuse the two."""
    return fn.clip(x, -_BEYOND, _BEYOND) if reader.op in _TABLES and _follows_product(x) else x


def decompose_gelus(graph: Graph, gelus: Iterable[Tensor]) -> None:
    """Gelu(x) -> FineGelu(x), which takes eleven ops. Even unfused, the HTP's Gelu is off by 0.0007 around -3."""
    for y in gelus:
        with graph.at(y.origin):
            graph.replace(y, y.inputs[0].apply("FineGelu"))
        graph.rewrites["write_out_gelu"] += 1


def _is_thin_map(y: Tensor) -> bool:
    """Such as a mask for each pixel. It fills a sliver of each tile, so alone it would cost more than its network."""
    return y.rank == 4 and y.shape[1] <= 4 and min(y.shape[2:]) >= 128


def _silu_of(gate: Tensor) -> Tensor | None:
    if gate.op != "Sigmoid" or not gate.has_one_reader:
        return None
    (product,) = gate.readers
    return product if product.op == "Mul" and gate.inputs[0] in product.inputs else None


def _follows_product(x: Tensor, reach: int = 6) -> bool:
    if macs(x):
        return True
    return reach > 0 and x.is_a(*_FUSES_THROUGH) and any(_follows_product(each, reach - 1) for each in x.inputs)
