"""Binarizes masks, and converts between masks, polygons and boxes."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import cv2
import numpy as np

MAX_CLASS_ID = 32  # Values up to this are class ids, not intensities.
IGNORE_VALUE = 255  # In a mask of class ids, as Pascal VOC and MMSegmentation write them.
MAX_DISCRETE_VALUES = 8  # More distinct values than this come from smoothing or compression.
SPATIAL_AXES: dict[str, Any] = {"axis": (-2, -1), "keepdims": True}
SUBPIXEL_BITS = 4
MERGE_DISTANCE_FRACTION = 0.02  # Of the image's side. Closer components are one region.
MIN_REGION_FRACTION = 0.02  # Of the largest region's area. Smaller regions get no box.
# In a box with a lower peak, pixels above two thirds of that peak end up above 127.
MIN_REGION_PEAK = 192


def binarize_mask(
    values: Any, xp: ModuleType, *, has_class_ids: bool = False, lossy: bool = False
) -> tuple[Any, Any]:
    """Separate the tampered and the ignored pixels of each mask.

    Mask files, the record parser and `fit` all use this rule.

    Args:
        values: Masks (..., H, W) of class ids, probabilities or intensities. Tensors are float32.
        xp: The namespace for `values`: `numpy`, `keras.ops` or `tf.experimental.numpy`.
        has_class_ids: Whether `IGNORE_VALUE` is ignored even in a mask that contains no class.
        lossy: Whether `values` were compressed with loss, and so cannot hold class ids.

    Returns:
        Two bool arrays shaped like `values`: the tampered pixels, and the ignored pixels.
    """
    is_ignore_value = values == IGNORE_VALUE
    uses_class_ids = (_detect_class_ids(values, is_ignore_value, xp) | has_class_ids) & (not lossy)
    ignored = is_ignore_value & uses_class_ids

    minimum, maximum = xp.min(values, **SPATIAL_AXES), xp.max(values, **SPATIAL_AXES)
    is_discrete = _detect_discrete_values(values, minimum, maximum, xp) & (not lossy)
    # Each discrete intensity is a region of its own; a smooth edge is divided at its midpoint.
    span = maximum - minimum
    threshold = minimum + xp.where(is_discrete, span / 8, span / 2)
    has_background = minimum <= maximum / 2
    bright = xp.where(has_background, values > threshold, values > 127)
    tampered = xp.where(uses_class_ids | (maximum <= MAX_CLASS_ID), values > 0.5, bright)
    return tampered & ~ignored, ignored


def _detect_class_ids(values: Any, is_ignore_value: Any, xp: ModuleType) -> Any:
    """Whether each mask holds class ids, and no other value but 0 and `IGNORE_VALUE`."""
    in_range = values <= MAX_CLASS_ID
    is_class = in_range & (values >= 1)
    # The dark values of an antialiased edge are one pixel wide, so they fill no 2x2 block.
    vertical_pairs = is_class[..., 1:, :] & is_class[..., :-1, :]
    has_region = xp.any(vertical_pairs[..., 1:] & vertical_pairs[..., :-1], **SPATIAL_AXES)
    # Without zeros, a dark region is a background that is not quite black.
    has_region = has_region & xp.any(values == 0, **SPATIAL_AXES)
    has_class = has_region | xp.any(values == 1, **SPATIAL_AXES)
    return has_class & xp.all(in_range | is_ignore_value, **SPATIAL_AXES)


def _detect_discrete_values(values: Any, minimum: Any, maximum: Any, xp: ModuleType) -> Any:
    """Whether each mask has at most `MAX_DISCRETE_VALUES` values. `unique` has no fixed shape."""
    value = minimum
    for _ in range(MAX_DISCRETE_VALUES - 1):
        value = xp.min(xp.where(values > value, values, maximum), **SPATIAL_AXES)
    return value == maximum


def rasterize_polygons(polygons: Sequence[np.ndarray], height: int, width: int) -> np.ndarray:
    """Fill `polygons`, each (N, 2) as x, y in pixels: uint8 (height, width), 255 inside."""
    mask = np.zeros((height, width), np.uint8)
    for points in polygons:
        fixed_point = np.round((points - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.fillPoly(mask, [fixed_point], 255, shift=SUBPIXEL_BITS)
    return mask


def compute_mask_boxes(mask: np.ndarray) -> np.ndarray:
    """Compute the tight box of each region. `ops.masks.compute_component_boxes` does so in-graph.

    Args:
        mask: bool (H, W).

    Returns:
        float32 (G, 4): x0, y0, x1, y1 in pixels, by descending pixel count.
    """
    if not mask.any():
        return np.zeros((0, 4), np.float32)
    distance = max(1, round(MERGE_DISTANCE_FRACTION * np.sqrt(mask.size)))
    dilated = cv2.dilate(mask.astype(np.uint8), np.ones((distance, distance), np.uint8))
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(dilated)
    areas = np.bincount(labels[mask])
    region_count = (areas >= MIN_REGION_FRACTION * areas.max()).sum()
    boxes = []
    for label in np.argsort(-areas, kind="stable")[:region_count]:
        left, top, width, height, _ = statistics[label]
        window = np.s_[top : top + height, left : left + width]
        region = mask[window] & (labels[window] == label)
        x, y, width, height = cv2.boundingRect(region.view(np.uint8))
        boxes.append((left + x, top + y, left + x + width, top + y + height))
    return np.array(boxes, np.float32)


def compute_region_mask(heatmap: np.ndarray, boxes: Iterable[Sequence[int]]) -> np.ndarray:
    """Restrict `heatmap` to `boxes`, and scale each box to a peak of at least `MIN_REGION_PEAK`.

    The scaling matters at a low threshold, where a region's heatmap can be faint or zero.

    Args:
        heatmap: uint8 (H, W).
        boxes: Non-empty x0, y0, x1, y1 in pixels of `heatmap`; x1 and y1 are exclusive.

    Returns:
        uint8 (H, W), zero outside `boxes`. A box in which `heatmap` is zero is filled.
    """
    mask = np.zeros(heatmap.shape, np.uint8)
    for x0, y0, x1, y1 in boxes:
        values, target = heatmap[y0:y1, x0:x1], mask[y0:y1, x0:x1]
        if peak := int(values.max()):
            scaled = cv2.convertScaleAbs(values, alpha=max(1, MIN_REGION_PEAK / peak))
            np.maximum(target, scaled, out=target)
        else:
            np.maximum(target, MIN_REGION_PEAK, out=target)
    return mask
