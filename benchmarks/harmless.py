"""Applies the benign processing of phones and portals, with Pillow and no training code.

python -m benchmarks.harmless UNTOUCHED OUT

It uses the half of UNTOUCHED that the pretrained model was not calibrated on, and writes a
directory of images for each transform, at JPEG quality 92 unless it is lossless.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from tfedge.imaging.reading import find_images

MAX_SIDE_LENGTH = 1600  # As a portal stores an upload.
NON_CAMERA_DIRECTORIES = ("documents", "screenshots")
Transform = Callable[[Image.Image, list[Image.Image], random.Random], Image.Image]


def sample_box(image: Image.Image, rng: random.Random) -> tuple[int, int, int, int]:
    """Sample the box of a face or a license plate, near the center."""
    side = min(image.size) * rng.uniform(0.08, 0.25)
    width, height = rng.choice(((side * 0.8, side), (side * 1.5, side * 0.4)))
    left, top = (length * rng.uniform(0.25, 0.6) for length in image.size)
    return int(left), int(top), int(left + width), int(top + height)


def blur_box(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    crop = image.crop(box := sample_box(image, rng))
    mask = Image.new("L", crop.size)
    draw = ImageDraw.Draw(mask)
    rng.choice((draw.rectangle, draw.ellipse))((0, 0, *crop.size), 255)
    radius = max(min(crop.size) * rng.uniform(0.1, 0.3), 4)
    image.paste(crop.filter(ImageFilter.GaussianBlur(radius)), box, mask)
    return image


def pixelate_box(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    crop = image.crop(box := sample_box(image, rng))
    cells = crop.reduce(max(min(crop.size) // rng.randint(4, 10), 4))
    image.paste(cells.resize(crop.size, Image.Resampling.NEAREST), box)
    return image


def fill_box(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    color = rng.choice(("black", "black", "white", "gray", "red"))
    ImageDraw.Draw(image).rectangle(sample_box(image, rng), color)
    return image


def blur_background(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    (width, height), side = image.size, min(image.size)
    subject, center = Image.new("L", image.size), width * rng.uniform(0.4, 0.6)
    draw = ImageDraw.Draw(subject)
    draw.ellipse((center - side * 0.16, height * 0.15, center + side * 0.16, height * 0.6), 255)
    draw.ellipse((center - side * 0.38, height * 0.52, center + side * 0.38, height * 1.5), 255)
    subject = subject.filter(ImageFilter.GaussianBlur(side * rng.uniform(0.002, 0.02)))
    blurred = image.filter(ImageFilter.GaussianBlur(side * rng.uniform(0.005, 0.02)))
    return Image.composite(image, blurred, subject)


def add_stamp(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    lines = [
        f"2022-11-{rng.randint(11, 22)} 11:{rng.randint(10, 59)}:22",
        f"GPS {rng.uniform(50, 55):.6f}, {rng.uniform(0, 11):.6f}",
        "Altitude 100.0 m  Speed 0.0 km/h",
    ]
    ImageDraw.Draw(image).multiline_text(
        (image.width * 0.97, image.height * 0.97),
        "\n".join(lines[: rng.randint(1, 3)]),
        rng.choice(("orange", "white", "yellow")),
        ImageFont.load_default(min(image.size) * rng.uniform(0.025, 0.06)),
        anchor="rd",
        align="right",
        stroke_width=rng.choice((0, 1, 2)),
        stroke_fill="black",
    )
    return image


def create_collage(image: Image.Image, others: list, rng: random.Random) -> Image.Image:
    columns, rows = rng.choice(((2, 1), (1, 2), (2, 2), (3, 1)))
    gap, panel = rng.choice((0, 6, 14)), (1400 // columns, 1050 // rows)
    collage = Image.new("RGB", (1400, 1050), "white")
    for index, source in enumerate([image, *rng.sample(others, columns * rows - 1)]):
        fitted = ImageOps.fit(source, (panel[0] - 2 * gap, panel[1] - 2 * gap))
        collage.paste(fitted, (index % columns * panel[0] + gap, index // columns * panel[1] + gap))
    return collage


def create_screenshot(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    background, ink = rng.choice((("white", "black"), ("black", "white"), ("#202124", "#e8eaed")))
    screen = Image.new("RGB", (828, 1792), background)
    resized, draw = ImageOps.contain(image, (828, 1200)), ImageDraw.Draw(screen)
    screen.paste(resized, ((828 - resized.width) // 2, (1792 - resized.height) // 2))
    font = ImageFont.load_default(32)
    draw.text((50, 30), f"{rng.randint(7, 22)}:{rng.randint(10, 59)}", ink, font)
    draw.rounded_rectangle((730, 34, 786, 60), 7, ink)
    draw.text((414, 140), f"Today {rng.randint(7, 12)}:05", ink, font, anchor="mm")
    for index, label in enumerate(("Share", "Edit", "Info", "Delete")):
        draw.ellipse((80 + 200 * index, 1630, 130 + 200 * index, 1680), outline=ink, width=4)
        draw.text((105 + 200 * index, 1715), label, ink, font, anchor="mm")
    return screen


def apply_tone_mapping(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    values = np.asarray(image) / 255
    base = np.asarray(image.convert("L").filter(ImageFilter.GaussianBlur(min(image.size) / 20)))
    mapped = values ** (2 ** ((base[..., None] / 255 - 0.5) * rng.uniform(1, 2)))
    image = Image.fromarray((mapped * 255).astype(np.uint8))
    return ImageEnhance.Color(image.filter(ImageFilter.UnsharpMask(12, 60, 0))).enhance(1.25)


def draw_gradient(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    ramp = rng.choice((Image.linear_gradient, Image.radial_gradient))("L").resize(image.size)
    return ImageOps.colorize(ramp, tuple(rng.randbytes(3)), tuple(rng.randbytes(3)))


def downscale_image(image: Image.Image, _: list, rng: random.Random) -> Image.Image:
    """Downscaling removes the JPEG history, so the result approximates an uncompressed image."""
    scale = rng.uniform(0.4, 0.6)
    return image.resize([round(side * scale) for side in image.size], Image.Resampling.LANCZOS)


TRANSFORMS: dict[str, Transform] = {
    "redacted-blur": blur_box,
    "redacted-pixelation": pixelate_box,
    "redacted-solid": fill_box,
    "portrait": blur_background,
    "stamp": add_stamp,
    "collage": create_collage,
    "screenshot": create_screenshot,
    "hdr": apply_tone_mapping,
    "gradient": draw_gradient,
    "lossless": downscale_image,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("untouched", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    paths = [
        path
        for path in find_images(options.untouched)[1::2]
        if path.parent.name not in NON_CAMERA_DIRECTORIES
    ]
    images = [ImageOps.exif_transpose(Image.open(str(path))).convert("RGB") for path in paths]
    for image in images:
        image.thumbnail((MAX_SIDE_LENGTH, MAX_SIDE_LENGTH))
    for name, transform in TRANSFORMS.items():
        (directory := options.out / name).mkdir(parents=True, exist_ok=True)
        # The three redactions partition the images; gradients are all similar.
        step = 3 if name.startswith(("redacted", "gradient")) else 1
        for index in range(list(TRANSFORMS).index(name) % step, len(images), step):
            others = images[:index] + images[index + 1 :]
            transformed = transform(images[index].copy(), others, random.Random(f"{name}{index}"))
            transformed.save(
                directory / f"{index:03}.{'png' if name == 'lossless' else 'jpg'}", quality=92
            )


if __name__ == "__main__":
    main()
