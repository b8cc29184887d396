"""Made-up images and sounds. White noise is no stand-in: it excites other channels, and hides cancellation."""

import numpy as np

from qnnconv.graph import Array, Kind, Shape, Tensor, Trait
from qnnconv.samples.uses import indexes, uses, weights_of

_SPATIAL = ("Conv2d", "Conv3d", "TransposeConv2d", "PoolAvg2d", "PoolMax2d", "ResizeBilinear", "GridSample", "CumSum")
_LEAST_SIDE = 16
_LEAST_SOUND = 256  # samples; the shortest frame that speech models take
_OBJECTS = 24
_GRAIN = 0.01  # of a standard deviation, which is about the rounding of 8-bit pixels
_COLOUR = 0.3  # how much the channels of a photo differ, beside the brightness that they share
_SYLLABLE = 3200  # samples; a fifth of a second at 16 kHz
_QUIET = 0.01  # pauses are 40 dB below speech
_HARMONICS = 12


def signal_for(x: Tensor, rng: np.random.Generator) -> Array:
    """Values with a mean near 0 and a spread near 1: an image, a sound, or else normal noise."""
    if (axis := colour_axis(x)) is not None:
        others = (*x.shape[:axis], *x.shape[axis + 1 :])
        return np.ascontiguousarray(np.moveaxis(_images(x.shape[axis], others, rng), 0, axis))
    if _is_sound(x):
        axis = int(np.argmax(x.shape))
        sounds = np.stack([_sound(x.shape[axis], rng) for _ in range(x.size // x.shape[axis])])
        return np.moveaxis(sounds.reshape(*x.shape[:axis], *x.shape[axis + 1 :], -1), -1, axis).copy()
    return rng.standard_normal(x.shape, np.float32)


def colour_axis(x: Tensor) -> int | None:
    """The axis of an image's or a video's colours. None if the input is neither."""
    for axis in (x.rank - 3, x.rank - 1, 1) if 3 <= x.rank <= 5 else ():
        sides = (*x.shape[:axis], *x.shape[axis + 1 :])[-2:]
        if x.shape[axis] <= 4 and min(sides) >= _LEAST_SIDE:
            has_windows = any(y.is_a(*_SPATIAL) and y.is_float and _has_two_sides(y) for y in _first_layers(x))
            is_cut_into_patches = x.shape[axis] == 3 and any(weights_of(y) is not None for y in _first_layers(x))
            return axis if has_windows or is_cut_into_patches else None
    return None


def _has_two_sides(y: Tensor) -> bool:
    """A one-dimensional convolution is one over an image of a single row or column."""
    return y.op == "CumSum" or min(y.inputs[0].shape[-3:-1]) > 1


def _first_layers(x: Tensor) -> list[Tensor]:
    def passes(y: Tensor, read: Tensor) -> bool:
        return y.is_a(Kind.ELEMENTWISE, Kind.MOVEMENT, Trait.NORM, "CastIn") and not indexes(y, read)

    return [y for y, _ in uses(x, passes)]


def _is_sound(x: Tensor) -> bool:
    length = max(x.shape)
    if length < _LEAST_SOUND or x.size > length * 64:
        return False
    filters = [y for y in _first_layers(x) if y.op == "Conv2d"]  # a long stride may be folded into their channels
    is_filtered = any(y.inputs[0].shape[-1] <= 2 or x.size // length < y.inputs[0].shape[-1] for y in filters)
    is_framed = any(y.op == "Gather" and y.inputs[1].is_constant and y.size >= x.size for y in _first_layers(x))
    return is_filtered or is_framed or x.dtype == np.int16


def _images(colours: int, shape: Shape, rng: np.random.Generator) -> Array:
    """[colours, *shape]. Objects of many sizes hide each other, some textured and some flat."""
    *batch, height, width = shape
    texture = _pink_noise(shape, rng)
    images = np.empty((colours, *shape), np.float32)
    images[:] = texture
    for size in np.geomspace(0.35, 0.03, _OBJECTS):
        centre, radii = rng.random(2), size * rng.uniform(0.5, 1.5, 2)
        down = (np.linspace(0, 1, height, dtype=np.float32) - centre[0]) / radii[0]
        across = (np.linspace(0, 1, width, dtype=np.float32) - centre[1]) / radii[1]
        rows, columns = (slice(*np.searchsorted(each, (-1, 1))) for each in (down, across))
        inside = np.square(down[rows, None]) + np.square(across[columns]) < rng.choice((1, 2))  # oval or oblong
        colour = rng.standard_normal((*batch, 1, 1)) + _COLOUR * rng.standard_normal((colours, *batch, 1, 1))
        face = texture[..., rows, columns] * np.float32(rng.choice((0.05, 0.5, 1)))
        np.copyto(images[..., rows, columns], face + colour.astype(np.float32), where=inside)
    for plane in images:
        plane += _GRAIN * rng.standard_normal(shape, np.float32)
    images -= images.mean()
    images /= np.sqrt(np.vdot(images, images) / images.size)
    return images.clip(-2.5, 2.5, out=images)


def _pink_noise(shape: Shape, rng: np.random.Generator) -> Array:
    """Every octave has the same power, which makes a 1/f spectrum."""
    *batch, height, width = shape
    octaves = (max(height, width) - 1).bit_length()
    noise = np.zeros((*batch, 1, 1), np.float32)
    for octave in reversed(range(octaves)):
        rows, columns = -(-height >> octave), -(-width >> octave)
        noise = noise.repeat(2, -2)[..., :rows, :].repeat(2, -1)[..., :columns]
        noise += rng.standard_normal(noise.shape, np.float32)
        for view in (noise, noise.mT):  # a lens blurs the finest detail, and this hides the steps of the coarser
            view[..., 1:, :] += view[..., :-1, :]
            view /= 2
    return noise / noise.std()


def _sound(length: int, rng: np.random.Generator) -> Array:
    """A voice whose pitch glides, with pauses and a little hiss."""
    knots = length // min(_SYLLABLE, length // 4) + 1
    at = np.linspace(0, knots - 1, length)
    pitch = np.interp(at, np.arange(knots), rng.uniform(100, 250, knots) / 16000)
    phase = (np.cumsum(pitch) % 1 * 2 * np.pi).astype(np.float32)
    sound = 0.03 * rng.standard_normal(length, np.float32)
    for harmonic in range(1, _HARMONICS + 1):
        sound += np.sin(harmonic * phase) * np.float32(rng.uniform(0.3, 1) / harmonic)
    loudness = np.where(np.arange(knots) % 5 >= 3, _QUIET, rng.uniform(0.3, 1, knots))
    sound *= np.interp(at, np.arange(knots), loudness)
    return sound / sound.std()
