"""Random text in Matplotlib's bundled fonts, and manipulations of the words of a document."""

import string
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tfedge.data.synthesis import camera
from tfedge.data.synthesis.compositing import MaskedImage, blend_images
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene

# The empty name is Pillow's default font.
FONTS = (
    *("", "DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSerif"),
    *("DejaVuSans-Oblique", "STIXGeneral", "STIXGeneralBol", "cmss10", "cmtt10", "cmb10"),
)
ALPHABETS = (string.ascii_uppercase, string.ascii_lowercase, string.digits + ":/-")
MARGIN = 3  # Pixels around a replaced word.


def sample_word(rng: Rng) -> str:
    """Sample a monetary amount or up to 8 random characters."""
    if rng.sample_bernoulli(0.45):
        return _sample_amount(rng)
    alphabet = rng.sample_element(ALPHABETS)
    return "".join(rng.sample_element(alphabet) for _ in range(rng.integers(1, 9)))


def render_text(text: str, font_name: str, font_size: int, antialias: bool = True) -> np.ndarray:
    """Return the tightly cropped uint8 coverage (h, w) of `text`; `font_size` is in pixels."""
    font = _load_font(font_name, font_size)
    left, top, right, bottom = map(int, font.getbbox(text))
    draw = ImageDraw.Draw(image := Image.new("L", (max(right - left, 1), max(bottom - top, 1))))
    draw.fontmode = "L" if antialias else "1"
    draw.text((-left, -top), text, 255, font)
    return np.asarray(image)


def replace_word(host: Scene, pool: PhotoPool, rng: Rng, retype: bool) -> MaskedImage:
    """Replace a word of `host` with new digits if `retype`, and otherwise with another word."""
    pixels, mask = host.pixels.copy(), np.zeros(host.pixels.shape[:2], bool)
    if host.objects:
        mask[window := _sample_word_window(host, rng)] = True
        if retype:
            pixels[window] = _retype_word(pixels[window], rng)
        else:
            donor, (height, width) = pixels[_sample_word_window(host, rng)], mask[window].shape
            pixels[window] = camera.resize_with_random_kernel(donor, height, width, rng)
    return pixels, mask


def _sample_amount(rng: Rng) -> str:
    return f"{rng.sample_log_uniform(0.5, 3000):.2f}"


@lru_cache(maxsize=1024)
def _load_font(name: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if not name:
        return ImageFont.load_default(size)
    spec = find_spec("matplotlib")  # Importing it would slow every worker's startup.
    assert spec and spec.origin
    path = Path(spec.origin).parent / f"mpl-data/fonts/ttf/{name}.ttf"
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def _sample_word_window(host: Scene, rng: Rng) -> tuple[slice, slice]:
    corners = rng.sample_element(host.objects)[0].astype(int)
    (left, top), (right, bottom) = np.maximum(corners[0] - MARGIN, 0), corners[1] + MARGIN + 1
    return np.s_[top:bottom, left:right]


def _retype_word(word: np.ndarray, rng: Rng) -> np.ndarray:
    """Erase `word` (h, w, 3) to its paper color, and render digits of similar size and color."""
    (height, width), colors = word.shape[:2], word.reshape(-1, 3)
    colors = colors[np.argsort(colors[:, 1])]
    ink, paper = colors[int(rng.uniform(0, 0.1) * len(colors))], colors[int(0.75 * len(colors))]
    background = np.full_like(word, paper)
    if rng.sample_bernoulli(0.35):
        ink_mask = (word[..., 1] < 0.2 * ink[1] + 0.8 * paper[1]).view(np.uint8)
        background = cv2.inpaint(word, cv2.dilate(ink_mask, np.ones((5, 5))), 2, cv2.INPAINT_TELEA)
    text_height, text_width = max(height - 2 * MARGIN, 6), max(width - 2 * MARGIN, 2)
    digit_count = max(1, round(1.4 * text_width / text_height))
    text = (_sample_amount(rng) + _sample_amount(rng))[:digit_count]
    font_name, antialias = rng.sample_element(FONTS), not rng.sample_bernoulli(0.1)
    glyphs = render_text(text, font_name, round(1.35 * text_height), antialias)
    if glyphs.shape[1] > width or rng.sample_bernoulli(0.3):
        glyphs = camera.resize_with_random_kernel(glyphs, text_height, text_width, rng)
    alpha = np.pad(glyphs, ((MARGIN, height), (MARGIN, width)))[:height, :width].copy()
    if rng.sample_bernoulli(0.3):
        alpha = camera.blur_image(alpha, rng.uniform(0.4, 0.9))
    word = blend_images(np.full_like(word, ink * rng.sample_bernoulli(0.85)), background, alpha)
    return camera.add_noise(word, rng.uniform(1, 4), rng) if rng.sample_bernoulli(0.15) else word
