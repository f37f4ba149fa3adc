"""Warping, blending and tone matching, which all manipulations share, and splicing."""

from collections.abc import Sequence

import cv2
import numpy as np

from tfedge.data.synthesis import camera, shapes
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene, sample_view

type MaskedImage = tuple[np.ndarray, np.ndarray]  # Pixels (H, W, 3) and their mask (H, W).


def splice_region(host: Scene, pool: PhotoPool, rng: Rng) -> MaskedImage:
    """Paste a region of another image, which has its own camera pipeline, into `host`."""
    is_object = rng.sample_bernoulli(0.4)
    view = sample_view(pool, len(host.pixels), rng, centered=is_object)
    donor = camera.simulate_camera_pipeline(view.pixels, rng)
    if rng.sample_bernoulli(0.16):
        select = shapes.select_background if rng.sample_bernoulli(0.5) else shapes.select_half_plane
        return paste_selection(host.pixels, donor, select(host.pixels, rng), np.eye(2, 3), rng)
    selection = shapes.select_region(view, pool, rng, float(is_object))
    return paste_selection(host.pixels, donor, selection, sample_placement(selection, rng), rng)


def blend_images(foreground: np.ndarray, background: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Alpha-blend two uint8 images (H, W, 3); `alpha` is (H, W) from 0 to 255."""
    weight = alpha.astype(np.float32) / 255
    return cv2.blendLinear(foreground, background, weight, 1 - weight)


def warp_selection(
    pixels: np.ndarray, selection: np.ndarray, affine: np.ndarray, size: Sequence[int], kernel: int
) -> MaskedImage:
    """Warp `pixels` and their `selection` by `affine` (2, 3) to `size` (width, height)."""
    warped = cv2.warpAffine(pixels, affine, size, None, kernel, cv2.BORDER_REPLICATE)
    return warped, cv2.warpAffine(selection, affine, size)


def soften_boundary(
    alpha: np.ndarray, boundary: str, rng: Rng, max_soft_sigma: float, max_feather_sigma: float
) -> np.ndarray:
    """Blur `alpha` (H, W) widely for a "feathered" `boundary`, and slightly unless "hard"."""
    if boundary == "hard":
        return alpha
    if boundary == "feathered":
        return camera.blur_image(alpha, rng.sample_log_uniform(1, max_feather_sigma))
    return camera.blur_image(alpha, rng.uniform(0.4, max_soft_sigma))


def paste_selection(
    host: np.ndarray, donor: np.ndarray, selection: np.ndarray, transform: np.ndarray, rng: Rng
) -> MaskedImage:
    """Paste `selection` of `donor` into `host` by `transform` (2, 3); the mask is bool."""
    if rng.sample_bernoulli(0.3):
        operation = rng.sample_element((cv2.erode, cv2.dilate))
        iteration_count = rng.sample_element((1, 1, 2))
        selection = operation(selection, np.ones((3, 3), np.uint8), iterations=iteration_count)
    kernel = rng.sample_element((cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_CUBIC))
    warped, alpha = warp_selection(donor, selection, transform, host.shape[1::-1], kernel)
    boundary = rng.sample_weighted({"hard": 0.25, "soft": 0.5, "feathered": 0.25})
    alpha = soften_boundary(alpha, boundary, rng, 0.9, 3)
    if rng.sample_bernoulli(0.35):
        color_difference = np.subtract(cv2.mean(host, alpha), cv2.mean(warped, alpha))[:3]
        offsets = color_difference * rng.uniform(0.1, 0.6)
        warped = cv2.transform(warped, np.column_stack([np.eye(3), offsets]))
    return blend_images(warped, host, alpha), alpha > 127


def sample_placement(
    selection: np.ndarray, rng: Rng, avoid_source: bool = False, target: np.ndarray | None = None
) -> np.ndarray:
    """Sample a flip, scale, rotation and translation that keep most of `selection` visible.

    Args:
        selection: uint8 (H, W).
        avoid_source: Whether to minimize the overlap with the original position.
        target: The new center (x, y); random if None.

    Returns:
        An affine transform (2, 3).
    """
    corner, size = np.reshape(cv2.boundingRect(selection), (2, 2))
    image_size, center = np.array(selection.shape[::-1]), corner + size // 2
    scale = rng.sample_log_uniform(0.6, 1.4) if rng.sample_bernoulli(0.45) else 1.0
    if max(size / image_size) > (0.55 if avoid_source else 0.9) and rng.sample_bernoulli(0.7):
        scale = rng.uniform(0.45, 0.8)
    angle = rng.normal(0, 18) if rng.sample_bernoulli(0.25) else 0.0
    x_scale = -1 if rng.sample_bernoulli(0.2) else 1
    linear = cv2.getRotationMatrix2D((0, 0), angle, scale)[:, :2] * (x_scale, 1)

    if target is None:
        margin = np.minimum(0.4 * size * scale, image_size / 2)
        candidates = rng.uniform(margin, image_size - margin, (8, 2))
        if avoid_source and rng.sample_bernoulli(0.4):
            candidates[:, 1] = center[1] + rng.normal(0, 4, 8)  # Copies often stay on the ground.
        distances = np.minimum((abs(candidates - center) / np.maximum(size, 1)).max(axis=1), 1)
        target = candidates[distances.argmax() if avoid_source else 0]
    # Round the offset, so that a pure translation does not resample.
    return np.column_stack([linear, np.round(target - linear @ center)])


def match_tones(foreground: np.ndarray, background: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Shade `foreground` to equal `background` at the boundary of bool `mask`, keeping texture."""
    offsets = _interpolate_membrane(background.astype(np.float32) - foreground, mask)
    return camera.clip_to_uint8(foreground + offsets + 0.5)


def _interpolate_membrane(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Solve Laplace's equation inside `mask` for float32 `values` (H, W, 3), coarse to fine."""
    solution = values.copy()
    if min(mask.shape) > 6:
        coarse_mask = cv2.pyrDown(mask.astype(np.float32)) > 0.5
        coarse_solution = _interpolate_membrane(cv2.pyrDown(values), coarse_mask)
        cv2.copyTo(cv2.resize(coarse_solution, mask.shape[::-1]), mask.view(np.uint8), solution)
    for _ in range(12):
        cv2.copyTo(cv2.blur(solution, (3, 3)), mask.view(np.uint8), solution)
    return solution
