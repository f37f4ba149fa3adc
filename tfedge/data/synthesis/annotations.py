"""Benign additions to an image: redactions, text overlays, borders and grayscale conversion.

Both classes receive them, so that they are no evidence of tampering.
"""

import cv2
import numpy as np

from tfedge.data.synthesis import camera
from tfedge.data.synthesis.compositing import MaskedImage, blend_images
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import get_window
from tfedge.data.synthesis.shapes import UNIT_SQUARE
from tfedge.data.synthesis.text import FONTS, render_text, sample_word
from tfedge.imaging.masks import rasterize_polygons
from tfedge.structures import CONTENT_FLAGS, Content

TAMPERED = 2 * max(CONTENT_FLAGS)  # A label map holds `Content` flags and this higher bit.
REDACTION_PROBABILITY = 0.13
OVERLAY_PROBABILITY = 0.11
MAX_REDACTION_ATTEMPTS = 4
CANDIDATE_COUNT = 3  # The most textured is redacted: blur on a flat area is invisible.
MIN_SIDE_LENGTH = 8
MIN_SIGMA = 2.5  # Weaker blur hides nothing, and resembles an upscaled inpainting.
STAMP_COLORS = ((255, 140, 0), (255, 220, 0), (240, 40, 30), (255, 255, 255), (255, 255, 255))
OVERLAY_MARGIN = 3


def add_annotations(
    pixels: np.ndarray, labels: np.ndarray, rng: Rng, is_document: bool = False, scale: float = 1
) -> MaskedImage:
    """Randomly add benign annotations; redactions and overlays avoid tampered pixels.

    Args:
        pixels: uint8 (H, W, 3); not modified.
        labels: The uint8 label map (H, W); not modified.
        is_document: See `add_overlay`.
        scale: Multiplies the maximum size of a redaction or a font.

    Returns:
        The updated pixels and labels.
    """
    pixels, labels, remaining = pixels.copy(), labels.copy(), 0
    if rng.sample_bernoulli(REDACTION_PROBABILITY):
        remaining = rng.sample_element((1, 1, 1, 2, 3))
    for _ in range(MAX_REDACTION_ATTEMPTS):
        if remaining:
            annotated, mask = add_redaction(pixels, rng, 0.38 * scale)
            if not (labels[mask] >= TAMPERED).any():
                pixels, labels[mask], remaining = annotated, Content.REDACTION, remaining - 1
    if rng.sample_bernoulli(OVERLAY_PROBABILITY):
        annotated, mask = add_overlay(pixels, rng, round(len(pixels) * 0.08 * scale), is_document)
        if not (labels[mask] >= TAMPERED).any():
            pixels, labels[mask] = annotated, Content.OVERLAY
    if rng.sample_bernoulli(0.04):
        pixels[:] = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    if rng.sample_bernoulli(0.08):
        intensity = rng.sample_element((0, 0, 20, 255))
        width = round(rng.sample_log_uniform(2, min(labels.shape) / 4))
        for border in (pixels[:width], pixels[-width:], pixels[:, :width], pixels[:, -width:]):
            if rng.sample_bernoulli(0.6):
                border[:] = intensity
    return pixels, labels


