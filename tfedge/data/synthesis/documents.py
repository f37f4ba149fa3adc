"""Authentic document images, whose glyphs, icons and rows repeat exactly without tampering.

`create_receipt` returns word boxes, which the text manipulations require. `create_page` renders
colored user interfaces and tables, as hard negatives.
"""

import string

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tfedge.data.synthesis import camera
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene, sample_view
from tfedge.data.synthesis.text import FONTS, render_text, sample_word

MARGIN = 12  # Rendered around a receipt, so that rotation exposes no empty border.
ALPHABETS = 4 * [string.ascii_lowercase, string.ascii_uppercase, string.digits + "00.,"] + ["-=*._"]

type Color = tuple[int, ...]


def create_receipt(pool: PhotoPool, size: int, rng: Rng) -> Scene:
    """Render a `size` x `size` part of a scanned receipt, whose objects are its words."""
    # The scan upscales the printer's dots, and the letters are often condensed.
    scale = rng.sample_log_uniform(0.7, 2.3)
    scales = scale * np.array([rng.sample_element((1, 1, rng.uniform(0.6, 1))), 1])
    width, height = ((size + 2 * MARGIN) / scales).astype(int)
    ink, boxes = _print_lines(height, width, rng)
    rotation = cv2.getRotationMatrix2D((size / 2, size / 2), rng.normal(0, 0.8), 1)
    to_scan = rotation @ np.array([[scales[0], 0, -MARGIN], [0, scales[1], -MARGIN], [0, 0, 1]])
    ink = cv2.warpAffine(ink, to_scan, (size, size), flags=cv2.INTER_CUBIC).astype(np.float32) / 255
    boxes = [corners @ to_scan[:, :2].T + to_scan[:, 2] for corners in boxes]
    words = [(np.sort(box, axis=0),) for box in boxes if box.min() >= 0 and box.max() < size]
    view = sample_view(pool, size, rng)
    pixels = _simulate_scan(_degrade_ink(ink, rng), view.pixels, rng)
    return Scene(pixels, list(words), view.source, is_document=True)


