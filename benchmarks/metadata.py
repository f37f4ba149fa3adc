"""Counts `metadata_flags` on camera files, and on edited copies that keep their EXIF.

python -m benchmarks.metadata DATA

DATA contains `untouched/camera` and `train/camera`.
"""

import argparse
import io
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from tfedge.imaging.provenance.examination import examine_provenance, list_metadata_flags
from tfedge.imaging.provenance.fields import DEFAULT_PROVENANCE, METADATA_FLAGS
from tfedge.imaging.reading import find_images, read_image

type Edit = Callable[[Image.Image, Image.Image], Image.Image]  # Takes the image and another one.
EDITED_SIDE = 1000


def crop_image(image: Image.Image, *box: float) -> Image.Image:
    return image.crop(np.multiply(box, image.size * 2).tolist())


def paste_patch(image: Image.Image, other: Image.Image, area: float) -> Image.Image:
    box = np.multiply([0.4, 0.5, 0.4 + area**0.5, 0.5 + area**0.5], image.size * 2).round()
    image = image.copy()
    image.paste(other.resize(image.size).crop(box.tolist()), (int(box[0]), int(box[1])))
    return image


EDITS: dict[str, Edit] = {
    "resized": lambda image, _: image,
    "rotated": lambda image, _: image.transpose(Image.Transpose.ROTATE_90),
    "brightened by 20%": lambda image, _: ImageEnhance.Brightness(image).enhance(1.2),
    "grayscale": lambda image, _: image.convert("L").convert("RGB"),
    "another scene": lambda image, other: other.resize(image.size),
    "15% cropped from one side": lambda image, _: crop_image(image, 0.15, 0, 1, 1),
    "5% cropped from each side": lambda image, _: crop_image(image, 0.05, 0.05, 0.95, 0.95),
    "1% replaced": lambda image, other: paste_patch(image, other, 0.01),
    "0.25% replaced": lambda image, other: paste_patch(image, other, 0.0025),
}


def count_flags(directory: Path) -> dict[str, Counter[str]]:
    """Count the images and each flag, by edit. Only files with a thumbnail are edited."""
    counts = {name: Counter[str]() for name in ("unchanged", *EDITS)}
    other, seconds = Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB"), []
    for path in find_images(directory):
        stored, start = read_image(path), time.process_time()
        flags = examine_provenance(stored, DEFAULT_PROVENANCE)["metadata_flags"]
        seconds.append(time.process_time() - start)
        counts["unchanged"].update(["images", *flags])
        if stored.headers.thumbnail:
            (image := Image.fromarray(stored.pixels)).thumbnail((EDITED_SIDE, EDITED_SIDE))
            for name, edit in EDITS.items():
                edit(image, other).save(file := io.BytesIO(), "JPEG", quality=90)
                edited = replace(stored, pixels=read_image(file.getvalue()).pixels)
                counts[name].update(["images", *list_metadata_flags(edited)])
            other = image
    print(f"{directory}: {1000 * np.mean(seconds):.1f} CPU ms per image for all provenance fields")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, columns = parser.parse_args().data, ("images", *METADATA_FLAGS)
    for directory in (data / "untouched/camera", data / "train/camera"):
        counts = count_flags(directory)
        print(f"{'':26}", *(f"{column:>18}" for column in columns))
        for name, counter in counts.items():
            print(f"{name:26}", *(f"{counter[column]:18}" for column in columns))


if __name__ == "__main__":
    main()
