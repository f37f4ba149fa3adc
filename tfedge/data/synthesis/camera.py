"""Global image operations of cameras and editing software.

`pixels` and the return value are uint8 (H, W, 3) unless a docstring states otherwise.
"""

import io
from typing import Any

import cv2
import numpy as np
from PIL import Image

from tfedge.data.synthesis.rng import Rng

# Pillow's names for Photoshop's quantization tables.
PHOTOSHOP_TABLES = ("web_medium", "web_high", "web_very_high", "medium", "high", "maximum")


def simulate_camera_pipeline(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Apply a random tone curve, saturation, lens blur, sensor traces and first JPEG."""
    if rng.sample_bernoulli(0.7):
        pixels = _apply_tone_curve(pixels, rng)
    if rng.sample_bernoulli(0.6):
        saturation = 0.0 if rng.sample_bernoulli(0.04) else rng.uniform(0.6, 1.7)
        pixels = _scale_saturation(pixels, saturation)
    if rng.sample_bernoulli(0.15):
        pixels = blur_image(pixels, rng.uniform(0.4, 1.2))
    if rng.sample_bernoulli(0.35):
        pixels = add_noise(pixels, rng.sample_log_uniform(0.7, 6), rng)
    if rng.sample_bernoulli(0.2):
        pixels = _simulate_demosaicing(pixels, rng)
    if rng.sample_bernoulli(0.38):
        pixels = sharpen_image(pixels, rng)
    return compress_random_jpeg(pixels, (60, 98), rng) if rng.sample_bernoulli(0.7) else pixels


def boost_colors(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Increase contrast and saturation until parts of the image clip."""
    gain = rng.uniform(1, 1.6)
    pixels = cv2.addWeighted(pixels, gain, pixels, 0, (1 - gain) * rng.uniform(0, 255))
    return _scale_saturation(pixels, rng.uniform(1.2, 3))


def apply_tone_mapping(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Apply the local tone mapping of HDR modes, with its halos and amplified noise."""
    luma = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    if rng.sample_bernoulli(0.5):
        clahe = cv2.createCLAHE(rng.uniform(1.5, 5), (rng.sample_element((2, 4, 8)),) * 2)
        delta = clahe.apply(luma).astype(np.float32) - luma
    else:
        kernel_size = round(len(luma) * rng.uniform(0.05, 0.3)) | 1
        base = cv2.blur(luma.astype(np.float32), (kernel_size, kernel_size))
        delta = (128 - base) * rng.uniform(0.2, 0.6) + (luma - base) * rng.uniform(0.2, 1)
    return _scale_saturation(clip_to_uint8(pixels + delta[..., None]), rng.uniform(1, 1.6))


def retouch_image(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Denoise and add a vignette, which professional and generated images have in common."""
    pixels = cv2.bilateralFilter(pixels, 5, rng.sample_log_uniform(8, 40), 2)
    falloff = np.pad(np.ones((2, 2), np.float32), 1, constant_values=rng.uniform(0.55, 1))
    vignette = resize_bicubic(falloff, pixels.shape[1::-1]).clip(0, 1)
    return _scale_saturation(clip_to_uint8(pixels * vignette[..., None]), rng.uniform(0.9, 1.4))


def apply_postprocessing(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Apply the random filtering, noise and JPEG that follow a manipulation, in both classes."""
    if rng.sample_bernoulli(0.05):
        pixels = blur_image(pixels, rng.uniform(0.4, 1.0))
    elif rng.sample_bernoulli(0.06):
        pixels = sharpen_image(pixels, rng)
    if rng.sample_bernoulli(0.05):
        pixels = add_noise(pixels, rng.uniform(1, 5), rng)
    if not rng.sample_bernoulli(0.78):
        return pixels
    return compress_random_jpeg(pixels, (75, 101) if rng.sample_bernoulli(0.85) else (50, 75), rng)


def simulate_jpeg_export(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Compress at a quality that is typical of an editor or a messenger."""
    return compress_random_jpeg(pixels, (85, 98) if rng.sample_bernoulli(0.7) else (70, 85), rng)


def resize_with_random_kernel(pixels: np.ndarray, height: int, width: int, rng: Rng) -> np.ndarray:
    """Resize to (`height`, `width`); area interpolation is the most likely when downscaling."""
    kernels = (cv2.INTER_AREA,) * 3 if width < pixels.shape[1] else (cv2.INTER_CUBIC,)
    kernel = rng.sample_element((*kernels, cv2.INTER_LINEAR, cv2.INTER_CUBIC))
    return cv2.resize(pixels, (width, height), interpolation=kernel)


def resize_bicubic(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize an array of any type to `size` (width, height)."""
    return cv2.resize(values, size, interpolation=cv2.INTER_CUBIC)


def clip_to_uint8(values: np.ndarray) -> np.ndarray:
    """Clip to [0, 255] and truncate."""
    return values.clip(0, 255).astype(np.uint8)


def blur_image(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter to an array of any type and channel count."""
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def sharpen_image(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Apply an unsharp mask of random amount and radius."""
    amount = rng.sample_log_uniform(0.3, 2.0)
    blurred = blur_image(pixels, rng.uniform(0.5, 1.5))
    return cv2.addWeighted(pixels, 1 + amount, blurred, -amount, 0)


def add_noise(pixels: np.ndarray, sigma: float, rng: Rng) -> np.ndarray:
    """Add Gaussian noise, which is equal in all channels with probability 0.5."""
    noise = rng.standard_normal((*pixels.shape[:2], rng.sample_element((1, 3))), np.float32)
    return clip_to_uint8(pixels + (noise * sigma + 0.5))


def compress_jpeg(pixels: np.ndarray, **options: Any) -> np.ndarray:
    """Encode with Pillow's JPEG `options`, and decode."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", **options)
    return np.asarray(Image.open(buffer))


def compress_random_jpeg(pixels: np.ndarray, qualities: tuple[int, int], rng: Rng) -> np.ndarray:
    """Compress at a quality in the half-open range `qualities`, or with a Photoshop table."""
    quality, subsampling = int(rng.integers(*qualities)), rng.sample_element((0, 2))
    if rng.sample_bernoulli(1 / 3):
        tables = rng.sample_element(PHOTOSHOP_TABLES)
        return compress_jpeg(pixels, qtables=tables, subsampling=subsampling)
    return compress_jpeg(pixels, quality=quality, subsampling=subsampling)


def _scale_saturation(pixels: np.ndarray, factor: float) -> np.ndarray:
    to_gray = np.tile([0.299, 0.587, 0.114], (3, 1))
    return cv2.transform(pixels, factor * np.eye(3) + (1 - factor) * to_gray)


def _apply_tone_curve(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    curve = np.linspace(0, 1, 256)[:, None] ** rng.sample_log_uniform(0.7, 1.45)
    curve = ((curve - 0.5) * rng.sample_log_uniform(0.8, 1.45) + 0.5) * rng.uniform(0.94, 1.06, 3)
    return cv2.LUT(pixels, clip_to_uint8((curve * 255).round())[None])


def _simulate_demosaicing(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    mosaic = pixels[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = pixels[::2, ::2, 0], pixels[1::2, 1::2, 2]
    algorithm = rng.sample_element((cv2.COLOR_BayerRGGB2RGB, cv2.COLOR_BayerRGGB2RGB_EA))
    return cv2.cvtColor(mosaic, algorithm)
