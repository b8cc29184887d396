"""The traits of each op in the table."""

from qnnconv.graph.ops import elementwise, image, indexing, movement, network, quantized, reduction  # noqa: F401
from qnnconv.graph.ops.definition import OPS, Kind, Trait

_MOVEMENT = " ".join(op for op, definition in OPS.items() if definition.kind is Kind.MOVEMENT)
_COMPARISONS = "Equal NotEqual Less LessEqual Greater GreaterEqual"
_SEARCHES = "ArgMax ArgMin TopK"
_SELECTING = f"{_MOVEMENT} Max Min Relu Clip Select PoolMax2d ReduceMax ReduceMin"
_AVERAGES = "ReduceMean PoolAvg2d ResizeBilinear"

_OPS_BY_TRAIT = {
    Trait.VIEW: "Reshape Transpose",
    Trait.RESHUFFLE: "Reshape Transpose Slice Tile",
    Trait.INDEXED: "Gather GatherElements ScatterRows",
    Trait.PRODUCT: "MatMul Conv2d Conv3d TransposeConv2d",
    Trait.NORM: "LayerNorm RmsNorm GroupNorm",
    Trait.COMPARISON: _COMPARISONS,
    Trait.SEARCH: _SEARCHES,
    Trait.SELECTS: _SELECTING,
    Trait.AVERAGES: _AVERAGES,
    Trait.HOMOGENEOUS: f"{_SELECTING} {_AVERAGES} Add Sub Neg Abs ReduceSum CumSum",
    Trait.JUMPS: f"{_COMPARISONS} {_SEARCHES} Floor Ceil Round Truncate Rem Sign",
    Trait.CAST: "Cast CastIn CastOut",
}

for _trait, _ops in _OPS_BY_TRAIT.items():
    for _op in _ops.split():
        OPS[_op] = OPS[_op]._replace(traits=OPS[_op].traits | {_trait})
