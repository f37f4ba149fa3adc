"""Inputs for the tests of `tfedge.reuse`."""

import random

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

ITEM_NAMES = ("Oil filter", "Brake pads", "Wiper blade", "Coolant 5L", "Labour", "Bumper clip")


def create_scene(seed, height=300, width=400):
    """Create an image with texture at every scale, as a photograph has: uint8 (H, W, 3)."""
    rng, pixels = np.random.default_rng(seed), np.full((height, width, 3), 128.0)
    for cell_size in (3, 6, 12, 24, 48):
        shape = height // cell_size, width // cell_size
        noise = rng.normal(0, 16, (*shape, 1)) + rng.normal(0, 6, (*shape, 3))
        pixels += cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return pixels.clip(0, 255).astype(np.uint8)


def create_receipt(seed, total=None):
    """Render a receipt of one shop. `seed` selects its number, date, items and amounts."""
    rng, image = random.Random(seed), Image.new("RGB", (600, 800), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(24)
    draw.ellipse((250, 20, 350, 120), outline="black", width=9)
    lines = [
        ("ACME AUTO PARTS LTD", ""),
        ("12 High Street, Springfield", ""),
        ("Tel 0123 456789  VAT 99887766", ""),
        (f"Receipt {rng.randint(10000, 99999)}", f"{rng.randint(10, 28)}/0{rng.randint(1, 9)}/26"),
        *((name, f"{rng.uniform(5, 200):.2f}") for name in rng.sample(ITEM_NAMES, 3)),
        ("TOTAL", total or f"{rng.uniform(100, 900):.2f}"),
        ("Thank you for shopping with us", ""),
        ("Returns within 30 days with receipt", ""),
        ("Open Monday to Saturday, 8 to 18", ""),
        ("Keep this receipt for your warranty", ""),
    ]
    for number, (label, amount) in enumerate(lines):
        draw.text((60, 150 + 50 * number), label, "black", font)
        draw.text((450, 150 + 50 * number), amount, "black", font)
    return np.asarray(image)
