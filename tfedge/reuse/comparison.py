"""Decides whether two aligned images are one photograph, from the correlation of their detail.

In a copy, a block either correlates almost perfectly or was edited. In a second shot of the same
subject, parallax and lighting lower the correlation of many blocks moderately.
"""

import cv2
import numpy as np

from tfedge.reuse.alignment import AlignedPair

# The overlap's minimum fraction of the image that it covers more, and of the other.
MIN_COVERAGES = 0.5, 0.06
BLOCK_SIDE = 12
MIN_BLOCK_CONTRAST = 2.5  # RMS intensity of the band-pass image.
MIN_TEXTURED_BLOCKS = 8
WEAK_CORRELATION, STRONG_CORRELATION, EXACT_CORRELATION = 0.7, 0.85, 0.95
# Fractions of the textured blocks.
MIN_STRONG_FRACTION = 0.8
MIN_STRONG_FRACTION_OF_PAGE = 0.95
MIN_EXACT_FRACTION = 0.5
MIN_EXACT_TO_WEAK_RATIO = 0.75
BACKGROUND_RANGE = 17  # Intensity levels.
MIN_PAGE_BACKGROUND = 0.5  # A fraction of the overlap.


def is_same_photograph(pair: AlignedPair) -> bool:
    """Return whether one image is a copy of the other, possibly with local edits."""
    if np.less(sorted(pair.coverages, reverse=True), MIN_COVERAGES).any():
        return False
    grays = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (pair.query, pair.earlier)]
    correlations = _correlate_textured_blocks(grays[0], grays[1], pair.interior)
    if len(correlations) < MIN_TEXTURED_BLOCKS:
        return False
    weak, strong, exact = (
        np.count_nonzero(correlations > threshold) / len(correlations)
        for threshold in (WEAK_CORRELATION, STRONG_CORRELATION, EXACT_CORRELATION)
    )
    # Distinct receipts, forms and dialogs share a template, which correlates as a copy does.
    if all(_is_page(gray, pair.interior) for gray in grays):
        return bool(strong >= MIN_STRONG_FRACTION_OF_PAGE)
    is_edited_copy = exact >= max(MIN_EXACT_FRACTION, MIN_EXACT_TO_WEAK_RATIO * weak)
    return bool(strong >= MIN_STRONG_FRACTION or is_edited_copy)


def _correlate_textured_blocks(
    first: np.ndarray, second: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return the correlation (B,) in each block of `mask` in which either gray image has detail."""
    rows, columns = (side // BLOCK_SIDE for side in mask.shape)
    if not rows * columns:
        return np.zeros(0)

    def average_blocks(values: np.ndarray) -> np.ndarray:
        values = values[: rows * BLOCK_SIDE, : columns * BLOCK_SIDE]
        return cv2.resize(values, (columns, rows), interpolation=cv2.INTER_AREA).ravel()

    first, second = _apply_band_pass(first), _apply_band_pass(second)
    contrasts = np.sqrt([average_blocks(first * first), average_blocks(second * second)])
    is_inside = average_blocks(mask * np.uint8(255)) == 255
    is_selected = is_inside & (contrasts.max(axis=0) > MIN_BLOCK_CONTRAST)
    return (average_blocks(first * second) / (contrasts.prod(axis=0) + 1e-3))[is_selected]


def _apply_band_pass(gray: np.ndarray) -> np.ndarray:
    values = gray.astype(np.float32)
    detail = cv2.GaussianBlur(values, (5, 5), 1)
    return cv2.subtract(detail, cv2.boxFilter(gray, cv2.CV_32F, (7, 7), dst=values), dst=detail)


def _is_page(gray: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether most of `mask` is a background of one intensity."""
    counts = np.bincount(gray[::4, ::4][mask[::4, ::4]], minlength=256)
    background_count = np.convolve(counts, np.ones(BACKGROUND_RANGE)).max()
    return bool(background_count > MIN_PAGE_BACKGROUND * counts.sum())
