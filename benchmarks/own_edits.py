"""Creates two datasets of forgeries with tools that the training synthesis does not use.

python -m benchmarks.own_edits UNTOUCHED OUT

Requires Debian's gmic, tesseract-ocr and fonts-liberation. Each dataset in OUT has `images`,
`masks` and the control `untouched`: the same images, re-encoded without a manipulation.
"""

import argparse
import csv
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tfedge.imaging.reading import find_images, read_image

REMOVAL_AREA = 0.01  # As a fraction of the image.
# G'MIC's patch-based and diffusion inpainting alternate.
INPAINTING_COMMANDS = {
    "patches": "inpaint[0] [1],11,20,0.5,2,11,0,0.05,5,1",
    "diffusion": "inpaint_pde[0] [1]",
}
FONTS = ("LiberationSans-Regular.ttf", "LiberationMono-Regular.ttf")
Manipulation = tuple[str, np.ndarray, np.ndarray]  # The method's name, the pixels and a uint8 mask.


def remove_region(pixels: np.ndarray, index: int) -> Manipulation:
    """Inpaint an ellipse at the most textured of three random positions: a likely object."""
    rng, (height, width) = np.random.default_rng(index), pixels.shape[:2]
    axes = np.sqrt(REMOVAL_AREA * height * width / np.pi) * rng.uniform(0.75, 1.33) ** np.array(
        [1, -1]
    )
    radius = int(1.5 * axes.max())
    corners = rng.integers(0, (height - 2 * radius, width - 2 * radius), (3, 2))
    windows = [np.s_[y : y + 2 * radius, x : x + 2 * radius] for y, x in corners]
    window = max(windows, key=lambda window: pixels[window].std())
    tampered, mask = pixels.copy(), np.zeros((height, width), np.uint8)
    mask[window] = cv2.ellipse(mask[window].copy(), ((radius, radius), 2 * axes, 0), 255, -1)
    method = list(INPAINTING_COMMANDS)[index % len(INPAINTING_COMMANDS)]
    with tempfile.TemporaryDirectory() as directory:
        for name, array in (("a.bmp", pixels), ("mask.png", mask)):
            Image.fromarray(array[window]).save(Path(directory, name))
        inpaint = INPAINTING_COMMANDS[method]
        command = f"gmic v 0 a.bmp mask.png {inpaint} keep[0] round cut 0,255 output b.bmp"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
        tampered[window] = Image.open(Path(directory, "b.bmp"))
    return method, np.where(mask[..., None] > 0, tampered, pixels), mask


def retype_amount(pixels: np.ndarray, index: int) -> Manipulation | None:
    """Cover one amount with the paper's color, and render other digits of its size and color."""
    rng, page = np.random.default_rng(index), Image.fromarray(pixels)
    if not (amounts := _find_amounts(page)):
        return None
    text, (left, top, right, bottom) = amounts[rng.integers(len(amounts))]
    box = left - 2, top - 2, right + 2, bottom + 2
    colors = np.asarray(page.crop(box)).reshape(-1, 3)
    ink, paper = (
        tuple(np.percentile(colors, percentile, axis=0).astype(int).tolist())
        for percentile in (5, 80)
    )
    text = re.sub(r"\d", lambda _: str(rng.integers(10)), text)
    font = ImageFont.truetype(FONTS[index % len(FONTS)], 100)
    size = min((bottom - top) / 0.7, 100 * (right - left) / font.getlength(text))
    draw, mask = ImageDraw.Draw(page), Image.new("L", page.size)
    draw.rectangle(box, paper)
    draw.text((right, bottom), text, ink, font.font_variant(size=size), anchor="rs")
    ImageDraw.Draw(mask).rectangle(box, 255)
    return "typed", np.asarray(page), np.asarray(mask)


def _find_amounts(page: Image.Image) -> list[tuple[str, tuple[int, int, int, int]]]:
    with tempfile.NamedTemporaryFile(suffix=".bmp") as file:
        page.convert("L").save(file.name)
        command = ["tesseract", file.name, "-", "--psm", "6", "tsv"]
        table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    amounts = []
    for row in csv.DictReader(table.splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE):
        left, top, width, height = (int(row[name]) for name in ("left", "top", "width", "height"))
        if re.fullmatch(r"\d+[.,]\d\d", row["text"] or "") and height < width:
            amounts.append((row["text"], (left, top, left + width, top + height)))
    return amounts


def create_dataset(
    image_directory: Path, output_directory: Path, manipulate: Callable, quality: int
) -> None:
    for subdirectory in ("images", "masks", "untouched"):
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(find_images(image_directory)):
        if manipulation := manipulate(pixels := read_image(path).pixels, index):
            method, tampered, mask = manipulation
            Image.fromarray(tampered).save(
                output_directory / f"images/{index}-{method}.jpg", quality=quality
            )
            Image.fromarray(mask).save(output_directory / f"masks/{index}-{method}.png")
            Image.fromarray(pixels).save(
                output_directory / f"untouched/{index}.jpg", quality=quality
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("untouched", type=Path, help="contains `camera` and `documents`")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    create_dataset(options.untouched / "camera", options.out / "removals", remove_region, 92)
    create_dataset(options.untouched / "documents", options.out / "retyped", retype_amount, 90)


if __name__ == "__main__":
    main()
