"""RmsNorm in the forms that the HTP gets right."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

TILE_HEIGHT = 8

rules = Rules()


@rules("RmsNorm")
def add_rms_bias_apart(norm: Tensor) -> Tensor | None:
    """The op takes a bias, and does not add it."""
    x, gain, bias = norm.inputs
    if bias.is_constant and not bias.value.any():
        return None
    return norm.with_inputs(x, gain, fn.full(bias, bias.shape, 0)) + bias


@rules("RmsNorm")
def give_rms_norm_whole_tiles(norm: Tensor) -> Tensor | None:
    """Unless the third axis from the end is 1 or 8 long, the HTP leaves rows of the result unwritten."""
    x, *vectors = norm.inputs
    if x.rank < 3 or x.shape[-3] in (1, TILE_HEIGHT):
        return None
    height, width, channels = x.shape[-3:]
    if height % TILE_HEIGHT == 0:
        rows = x.reshape((-1, TILE_HEIGHT, width, channels))
    else:
        rows = x.reshape((1, 1 if x.size // channels % TILE_HEIGHT else TILE_HEIGHT, -1, channels))
    return norm.with_inputs(rows, *vectors).reshape(x.shape)
