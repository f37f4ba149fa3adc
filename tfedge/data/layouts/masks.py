"""Decodes mask files in any common encoding, and rasterizes COCO segmentations."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from tfedge.data.index import Color, Polarity
from tfedge.errors import DataError
from tfedge.imaging.masks import MAX_CLASS_ID, binarize_mask, rasterize_polygons
from tfedge.imaging.orientation import apply_orientation, invert_orientation, orient_size
from tfedge.imaging.reading import StoredImage, load_orientation, open_image
from tfedge.utils.paths import AnyPath


def get_label_orientation(image: StoredImage, label_size: Sequence[int] | None = None) -> int:
    """Return the EXIF orientation that maps a label to the stored pixels of `image`.

    Annotation tools display images upright, so a label is upright unless its `label_size`,
    (height, width), differs from the size of the upright image.
    """
    upright_size = orient_size(image.pixels.shape[0], image.pixels.shape[1], image.orientation)
    return invert_orientation(image.orientation) if label_size in (None, upright_size) else 1


def read_mask(
    source: AnyPath | bytes, polarity: Polarity = "auto", authentic_colors: Sequence[Color] = ()
) -> tuple[np.ndarray, np.ndarray | None]:
    """Decode and binarize a mask file.

    Args:
        source: The path or the content of the file.
        polarity: "auto" and "white" select the foreground on a black or transparent background,
            "black" its complement, and "green" the greener part of Columbia's color masks. In a
            mask of class ids, 255 is ignored; "classes" applies that even if no class occurs.
        authentic_colors: RGB colors that are never tampered.

    Returns:
        The tampered pixels, bool (H, W), and the ignored pixels, or None if there are none.
    """
    with open_image(source) as image:
        if polarity == "green":
            red, green, _ = cv2.split(np.asarray(image.convert("RGB")))
            return cv2.medianBlur((green > red).view(np.uint8), 3) > 0, None  # Removes ringing.
        tampered, ignored = _binarize_image(image, polarity)
        for color in authentic_colors:
            tampered &= cv2.inRange(np.asarray(image.convert("RGB")), color, color) == 0
        orientation = load_orientation(image)
    tampered, ignored = (apply_orientation(mask, orientation) for mask in (tampered, ignored))
    if polarity == "black":
        return ~(tampered | ignored), None
    return tampered, ignored if ignored.any() else None


def _binarize_image(image: Image.Image, polarity: Polarity) -> tuple[np.ndarray, np.ndarray]:
    """Return the tampered and the ignored pixels."""
    lossy = image.format in ("JPEG", "MPO")
    if (values := _read_single_channel(image)) is not None:
        tampered, ignored = _binarize_channel(values, lossy, polarity == "classes")
        # Unless they are class ids, palette indices mean nothing without their colors.
        if (image.mode != "P" and not image.has_transparency_data) or ignored.any():
            return tampered, ignored
    tampered = _find_foreground(image, lossy)
    return tampered, np.zeros_like(tampered)


def _read_single_channel(image: Image.Image) -> np.ndarray | None:
    """Return palette indices or gray values (H, W); None for color or a varying alpha channel."""
    if len(image.getbands()) == 1:
        return np.asarray(image, np.uint8 if image.mode == "1" else None)
    red, green, blue, alpha = cv2.split(np.asarray(image.convert("RGBA")))
    is_gray = alpha.min() == 255 and np.array_equal(red, green) and np.array_equal(red, blue)
    return red if is_gray else None


def _find_foreground(image: Image.Image, lossy: bool) -> np.ndarray:
    def threshold_channel(values: np.ndarray) -> np.ndarray:
        return np.logical_or(*_binarize_channel(values, lossy))  # Here, 255 is only an intensity.

    red, green, blue, alpha = cv2.split(np.asarray(image.convert("RGBA")))
    brightness = np.maximum(np.maximum(red, green), blue)
    if alpha.min() < alpha.max() or not alpha.any():
        opaque = threshold_channel(alpha)
        bright = opaque & threshold_channel(brightness)
        return bright if bright.any() else opaque
    if image.mode == "P" and not brightness.any():
        return np.asarray(image) > 0
    saturated = brightness - np.minimum(np.minimum(red, green), blue) > 64
    if brightness.min() <= MAX_CLASS_ID or not saturated.any():
        return threshold_channel(brightness)
    # Without a black background, this is color on white, or a palette's false colors.
    if (brightness[~saturated] > 200).any():
        return saturated
    if image.mode != "P":
        raise DataError("the mask has no black, white or transparent background")
    return np.asarray(image) > 0


def _binarize_channel(values: np.ndarray, lossy: bool, has_class_ids: bool = False) -> tuple:
    if lossy and 0 < values.max() <= MAX_CLASS_ID:
        raise DataError("the mask is a near-black JPEG, which cannot store class ids")
    return binarize_mask(values, np, has_class_ids=has_class_ids, lossy=lossy)


def rasterize_segmentations(
    segmentations: Sequence[list | dict], height: int, width: int
) -> np.ndarray:
    """Return the union, bool (H, W), of COCO segmentations: polygon lists or run-length codes."""
    mask = np.zeros((height, width), bool)
    try:
        for segmentation in segmentations:
            if isinstance(segmentation, list):
                polygons = [np.array(points, float).reshape(-1, 2) for points in segmentation]
                mask |= rasterize_polygons(polygons, height, width) > 0
                continue
            counts = segmentation["counts"]
            runs = counts if isinstance(counts, list) else _decode_run_lengths(counts)
            if list(segmentation["size"]) != [height, width] or sum(runs) != mask.size:
                raise ValueError(f"its run lengths do not fill {width}x{height}")
            mask |= np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
    except (KeyError, TypeError, ValueError, cv2.error) as error:
        raise DataError(f"a segmentation is malformed: {error}") from error
    return mask


def _decode_run_lengths(text: str) -> list[int]:
    """COCO stores signed 5-bit groups, with every run relative to the run before the previous."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
