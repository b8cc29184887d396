"""Resizing: by the HTP's own ops where they read the same pixels as ONNX does, else one axis at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from op_builders.resampling import Axis
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.image import bilinear_sources, nearest_sources

MAX_MATRIX = 2**20  # elements; a longer axis is resized by gathering
BILINEAR_MODES = [
    {"align_corners": False, "half_pixel_centers": True},
    {"align_corners": True, "half_pixel_centers": False},
    {"align_corners": False, "half_pixel_centers": False},
]


@register("Resize")
class ResizeBuilder(OpBuilder):
    """The scales, sizes and region must be constant. Integers only in mode nearest."""

    def build(
        self, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None, *,
        mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
        nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
        extrapolation_value: float = 0, antialias: int = 0, axes: Sequence[int] = (),
        keep_aspect_ratio_policy: str = "stretch",
    ) -> Tensor:  # fmt: skip
        if self.opset < 11:
            return self.call("Upsample", x, roi, mode=mode)
        self.require(mode in ("nearest", "linear", "cubic"), f"mode {mode!r} is unknown")
        self.require(
            x.is_float or mode == "nearest", "integers cannot be blended exactly in fp16", "Cast them to float"
        )
        chosen = [fn.axis_of(x, axis) for axis in axes or range(x.rank)]
        plan = dict(zip(chosen, self.plan([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)))
        crops = coordinate_transformation_mode == "tf_crop_and_resize"
        if crops and roi is not None and roi.size:
            region = np.reshape(self.numbers(roi, "region"), (2, len(chosen))).T.tolist()
            plan = {at: plan[at]._replace(start=start, end=end) for at, (start, end) in zip(chosen, region)}
        plan = {at: axis for at, axis in plan.items() if axis != Axis(axis.size, axis.size, 1)}
        sources = {at: axis.sources(coordinate_transformation_mode) for at, axis in plan.items()}

        plain = mode == "linear" and not (antialias and any(axis.scale < 1 for axis in plan.values()))
        if mode == "nearest":
            y = _pick(x, {at: axis.nearest(sources[at], nearest_mode) for at, axis in plan.items()})
        elif plain and (native := _bilinear(x, sources)) is not None:
            y = native
        else:
            y, cubic = x, cubic_coeff_a if mode == "cubic" else None
            for at in sorted(plan, key=lambda at: plan[at].scale):
                y = _blend(y, at, *plan[at].taps(sources[at], cubic, antialias, exclude_outside))
        for at, places in sources.items() if crops else ():
            if (outside := (places < 0) | (places > x.shape[at] - 1)).any():
                mask = self.model.constant(outside.reshape(-1, *(1,) * (x.rank - 1 - at)))
                y = fn.where(mask, extrapolation_value, y)
        return y

    def plan(self, old: list[int], scales: Tensor | None, sizes: Tensor | None, policy: str) -> list[Axis]:
        if sizes is not None and sizes.size:
            counts = self.ints(sizes, "size")
            self.require(len(counts) == len(old), f"it has {len(counts)} sizes for {len(old)} axes")
            factors = [count / size for count, size in zip(counts, old)]
            if policy != "stretch":
                factors = [{"not_larger": min, "not_smaller": max}[policy](factors)] * len(old)
                counts = [int(size * factors[0] + 0.5) for size in old]
        else:
            factors = [] if scales is None else self.numbers(scales, "scale")
            self.require(len(factors) == len(old), f"it has {len(factors)} scales for {len(old)} axes")
            counts = [int(np.float32(factor) * size) for factor, size in zip(factors, old)]
        self.require(min(counts) > 0, f"its output would have the sizes {counts}")
        return [Axis(*each) for each in zip(old, counts, factors)]


@register("Upsample")
class UpsampleBuilder(OpBuilder):
    """The scales must be constant."""

    def build(self, x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest") -> Tensor:
        factors = np.array(self.numbers(scales, "scale"), np.float32)
        attributes: dict[str, Any] = {
            "mode": mode.replace("bilinear", "linear"),
            "coordinate_transformation_mode": "asymmetric",
        }
        # Nearest rounds down along the axes that grow, and up along those that shrink.
        for rounding, part in (("ceil", np.minimum(factors, 1)), ("floor", np.maximum(factors, 1))):
            x = self.call("Resize", x, None, self.model.constant(part), nearest_mode=rounding, **attributes)
        return x


def _as_image(x: Tensor, counts: dict[int, int], op: str, **params: bool) -> Tensor | None:
    """Apply one of the HTP's ops, if the changed axes are the spatial ones of an image in either layout."""
    if not (x.is_float and counts and x.rank in (3, 4)):
        return None
    shape = [counts.get(axis, size) for axis, size in enumerate(x.shape)]
    if x.rank == 3 and set(counts) == {2}:
        y = _as_image(fn.unsqueeze(x, [2]), {3: counts[2]}, op, **params)
        return None if y is None else y.reshape(shape)
    if x.rank == 4 and set(counts) <= {2, 3}:
        return fn.along(x, 1, lambda pixels: pixels.apply(op, shape=(shape[0], *shape[2:], shape[1]), **params))
    return x.apply(op, shape=tuple(shape), **params) if x.rank == 4 and set(counts) <= {1, 2} else None


def _pick(x: Tensor, places: dict[int, Array]) -> Tensor:
    counts = {axis: len(each) for axis, each in places.items()}
    native = all(np.array_equal(at, nearest_sources(x.shape[axis], len(at))) for axis, at in places.items())
    if native and (y := _as_image(x, counts, "Upsample")) is not None:
        return y
    # Gathering whole pixels is several times faster than gathering single values.
    order = [0, *range(2, x.rank), 1] if x.rank > 2 and 1 not in places else list(range(x.rank))
    x = x.transpose(order)
    for axis in sorted(places, reverse=True):
        x = fn.take(x, places[axis].tolist(), order.index(axis))
    return x.transpose(fn.inverse(order))


def _bilinear(x: Tensor, sources: dict[int, Array]) -> Tensor | None:
    for mode in BILINEAR_MODES:
        pairs = [
            (at.clip(0, x.shape[axis] - 1), bilinear_sources(x.shape[axis], len(at), **mode))
            for axis, at in sources.items()
        ]
        if all(np.allclose(ours, native, rtol=1e-6, atol=1e-5) for ours, native in pairs):
            return _as_image(x, {axis: len(at) for axis, at in sources.items()}, "ResizeBilinear", **mode)
    return None


def _blend(x: Tensor, axis: int, places: Array, weights: Array) -> Tensor:
    count = places.shape[1]
    if x.shape[axis] * count > MAX_MATRIX:
        taps = fn.take(x, x.graph.constant(places), axis) * weights.reshape(weights.shape + (1,) * (x.rank - 1 - axis))
        return fn.reduce("ReduceSum", taps, [axis], keep=False)
    matrix = np.zeros((x.shape[axis], count))
    np.add.at(matrix, (places, np.arange(count)), weights)
    return fn.along(x, axis, functools.partial(fn.matmul, b=x.graph.constant(matrix, x.dtype)))
