"""Realistic inputs for the benchmark's models."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from skimage import data

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTRED = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
SENTENCES = [
    "The night train stopped for an hour outside the border town while the crew changed, and most of the passengers "
    "got down to stretch their legs. Someone sold tea from a cart. When we moved again the sky over the hills was "
    "already turning grey, and nobody in our carriage went back to sleep until well after the last tunnel.",
    "Which cable do I need to connect a second monitor?",
    "Simmer the lentils for twenty minutes, then add salt and lemon.",
    "A warm, funny book that loses its way only in the last chapter.",
    "Sales fell by 3.1 percent in March, and the company has frozen hiring until the autumn.",
    "See you at six!",
    "Tides are higher at new moon because the sun and the moon then pull along the same line.",
    "Parcel 40417 never arrived; please send it again or cancel the order.",
]
LABELS = ["Exit this way", "Room 214", "Open 9-17h", "Batch 7731-C", "Mind the step", "Price: $12.50", "Lot 88 sold"]


def photos(side: int) -> list[Image.Image]:
    """scikit-image's sample photographs."""
    arrays = (data.chelsea(), data.astronaut(), data.coffee(), data.rocket(), data.camera(), data.coins(), data.brick())
    return [ImageOps.fit(Image.fromarray(array).convert("RGB"), (side, side)) for array in arrays]


def printed(lines: Sequence[str], width: int, height: int) -> Image.Image:
    """As many lines of dark text as fit on grainy paper."""
    grain = np.random.default_rng(0).normal(230, 4, (height, width, 3))
    page = Image.fromarray(grain.astype(np.uint8))
    ImageDraw.Draw(page).multiline_text((6, 4), "\n".join(lines), (30, 30, 40), ImageFont.load_default(30), spacing=50)
    return page


def pixels(image: Image.Image, norm: tuple[Sequence[float], Sequence[float]]) -> np.ndarray:
    scaled = (np.asarray(image) / 255 - norm[0]) / norm[1]
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None], np.float32)


def vowels(seconds: float, seed: int) -> np.ndarray:
    """Speech-like sound at 16 kHz: a wavering pitch through resonances that change four times a second."""
    rng, time = np.random.default_rng(seed), np.arange(int(seconds * 16000)) / 16000
    pitch = 130 + 20 * np.sin(5 * time + seed)
    resonances = rng.uniform((250, 850, 2200), (750, 2200, 3000), (int(seconds * 4) + 1, 3))[(time * 4).astype(int)].T
    phase = 2 * np.pi * np.cumsum(pitch) / 16000
    harmonics = (np.sin(k * phase) / k * (1 / (1 + ((k * pitch - resonances) / 80) ** 2)).sum(0) for k in range(1, 30))
    voice = sum(harmonics) * np.sin(4 * np.pi * time) ** 2
    return (0.5 * voice / np.abs(voice).max() + rng.normal(0, 0.002, time.shape)).astype(np.float32)
