"""Encodes the images that the report embeds. It runs on workers, so its outputs are picklable."""

import base64
import io
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from tfedge.imaging import jpeg
from tfedge.imaging.drawing import HEATMAP_COLOR, downscale_image
from tfedge.imaging.encoding import encode_for_upload
from tfedge.imaging.orientation import apply_orientation, orient_size
from tfedge.imaging.provenance.thumbnail import read_exif_thumbnail
from tfedge.imaging.reading import StoredImage
from tfedge.imaging.stripping import strip_metadata
from tfedge.report.text import Row, is_flagged
from tfedge.structures import PixelBox, Result, denormalize_boxes

MAX_LEAD_SIDE = 640
MAX_TILE_SIDE = 320  # Most images are negatives, so this determines the size of the page.
MAX_CROP_SIDE = 384
MAX_SAMPLES_PER_AXIS = 3  # Input pixels that are averaged into a thumbnail's pixel.
MAX_ORIGINAL_BYTES = 12 * 10**6
MAX_PNG_PIXELS = 10**6
MAX_REENCODED_PIXELS = 50 * 10**6
MAX_JPEG_SIDE = 65500
CROP_MARGIN = 0.15  # A fraction of the box size, on each side, to show the region's boundary.
# Rows store the overlay. At 4 bits a pixel, even noise fits a spreadsheet's 32,767-character cell.
MAX_OVERLAY_SIDE = 192
OVERLAY_LEVEL_COUNT = 16
MAX_OVERLAY_ALPHA = 150


class EncodedImage(NamedTuple):
    """One upright image, as data URLs without metadata."""

    width: int  # This and `height` are of the full-resolution image.
    height: int
    thumbnail: str
    crops: dict[PixelBox, str]
    original: str | None = None  # At full resolution.


class Thumbnails(NamedTuple):
    """The images of a card."""

    image: EncodedImage
    overlay: str | None = None  # None for an image that is classified as authentic.
    exif_thumbnail: EncodedImage | None = None  # Only with the flag "thumbnail_mismatch".
    earlier_image: EncodedImage | None = None  # The image that `similar_to` names.
    earlier_boxes: tuple[PixelBox, ...] = ()  # Each of the row's `differences`, in `earlier_image`.
    is_earlier_aligned: bool = False  # Whether it is the index's thumbnail, rather than the file.


class Outcome(NamedTuple):
    """The output of a detection job for one image."""

    row: Row
    result: Result | None = None  # None if `row` has an "error".
    thumbnails: Thumbnails | None = None  # None without a report, or if the file has changed.


def render_thumbnails(image: StoredImage, result: Result) -> Thumbnails:
    """Encode the downscaled `image`, and the evidence of `result`."""
    if not is_flagged(result) and result.tampered is not None:
        return Thumbnails(_encode_image(image, MAX_TILE_SIDE))
    boxes = (box for region in result.regions for box in (region.copy_of, region.box) if box)
    encoded = _encode_image(image, MAX_LEAD_SIDE, boxes, has_original=is_flagged(result))
    overlay = None if result.tampered is False else _encode_overlay(result)
    pixels = read_exif_thumbnail(image) if "thumbnail_mismatch" in result.metadata_flags else None
    if pixels is None:
        return Thumbnails(encoded, overlay)
    exif_thumbnail = _encode_image(StoredImage(pixels), MAX_LEAD_SIDE, has_original=True)
    return Thumbnails(encoded, overlay, exif_thumbnail)


def attach_match(
    outcome: Outcome,
    image: StoredImage,
    earlier_image: StoredImage | None,
    aligned_pixels: np.ndarray | None = None,
) -> Outcome:
    """Add the image that `similar_to` names, and crops of the row's `differences` from both.

    Args:
        outcome: Its thumbnails were rendered from `image`.
        image: The image of the row.
        earlier_image: None if that file was moved or changed.
        aligned_pixels: Its substitute: uint8 (h, w, 3), warped to the upright frame of `image`.
    """
    if (thumbnails := outcome.thumbnails) is None:
        return outcome
    differences, original = outcome.row.get("differences") or (), thumbnails.image.original
    boxes = [tuple(difference["box"]) for difference in differences]
    encoded = _encode_image(
        image, MAX_LEAD_SIDE, [*thumbnails.image.crops, *boxes], bool(boxes) and not original
    )
    thumbnails = thumbnails._replace(image=encoded._replace(original=original or encoded.original))
    earlier_boxes = [tuple(difference["earlier_box"]) for difference in differences]
    if earlier_image is None and aligned_pixels is not None:
        earlier_image = StoredImage(aligned_pixels)
        normalized_boxes = np.reshape(boxes, (-1, 4)) / np.tile([encoded.width, encoded.height], 2)
        earlier_boxes = denormalize_boxes(normalized_boxes, *aligned_pixels.shape[1::-1])
        thumbnails = thumbnails._replace(is_earlier_aligned=True)
    if earlier_image:
        earlier = _encode_image(earlier_image, MAX_LEAD_SIDE, earlier_boxes, bool(boxes))
        thumbnails = thumbnails._replace(earlier_image=earlier, earlier_boxes=tuple(earlier_boxes))
    return outcome._replace(thumbnails=thumbnails)


