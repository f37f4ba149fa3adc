"""Recognizes inputs in which tampering is usually missed. `benchmarks.inconclusive` measures it."""

import re

import numpy as np

from tfedge.imaging.drawing import create_preview
from tfedge.imaging.reading import StoredImage

MAX_BLANK_RANGE = 8  # Of each channel's intensities, in a preview.
PREVIEW_SIDE = 64
MIN_LONG_SIDE = 256
MIN_JPEG_QUALITY = 50
MIN_RECOMPRESSED_QUALITY = 88
# Up to this size, most detections survive moderate compression. Messengers use 1280 and more.
MAX_ROBUST_LONG_SIDE = 1024
MIN_SCREENSHOT_FLAT_FRACTION = 0.5
SAMPLED_ROW_COUNT = 32
# Apple's systems write it as the comment, and several Linux tools as the software.
SCREENSHOT_PATTERN = re.compile(rb"(?i)screenshot")
SCREENSHOT_XMP_PATTERN = re.compile(
    rb'UserComment(?:="|>\s*(?:<rdf:[^<>]{1,80}>\s*){0,2})Screenshot'
)


def find_inconclusive_reason(image: StoredImage) -> str | None:
    """Return the first key of `INCONCLUSIVE_REASONS` that applies to `image`, if any."""
    quality, long_side = image.headers.jpeg_quality or 100, max(image.pixels.shape[:2])
    if _is_blank(image.pixels):
        return "blank"
    if long_side < MIN_LONG_SIDE:
        return "too_small"
    if _is_screenshot(image):
        return "screenshot"
    if quality < MIN_JPEG_QUALITY:
        return "heavily_compressed"
    # Messengers and websites remove EXIF as they resize and recompress.
    is_recompressed = quality < MIN_RECOMPRESSED_QUALITY and not image.metadata.camera
    if is_recompressed and long_side > MAX_ROBUST_LONG_SIDE:
        return "recompressed"
    return None


def _is_blank(pixels: np.ndarray) -> bool:
    return bool(np.ptp(create_preview(pixels, PREVIEW_SIDE), axis=(0, 1)).max() <= MAX_BLANK_RANGE)


def _is_screenshot(image: StoredImage) -> bool:
    """Whether the metadata says so, or a PNG is mostly noise-free, unlike a capture."""
    texts = image.headers.texts
    if any(SCREENSHOT_PATTERN.search(texts.get(key, b"")) for key in ("UserComment", "Software")):
        return True
    if SCREENSHOT_XMP_PATTERN.search(texts.get("xmp", b"")):
        return True
    if image.headers.file_format != "PNG" or image.metadata.camera:
        return False
    rows = image.pixels[:: max(1, len(image.pixels) // SAMPLED_ROW_COUNT)]
    is_repeated = (rows[:, 1:] == rows[:, :-1]).all(axis=2)
    return bool(is_repeated.sum() > MIN_SCREENSHOT_FLAT_FRACTION * is_repeated.size)
