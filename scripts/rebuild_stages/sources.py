"""The images of a rebuild: those licensed for commercial use, split once for every stage."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tfedge.data.splits import hash_key
from tfedge.data.synthesis.pool import PhotoPool, SourceImage
from tfedge.errors import DataError
from tfedge.imaging.reading import find_images
from tfedge.utils.paths import AnyPath

NON_COMMERCIAL = re.compile(r"\bNC\b|non.?commercial|scoring only|^\s*$", re.IGNORECASE)
HELD_OUT_FRACTION = 0.1  # Of the authentic images, for each of the fusion and test splits.
GENERATED_HELD_OUT_FRACTION = 0.08  # Each source directory is held out completely or not at all.
MIN_IMAGE_COUNT = 48


class Splits(NamedTuple):
    training: list[SourceImage]
    fusion: list[SourceImage]
    test: list[SourceImage]


class RebuildSources(NamedTuple):
    authentic: Splits
    generated_training: list[SourceImage]
    generated_held_out: list[SourceImage]
    calibration: list[Path]  # Every second image of `untouched`; the rest are left for testing.


def read_sources(data_directory: Path, licence_table: Path, fraction: float = 1) -> RebuildSources:
    """List and split the images, keeping about `fraction` of each group."""
    data_directory = data_directory.absolute()
    with licence_table.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t")
        licences: dict[AnyPath, str] = {
            data_directory / row["path"]: row["licence"] for row in rows
        }

    def list_commercial(name: str) -> list[SourceImage]:
        images = PhotoPool.from_folder(data_directory / name).photos
        if unlisted := [image.path for image in images if image.path not in licences]:
            raise DataError(f"{licence_table} gives no licence for {unlisted[0]}")
        return [image for image in images if not NON_COMMERCIAL.search(licences[image.path])]

    def subsample(items: list) -> list:
        return items[:: max(int(min(1 / fraction, len(items) / MIN_IMAGE_COUNT)), 1)]

    generated, by_source = list_commercial("train-generated"), defaultdict(list)
    for image in generated:
        by_source[image.path.parent].append(image)
    held_out: list[SourceImage] = []
    for images in sorted(by_source.values(), key=len)[:-1]:
        if len(held_out) < GENERATED_HELD_OUT_FRACTION * len(generated):
            held_out += images
    return RebuildSources(
        Splits(*map(subsample, split_images(list_commercial("train")))),
        subsample([image for image in generated if image not in held_out]),
        subsample(held_out),
        subsample(find_images(data_directory / "untouched")[::2]),
    )


def split_images(images: Iterable[SourceImage]) -> Splits:
    """Split by a hash of each image's series, so that near-duplicates share a split.

    Each split keeps the order of `images`, which determines the subsamples of later stages.
    `PhotoPool.split` hashes the file name instead, so no stage may call it.
    """
    splits = Splits([], [], [])
    for image in images:
        bucket = int(hash_key(_get_series_key(image.path.stem)) / HELD_OUT_FRACTION)
        {0: splits.fusion, 1: splits.test}.get(bucket, splits.training).append(image)
    return splits


def _get_series_key(name: str) -> str:
    """Return the letters of `name`, or else all but its last digit, without a checksum prefix."""
    stem = re.sub(r"^[0-9a-f]{8}_", "", name)
    letters = re.sub(r"[\W\d_]", "", stem)
    return letters if len(letters) > 3 else stem[:-1] or name
