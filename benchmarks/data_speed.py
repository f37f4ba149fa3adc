"""Measures the duration and memory of `tfedge convert` on 1,000 to 10,000 images.

python -m benchmarks.data_speed PHOTOS
"""

import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.timing import TFEDGE_COMMAND, run_process
from tfedge.data.synthesis import PhotoPool, synthesize_example

DISTINCT_IMAGE_COUNT = 500
DATASET_SIZES = (1000, 4000, 10000)


def link_dataset(source_directory: Path, dataset_directory: Path, image_count: int) -> None:
    """Create a dataset of hard links that cycle through the files of `source_directory`."""
    for subdirectory, extension in (("images", "jpg"), ("masks", "mask.png")):
        (dataset_directory / subdirectory).mkdir(parents=True)
        for index in range(image_count):
            source = source_directory / f"{index % DISTINCT_IMAGE_COUNT}.{extension}"
            (dataset_directory / subdirectory / f"{index}.{extension}").hardlink_to(source)


def main() -> None:
    pool = PhotoPool.from_folder(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index in range(DISTINCT_IMAGE_COUNT):
            example = synthesize_example(pool, index)
            assert example.mask is not None
            Image.fromarray(example.pixels).save(directory / f"{index}.jpg", quality=90)
            Image.fromarray(example.mask).save(directory / f"{index}.mask.png")
        for image_count in DATASET_SIZES:
            link_dataset(directory, dataset := directory / f"jpg{image_count}", image_count)
            start = time.perf_counter()
            memory = run_process(*TFEDGE_COMMAND, "convert", dataset, f"{dataset}-records")
            summary = f"{time.perf_counter() - start:.1f} s, largest process {memory:.0f} MB"
            print(f"convert {image_count} jpg: {summary}", flush=True)


if __name__ == "__main__":
    main()
