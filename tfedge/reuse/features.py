"""Extracts what the index stores of an image: a thumbnail, keypoints and their binary codes.

A keypoint's code is a perceptual hash of the patch around it: the signs of its lowest DCT
coefficients. Nothing is learned, so an index stays valid under any model. Stored indexes depend on
every constant here; a change requires a new `database.FORMAT_VERSION`.
"""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np

from tfedge.imaging.orientation import apply_orientation, orient_size
from tfedge.imaging.reading import ImageSource, read_image

THUMBNAIL_PIXELS = 512 * 384
THUMBNAIL_QUALITY = 85
MAX_THUMBNAIL_SIDE = 4096
DETECTION_PIXELS = 176 * 132  # Coarse keypoints are cheap, and survive resizing and compression.
MAX_KEYPOINTS = 192
PATCH_SIDE = 16
PATCH_RADIUS = 3.2  # A multiple of the keypoint's diameter.
PYRAMID_LEVELS = 5
CODE_BITS = 64
KEY_BITS = 31  # The leading bits of a code, by which it is retrieved.

# The (vertical, horizontal) frequencies of a code's bits, from the lowest.
_FREQUENCIES = np.array(sorted(np.ndindex(PATCH_SIDE, PATCH_SIDE), key=lambda f: math.hypot(*f)))
# The detector's orientation fixes the sign of (0, 1) and zeroes (1, 0), so neither is informative.
_FREQUENCIES = _FREQUENCIES[3 : 3 + CODE_BITS]
_COSINES = np.cos(np.outer(range(PATCH_SIDE), np.arange(PATCH_SIDE) + 0.5) * np.pi / PATCH_SIDE)
# (PATCH_SIDE**2, CODE_BITS).
_DCT_BASIS = np.array([np.kron(*_COSINES[pair]) for pair in _FREQUENCIES], np.float32).T
# Mirroring an image flips each patch vertically, which negates the odd vertical frequencies.
IS_NEGATED_BY_MIRRORING = _FREQUENCIES[:, 0] % 2 == 1


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """The picklable description of one upright image, of about 50 kB."""

    perceptual_hash: str  # 16 hexadecimal digits.
    size: tuple[int, int]  # The image's width and height.
    thumbnail: bytes = field(repr=False)  # A JPEG file.
    points: np.ndarray = field(repr=False)  # float32 (N, 2): x and y in it, the most stable first.
    # float16 (N + 1, CODE_BITS): of each point's patch, and last of the whole image.
    coefficients: np.ndarray = field(repr=False)


def extract_features(source: ImageSource) -> ImageFeatures:
    """Describe one image, from any input that `detect` accepts. Thread-safe.

    Raises:
        ImageError: `source` is unreadable, damaged or over a size limit.
    """
    image = read_image(source)
    height, width = image.pixels.shape[:2]
    scale = min(
        math.sqrt(THUMBNAIL_PIXELS / (height * width)), MAX_THUMBNAIL_SIDE / max(height, width)
    )
    thumbnail = apply_orientation(downscale_image(image.pixels, scale), image.orientation)
    thumbnail = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2BGR)
    gray = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY)
    keypoints = _detect_keypoints(gray)
    whole_patch = cv2.resize(
        gray.astype(np.float32), (PATCH_SIDE,) * 2, interpolation=cv2.INTER_AREA
    )
    patches = np.vstack([_sample_patches(gray, keypoints), whole_patch.reshape(1, -1)])
    # Unlike `@`, einsum starts no BLAS threads, which would compete with the model's.
    coefficients = np.einsum("np,pc->nc", patches - patches.mean(1, keepdims=True), _DCT_BASIS)
    order = _rank_keypoints(gray, keypoints, coefficients[:-1])[:MAX_KEYPOINTS]
    coefficients = coefficients[[*order, -1]].astype(np.float16)
    _, encoded = cv2.imencode(".jpg", thumbnail, [cv2.IMWRITE_JPEG_QUALITY, THUMBNAIL_QUALITY])
    return ImageFeatures(
        f"{pack_codes(coefficients)[-1]:016x}",
        orient_size(height, width, image.orientation)[::-1],
        encoded.tobytes(),
        keypoints[order, :2],
        coefficients,
    )


def pack_codes(coefficients: np.ndarray) -> np.ndarray:
    """Pack the signs of `coefficients` (N, CODE_BITS) into uint64 (N,), lowest frequency first."""
    return np.packbits(coefficients > 0, axis=1).view(">u8")[:, 0].astype(np.uint64)


def downscale_image(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Resize `pixels` (H, W, ...) by `scale` without aliasing, unless `scale` is 1 or more."""
    if scale >= 1:
        return pixels
    size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
    # Exact halving has a vectorized kernel, several times faster than one of arbitrary ratio.
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _detect_keypoints(gray: np.ndarray) -> np.ndarray:
    """Return float32 (N, 4): x, y, diameter and angle in radians."""
    small = downscale_image(gray, math.sqrt(DETECTION_PIXELS / gray.size))
    small = cv2.normalize(small, small.copy(), 0, 255, cv2.NORM_MINMAX)
    detector = cv2.SIFT.create(0, 3, 0.015, 10, 1.6, enable_precise_upscale=True)
    values = [(*k.pt, k.size, math.radians(k.angle)) for k in detector.detect(small)]
    keypoints = np.array(values, np.float32).reshape(-1, 4)
    scales = np.divide(gray.shape, small.shape)[::-1]
    keypoints[:, :2] = (keypoints[:, :2] + 0.5) * scales - 0.5
    keypoints[:, 2] *= scales.mean()
    return keypoints


def _rank_keypoints(
    gray: np.ndarray, keypoints: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return the indices of `keypoints`, by descending probability that a copy has their keys."""
    points, diameters = keypoints[:, :2], keypoints[:, 2]
    # The coefficients nearest to zero are the first to change sign.
    margins = np.sort(np.abs(coefficients[:, :KEY_BITS]))[:, : KEY_BITS // 3].mean(axis=1)
    # A patch that crosses the border has another code in a cropped or framed copy.
    border_distances = np.minimum(points, gray.shape[::-1] - points).min(axis=1)
    weights = np.where(border_distances > PATCH_RADIUS * diameters, 1, 0.1)
    return np.argsort(-margins * diameters * weights, kind="stable")


def _sample_patches(gray: np.ndarray, keypoints: np.ndarray) -> np.ndarray:
    """Sample each keypoint's rotated patch at its pyramid level: float32 (N, PATCH_SIDE**2)."""
    x, y, diameters, angles = keypoints.T
    steps = diameters * 2 * PATCH_RADIUS / PATCH_SIDE
    offsets = np.arange(PATCH_SIDE) - (PATCH_SIDE - 1) / 2
    grid = (offsets + 1j * offsets[:, None]).ravel().astype(np.complex64)
    positions = (x + 1j * y)[:, None] + (steps * np.exp(1j * angles))[:, None] * grid
    levels = np.log2(steps).round().clip(0, PYRAMID_LEVELS - 1)
    patches = np.zeros(positions.shape, np.float32)
    image: np.ndarray = gray.astype(np.float32)
    for level in range(PYRAMID_LEVELS):
        if (is_selected := levels == level).any():
            maps = (positions[is_selected] / 2**level)[..., None].view(np.float32)
            patches[is_selected] = cv2.remap(
                image, maps, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
            )
        image = cv2.pyrDown(image)
    return patches
