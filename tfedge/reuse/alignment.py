"""Estimates the affine transform between two thumbnails, and resamples them to one frame."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from tfedge.reuse.features import IS_NEGATED_BY_MIRRORING, downscale_image, pack_codes
from tfedge.structures import NormalizedBoxes

MAX_HAMMING_DISTANCE = 13
MIN_INLIERS = 4
MAX_KEYPOINT_ERROR = 4.0  # Pixels.
MAX_SCALE_RATIO = 8
BORDER_WIDTH = 4  # Pixels. Filters near the overlap's border read what only one image has.
MAX_TRACKED_POINTS = 64
MAX_TRACKING_ERROR = 0.35  # Pixels, at half resolution.

_HALVING = np.diag([0.5, 0.5, 1])  # The coordinate change of `cv2.pyrDown`.
_UNIT_IMAGE = np.zeros((1, 1))  # Its pixel coordinates are normalized ones minus 0.5.
_MIRROR_MASK = pack_codes(IS_NEGATED_BY_MIRRORING[None])[0]

type Transform = np.ndarray  # float64 (3, 3), affine, between pixel centers.


class Keypoints(NamedTuple):
    points: np.ndarray  # float32 (N, 2)
    codes: np.ndarray  # uint64 (N,)


class AlignedPair(NamedTuple):
    """Two images in the frame of the first, at the lower of their resolutions."""

    query: np.ndarray  # uint8 (h, w, 3)
    earlier: np.ndarray  # uint8 (h, w, 3)
    interior: np.ndarray  # bool (h, w), True in their overlap, less `BORDER_WIDTH`.
    to_earlier: Transform  # See `map_boxes`.
    coverages: tuple[float, float]  # The overlap's fraction of each whole image.

    def map_boxes(self, boxes: NormalizedBoxes) -> NormalizedBoxes:
        """Return the bounding boxes, in the whole earlier image, of `boxes` in the query."""
        corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - 0.5
        corners = corners @ self.to_earlier[:2, :2].T + self.to_earlier[:2, 2] + 0.5
        return np.hstack([corners.min(axis=1), corners.max(axis=1)]).clip(0, 1)


def estimate_transform(query: Keypoints, earlier: Keypoints) -> tuple[int, Transform | None]:
    """Return the inlier count and the transform from `earlier` to `query`, or (0, None)."""
    best: tuple[int, Transform | None] = 0, None
    if not len(query.codes) or not len(earlier.codes):
        return best
    for sign, codes in ((1, earlier.codes), (-1, earlier.codes ^ _MIRROR_MASK)):
        distances = np.bitwise_count(query.codes[:, None] ^ codes)
        nearest = distances.argmin(axis=1)
        is_mutual = distances.argmin(axis=0)[nearest] == np.arange(len(nearest))
        is_matched = is_mutual & (distances.min(axis=1) <= MAX_HAMMING_DISTANCE)
        if is_matched.sum() < max(MIN_INLIERS, best[0]):
            continue
        source = earlier.points[nearest[is_matched]] * np.array([sign, 1], np.float32)
        target = query.points[is_matched]
        # A similarity needs fewer inliers, and only a full affine fits a changed aspect ratio.
        for estimate, extra_count in ((cv2.estimateAffinePartial2D, 0), (cv2.estimateAffine2D, 3)):
            matrix, inliers = estimate(
                source, target, ransacReprojThreshold=MAX_KEYPOINT_ERROR, maxIters=200
            )
            count = 0 if matrix is None else int(inliers.sum()) - extra_count
            if count >= MIN_INLIERS and count > best[0] and _is_plausible(matrix):
                best = count, np.vstack([matrix * [sign, 1, 1], [0, 0, 1]])
    return best


def align_images(
    query: np.ndarray, earlier: np.ndarray, transform: Transform | None
) -> AlignedPair:
    """Warp `earlier` to `query`, both uint8 (H, W, 3), and refine `transform` to subpixel error.

    Without `transform`, the images are assumed to have the same frame.
    """
    if transform is None:
        transform = _compute_resizing(earlier, query)
    scale = math.sqrt(abs(np.linalg.det(transform)))
    small_query, small_earlier = downscale_image(query, 1 / scale), downscale_image(earlier, scale)
    transform = (
        _compute_resizing(query, small_query)
        @ transform
        @ _compute_resizing(small_earlier, earlier)
    )
    size = small_query.shape[1::-1]
    transform = _refine_transform(small_query, small_earlier, transform)
    overlap = _compute_overlap(small_earlier, transform, size)
    area = np.count_nonzero(overlap)
    coverages = (
        area / overlap.size,
        area / small_earlier[..., 0].size / abs(np.linalg.det(transform)),
    )
    warped = cv2.warpAffine(small_earlier, transform[:2], size)
    to_earlier = (
        _compute_resizing(small_earlier, _UNIT_IMAGE)
        @ np.linalg.inv(transform)
        @ _compute_resizing(_UNIT_IMAGE, small_query)
    )
    interior = _erode_mask(overlap, BORDER_WIDTH) > 0
    return AlignedPair(small_query, warped, interior, to_earlier, coverages)


def _is_plausible(matrix: np.ndarray) -> bool:
    if not np.isfinite(matrix).all():
        return False
    largest, smallest = np.linalg.svd(matrix[:, :2], compute_uv=False)
    return smallest > 1 / MAX_SCALE_RATIO and largest < min(MAX_SCALE_RATIO, 2 * smallest)


def _compute_resizing(source: np.ndarray, target: np.ndarray) -> Transform:
    x, y = np.divide(target.shape[1::-1], source.shape[1::-1])
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def _erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.erode(mask.view(np.uint8), kernel, borderValue=(0,))


def _compute_overlap(image: np.ndarray, transform: Transform, size: tuple[int, ...]) -> np.ndarray:
    ones = np.ones(image.shape[:2], np.uint8)
    return cv2.warpAffine(ones, transform[:2], size, flags=cv2.INTER_NEAREST) > 0


def _refine_transform(query: np.ndarray, earlier: np.ndarray, transform: Transform) -> Transform:
    """Track corners from the warped `earlier` to `query` at half resolution, and fit to them."""
    query, earlier = (cv2.pyrDown(cv2.cvtColor(i, cv2.COLOR_RGB2GRAY)) for i in (query, earlier))
    half_transform, size = _HALVING @ transform @ np.linalg.inv(_HALVING), query.shape[::-1]
    warped = cv2.warpAffine(earlier, half_transform[:2], size, borderMode=cv2.BORDER_REPLICATE)
    mask = _erode_mask(_compute_overlap(earlier, half_transform, size), BORDER_WIDTH)
    spacing = math.sqrt(np.count_nonzero(mask) / MAX_TRACKED_POINTS) / 2
    corners = cv2.goodFeaturesToTrack(warped, MAX_TRACKED_POINTS, 0.002, spacing, mask=mask)
    if corners is None or len(corners) < 2 * MIN_INLIERS:
        return transform
    warped, query = _normalize_contrast(warped), _normalize_contrast(query)
    tracked, *_ = cv2.calcOpticalFlowPyrLK(
        warped, query, corners, corners.copy(), winSize=(11, 11), maxLevel=0
    )
    matrix, _ = cv2.estimateAffine2D(
        corners, tracked, ransacReprojThreshold=MAX_TRACKING_ERROR, maxIters=200
    )
    if matrix is None or not _is_plausible(matrix):
        return transform
    return np.linalg.inv(_HALVING) @ np.vstack([matrix, [0, 0, 1]]) @ _HALVING @ transform


def _normalize_contrast(gray: np.ndarray) -> np.ndarray:
    """Remove the local brightness and contrast, which tracking assumes to be equal."""
    detail = cv2.subtract(gray, cv2.blur(gray, (7, 7)), dtype=cv2.CV_32F)
    contrast = cv2.blur(np.abs(detail), (7, 7)) + 2
    return cv2.convertScaleAbs(cv2.divide(detail, contrast), alpha=35, beta=128)
