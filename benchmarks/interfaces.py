"""Times commands and Python entry points on a small dataset, and on one with ten times the images.

python -m benchmarks.interfaces PHOTOS [NAME...]

PHOTOS has authentic images. Commands include startup, and training runs use the `tiny` preset.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import tfedge
from benchmarks.timing import TFEDGE_COMMAND, run_process, select_images, time_call, write_image
from tfedge.imaging.reading import read_image

IMAGE_COUNTS = (6, 60)
WIDTH, HEIGHT = 640, 480
# Each runs in order. {data} is a dataset, {images} its images, and {count} their number.
COMMANDS = {
    "help": "--help",
    "detect": "detect {images} --out {out}.csv --masks {out}-masks --report {out}.html",
    "index": "index {images} --index {out}.db",
    "evaluate": "evaluate {data} --split all",
    "calibrate": "calibrate {images} --false-alarms 0.45 --allow-outliers --out {out}.keras",
    "convert": "convert {data} {out}-records",
    "preview": "preview {data} --split all --count {count} --out {out}.png",
    "synth": "synth {images} {out}-synthetic --count {count}0",
    "train": "train --photos {images} --preset tiny --size 128 --steps {count} --epochs 1 "
    "--batch-size 4 --validation-size 8 --out {out}-run",
    "finetune": "finetune {data} --refit-only --validation-size {count} --out {out}-tuned.keras",
    "export": "export {out}-export",
}
SINGLE_SIZE_NAMES = ("help", "export", "load", "load_model", "build")  # They take no images.


def write_dataset(directory: Path, photos: Path, image_count: int) -> None:
    mask = Image.new("L", (WIDTH, HEIGHT))
    mask.paste(255, (40, 40, WIDTH // 3, HEIGHT // 3))
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index, source in enumerate(select_images(photos, image_count)):
        shutil.move(
            write_image(directory, WIDTH, HEIGHT, source), directory / f"images/{index}.jpg"
        )
        (mask if index % 2 else Image.new("L", mask.size)).save(directory / f"masks/{index}.png")


def run_command(template: str, dataset: Path, image_count: int) -> None:
    fields = {"data": dataset, "images": dataset / "images", "out": f"{dataset}-output"}
    arguments = (word.format(**fields, count=image_count) for word in template.split())
    run_process(*TFEDGE_COMMAND, *arguments)


def run_predict(dataset: Path, _image_count: int) -> None:
    images = np.stack([read_image(path).pixels for path in (dataset / "images").iterdir()])
    tfedge.load_model().predict(images, batch_size=2, verbose=0)


def run_detect_many(dataset: Path, _image_count: int) -> None:
    list(tfedge.load().detect_many((dataset / "images").iterdir()))


BENCHMARKS: dict[str, Callable[[Path, int], object]] = {
    **{name: partial(run_command, template) for name, template in COMMANDS.items()},
    "load": lambda *_: tfedge.load(),  # This includes the import of TensorFlow.
    "load_model": lambda *_: tfedge.load_model(),
    "build": lambda *_: tfedge.build("default", pretrained=False),
    "detect_many": run_detect_many,
    "predict": run_predict,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("names", nargs="*", choices=BENCHMARKS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        datasets = {count: Path(directory, str(count)) for count in IMAGE_COUNTS}
        for count, dataset in datasets.items():
            write_dataset(dataset, options.photos, count)
        for name in options.names or BENCHMARKS:
            counts = IMAGE_COUNTS[:1] if name in SINGLE_SIZE_NAMES else IMAGE_COUNTS
            times = [time_call(BENCHMARKS[name], datasets[count], count) for count in counts]
            print(f"{name:12}", *(f"{time:6.1f} s" for time in times), flush=True)


if __name__ == "__main__":
    main()
