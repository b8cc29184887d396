"""What the SDK assumes of integer ops. The workarounds are in `quantize/*_forms.py` and `storage/assign.py`."""

from qnnconv.graph.errata import Errata, Seen

erratum = Errata("Quantized ops")
erratum.declare(
    widen_narrower_operand="""f(8 bits, 16 bits) -> f(16 bits, 16 bits). An op takes unsigned activations of 8 or 16
    bits, all of one width. So zero points are shifted too, and 2 or 4 bits are clipped and held in bytes.""",
    requantize_bias="""bias -> the bias at that scale. A bias's scale is taken to be the input's times the weights'.
    Where the bias would then overflow 32 bits, qnnconv gives that channel's weights a coarser scale.""",
    symmetrize_weights="""Weights with zero points -> the same values without, in 16 bits if 8 are too few. Weights with
    a scale per channel must be symmetric.""",
    limit_16_bit_weights="""weights -> such codes, rounded per channel and with a note if need be. 16-bit weights must
    be symmetric, and saturate above 0x7F7F.""",
    expand_block_scales="""Block scales -> a scale per channel, or fp16 with the weights unchanged. Beside integers,
    only whole multiples of a scale per channel (LPBQ) can be kept, and some block lengths give nonsense.""",
    symmetrize_second_operand="""a @ b -> a @ Convert(b). Beside 16-bit activations, MatMul's computed second operand
    must be symmetric. One that is so already is left, and its top 0.4% of codes saturate.""",
    convert_fixed_range="""f(x) -> Convert(f(x)). 16-bit Sigmoid and Tanh have fixed output ranges, and Gather needs
    equal encodings on both sides.""",
    take_roots_in_floats="""Log, Sqrt or Rsqrt in 16 bits -> the same in fp16. 16-bit Log wraps round at the top of its
    range, and Sqrt and Rsqrt are coarse near zero.""",
    clamp_by_maximum="""Relu(x) -> Max(x, 0). A Relu or Clip after a convolution is dropped, as if the result's encoding
    did its work. qnnconv drops it only where that is so.""",
    keep_rounding="""Convert(Convert(x)) -> Convert(barrier(Convert(x))). Conversions in a row are merged, which loses
    the rounding between them.""",
    convert_in_two_steps="""Convert(x) -> Convert(Convert(x)). Whatever the scales say, Convert multiplies 16-bit codes
    by at most 8192, or by at most 1 on the way to 8 bits.""",
    widen_strided_depthwise="""A depthwise Conv in 8 bits -> the same in 16. At strides other than 1, 2, or 3 both ways,
    a depthwise Conv is some twenty times slower in 8 bits.""",
    vary_depthwise_codes="""Equal weight codes -> other codes in every second channel, for the same weights. A depthwise
    Conv whose codes are all equal is taken for a pool, and loses its bias.""",
)
erratum.declare(
    keep_bias_scale="""Conv(Convert(x)) -> Conv(x), or Conv(barrier(Convert(x))) if it clips. After a Convert between
    16-bit scales, a convolution or dense layer with a scale per channel reads its bias at the earlier scale.""",
)
erratum.declare(
    Seen(chip="SM8950"),
    multiply_wide_codes_in_floats="""16 bits @ 16 bits -> the same in fp16, on v85 if the graph has other kinds of
    product. There, a product of two 16-bit operands makes later ones with 8-bit weights give noise.""",
)
