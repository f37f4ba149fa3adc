"""The alterations with which an image is sent again, for `benchmarks.reuse`. Pillow only."""

import io
import math
import random
from collections.abc import Callable

from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from benchmarks.harmless import add_stamp, create_screenshot

type Alteration = Callable[[Image.Image, random.Random], Image.Image]


def encode_image(image: Image.Image, quality: int, file_format: str = "JPEG") -> bytes:
    image.save(file := io.BytesIO(), file_format, quality=quality)
    return file.getvalue()


def resize_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Scale to 25-75%, but to a long side of at least 320 pixels."""
    scale = max(rng.uniform(0.25, 0.75), 320 / max(image.size))
    method = rng.choice(
        (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
    )
    return ImageOps.scale(image, scale, method)


def recompress_image(image: Image.Image, rng: random.Random) -> Image.Image:
    return Image.open(io.BytesIO(encode_image(image, rng.randint(25, 60))))


def mirror_image(image: Image.Image, rng: random.Random) -> Image.Image:
    return rng.choice((ImageOps.mirror, ImageOps.mirror, ImageOps.flip))(image)


def rotate_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Rotate by a multiple of 90 degrees, or by 2-30 degrees with filled corners."""
    if rng.random() < 0.5:
        return image.rotate(rng.choice((90, 180, 270)), expand=True)
    angle, color = rng.uniform(2, 30) * rng.choice((-1, 1)), rng.choice(("black", "white"))
    return image.rotate(angle, Image.Resampling.BICUBIC, rng.random() < 0.5, fillcolor=color)


def recolor_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Convert to gray or sepia, or shift the hue; then change gamma and contrast."""
    hue, saturation, value = image.convert("HSV").split()
    shift, gamma = rng.randint(15, 240), 2 ** rng.uniform(-0.6, 0.6)
    shifted = Image.merge("HSV", (hue.point(lambda h: (h + shift) % 256), saturation, value))
    gray = image.convert("L")
    image = rng.choice((gray, ImageOps.colorize(gray, "#201000", "#fff0d0"), shifted, shifted))
    image = image.convert("RGB").point(lambda level: 255 * (level / 255) ** gamma)
    return ImageEnhance.Contrast(image).enhance(rng.uniform(0.75, 1.25))


def crop_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Keep 40-90% of the area, at a random position."""
    area = rng.uniform(0.4, 0.9)
    width_fraction = math.pow(area, rng.uniform(0.2, 0.8))
    width, height = round(image.width * width_fraction), round(image.height * area / width_fraction)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def capture_screen(image: Image.Image, rng: random.Random) -> Image.Image:
    """Show the image in a phone's gallery."""
    return create_screenshot(image, [], rng)


def combine_alterations(image: Image.Image, rng: random.Random) -> Image.Image:
    """Apply two different ones of `SINGLE_ALTERATIONS`."""
    for alter in rng.sample(list(SINGLE_ALTERATIONS.values()), 2):
        image = alter(image, rng)
    return image


def stamp_image(image: Image.Image, rng: random.Random) -> Image.Image:
    return add_stamp(image.copy(), [], rng)


def stretch_image(image: Image.Image, rng: random.Random) -> Image.Image:
    return image.resize((round(image.width * rng.uniform(0.75, 0.95)), image.height))


def sharpen_to_webp(image: Image.Image, rng: random.Random) -> Image.Image:
    image = ImageOps.contain(image, (1080, 1080)).filter(ImageFilter.UnsharpMask(2, 120))
    return Image.open(io.BytesIO(encode_image(image, rng.randint(50, 80), "WEBP")))


SINGLE_ALTERATIONS: dict[str, Alteration] = {
    "resized": resize_image,
    "recompressed": recompress_image,
    "mirrored": mirror_image,
    "rotated": rotate_image,
    "recolored": recolor_image,
    "cropped": crop_image,
    "screenshot": capture_screen,
}
ALTERATIONS = SINGLE_ALTERATIONS | {"two combined": combine_alterations}
# These did not guide development.
HELD_OUT_ALTERATIONS: dict[str, Alteration] = {
    "stamped": stamp_image,
    "stretched": stretch_image,
    "sharpened WebP": sharpen_to_webp,
}
