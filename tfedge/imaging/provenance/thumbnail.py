"""Compares an image with its EXIF thumbnail, which many editors leave unchanged."""

from collections.abc import Iterator

import cv2
import numpy as np

from tfedge.errors import ImageError
from tfedge.imaging.drawing import create_preview, downscale_image
from tfedge.imaging.orientation import apply_orientation
from tfedge.imaging.reading import StoredImage, open_image

MAX_THUMBNAIL_PIXELS = 2**21
MIN_THUMBNAIL_SIDE = 16
COMPARISON_SIDE = 80  # Half the standard thumbnail's width, since many thumbnails are aliased.
BLUR_SIGMA = 0.8  # Hides differences in sharpening and aliasing.
# How far a thumbnail's corner may be outside and inside the image, in pixels. Some cameras crop
# the thumbnail, whereas cropping the image leaves a thumbnail that shows more.
MAX_OUTSET, MAX_INSET = 3, 10
ECC_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 25, 1e-3
SHIFT_KERNEL = np.ones((3, 3), np.uint8)
BORDER_WIDTH = 3
WINDOW_SIZE = 3, 3
MAX_BAR_DEVIATION = 12  # The standard deviation of the intensities in a letterbox bar.
MAX_DIFFERENCE = 25  # The mean over a window, in intensities.


def read_exif_thumbnail(image: StoredImage) -> np.ndarray | None:
    """Return the upright EXIF thumbnail as uint8 (h, w, 3), or None if it is absent or damaged."""
    thumbnail = _decode_thumbnail(image.headers.thumbnail)
    return None if thumbnail is None else apply_orientation(thumbnail, image.orientation)


def _decode_thumbnail(file: bytes) -> np.ndarray | None:
    try:
        with open_image(file) as thumbnail:
            is_too_large = thumbnail.width * thumbnail.height > MAX_THUMBNAIL_PIXELS
            return None if is_too_large else np.asarray(thumbnail.convert("RGB"))
    except ImageError:
        return None


def has_thumbnail_mismatch(image: StoredImage) -> bool:
    """Whether the thumbnail shows another scene, crop or local content, at every rotation."""
    return min(iterate_differences(image), default=0) > MAX_DIFFERENCE


def iterate_differences(image: StoredImage) -> Iterator[float]:
    """Yield the largest local difference for each framing, up to the first that matches."""
    if (thumbnail := _decode_thumbnail(image.headers.thumbnail)) is None:
        return
    thumbnail = downscale_image(thumbnail, COMPARISON_SIDE)
    preview = create_preview(image.pixels, COMPARISON_SIDE)
    # Some cameras write a black placeholder.
    if min(*thumbnail.shape[:2], *preview.shape[:2]) < MIN_THUMBNAIL_SIDE or _is_flat(thumbnail):
        return
    for rotation_count in (0, 1, 3, 2):  # Viewers rotate the image and leave the thumbnail.
        for pair in _iterate_framings(np.rot90(preview, rotation_count), thumbnail):
            yield (difference := _compute_difference(*pair))
            if difference <= MAX_DIFFERENCE:
                return


def _iterate_framings(
    preview: np.ndarray, thumbnail: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the corresponding parts if the thumbnail is stretched, letterboxed or cropped."""
    yield preview, thumbnail
    content, bars = _split_center(thumbnail, preview)
    if bars.size and _is_flat(bars) and min(content.shape[:2]) > 2 * BORDER_WIDTH:
        yield preview, content
    if bars.size:
        yield _split_center(preview, thumbnail)[0], thumbnail


def _split_center(pixels: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the central crop with the aspect ratio of `reference`, and the other pixels (N, 3)."""
    size, reference_size = np.array(pixels.shape[:2]), np.array(reference.shape[:2])
    top, left = ((size - reference_size * (size / reference_size).min()) / 2).round().astype(int)
    window = np.s_[top : size[0] - top, left : size[1] - left]
    # A bar's inner edge is blurred into the content.
    top, left = max(0, top - BORDER_WIDTH), max(0, left - BORDER_WIDTH)
    is_outside = np.ones(size, bool)
    is_outside[top : size[0] - top, left : size[1] - left] = False
    return pixels[window], pixels[is_outside]


def _is_flat(pixels: np.ndarray) -> bool:
    return bool(pixels.reshape(-1, 3).std(axis=0).max() <= MAX_BAR_DEVIATION)


def _compute_difference(preview: np.ndarray, thumbnail: np.ndarray) -> float:
    """Return the largest windowed difference that neither a color change nor a shift explains."""
    preview = cv2.resize(preview, thumbnail.shape[1::-1], interpolation=cv2.INTER_AREA)
    source, target = (
        cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), BLUR_SIGMA)
        for pixels in (preview, thumbnail)
    )
    interior = np.s_[BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH]
    source, target = _align_image(source, target)[interior], target[interior]
    # The thumbnail's colors are fitted to the image's, which may have been converted to gray.
    features = np.dstack([target, target**2 / 255, np.full_like(target[..., 0], 128)])
    weights = np.linalg.lstsq(features[::2, ::2].reshape(-1, 7), source[::2, ::2].reshape(-1, 3))[0]
    target = features @ weights
    excess = np.maximum(_compute_excess(source, target), _compute_excess(target, source))
    return float(cv2.blur(excess, WINDOW_SIZE).max())


def _align_image(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Warp `source` onto `target`, both float32 (h, w, 3), if they are framed nearly alike."""
    grays = cv2.cvtColor(target, cv2.COLOR_RGB2GRAY), cv2.cvtColor(source, cv2.COLOR_RGB2GRAY)
    identity, (height, width) = np.eye(2, 3, dtype=np.float32), target.shape[:2]
    try:
        _, matrix = cv2.findTransformECC(*grays, identity.copy(), cv2.MOTION_AFFINE, ECC_CRITERIA)
    except cv2.error:  # The images are uncorrelated.
        return source
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    insets = (matrix - identity) @ corners * np.where(corners[:2], -1, 1)
    if not -MAX_OUTSET <= insets.min() <= insets.max() <= MAX_INSET:
        return source
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, matrix, (width, height), None, flags, cv2.BORDER_REPLICATE)


def _compute_excess(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return how far each of `values` is outside the range of its neighborhood in `reference`."""
    low, high = cv2.erode(reference, SHIFT_KERNEL), cv2.dilate(reference, SHIFT_KERNEL)
    return np.abs(values - values.clip(low, high))
