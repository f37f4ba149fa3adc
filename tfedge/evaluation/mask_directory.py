"""Reads another tool's heatmaps from a directory, as predictions to evaluate."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tfedge.data.layouts.file_tree import get_stem, normalize_name
from tfedge.data.layouts.masks import read_mask
from tfedge.errors import DataError, ImageError
from tfedge.evaluation.evaluator import create_result, has_tampered_mask
from tfedge.imaging.orientation import apply_orientation, invert_orientation
from tfedge.imaging.reading import find_images, open_image, read_image
from tfedge.structures import Example, Predictions, Result
from tfedge.utils.paths import AnyPath

MASK_SUFFIX = re.compile(r"[_.-](mask|map|pred|prediction|output|heatmap)$")
GRAY_TOLERANCE = 8  # The maximum difference between the channels of a lossy grayscale file.


class MaskDirectory:
    """Grayscale heatmaps of any size, named after their images, in which white means tampered."""

    def __init__(self, directory: AnyPath) -> None:
        self.directory, files = directory, find_images(directory)
        if not files:
            raise DataError(f"--masks must be a directory of images; received {directory}")
        self._by_name = defaultdict(list)
        for file in files:
            for name in {get_stem(file), MASK_SUFFIX.sub("", get_stem(file))}:
                self._by_name[name].append(file)
        # A single faint heatmap could contain only 0 and 1 too, but not all of them.
        self._gain = 1 if any(_read_heatmap(file).max() > 1 for file in files) else 255

    def read_predictions(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Result]]:
        """Pair every example that has a tampered region with its heatmap's result."""
        owners: dict[AnyPath, str] = {}
        for example in filter(has_tampered_mask, examples):
            file = self._find_file(Path(example.name))
            if owners.setdefault(file, example.name) != example.name:
                raise DataError(f"{file} could be the mask of {owners[file]} or {example.name}")
            heatmap = _align_with_stored_pixels(_read_heatmap(file) * self._gain, example)
            predictions = Predictions.from_heatmap(heatmap)
            yield example, create_result(str(self.directory), predictions, example)

    def _find_file(self, image: Path) -> AnyPath:
        files = self._by_name[normalize_name(image.name)] or self._by_name[get_stem(image)]
        files = [file for file in files if file.parent.name == image.parent.name] or files
        if len(files) != 1:
            # Skipping the image would favor a tool that writes no file when it detects nothing.
            raise DataError(f"{self.directory} has {len(files) or 'no'} masks named after {image}")
        return files[0]


def _read_heatmap(file: AnyPath) -> np.ndarray:
    try:
        with open_image(file) as image:
            if image.has_transparency_data and np.asarray(image.convert("LA"))[..., 1].min() < 255:
                return read_mask(file)[0] * np.uint8(255)
        stored = read_image(file)
    except ImageError as error:
        raise DataError(f"{file}: {error}") from error
    if np.ptp(stored.pixels, axis=2).max() > GRAY_TOLERANCE:
        raise DataError(f"{file} is in color; a heatmap must be grayscale, with white for tampered")
    return apply_orientation(stored.pixels[..., 1], stored.orientation)


def _align_with_stored_pixels(heatmap: np.ndarray, example: Example) -> np.ndarray:
    """A heatmap is upright, unless its aspect ratio shows that the tool ignored EXIF."""
    orientation = example.stored_image.orientation if example.stored_image else 1
    if orientation > 4 and np.diff(heatmap.shape) * np.diff(example.pixels.shape[:2]) > 0:
        return heatmap
    return apply_orientation(heatmap, invert_orientation(orientation))
