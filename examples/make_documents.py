"""Writes scanned invoices, most with one amount retyped, to images/ and masks/ directories.

python examples/make_documents.py OUT [COUNT]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tfedge.data.synthesis import camera
from tfedge.data.synthesis.rng import Rng

WIDTH, HEIGHT = 384, 256
WORDS = (
    "Paper",
    "Toner",
    "Delivery",
    "Labour",
    "Rent",
    "Cable",
    "Service",
    "Parts",
    "Tax",
    "Total",
)


def sample_amount(rng: Rng) -> str:
    return f"{rng.sample_log_uniform(10, 9999):,.2f}"


def create_invoice(seed: int) -> tuple[np.ndarray, Image.Image]:
    """Return an invoice (H, W, 3) and its mask."""
    rng = Rng(seed)
    paper, ink = rng.integers(215, 250) + rng.integers(-6, 6, 3), int(rng.integers(10, 80))
    page, font_size = Image.new("RGB", (WIDTH, HEIGHT), tuple(paper)), rng.uniform(13, 20)
    draw, font, boxes = ImageDraw.Draw(page), ImageFont.load_default(font_size), []
    for y in range(rng.integers(8, 24), HEIGHT - 26, round(font_size * rng.uniform(1.5, 2.1))):
        draw.text((14, y), f"{rng.sample_element(WORDS)} {rng.integers(100)}", (ink,) * 3, font)
        for x in (160, 275):
            draw.text((x, y), text := sample_amount(rng), (ink,) * 3, font)
            boxes.append(draw.textbbox((x, y), text, font))
    scan = camera.add_noise(
        camera.blur_image(np.asarray(page), rng.uniform(0.4, 0.9)), rng.uniform(1, 5), rng
    )
    page = Image.fromarray(camera.compress_jpeg(scan, quality=int(rng.integers(60, 95))))

    mask = Image.new("L", page.size)
    if rng.sample_bernoulli(0.65):
        left, top, right, bottom = rng.sample_element(boxes)
        draw, font = (
            ImageDraw.Draw(page),
            ImageFont.load_default(font_size * rng.uniform(0.94, 1.06)),
        )
        text, origin = sample_amount(rng), (left, top + rng.uniform(-1, 1))
        erased_box = (left - 3, top - 3, max(right, left + font.getlength(text)) + 3, bottom + 3)
        draw.rectangle(erased_box, tuple(paper))
        draw.text(origin, text, (ink + int(rng.integers(-10, 25)),) * 3, font, "lt")
        ImageDraw.Draw(mask).rectangle(erased_box, 255)
    return camera.apply_postprocessing(np.asarray(page), rng), mask


def main() -> None:
    output_directory = Path(sys.argv[1])
    for subdirectory in ("images", "masks"):
        (output_directory / subdirectory).mkdir(parents=True)
    for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 1500):
        pixels, mask = create_invoice(seed)
        Image.fromarray(pixels).save(output_directory / f"images/{seed}.png", compress_level=1)
        mask.save(output_directory / f"masks/{seed}.png")


if __name__ == "__main__":
    main()