def create_page(
    wallpaper: np.ndarray, rng: Rng, size_range: tuple[int, int] = (400, 1200)
) -> np.ndarray:
    """Render a screenshot or a printed page with panels of text and icons.

    Args:
        wallpaper: uint8 (h, w, 3), visible where no panel covers it.
        size_range: The half-open range of the width and the height, before any resizing.

    Returns:
        uint8 (H, W, 3).
    """
    size, is_printed = rng.integers(*size_range, 2), rng.sample_bernoulli(0.45)
    page = Image.fromarray(cv2.resize(wallpaper, size.tolist()))
    is_covered = is_printed or rng.sample_bernoulli(0.7)
    for index in range(1 if is_printed else rng.integers(1, 5)):
        panel_size = size if is_covered and index == 0 else rng.integers(size // 4, size)
        panel = _render_panel(panel_size[0], panel_size[1], is_printed, rng)
        page.paste(panel, tuple(rng.integers(size - panel_size + 1)))
    pixels = np.asarray(page)
    if is_printed:
        angle = rng.sample_element((0, rng.normal(0, 1.5)))
        scale = rng.sample_element((1, rng.uniform(0.7, 1.3)))
        rotation = cv2.getRotationMatrix2D((size / 2).tolist(), angle, scale)
        pixels = cv2.warpAffine(pixels, rotation, size.tolist(), borderMode=cv2.BORDER_REPLICATE)
        pixels = camera.blur_image(pixels, rng.uniform(0.3, 1.2))
        pixels = camera.add_noise(pixels, rng.uniform(0, 5), rng)
        if rng.sample_bernoulli(0.4):  # Scanners whiten the paper.
            pixels = cv2.convertScaleAbs(pixels, alpha=1.2)
    elif rng.sample_bernoulli(0.3):
        width, height = np.maximum(size * rng.uniform(0.5, 1.3), size_range[0]).astype(int)
        pixels = camera.resize_with_random_kernel(pixels, height, width, rng)
    is_postprocessed = is_printed or rng.sample_bernoulli(0.4)
    return camera.apply_postprocessing(pixels, rng) if is_postprocessed else pixels


def _print_lines(height: int, width: int, rng: Rng) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return uint8 ink coverage (height, width) of words and rules, and each word's two corners."""
    ink, boxes = np.zeros((height, width), np.uint8), []
    default_font = rng.sample_element(FONTS), int(rng.integers(13, 28))
    antialias, top = rng.sample_bernoulli(0.4), int(rng.integers(12))
    line_spacing, word_probability = rng.uniform(1.05, 1.8), rng.uniform(0.5, 1)
    while top < height:
        font_name, font_size = default_font
        if not rng.sample_bernoulli(0.75):
            font_name, font_size = rng.sample_element(FONTS), int(rng.integers(13, 40))
        left, is_rule = int(rng.integers(2 * font_size)), rng.sample_bernoulli(0.12)
        while left < width:
            text = rng.sample_element("-=*_") * 30 if is_rule else sample_word(rng)
            glyphs = render_text(text, font_name, font_size, antialias)
            bottom, right = np.minimum(np.add(glyphs.shape, (top, left)), ink.shape)
            if rng.sample_bernoulli(word_probability):
                ink[top:bottom, left:right] = glyphs[: bottom - top, : right - left]
                boxes += [] if is_rule else [np.array([[left, top], [right, bottom]])]
            left = right + round(font_size * rng.sample_log_uniform(0.5, 3))
        top += round(font_size * line_spacing)
    if rng.sample_bernoulli(0.12):  # A dot-matrix printer, or failed pins.
        ink[:: rng.sample_element((2, 3, 4))] //= rng.sample_element((2, 8))
    if rng.sample_bernoulli(0.25):  # A pen stroke, a stamp or a staple.
        curve = camera.resize_bicubic(rng.uniform(0, 1, (6, 2)), (2, 60))
        points = (curve * rng.uniform(0.1, 1) + rng.uniform(0, 0.5, 2)) * (width, height)
        thickness = rng.sample_element((1, 2, 4))
        cv2.polylines(ink, [points.astype(np.int32)], False, 255, thickness, cv2.LINE_AA)
    return ink, boxes


def _degrade_ink(ink: np.ndarray, rng: Rng) -> np.ndarray:
    """Add ragged edges, streaks and fading to square ink coverage in [0, 1]."""

    def sample_field(columns: int, rows: int) -> np.ndarray:
        return camera.resize_bicubic(rng.standard_normal((rows, columns), np.float32), ink.shape)

    noise = sample_field(*[round(len(ink) / rng.uniform(1, 3))] * 2)
    ink = camera.blur_image(ink, rng.uniform(0.4, 1.1)) * (1 + noise * rng.uniform(0.04, 0.35))
    ink = (ink * rng.uniform(1, 2)).clip(0, 1)
    fading = sample_field(4, 4) * rng.uniform(0, 0.15)
    fading += sample_field(len(ink) // 3, 2) * rng.uniform(0, 0.15)
    return (ink * (rng.uniform(0.4, 1.1) + fading + sample_field(2, 8) * 0.05)).clip(0, 1)


def _simulate_scan(ink: np.ndarray, texture: np.ndarray, rng: Rng) -> np.ndarray:
    """Render `ink` on paper; the image `texture` supplies creases and show-through."""
    brightness = rng.uniform(240, 285) if rng.sample_bernoulli(0.65) else rng.uniform(170, 240)
    paper_color = brightness + rng.normal(0, rng.sample_element((0, 0, 2, 9)), 3)
    ink_color = rng.uniform(0, 50) + rng.normal(0, rng.sample_element((0, 4, 40)), 3)
    stains = 1 - rng.sample_log_uniform(0.005, 0.2) / 255 * texture[..., 1:2].astype(np.float32)
    scan = (paper_color + (ink_color - paper_color) * ink[..., None]).astype(np.float32) * stains
    noise = rng.standard_normal((*ink.shape, rng.sample_element((1, 3))), np.float32)
    scan += noise * rng.uniform(0, 5)
    if rng.sample_bernoulli(0.4):  # The scanner's color channels are misregistered.
        for channel, shift in ((scan[..., 0], -1), (scan[..., 2], 1)):
            channel += (np.roll(channel, shift, axis=0) - channel) * rng.uniform(0.1, 0.6)
    pixels = camera.clip_to_uint8(camera.blur_image(scan, rng.sample_log_uniform(0.35, 1.3)))
    if rng.sample_bernoulli(0.4):
        pixels = camera.sharpen_image(pixels, rng)
    if rng.sample_bernoulli(0.12):  # A text mode, which nearly binarizes.
        gain, gray = rng.uniform(2, 8), pixels[..., 1:2].repeat(3, axis=2)
        pixels = cv2.addWeighted(gray, gain, gray, 0, 128 - gain * 0.75 * min(paper_color[1], 255))
    if rng.sample_bernoulli(0.2):  # The edge of the paper.
        border = np.rot90(pixels, int(rng.integers(4)))[: rng.integers(2, 30)]
        border //= rng.sample_element((2, 8, 30))
    if rng.sample_bernoulli(0.7):
        pixels = camera.compress_random_jpeg(pixels, (55, 98), rng)
    if rng.sample_bernoulli(0.35):  # Cropping a scan misaligns its first JPEG grid.
        pixels = np.roll(pixels, rng.integers(8, size=2), (0, 1))
    return pixels


def _render_panel(width: int, height: int, is_printed: bool, rng: Rng) -> Image.Image:
    """Render a table whose cells repeat a small set of sprites."""
    is_light = is_printed or rng.sample_bernoulli(0.65)
    background = _sample_color(rng.integers(215, 256) if is_light else rng.integers(0, 90), 6, rng)
    ink = _sample_color(rng.integers(0, 110) if is_light else rng.integers(170, 256), 25, rng)
    panel, em = Image.new("RGB", (width, height), background), round(rng.sample_log_uniform(10, 36))
    sprites = [_render_label(em, ink, not is_printed, rng) for _ in range(rng.integers(4, 30))]
    if not is_printed:
        sprites += [_render_icon(round(em * rng.uniform(1, 4)), rng) for _ in range(5)]
    row_height, gap = round(em * rng.uniform(1.2, 3.5)), rng.sample_element((1, 1, 4, 12))
    has_rules, column_defaults = rng.sample_bernoulli(0.3), rng.integers(len(sprites), size=width)
    row_probability = rng.uniform(0.3, 1)
    for y in range(em, height, row_height):
        x = em
        for index in column_defaults[: rng.integers(1, 12) * rng.sample_bernoulli(row_probability)]:
            sprite = sprites[index] if rng.sample_bernoulli(0.4) else rng.sample_element(sprites)
            panel.paste(sprite, (x, y), sprite)
            x += sprite.width + gap * em // 2
        if has_rules:
            ImageDraw.Draw(panel).line((0, y - 2, width, y - 2), _sample_color(170, 20, rng))
    return panel


def _render_label(em: int, ink: Color, allow_button: bool, rng: Rng) -> Image.Image:
    """Render a word at font size `em`, sometimes on a button."""
    text = "".join(rng.choice(list(rng.sample_element(ALPHABETS)), rng.integers(2, 14)))
    font = ImageFont.load_default(em)
    margin = em // 2 if allow_button and rng.sample_bernoulli(0.25) else 0
    sprite = Image.new("RGBA", (int(font.getlength(text)) + 2 * margin + 3, em + 2 * margin + 6))
    draw = ImageDraw.Draw(sprite)
    if margin:
        box = (0, 0, sprite.width - 1, sprite.height - 1)
        draw.rounded_rectangle(box, int(rng.integers(margin)), _sample_color(180, 50, rng), ink)
    stroke_width = rng.sample_element((0, 0, em / 30))
    draw.text((margin + 1, margin), text, ink, font, stroke_width=stroke_width)
    return sprite


def _render_icon(size: int, rng: Rng) -> Image.Image:
    draw = ImageDraw.Draw(icon := Image.new("RGBA", (128, 128)))
    for inset in np.sort(rng.integers(0, 55, rng.integers(1, 6))):
        box = (*(inset + rng.integers(8, size=2)), *(127 - inset - rng.integers(8, size=2)))
        draw_shape = rng.sample_element((draw.ellipse, draw.rectangle))
        draw_shape(box, _sample_color(rng.integers(256), 90, rng))
        draw.line(rng.integers(20, 108, 6).tolist(), _sample_color(rng.integers(256), 40, rng), 8)
    return icon.resize((size, size), Image.Resampling.LANCZOS)


def _sample_color(intensity: int | np.integer, spread: int, rng: Rng) -> Color:
    return tuple(np.clip(intensity + rng.integers(-spread, spread + 1, 3), 0, 255).tolist())
