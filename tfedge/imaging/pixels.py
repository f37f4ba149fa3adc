"""Converts arrays and Pillow images of any mode and bit depth to 8-bit RGB."""

import io
from contextlib import suppress

import cv2
import numpy as np
from PIL import Image, ImageCms
from PIL.ExifTags import Base

from tfedge.errors import ImageError
from tfedge.imaging.sizing import MAX_UNIT_RANGE_VALUE

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
PNG_BIT_DEPTH_OFFSET = 24
BAND_PIXELS = 2**20
ALIGNMENT_BYTES = 64  # TensorFlow copies an array with a smaller alignment.


def allocate_pixels(width: int, height: int) -> np.ndarray:
    """Return uninitialized uint8 (height, width, 3), aligned to `ALIGNMENT_BYTES`."""
    buffer = np.empty(height * width * 3 + ALIGNMENT_BYTES, np.uint8)
    return np.ndarray((height, width, 3), np.uint8, buffer, -buffer.ctypes.data % ALIGNMENT_BYTES)


def convert_to_rgb(image: Image.Image) -> np.ndarray:
    """Return uint8 (H, W, 3), with transparency composited over white."""
    image.load()  # Loading can rotate a TIFF, which changes its size.
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's conversion clips high-bit-depth grayscale instead of scaling it.
        values = np.asarray(image)
        scaled = values * (255 if values.max() <= 1 else 1) if image.mode == "F" else values >> 8
        image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        # CMYK colors are defined by their ICC profile. Like viewers, ignore a damaged one.
        with suppress(ImageCms.PyCMSError):
            profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    width, height = image.size
    pixels = allocate_pixels(width, height)
    # Converting the full image in Pillow would hold several more copies of it.
    band_height = max(1, BAND_PIXELS // width)
    for top in range(0, height, band_height):
        band = image.crop((0, top, width, min(top + band_height, height)))
        if band.has_transparency_data:
            band = Image.alpha_composite(
                Image.new("RGBA", band.size, "white"), band.convert("RGBA")
            )
        pixels[top : top + band_height] = band if band.mode == "RGB" else band.convert("RGB")
    return pixels


def quantize_floats(pixels: np.ndarray) -> np.ndarray:
    """Convert floats in [0, 1] or [0, 255] to uint8. Raises `ImageError` for other ranges."""
    low, high = float(pixels.min()), float(pixels.max())
    # Resizing overshoots slightly, whereas standardized values are far below zero.
    if not -high / 4 <= low <= high <= 255 * MAX_UNIT_RANGE_VALUE:
        raise ImageError(f"floats must be in [0, 1] or [0, 255]; received [{low:g}, {high:g}]")
    scale = np.float32(255 if high <= MAX_UNIT_RANGE_VALUE else 1)
    return np.round(pixels * scale).clip(0, 255).astype(np.uint8)


def infer_bit_depth(samples: np.ndarray) -> int:
    """Return the smallest of `SENSOR_BIT_DEPTHS` that holds every one of the integer `samples`."""
    maximum = int(samples.max())
    return next((depth for depth in SENSOR_BIT_DEPTHS if maximum < 2**depth), 16)


def scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Keep the top 8 significant bits of integer `samples`."""
    return (samples >> (infer_bit_depth(samples) - 8)).clip(0, 255).astype(np.uint8)


def rescale_low_depth(file: bytes, image: Image.Image) -> Image.Image | None:
    """Convert a 16-bit frame with unused high bits, as scanners and sensors write, to 8 bits.

    Args:
        file: The content from which `image` was opened, or empty.
        image: Positioned at the frame to convert.

    Returns:
        The 8-bit frame, or None if it needs no rescaling.
    """
    if image.mode.startswith("I"):
        samples = np.asarray(image)
        return Image.fromarray(scale_to_uint8(samples)) if infer_bit_depth(samples) < 16 else None
    if not file or not _is_16_bit_color(file, image) or np.asarray(image)[..., :3].max() >= 64:
        return None
    # Pillow keeps only the high byte of color samples.
    buffer, frame_range = np.frombuffer(file, np.uint8), (image.tell(), image.tell() + 1)
    _, frames = cv2.imdecodemulti(buffer, cv2.IMREAD_UNCHANGED, None, frame_range)
    if not frames:
        raise ValueError("cannot decode its 16-bit samples")
    color, alpha = frames[0][..., 2::-1], frames[0][..., 3:]
    return Image.fromarray(
        np.dstack([scale_to_uint8(part) for part in (color, alpha) if part.size])
    )


def _is_16_bit_color(file: bytes, image: Image.Image) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(Base.BitsPerSample, 8)) == 16)
    return image.format == "PNG" and file[PNG_BIT_DEPTH_OFFSET] == 16
