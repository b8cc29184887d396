import functools
import itertools

import numpy as np
import pytest
from support import cpu_values, htp_values, make_model, nodes, normal
from support.nodes import Fixed, Node

PADDINGS = ("zeros", "border", "reflection")
# Positions are rounded to 1/1024 of a pixel, and the images are noise.
check_nodes = functools.partial(nodes.check_nodes, exactness=3e-3)


def in_fp16(values):
    """Positions that reach the chip unrounded."""
    return np.float32(np.float16(values))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_keeps_fractions_of_a_pixel_in_a_wide_image(mode):
    image, grid = normal(2, 3, 7, 1500), in_fp16(normal(2, 6, 5, 2, scale=1.2))
    modes = itertools.product(PADDINGS, (0, 1))
    check_nodes(*(Node("GridSample", image, grid, mode=mode, padding_mode=p, align_corners=a) for p, a in modes))


def test_volumes_constant_grids_and_affine_grids():
    check_nodes(
        *(Node("GridSample", normal(2, 3, 4, 5, 6), normal(2, 3, 2, 4, 3), padding_mode=p) for p in PADDINGS),
        Node("GridSample", normal(1, 2, 9, 1500), Fixed(in_fp16(normal(1, 8, 8, 2)))),
        Node("AffineGrid", normal(2, 2, 3), Fixed(np.array([2, 1, 5, 7]))),
        Node("AffineGrid", normal(2, 3, 4), Fixed(np.array([2, 1, 3, 4, 5])), align_corners=1),
    )


def test_regions():
    x, images = normal(2, 5, 20, 300), np.array([1, 0, 1, 0, 1])
    boxes = in_fp16([[3, 4, 190, 30], [-60, -50, 700, 90], [500.5, 8, 560, 9], [9, 9, 9, 9], [20.3, 7.1, 37.7, 33.2]])
    size = {"output_height": 3, "output_width": 4}
    rois = np.concatenate([np.float32(images)[:, None], boxes], 1)
    check_nodes(
        Node("RoiAlign", x, boxes, images, spatial_scale=0.5, **size),
        Node("RoiAlign", x, boxes, images, spatial_scale=0.3, sampling_ratio=2, **size),
        Node("RoiAlign", x, boxes, images, coordinate_transformation_mode="output_half_pixel", **size),
        Node("RoiAlign", x, boxes, images, spatial_scale=0.5, sampling_ratio=2, mode="max", **size),
        Node("MaxRoiPool", x, rois, pooled_shape=[2, 4], spatial_scale=0.5),
    )


def test_boxes_keep_fractions_that_fp16_lacks():
    x, boxes = normal(1, 4, 8, 1000), np.float32([[900.23, 1, 903.77, 6], [700.27, 0, 709.26, 5]])
    check_nodes(
        Node("RoiAlign", x, boxes, np.array([0, 0]), output_height=2, output_width=3, sampling_ratio=2),
        Node("MaxRoiPool", x, np.float32([[0, 900.4, 1, 903.4, 6]]), pooled_shape=[2, 3]),
        exactness=2e-2,
    )


def test_deformable_convolution():
    x, w = normal(2, 4, 7, 9), Fixed(normal(6, 2, 3, 2))
    grouped = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    check_nodes(
        Node("DeformConv", x, w, normal(2, 24, 4, 8, scale=2), Fixed(normal(6)), normal(2, 12, 4, 8), **grouped),
        Node("DeformConv", normal(1, 2, 3, 1200), w, normal(1, 12, 1, 1199)),
        opset=22,
    )


@pytest.mark.parametrize("grid", ["steps = Div(flow, half)  grid = Add(base, steps)", "grid = AffineGrid(theta, size)"])
def test_grids_at_4k_keep_fractions_of_a_pixel(grid):
    sides = (1, 3840)
    base = np.float32(np.stack(np.meshgrid(*(np.linspace(-1, 1, side) for side in sides[::-1])), -1)[None])
    inputs = {"image": np.float32(np.sin(np.arange(3840) / 2) + np.zeros((1, 1, 1, 1)))}
    inputs |= {"flow": normal(*base.shape)} if "flow" in grid else {"theta": [[[0.9137, 0.01, 0.0313], [0, 0.7, 0]]]}
    nodes = f'{grid}  y = GridSample<padding_mode="border">(image, grid)'
    model = make_model(nodes, inputs, base=base, half=[1920.0, 1.0], size=[1, 1, *sides])
    np.testing.assert_allclose(htp_values(model, inputs)["y"], cpu_values(model, inputs)["y"], atol=0.04)
