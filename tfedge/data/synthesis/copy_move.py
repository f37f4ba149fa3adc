"""Copy-move forgeries: a region of an image is pasted elsewhere in the same image.

Both entry points warp and blend with `compositing`, and differ in what they sample.
`copy_move_region` makes the easily visible copies that train the R-CNN branch on small views.
`add_copy_moves` makes concealed copies in full-size images, with the ground-truth transforms
that train the copy-move verifier.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from tfedge.data.synthesis import camera, compositing, shapes
from tfedge.data.synthesis.pool import Outline, PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene, compute_bounds, get_window
from tfedge.imaging.masks import rasterize_polygons

CANVAS_FRACTION = 0.6  # Shapes are drawn on a square of this fraction of the short side,
MIN_CANVAS_SIZE = 180  # or of this many pixels.
BOUNDARY_WEIGHTS = {"hard": 0.25, "soft": 0.2, "feathered": 0.25, "healed": 0.3}
# A careful forger pastes where the copy blends in, often over a similar but genuine object.
DESTINATION_WEIGHTS = {"uniform": 0.25, "adjacent": 0.25, "best match": 0.5}
MAX_OVERLAP = 0.3  # The fraction of a source that its own copy may cover.
TEMPLATE_MATCHING_SIZE = 200  # The long side at which the best match is searched.
MAX_ATTEMPTS = 16


@dataclass(frozen=True)
class CopyMove:
    """The ground truth of one copy."""

    mask: np.ndarray  # (H, W) bool, True in the copy.
    to_source: np.ndarray  # (2, 3), from x, y in the copy to the source; pixel edges are integers.

    def map_to_source(self, points: np.ndarray) -> np.ndarray:
        """Map `points` (N, 2) of the copy to their source coordinates."""
        return points @ self.to_source[:, :2].T + self.to_source[:, 2]


def copy_move_region(host: Scene, pool: PhotoPool, rng: Rng) -> compositing.MaskedImage:
    """Copy one region within `host`. The mask is empty if the copy overlaps its source."""
    selection = shapes.select_region(host, pool, rng, 0.5)
    covers_object = len(host.objects) > 1 and rng.sample_bernoulli(0.2)
    target = compute_bounds(rng.sample_element(host.objects))[0] if covers_object else None
    transform = compositing.sample_placement(selection, rng, avoid_source=True, target=target)
    pixels, mask = compositing.paste_selection(host.pixels, host.pixels, selection, transform, rng)
    overlaps_source = np.count_nonzero(selection[mask]) > 0.4 * mask.sum()
    return pixels, np.zeros_like(mask) if overlaps_source else mask


def add_copy_moves(
    pixels: np.ndarray, objects: list[Outline], pool: PhotoPool, rng: Rng, count: int
) -> tuple[np.ndarray, list[CopyMove]]:
    """Add up to `count` copies, each disjoint from the other copies and their sources.

    Args:
        pixels: uint8 (H, W, 3); not modified.
        objects: Outlines in pixel coordinates, which are sometimes the copied region.
        pool: Supplies further object shapes.

    Returns:
        The tampered pixels (H, W, 3), and the ground truth of each copy.
    """
    pixels, occupied, copies = pixels.copy(), np.zeros(pixels.shape[:2], bool), list[CopyMove]()
    for _ in range(MAX_ATTEMPTS):
        selection, origin = _select_source(pixels, objects, pool, rng)
        linear, source_size = _sample_linear_transform(rng), np.array(selection.shape[::-1])
        size = np.ceil(abs(linear) @ source_size).astype(int)
        if not selection.any() or (size >= pixels.shape[1::-1]).any():
            continue
        # OpenCV's origin is a pixel center. A pure translation yields an integer offset.
        affine = np.column_stack([linear, (size - 1) / 2 - linear @ (source_size - 1) / 2])
        source = get_window(origin, source_size)
        kernel = rng.sample_element((cv2.INTER_LINEAR, cv2.INTER_CUBIC))
        patch, alpha = compositing.warp_selection(pixels[source], selection, affine, size, kernel)
        corner = _sample_destination(pixels, patch, origin + (source_size - size) / 2, rng)
        target, (mask, source_mask) = get_window(corner, size), np.zeros((2, *occupied.shape), bool)
        mask[target], source_mask[source] = alpha > 127, selection > 127
        overlap = np.count_nonzero(mask & source_mask) / np.count_nonzero(selection)
        if not mask.any() or (occupied & (mask | source_mask)).any() or overlap > MAX_OVERLAP:
            continue
        pixels[target] = _blend_copy(_perturb_copy(patch, rng), pixels[target], alpha, rng)
        inverse = np.linalg.inv(linear)
        offset = origin + source_size / 2 - inverse @ (corner + size / 2)
        copies.append(CopyMove(mask, np.column_stack([inverse, offset])))
        if len(copies) == count:
            break
        occupied |= mask | source_mask
    return pixels, copies


def _select_source(
    pixels: np.ndarray, objects: list[Outline], pool: PhotoPool, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 selection, cropped with a margin for feathering, and its corner (x, y)."""
    size, origin = np.array(pixels.shape[1::-1]), np.zeros(2, int)
    if objects and rng.sample_bernoulli(0.5):
        selection = rasterize_polygons(rng.sample_element(objects), *pixels.shape[:2])
    else:
        side = min(size.min(), max(round(CANVAS_FRACTION * size.min()), MIN_CANVAS_SIZE))
        origin = rng.integers(size - side + 1)
        selection = shapes.select_shape(pixels[get_window(origin, np.full(2, side))], pool, rng)
    corner, box_size = np.reshape(cv2.boundingRect(selection), (2, 2))
    margin = 3 + box_size.min() // 8
    low, high = np.maximum(corner - margin, 0), corner + box_size + margin
    return selection[get_window(low, high - low)], origin + low