def add_redaction(pixels: np.ndarray, rng: Rng, max_extent: float) -> MaskedImage:
    """Blur, pixelate or cover one region, as is done to faces and license plates.

    Args:
        pixels: uint8 (H, W, 3); not modified.
        max_extent: The maximum mean side of the region, as a fraction of the short side.
    """
    size = np.array(pixels.shape[1::-1])
    aspect = rng.sample_weighted({1.0: 0.45, 2.0: 0.2, 4.0: 0.25, 9.0: 0.1})
    aspect *= rng.sample_log_uniform(0.7, 1.4)
    side = rng.sample_log_uniform(0.045, max_extent) * size.min()
    extent = np.clip(side * aspect ** np.array([0.5, -0.5]), MIN_SIDE_LENGTH, size).astype(int)
    corners = rng.integers(size - extent + 1, size=(CANDIDATE_COUNT, 2))
    corner = max(corners, key=lambda xy: pixels[get_window(xy, extent)][::2, ::2, 1].std())
    alpha = _sample_redaction_shape(corner, extent, size, rng)

    redact = rng.sample_weighted({_blur_region: 0.5, _pixelate_region: 0.28, _cover_region: 0.22})
    corner, box_size = np.reshape(cv2.boundingRect(alpha), (2, 2))
    mask, redacted = alpha > 127, pixels.copy()
    if box_size.any():
        # Some tools filter only the selection, others the complete image.
        margin = rng.sample_element((0, extent.min() // 2)) if redact is _blur_region else 0
        low, high = np.maximum(corner - margin, 0), corner + box_size + margin
        window = get_window(low, high - low)
        if rng.sample_bernoulli(0.6 if margin else 0.2):
            alpha = camera.blur_image(alpha, rng.sample_log_uniform(0.5, 1 + margin / 4))
        content = redact(pixels[window], int(extent.min()), rng)
        redacted[window] = blend_images(content, pixels[window], alpha[window])
    return redacted, mask


def add_overlay(pixels: np.ndarray, rng: Rng, max_font_size: int, is_document: bool) -> MaskedImage:
    """Draw one to four lines of a caption, a date or GPS stamp; the mask covers their block.

    With `is_document` the text is never dark, since that would resemble retyped text.
    """
    alpha = _render_overlay_text(max_font_size, rng)
    max_offset = np.maximum(np.subtract(pixels.shape[:2], alpha.shape), 0)
    corner = rng.sample_element((0.97, 0.97, 0.03)), rng.sample_element((0.97, 0.03))
    top, left = (max_offset * (corner if rng.sample_bernoulli(0.6) else rng.random(2))).astype(int)
    window = np.s_[top : top + alpha.shape[0], left : left + alpha.shape[1]]
    patch, alpha = pixels[window], alpha[: pixels.shape[0], : pixels.shape[1]]

    background = rng.sample_weighted({"none": 0.45, "outline": 0.3, "banner": 0.25})
    if background == "outline":
        patch = blend_images(np.zeros_like(patch), patch, cv2.dilate(alpha, np.ones((3, 3))))
    elif background == "banner":
        patch = cv2.convertScaleAbs(patch, alpha=rng.sample_element((0, 0.3, 0.5, 0.7)))
    colors = STAMP_COLORS if is_document else (*STAMP_COLORS, (0, 0, 0), rng.integers(256, size=3))
    opacity = rng.uniform(0.35, 0.8) if rng.sample_bernoulli(0.15) else 1
    foreground = np.full_like(patch, rng.sample_element(colors))
    annotated, mask = pixels.copy(), np.zeros(pixels.shape[:2], bool)
    annotated[window], mask[window] = blend_images(foreground, patch, alpha * opacity), True
    return annotated, mask


def _sample_redaction_shape(
    corner: np.ndarray, extent: np.ndarray, size: np.ndarray, rng: Rng
) -> np.ndarray:
    """Return a uint8 selection (H, W): a rectangle, a rotated one, an ellipse or a stroke."""
    shape = rng.sample_weighted({"box": 0.55, "rotated": 0.12, "ellipse": 0.25, "stroke": 0.08})
    if shape == "stroke":
        points = corner + extent * np.column_stack([[0.1, 0.9, 0.2, 0.9], rng.uniform(0.2, 0.8, 4)])
        selection = np.zeros(size[::-1], np.uint8)
        thickness = max(int(extent.min() * 0.6), MIN_SIDE_LENGTH)
        return cv2.polylines(selection, [points.astype(np.int32)], False, 255, thickness)
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    points = np.c_[np.cos(angles), np.sin(angles)] if shape == "ellipse" else UNIT_SQUARE
    rotation = cv2.getRotationMatrix2D((0, 0), rng.normal(0, 12) * (shape == "rotated"), 1)[:, :2]
    return rasterize_polygons([points * extent / 2 @ rotation + corner + extent / 2], *size[::-1])


def _blur_region(pixels: np.ndarray, short_side: int, rng: Rng) -> np.ndarray:
    sigma = max(short_side * rng.sample_log_uniform(0.04, 0.4), MIN_SIGMA)
    if rng.sample_bernoulli(0.15):
        return cv2.blur(pixels, (round(3.5 * sigma) | 1,) * 2)
    if sigma < 8:
        return camera.blur_image(pixels, sigma)
    for _ in range(3):  # Repeated box filters, as in Pillow; a wide Gaussian kernel is slow.
        pixels = cv2.blur(pixels, (round(2 * sigma) | 1,) * 2)
    return pixels


def _pixelate_region(pixels: np.ndarray, short_side: int, rng: Rng) -> np.ndarray:
    size, cell_size = pixels.shape[1::-1], max(short_side / rng.sample_log_uniform(2.5, 16), 3)
    kernels = cv2.INTER_AREA, cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_NEAREST
    cell_counts = [max(int(length / cell_size), 1) for length in size]
    cells = cv2.resize(pixels, cell_counts, interpolation=rng.sample_element(kernels))
    return cv2.resize(cells, size, interpolation=cv2.INTER_NEAREST)


def _cover_region(pixels: np.ndarray, _short_side: int, rng: Rng) -> np.ndarray:
    colors = 0, 0, 0, 255, rng.integers(256, size=1), rng.integers(256, size=3)
    color = np.array(rng.sample_element(colors))
    is_invisible = abs(pixels[::2, ::2].astype(int) - color).mean() < 12
    return np.full_like(pixels, 255 - color if is_invisible else color)


def _render_overlay_text(max_font_size: int, rng: Rng) -> np.ndarray:
    """Return the uint8 coverage (h, w) of left- or right-aligned lines."""
    samplers = _sample_date, _sample_gps, _sample_caption
    line_count = rng.sample_element((1, 1, 2, 3, 4))
    line_samplers = [rng.sample_element(samplers) for _ in range(line_count)]
    font_name = rng.sample_element(FONTS)
    font_size = round(rng.sample_log_uniform(7, max(max_font_size, 8)))
    lines = [render_text(sample_line(rng), font_name, font_size) for sample_line in line_samplers]
    width, spacing = max(line.shape[1] for line in lines), round(font_size * rng.uniform(0.15, 0.5))
    direction = rng.sample_element((1, -1))
    rows = [np.pad(line, ((0, spacing), (0, width - line.shape[1])[::direction])) for line in lines]
    return np.pad(np.vstack(rows)[:-spacing], OVERLAY_MARGIN)


def _sample_date(rng: Rng) -> str:
    month, day, hour, minute, second = rng.integers(1, (13, 29, 24, 60, 60))
    parts = [f"{rng.integers(1998, 2031)}", f"{month:02}", f"{day:02}"]
    parts = parts[:: rng.sample_element((1, -1))]
    date = rng.sample_element("/-. ").join(parts)
    return f"{date} {hour:02}:{minute:02}:{second:02}" if rng.sample_bernoulli(0.7) else date


def _sample_gps(rng: Rng) -> str:
    template = rng.sample_element(("{:.6f}N {:.6f}W", "Lat {:.5f} Long {:.5f}", "{:.4f}, -{:.4f}"))
    return template.format(rng.uniform(0, 70), rng.uniform(0, 130))


def _sample_caption(rng: Rng) -> str:
    return " ".join(sample_word(rng) for _ in range(rng.integers(1, 5)))
