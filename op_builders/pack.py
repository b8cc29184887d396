"""Pack and Unpack: codes of a few bits, or groups of digits, laid end to end in words."""

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.weights import element_type
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import INT32_MIN
from qnnconv.graph.types import INT32, INT64


# These work on rows of non-negative integers.
def digits_of(numbers: Tensor, base: int, count: int) -> Tensor:
    """Each number as `count` digits, the lowest first."""
    shifted = fn.unsqueeze(numbers, [2]) / base ** np.arange(count)
    return (shifted - shifted / base * base).reshape((numbers.shape[0], -1))


def _grouped(digits: Tensor, count: int) -> Tensor:
    return fn.pad_axis(digits, 1, 0, -digits.shape[1] % count).reshape((digits.shape[0], -1, count))


def _numbers(groups: Tensor, base: int) -> Tensor:
    return fn.reduce("ReduceSum", groups * base ** np.arange(groups.shape[2]), [2], keep=False)


class _PackingBuilder(OpBuilder):
    def grouping(self, bits: int, radix: int, group_size: int) -> tuple[int, int, int]:
        """The radix, the digits in a group, and the bits that a group takes."""
        self.require(bool(bits) != bool(radix and group_size), "it needs either bits, or radix and group_size")
        radix, group_size = (2**bits, 1) if 0 < bits <= 8 else (radix, group_size)
        fits = 2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63
        self.require(fits, "its bits, radix or group size are out of range")
        return radix, group_size, (radix**group_size - 1).bit_length()


@register("Pack")
class PackBuilder(_PackingBuilder):
    """At run time, groups of up to 31 bits."""

    def build(
        self, x: Tensor, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 0, output_type: int = 2
    ) -> Tensor:
        (radix, group_size, width), dtype = self.grouping(bits, radix, group_size), element_type(output_type)
        self.expect(x, 0, radix - 1)

        def pack(codes: Tensor) -> Tensor:
            rows = codes.reshape((-1, codes.shape[-1])).cast(INT32 if width < 32 else INT64)
            words = _grouped(digits_of(_numbers(_grouped(rows, group_size), radix), 2, width), dtype.itemsize * 8)
            total = _numbers(fn.slice_axis(words, 2, 0, 31), 2).cast(INT32)
            if dtype.itemsize == 4:  # the HTP has only int32, whose sign is the top bit
                total = total + fn.squeeze(fn.slice_axis(words, 2, 31, 32), [2]).cast(INT32) * INT32_MIN
            return total.reshape((*codes.shape[:-1], -1))

        return fn.along(x, axis, pack).cast(dtype)


@register("Unpack")
class UnpackBuilder(_PackingBuilder):
    """At run time, groups of up to 31 bits."""

    def build(
        self, x: Tensor, count: Tensor, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 0
    ) -> Tensor:
        (radix, group_size, width), (length,) = self.grouping(bits, radix, group_size), self.ints(count, "count")
        used, word_bits = -(-length // group_size) * width, x.dtype.itemsize * 8
        self.require(x.shape[axis] == -(-used // word_bits), f"{x.shape[axis]} words do not hold {length} codes")

        def unpack(words: Tensor) -> Tensor:
            column = words.reshape((-1, 1))
            if word_bits == 32:
                top = column < 0
                planes = fn.concat([digits_of(fn.where(top, column - INT32_MIN, column), 2, 31), top.cast(INT32)], 1)
            else:
                planes = digits_of(column, 2, word_bits)
            rows = fn.slice_axis(planes.reshape((-1, words.shape[-1] * word_bits)), 1, 0, used)
            groups = _numbers(_grouped(rows.cast(INT32 if width < 32 else INT64), width), 2)
            return fn.slice_axis(digits_of(groups, radix, group_size), 1, 0, length).reshape(
                (*words.shape[:-1], length)
            )

        return fn.along(x.cast(INT32), axis, unpack).cast(np.uint8)