def _sample_destination(
    pixels: np.ndarray, patch: np.ndarray, origin: np.ndarray, rng: Rng
) -> np.ndarray:
    """Sample the corner (x, y) at which to paste `patch`, which covers its source at `origin`."""
    size, patch_size = np.array(pixels.shape[1::-1]), np.array(patch.shape[1::-1])
    strategy = rng.sample_weighted(DESTINATION_WEIGHTS)
    if strategy == "uniform":
        return rng.integers(size - patch_size)
    if strategy == "adjacent":
        offset = rng.sample_element((-1, 1)) * rng.uniform(0.5, 2), rng.normal(0, 0.1)
        corner = origin + patch_size * offset
    else:
        step = int(np.ceil(size.max() / TEMPLATE_MATCHING_SIZE))
        errors = cv2.matchTemplate(pixels[::step, ::step], patch[::step, ::step], cv2.TM_SQDIFF)
        corners = np.indices(errors.shape)[::-1].reshape(2, -1).T * step
        is_distant = (abs(corners - origin) > 0.7 * patch_size).any(axis=1)
        corner = corners[np.where(is_distant, errors.ravel(), np.inf).argmin()]
    return np.clip(corner, 0, size - patch_size).astype(int)


def _sample_linear_transform(rng: Rng) -> np.ndarray:
    """Sample the linear part (2, 2) of a copy's transform."""
    if rng.sample_bernoulli(0.45):
        return np.eye(2)
    angle = rng.sample_element((0, 0, 0, rng.normal(0, 12), rng.uniform(-180, 180)))
    scales = 1, 1, rng.sample_log_uniform(0.8, 1.25), rng.sample_log_uniform(0.5, 2)
    linear = cv2.getRotationMatrix2D((0, 0), angle, rng.sample_element(scales))[:, :2]
    x_scale = rng.sample_log_uniform(0.8, 1.25) if rng.sample_bernoulli(0.15) else 1
    return linear * (-x_scale if rng.sample_bernoulli(0.35) else x_scale, 1)


def _perturb_copy(patch: np.ndarray, rng: Rng) -> np.ndarray:
    if rng.sample_bernoulli(0.06):
        patch = camera.blur_image(patch, rng.uniform(0.5, 1.2))
    if rng.sample_bernoulli(0.2):
        gains = rng.sample_log_uniform(0.75, 1.3) * rng.uniform(0.9, 1.1, 3)
        mixing = np.eye(3)[rng.permutation(3)] if rng.sample_bernoulli(0.15) else np.eye(3)
        patch = cv2.transform(patch, np.column_stack([mixing * gains, [rng.uniform(-15, 15)] * 3]))
    return patch


def _blend_copy(patch: np.ndarray, target: np.ndarray, alpha: np.ndarray, rng: Rng) -> np.ndarray:
    boundary = rng.sample_weighted(BOUNDARY_WEIGHTS)
    if boundary == "healed":
        left, top, width, height = cv2.boundingRect(alpha[1:-1, 1:-1])
        if min(width, height) > 8 and rng.sample_bernoulli(0.5):
            center = 1 + left + width // 2, 1 + top + height // 2
            return cv2.seamlessClone(patch, target, alpha.copy(), center, cv2.NORMAL_CLONE)
        patch = compositing.match_tones(patch, target, alpha > 127)
    alpha = compositing.soften_boundary(alpha, boundary, rng, 1.0, max(2, min(alpha.shape) / 20))
    return compositing.blend_images(patch, target, alpha)
