"""Instance and group norms of images, without leaving channels-last."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

MIN_ROWS = 4  # a flatter image leaves the HTP's tiles mostly empty, and LayerNorm is then faster

rules = Rules()


@rules("LayerNorm")
def normalise_groups_in_place(norm: Tensor) -> Tensor | None:
    """LayerNorm(Reshape(image, [batch, groups, -1])) -> GroupNorm(image), which needs no Transpose."""
    match norm.inputs:
        case [Tensor("Reshape", [image]), gain, bias] if gain.is_constant and bias.is_constant:
            if image.rank != 4 or norm.rank != 3 or image.shape[2] < MIN_ROWS:
                return None
            (batch, channels, _, _), groups = image.shape, norm.shape[1]
            if norm.shape[0] == batch and channels % groups == 0 and (gain.value == 1).all() and not bias.value.any():
                affine = fn.full(image, [channels], 1), fn.full(image, [channels], 0)
                y = fn.along(image, 1, lambda pixels: pixels.apply("GroupNorm", *affine, group=groups, **norm.params))
                return y.reshape(norm.shape)
    return None
