import itertools

import numpy as np
import pytest
from support import htp_values, normal, op_counts, rewritten
from support.nodes import Fixed, Node, check_nodes, model_of

import qnnconv

TRANSFORMATIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
WINDOWS = [
    ((2, 3, 23, 4), {"kernel_shape": [2, 2]}),
    ((1, 40, 16, 36), {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4}),
    ((1, 5, 9, 12), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ((1, 64, 1, 32), {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ((1, 16, 67, 30), {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ((1, 3, 10, 11), {"kernel_shape": [3, 4], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}),
    ((1, 3, 9, 9), {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((1, 3, 12, 9), {"kernel_shape": [3, 2], "dilations": [2, 3], "pads": [2, 1, 1, 0]}),
    ((1, 3, 30, 24), {"kernel_shape": [10, 8], "strides": [10, 8]}),
    ((2, 3, 7, 7), {"kernel_shape": [7, 7]}),
    ((1, 40, 16, 16), {"kernel_shape": [7, 7], "strides": [2, 2], "pads": [3] * 4}),
    ((2, 3, 100), {"kernel_shape": [5], "strides": [3], "pads": [2, 2]}),
    ((2, 3, 5, 6, 7), {"kernel_shape": [2, 3, 3], "strides": [2, 2, 1], "pads": [0, 1, 1] * 2, "ceil_mode": 1}),
]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {"p": 3})],
)
def test_pools_of_negative_values_whose_powers_overflow(op, attributes):
    check_nodes(*(Node(op, normal(*shape, scale=300) - 600, **window, **attributes) for shape, window in WINDOWS))


def test_indices_unpooling_and_global_pools():
    x, window = np.round(normal(2, 3, 30, 26) * 3), {"kernel_shape": [2, 2], "strides": [2, 2]}
    places = np.random.default_rng(0).permutation(96)[:24].reshape(1, 2, 3, 4)
    check_nodes(
        Node("MaxPool", x, outputs=2, **window),
        Node("MaxPool", x, outputs=2, kernel_shape=[3, 2], pads=[1, 1, 1, 0], storage_order=1),
        Node("MaxPool", np.int8(x * 9), kernel_shape=[3, 3], pads=[1] * 4),
        Node("MaxUnpool", normal(1, 2, 3, 4), places, **window),
        *(Node(op, x * 100) for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")),
    )


def resize(shape, scales=None, sizes=None, roi=None, **attributes):
    given = [None if x is None else Fixed(np.array(x, t)) for x, t in ((roi, "f4"), (scales, "f4"), (sizes, "i8"))]
    return Node("Resize", normal(*shape), *given, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_transformations(mode):
    targets = [{"scales": [1, 1, 2, 2]}, {"scales": [1, 1, 0.7, 1.7]}, {"sizes": [2, 3, 1, 20]}]
    check_nodes(
        *(
            resize((2, 3, 9, 7), mode=mode, coordinate_transformation_mode=transformation, **target)
            for transformation, target in itertools.product(TRANSFORMATIONS, targets)
        )
    )


def test_resize_options():
    image, crop = (1, 3, 12, 10), {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check_nodes(
        *(resize(image, [1, 1, 1.5, 0.5], nearest_mode=m) for m in ("floor", "ceil", "round_prefer_ceil")),
        *(resize(image, [1, 1, 0.4, 0.6], mode=mode, antialias=1) for mode in ("linear", "cubic")),
        resize(image, [1, 1, 2, 2], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
        resize(image, sizes=[7, 7], axes=[3, 2], keep_aspect_ratio_policy="not_smaller", mode="linear"),
        resize(image, sizes=[1, 3, 5, 6], roi=[0, 0, 0.2, -0.1, 1, 1, 1.2, 0.8], mode="linear", **crop),
        resize((1, 6, 5, 3), [1, 2, 2, 1], mode="linear"),
        resize((1, 2, 40), [1, 1, 3]),
        resize((1, 2, 3, 4, 5), [1, 1, 2, 2, 2], mode="linear"),
        resize((1, 2, 2, 1500), [1, 1, 1, 1.337], mode="cubic"),
    )


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_resize_of_old_opsets(op, opset):
    scales = Fixed(np.float32([1, 1, 2.5, 2 if op == "Upsample" else 0.6]))
    check_nodes(*(Node(op, normal(1, 2, 5, 7), scales, mode=mode) for mode in ("nearest", "linear")), opset=opset)


@pytest.mark.parametrize(("mode", "op"), [("nearest", "Upsample"), ("linear", "ResizeBilinear")])
def test_the_usual_resizes_are_one_native_op(mode, op):
    graph = rewritten([], f'y = Resize <mode="{mode}"> (x, , s)', {"x": normal(1, 2, 5, 7)}, s=[1.0, 1, 2, 2])
    assert op_counts(graph) == {op: 1, "Transpose": 2}


def test_blocks_and_channels():
    x = normal(2, 36, 6, 9)
    check_nodes(
        *(Node("DepthToSpace", x, blocksize=size, mode=mode) for size in (2, 3) for mode in ("DCR", "CRD")),
        *(Node("DepthToSpace", np.uint8(abs(x) * 50), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
        Node("SpaceToDepth", x, blocksize=3),
    )


def test_run_time_scales_are_refused_with_the_cure():
    with pytest.raises(qnnconv.QnnconvError, match=r"scale is only known at run time.*--constant"):
        htp_values(*model_of([Node("Resize", normal(1, 1, 2, 2), None, np.float32([1, 1, 2, 2]))]))
