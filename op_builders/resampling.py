"""Which input pixels each output pixel of a Resize reads along one axis, and how much of each."""

import math
from typing import NamedTuple, TypeVar

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.graph import Array, Tensor

Distance = TypeVar("Distance", Array, Tensor)


class Axis(NamedTuple):
    size: int
    outputs: int
    scale: float
    start: float = 0  # the region of interest, as shares of the axis
    end: float = 1

    def sources(self, transformation: str) -> Array:
        """In float32 as ONNX Runtime computes them, since rounding decides between two nearest pixels."""
        at, scale, last = np.arange(self.outputs, dtype=np.float32), np.float32(self.scale), self.size - 1
        match transformation:
            case "pytorch_half_pixel" | "align_corners" if self.outputs == 1:
                return at
            case "half_pixel" | "pytorch_half_pixel":
                return (at + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return self.size / 2 * (1 - self.outputs / (self.scale * self.size)) + (at + 0.5) / scale - 0.5
            case "align_corners":
                return at * last / (self.outputs - 1)
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "tf_crop_and_resize" if self.outputs == 1:
                return at + (self.start + self.end) / 2 * last
            case "tf_crop_and_resize":
                return self.start * last + at * (self.end - self.start) * last / (self.outputs - 1)
        raise Refusal(f"coordinate_transformation_mode {transformation!r} is unknown")

    def nearest(self, sources: Array, rounding: str) -> Array:
        match rounding:
            case "round_prefer_floor":
                places = np.ceil(sources.astype(float) - 0.5)
            case "round_prefer_ceil":
                places = np.floor(sources.astype(float) + 0.5)
            case "floor" | "ceil":
                places = getattr(np, rounding)(sources)
            case _:
                raise Refusal(f"nearest_mode {rounding!r} is unknown")
        return places.clip(0, self.size - 1).astype(np.int64)

    def taps(self, sources: Array, cubic: float | None, antialias: int, exclude_outside: int) -> tuple[Array, Array]:
        """Places and weights, both [taps, outputs]. `cubic` is the cubic kernel's coefficient, or None for linear."""
        shrink = min(self.scale, 1) if antialias else 1
        reach = math.ceil((1 if cubic is None else 2) / shrink)
        places = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        distance = abs(places - sources) * shrink
        if cubic is None:
            weights = np.maximum(1 - distance, 0)
        else:
            weights = np.where(distance <= 1, cubic_near(distance, cubic), cubic_far(distance, cubic)) * (distance < 2)
        if exclude_outside:
            weights *= (places >= 0) & (places < self.size)
        total = weights.sum(0)
        return places.clip(0, self.size - 1), weights / np.where(total, total, 1)


def cubic_near(distance: Distance, a: float) -> Distance:
    """Keys's kernel for distances up to 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_far(distance: Distance, a: float) -> Distance:
    """Keys's kernel for distances from 1 to 2."""
    return (distance - 1) * (distance - 2) * (distance - 2) * a
