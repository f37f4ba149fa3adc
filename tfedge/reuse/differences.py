"""Finds the regions in which two aligned copies of a photograph differ."""

from functools import reduce

import cv2
import numpy as np

from tfedge.reuse.alignment import AlignedPair
from tfedge.structures import EMPTY_BOXES, NormalizedBoxes

MAX_DIFFERENCES = 16
SAMPLE_COUNT = 1000  # Pixels, for the color fit.
MAX_MONOCHROME_DEVIATION = 4  # Intensity levels.
MIN_RESIDUAL = 18  # Intensity levels.
EDGE_TOLERANCE = 0.3  # A fraction of the local range: resampling and sharpening change edges.
NOISE_TOLERANCE = 3  # A multiple of the 90th percentile of the residual.
MIN_REGION_PIXELS = 8
MERGE_DISTANCE = 15  # Pixels.


def find_differences(pair: AlignedPair) -> NormalizedBoxes:
    """Return the boxes in which the images differ after a global color fit, largest first."""
    indices = np.flatnonzero(pair.interior)
    if not len(indices):
        return EMPTY_BOXES
    indices = indices[np.linspace(0, len(indices) - 1, SAMPLE_COUNT, dtype=int)]
    query, earlier = (cv2.GaussianBlur(image, (3, 3), 0) for image in (pair.query, pair.earlier))
    source, target = earlier, query
    if _is_monochrome(earlier, indices):  # Color can be mapped to gray or sepia, but not back.
        source, target = query, earlier
    source = _fit_colors(source, target, indices)
    residual = reduce(cv2.max, cv2.split(cv2.absdiff(source, target)))
    noise = float(np.quantile(residual.ravel()[indices], 0.9))
    threshold = round(MIN_RESIDUAL + NOISE_TOLERANCE * noise)
    kernel = np.ones((5, 5), np.uint8)
    ranges = (
        cv2.morphologyEx(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.MORPH_GRADIENT, kernel)
        for image in (source, target)
    )
    residual = cv2.addWeighted(residual, 1, cv2.min(*ranges), -EDGE_TOLERANCE, 0)
    return _compute_region_boxes((residual > threshold) & pair.interior)


def _is_monochrome(image: np.ndarray, indices: np.ndarray) -> bool:
    """Return whether the colors at the flat `indices` lie near one line in RGB space."""
    variances = np.linalg.eigvalsh(np.cov(image.reshape(-1, 3)[indices].T))
    return variances[1] < MAX_MONOCHROME_DEVIATION**2


def _fit_colors(source: np.ndarray, target: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Map `source` to the colors of `target` with a color matrix, then a curve per channel."""
    colors, targets = (image.reshape(-1, 3)[indices].astype(float) for image in (source, target))
    correction = _fit_correction(np.column_stack([colors, np.ones(len(colors))]), targets - colors)
    source = cv2.transform(source, np.eye(3, 4) + correction.T)
    powers = np.vander(np.linspace(-1, 1, 256), 5)
    corrections = [
        powers @ _fit_correction(powers[levels], (values - levels)[:, None])
        for levels, values in zip(source.reshape(-1, 3)[indices].T, targets.T, strict=True)
    ]
    curves = np.arange(256)[:, None, None] + np.stack(corrections, axis=2)
    return cv2.LUT(source, curves.round().clip(0, 255).astype(np.uint8))


def _fit_correction(inputs: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Regress `errors` (N, E) on `inputs` (N, I), with low weights on outliers such as edits."""
    residuals = errors - np.median(errors, axis=0)
    # Gray channels are collinear, and a curve is unconstrained at the levels that no sample has.
    ridge = 1e-3 * np.eye(inputs.shape[1])
    for _ in range(3):
        weighted = inputs / (np.square(residuals).sum(axis=1, keepdims=True) + 25)
        solution = np.linalg.solve(weighted.T @ inputs + ridge, weighted.T @ errors)
        residuals = errors - inputs @ solution
    return solution


def _compute_region_boxes(mask: np.ndarray) -> NormalizedBoxes:
    """Return disjoint boxes around the clusters of pixels in bool `mask` (h, w), largest first."""
    mask = mask.view(np.uint8)
    merged = cv2.dilate(mask, np.ones((MERGE_DISTANCE, MERGE_DISTANCE), np.uint8))
    rectangles = _list_rectangles(merged)
    while len(rectangles) > 1:
        for rectangle in rectangles:
            cv2.rectangle(merged, rectangle, (1,), cv2.FILLED)
        previous_count, rectangles = len(rectangles), _list_rectangles(merged)
        if len(rectangles) == previous_count:
            break
    regions = []
    for left, top, width, height in rectangles:
        window = mask[top : top + height, left : left + width]
        if (pixel_count := cv2.countNonZero(window)) >= MIN_REGION_PIXELS:
            x, y, width, height = cv2.boundingRect(window)
            regions.append((pixel_count, left + x, top + y, left + x + width, top + y + height))
    boxes = np.array(sorted(regions, reverse=True)[:MAX_DIFFERENCES]).reshape(-1, 5)[:, 1:]
    return boxes / np.tile(mask.shape[::-1], 2)


def _list_rectangles(mask: np.ndarray) -> list[cv2.typing.Rect]:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return list(map(cv2.boundingRect, contours))
