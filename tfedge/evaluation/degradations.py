"""The degradations of the paper's Figure 6, and downscaling."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from tfedge.imaging.reading import read_image
from tfedge.structures import Example

DEGRADATION_LEVELS = {
    "noise variance": (5, 10, 15),  # On the 0-255 scale.
    "blur variance": (0.5, 1.0, 1.5),
    "JPEG quality": (85, 70, 55),
    "scale": (0.75, 0.5, 0.25),
}


class Degradation(NamedTuple):
    """One key of `DEGRADATION_LEVELS`, at one strength."""

    family: str
    level: float

    def __str__(self) -> str:
        return f"{self.family} {self.level:g}"

    def apply(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Degrade `examples`. Noise is seeded by position, so every predictor gets the same."""
        for seed, example in enumerate(examples):
            pixels = example.pixels
            if self.family == "noise variance":
                noise = np.random.default_rng(seed).standard_normal(pixels.shape, np.float32)
                pixels = np.round(pixels + noise * self.level**0.5).clip(0, 255).astype(np.uint8)
                yield replace(example, pixels=pixels)
            elif self.family == "blur variance":
                yield replace(example, pixels=cv2.GaussianBlur(pixels, (3, 3), self.level**0.5))
            elif self.family == "JPEG quality":
                Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=int(self.level))
                image = read_image(file.getvalue())
                yield replace(example, pixels=image.pixels, stored_image=image)
            else:
                size = [max(1, round(side * self.level)) for side in pixels.shape[1::-1]]
                pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
                yield example.with_resized_pixels(pixels)


DEGRADATIONS = [
    Degradation(family, level) for family, levels in DEGRADATION_LEVELS.items() for level in levels
]
