"""Draws heatmaps, boxes and captions on images, for previews and reports."""

from collections.abc import Iterable, Sequence
from itertools import batched

import cv2
import numpy as np

HEATMAP_COLOR = (255, 40, 40)
BOX_COLOR = (255, 214, 0)
TEXT_COLOR = (255, 255, 255)
BACKGROUND_INTENSITY = 32
SAMPLES_PER_SIDE = 6  # Of each pixel of a preview. Averaging every pixel is far slower.


def downscale_image(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Downscale `pixels` (H, W, ...) by area averaging, if its longer side exceeds `max_side`."""
    scale = min(1, max_side / max(pixels.shape[:2]))
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def create_preview(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Approximate `downscale_image`, in a time that is independent of the size of `pixels`."""
    if (stride := max(pixels.shape[:2]) / (SAMPLES_PER_SIDE * max_side)) > 1:
        size = [max(1, round(side / stride)) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    return downscale_image(pixels, max_side)


def draw_overlay(
    pixels: np.ndarray, heatmap: np.ndarray | None, boxes: Iterable[Sequence[float]], side: int
) -> np.ndarray:
    """Draw a heatmap and boxes over an image, centered in a square tile.

    Args:
        pixels: uint8 (H, W, 3).
        heatmap: bool or uint8 (h, w), at any resolution.
        boxes: x0, y0, x1, y1 in the coordinates of `pixels`.
        side: The tile's height and width.

    Returns:
        uint8 (side, side, 3).
    """
    tile = downscale_image(pixels, side)
    if heatmap is not None:
        intensities = heatmap * np.uint8(255) if heatmap.dtype == bool else heatmap
        resized = cv2.resize(intensities, tile.shape[1::-1], interpolation=cv2.INTER_AREA)
        opacity = resized[..., None] / 255 / 2
        tile = (tile * (1 - opacity) + opacity * HEATMAP_COLOR).astype(np.uint8)
    for box in boxes:
        x0, y0, x1, y1 = (round(v * max(tile.shape[:2]) / max(pixels.shape[:2])) for v in box)
        cv2.rectangle(tile, (x0, y0), (x1 - 1, y1 - 1), BOX_COLOR, 2)
    padding = [(gap // 2, gap - gap // 2) for gap in np.subtract(side, tile.shape[:2])]
    return np.pad(tile, (*padding, (0, 0)), constant_values=BACKGROUND_INTENSITY)


def add_caption(tile: np.ndarray, text: str) -> np.ndarray:
    """Append a line of `text` below `tile` (H, W, 3)."""
    caption = np.full((22, tile.shape[1], 3), BACKGROUND_INTENSITY, np.uint8)
    cv2.putText(caption, text, (4, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.45, TEXT_COLOR, 1, cv2.LINE_AA)
    return np.vstack([tile, caption])


def create_image_grid(tiles: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Arrange equally sized `tiles` in rows of at most `columns`."""
    columns = min(columns, len(tiles))
    padding = [np.full_like(tiles[0], BACKGROUND_INTENSITY)] * (-len(tiles) % columns)
    return np.vstack([np.hstack(row) for row in batched([*tiles, *padding], columns, strict=True)])