def compute_overlay_levels(result: Result) -> np.ndarray:
    """Downscale and quantize the mask: uint8 (h, w), below `OVERLAY_LEVEL_COUNT`."""
    scale = min(1, MAX_OVERLAY_SIDE / max(result.width, result.height))
    width, height = (max(1, round(side * scale)) for side in (result.width, result.height))
    # Area interpolation first: `render_mask` is bilinear, and would alias a full-size heatmap.
    heatmap = downscale_image(result.raw_heatmap, MAX_OVERLAY_SIDE)
    mask = replace(result, raw_heatmap=heatmap).render_mask(width, height)
    return mask // (256 // OVERLAY_LEVEL_COUNT)


def _encode_image(
    image: StoredImage, max_side: int, boxes: Iterable[PixelBox] = (), has_original: bool = False
) -> EncodedImage:
    height, width = orient_size(image.pixels.shape[0], image.pixels.shape[1], image.orientation)
    small = apply_orientation(_downscale_by_sampling(image.pixels, max_side), image.orientation)
    upright = apply_orientation(image.pixels, image.orientation)
    return EncodedImage(
        width,
        height,
        _encode_url(Image.fromarray(small), "jpeg", quality=75, optimize=True),
        {box: _encode_crop(upright, box) for box in boxes},
        _encode_original(image) if has_original else None,
    )


def _downscale_by_sampling(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Approximate `downscale_image` at a cost that is independent of the size of `pixels`."""
    scale = max_side / max(pixels.shape[:2])
    if scale * MAX_SAMPLES_PER_AXIS < 1:
        size = [MAX_SAMPLES_PER_AXIS * max(1, round(side * scale)) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    return downscale_image(pixels, max_side)


def _encode_original(image: StoredImage) -> str | None:
    """Encode `image` at full resolution, losslessly if possible; None if it is too large."""
    if (file := image.encoded_file) and len(file) <= MAX_ORIGINAL_BYTES:
        is_jpeg = file.startswith(jpeg.START_MARKER)
        if is_jpeg or image.orientation == 1:  # Not every browser applies a PNG's orientation.
            # The metadata can include a GPS position, and other images.
            stripped = encode_for_upload(strip_metadata(image))
            return _format_data_url(stripped, "jpeg" if is_jpeg else "png")
    height, width = image.pixels.shape[:2]
    if height * width > MAX_REENCODED_PIXELS or max(height, width) > MAX_JPEG_SIDE:
        return None
    upright = Image.fromarray(apply_orientation(image.pixels, image.orientation))
    if height * width <= MAX_PNG_PIXELS:
        return _encode_url(upright, "png", compress_level=1)
    url = _encode_url(upright, "jpeg", quality=95, subsampling="4:4:4")
    return url if len(url) * 3 / 4 <= MAX_ORIGINAL_BYTES else None


def _encode_crop(pixels: np.ndarray, box: PixelBox) -> str:
    """Crop `box` and a margin from the full-resolution `pixels`; the browser upscales it."""
    x0, y0, x1, y1 = box
    dx, dy = round(CROP_MARGIN * (x1 - x0)), round(CROP_MARGIN * (y1 - y0))
    crop = pixels[max(y0 - dy, 0) : y1 + dy, max(x0 - dx, 0) : x1 + dx]
    return _encode_url(Image.fromarray(downscale_image(crop, MAX_CROP_SIDE)), "jpeg", quality=90)


def _encode_overlay(result: Result) -> str:
    """Encode the mask as a palette PNG of one color, which keeps a large report small."""
    image = Image.fromarray(compute_overlay_levels(result))
    image.putpalette(HEATMAP_COLOR * OVERLAY_LEVEL_COUNT)
    alphas = np.linspace(0, MAX_OVERLAY_ALPHA, OVERLAY_LEVEL_COUNT).astype(np.uint8).tobytes()
    return _encode_url(image, "png", transparency=alphas)


def _encode_url(image: Image.Image, image_format: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), image_format, **options)
    return _format_data_url(file.getvalue(), image_format)


def _format_data_url(file: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(file).decode()}"
