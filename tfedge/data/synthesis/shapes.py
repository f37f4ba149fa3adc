"""Random selections: the regions to manipulate, as uint8 masks (H, W) from 0 to 255."""

import cv2
import numpy as np

from tfedge.data.synthesis.pool import Outline, PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene, compute_bounds
from tfedge.imaging.masks import rasterize_polygons

UNIT_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], float)
SHAPE_WEIGHTS = {"polygon": 0.2, "rectangle": 0.2, "ellipse": 0.1, "watershed": 0.3}


def select_region(scene: Scene, pool: PhotoPool, rng: Rng, object_probability: float) -> np.ndarray:
    """Select an object of `scene` with `object_probability`, and otherwise a random shape."""
    if not (scene.objects and rng.sample_bernoulli(object_probability)):
        return select_shape(scene.pixels, pool, rng)
    selection = rasterize_polygons(rng.sample_element(scene.objects), *scene.pixels.shape[:2])
    return _snap_to_edges(selection, scene.pixels, rng) if rng.sample_bernoulli(0.6) else selection


def select_shape(pixels: np.ndarray, pool: PhotoPool, rng: Rng) -> np.ndarray:
    """Select a random shape on `pixels` (H, W, 3), independently of its annotations."""
    height, width = pixels.shape[:2]
    radius = rng.sample_log_uniform(0.055, 0.42) * np.sqrt(height * width)
    margin = np.minimum(0.6 * radius / np.array([width, height]), 0.5)
    center = rng.uniform(margin, 1 - margin) * (width, height)
    radii = radius * rng.sample_log_uniform(0.65, 1.55) ** np.array([1, -1])
    shape = rng.sample_weighted({"object": 0.2 if pool.outlined else 0} | SHAPE_WEIGHTS)
    if shape == "watershed":
        return _grow_ellipse(pixels, center, radii)
    outline = _sample_unit_outline(shape, pool, rng)
    return rasterize_polygons([points * radii + center for points in outline], height, width)


def select_background(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Select a large region, such as a sky, that touches one border and follows image edges."""
    size = np.array(pixels.shape[1::-1])
    center = np.array(rng.sample_element([(0.5, 0), (0.5, 0), (0.5, 1), (0, 0.5), (1, 0.5)]))
    radii = np.where(center == 0.5, 1.2, rng.uniform(0.2, 0.5))
    return _grow_ellipse(pixels, center * size, radii * size)


def select_half_plane(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Select a side or a corner of `pixels`, bounded by a straight or a freehand line."""
    rows, columns = np.indices(pixels.shape[:2], dtype=np.float32)
    is_axis_aligned = rng.sample_bernoulli(0.35)
    angle = rng.integers(4) * np.pi / 2 if is_axis_aligned else rng.uniform(0, 2 * np.pi)
    x, y = columns / pixels.shape[1] - 0.5, rows / pixels.shape[0] - 0.5
    normal, tangent = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    if rng.sample_bernoulli(0.8):
        wave = rng.uniform(0, 0.05) * np.sin(tangent * rng.uniform(4, 14) + rng.uniform(0, 7))
        normal += wave - rng.uniform(0, 1.5) * tangent**2
    return (normal > rng.uniform(0, 0.3)).astype(np.uint8) * 255


def _snap_to_edges(selection: np.ndarray, pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Move the boundary of a coarse `selection` onto nearby image edges."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (rng.sample_element((5, 7, 9)),) * 2)
    interior = cv2.erode(selection, kernel) > 0
    if not interior.any():
        return selection
    return _run_watershed(pixels, np.int32(2) * interior + (cv2.dilate(selection, kernel) == 0))


def _sample_unit_outline(shape: str, pool: PhotoPool, rng: Rng) -> Outline:
    """Sample an outline that spans about -1 to 1; an "object" comes from any image in `pool`."""
    if shape == "object":
        outline = rng.sample_element(rng.sample_element(pool.outlined).outlines)
        center, size = compute_bounds(outline)
        return tuple((points - center) / np.sqrt(size.prod()) * 2 for points in outline)
    if shape == "rectangle":
        return (0.85 * UNIT_SQUARE,)
    vertex_count = 48 if shape == "ellipse" else rng.sample_element((3, 3, 4, 5, 7, 10, 14, 20))
    positions, radii = np.arange(vertex_count) + rng.uniform(0, vertex_count), np.ones(1)
    if shape == "polygon":
        positions += rng.uniform(-0.25, 0.25, vertex_count)
        radii = rng.uniform(0.7, 1.3, (vertex_count, 1))
    angles = positions * 2 * np.pi / vertex_count
    return (np.column_stack([np.cos(angles), np.sin(angles)]) * radii,)


def _grow_ellipse(pixels: np.ndarray, center: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Grow an ellipse's interior to the image edges, as a quick-selection tool does."""
    markers = np.ones(pixels.shape[:2], np.int32)
    for label, scale in ((0, 1.4), (2, 0.5)):
        axes = np.maximum(radii * scale, 1).astype(int).tolist()
        cv2.ellipse(markers, center.astype(int).tolist(), axes, 0, 0, 360, label, -1)
    return _run_watershed(pixels, markers)


def _run_watershed(pixels: np.ndarray, markers: np.ndarray) -> np.ndarray:
    """Resolve unknown `markers` (0) to outside (1) or inside (2), and select the inside."""
    # OpenCV labels the outermost pixels as a boundary, so pad by one pixel.
    padded = cv2.copyMakeBorder(cv2.blur(pixels, (3, 3)), 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    labels = cv2.watershed(padded, np.pad(markers, 1, mode="edge"))[1:-1, 1:-1]
    return cv2.medianBlur((labels == 2).astype(np.uint8) * 255, 3)
