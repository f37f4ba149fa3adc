"""Detects the padding that an inpainting network, such as LaMa, added to an image."""

from typing import Literal, get_args

import numpy as np

PaddingMode = Literal["symmetric", "reflect", "edge", "constant"]
PADDING_MULTIPLES = (8, 16, 32, 64)
MAX_ERROR_RATIO = 0.5  # Of the padding's prediction error to that of the pixels beside it.
MAX_SHIFTED_ERROR_RATIO = 0.6  # The same, to the error if the padding began one pixel earlier.


def compute_padding_multiple(mask_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> int:
    """Return the multiple to which `mask_shape` rounds up as `image_shape`, or 0 if none does."""
    for multiple in PADDING_MULTIPLES:
        if tuple(-(-side // multiple) * multiple for side in mask_shape) == image_shape:
            return multiple
    return 0


def detect_padding_mode(pixels: np.ndarray, height: int, width: int) -> PaddingMode | None:
    """Return the `np.pad` mode that explains the pixels below `height` and right of `width`.

    A resized image can have the same size as a padded one. Only in a padded one does the mode
    predict those pixels far better than it predicts an equal band just inside them, or one
    that is shifted by a pixel.
    """
    axes = [
        (rows, size, len(rows) - size)
        for rows, size in ((pixels, height), (pixels.swapaxes(0, 1), width))
        if size < len(rows) < 1.5 * size
    ]
    ratios: dict[PaddingMode, float] = {}
    for mode in get_args(PaddingMode):
        error = sum(_compute_error(rows, size, count, mode) for rows, size, count in axes)
        control = sum(_compute_error(rows, size - count, count, mode) for rows, size, count in axes)
        shifted = sum(_compute_error(rows, size - 1, count, mode) for rows, size, count in axes)
        if error < MAX_ERROR_RATIO * control and error < MAX_SHIFTED_ERROR_RATIO * shifted:
            ratios[mode] = error / control
    return min(ratios, key=ratios.__getitem__, default=None)


def _compute_error(array: np.ndarray, start: int, row_count: int, mode: PaddingMode) -> float:
    """Sum the absolute error of `row_count` rows from `start`, predicted from the rows above."""
    source = array[max(start - row_count - 1, 0) : start].astype(np.float32)
    predicted = np.pad(source, ((0, row_count), (0, 0), (0, 0)), mode)[-row_count:]
    return float(np.abs(predicted - array[start : start + row_count]).sum())
