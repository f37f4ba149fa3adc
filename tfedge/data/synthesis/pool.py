"""The pool of authentic source images that forgeries are synthesized from."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from tfedge.data.splits import hash_key, split_holdout
from tfedge.data.synthesis.rng import Rng
from tfedge.errors import DataError, ImageError
from tfedge.imaging.formats import has_image_extension
from tfedge.imaging.reading import read_image
from tfedge.utils import files
from tfedge.utils.paths import AnyPath, BucketPath, PathLike, parse_path
from tfedge.utils.runtime import import_extra
from tfedge.utils.text import escape_unprintable

TFDS_PREFIX = "tfds:"
AUTOENCODED_SUFFIX = ".autoencoded.png"  # Outputs of scripts/autoencode.py; see `inpainting`.
PANEL_COUNT = 3
HOLDOUT_FRACTION = 0.12
MIN_OBJECT_AREA = 0.004  # Fraction of the image. Smaller outlines are too coarse to paste.
MAX_SHORT_SIDE = 768  # Detection downscales large images, so training does too.

type Outline = tuple[np.ndarray, ...]  # An object's polygons, each (N, 2) as x, y.
type ObjectsByName = dict[str, list[tuple[Outline, int]]]  # File name -> (outline, category).

_unreadable_paths: set[AnyPath] = set()


@dataclass(frozen=True, eq=False)
class SourceImage:
    """An image file and its annotated objects."""

    path: AnyPath
    outlines: tuple[Outline, ...] = ()  # In normalized coordinates.
    categories: tuple[int, ...] = ()  # The COCO category of each outline.

    def read_pixels(self) -> np.ndarray:
        """Return uint8 (H, W, 3), downscaled to a short side of at most `MAX_SHORT_SIDE`."""
        return _read_downscaled(self.path)

    def read_stored_pixels(self) -> np.ndarray:
        """Return uint8 (H, W, 3) at the stored size and orientation."""
        return read_image(self.path).pixels

    def read_panels(self) -> list[np.ndarray]:
        """Return the square panels of a file that scripts/autoencode.py wrote."""
        pixels = self.read_stored_pixels()
        if pixels.shape[1] != PANEL_COUNT * len(pixels):
            raise DataError(
                f"{self.path} must contain {PANEL_COUNT} square panels; received shape "
                f"{pixels.shape}. Delete it and run scripts/autoencode.py again"
            )
        return np.hsplit(pixels, PANEL_COUNT)

    def is_readable(self) -> bool:
        """Try to decode the file. An error is logged once, so that it cannot end a long run."""
        if self.path not in _unreadable_paths:
            try:
                self.read_pixels()
            except ImageError as error:
                logger = logging.getLogger(__name__)
                logger.warning("skipped %s: %s", escape_unprintable(self.path), error)
                _unreadable_paths.add(self.path)
        return self.path not in _unreadable_paths


class CachedSourceImage(SourceImage):
    """An image that is decoded once. Forked workers share what was decoded before the fork."""

    def read_pixels(self) -> np.ndarray:
        return self._decoded[1]

    def read_stored_pixels(self) -> np.ndarray:
        return self._decoded[0]

    @cached_property
    def _decoded(self) -> tuple[np.ndarray, np.ndarray]:
        pixels = super().read_stored_pixels()
        return pixels, _limit_short_side(pixels)


class PhotoPool:
    """Source images to sample hosts and donors from; see `from_folder`.

    Args:
        photos: Authentic images.
        autoencoded: Files that scripts/autoencode.py wrote.
        generated: Fully generated images.
    """

    def __init__(
        self,
        photos: Sequence[SourceImage],
        autoencoded: Sequence[SourceImage] = (),
        generated: Sequence[SourceImage] = (),
    ) -> None:
        if not photos:
            raise DataError("photos must contain at least 1 image; received 0")
        self.photos, self.autoencoded = list(photos), list(autoencoded)
        self.generated = PhotoPool(generated) if generated else None
        self.outlined = [image for image in photos if image.outlines]
        self.in_bucket = any(isinstance(image.path, BucketPath) for image in photos)
        self.images_by_category = defaultdict(list)
        for image in self.outlined:
            for category in set(image.categories):
                self.images_by_category[category].append(image)

    @classmethod
    def from_folder(cls, folder: PathLike) -> PhotoPool:
        """Create a pool of the distinct images under a directory.

        Args:
            folder: The directory, or `tfds:NAME` for a TensorFlow Datasets dataset. Any COCO
                `instances*.json` in the directory supplies object outlines.
        """
        if str(folder).startswith(TFDS_PREFIX):
            folder = _extract_tfds_images(str(folder).removeprefix(TFDS_PREFIX))
        image_paths, autoencoded, objects = [], [], dict[str, list]()
        for path in files.find_files(parse_path(folder).absolute()):
            if path.name.endswith(AUTOENCODED_SUFFIX):
                autoencoded.append(SourceImage(path))
            elif has_image_extension(path):
                image_paths.append(path)
            elif path.name.startswith("instances") and path.suffix == ".json":
                objects |= _read_coco_objects(path)
        if not image_paths:
            raise DataError(f"folder must be a directory that contains images; received {folder}")
        # A duplicate file is dropped, but its annotations apply to the one that is kept.
        distinct_paths: dict[str, AnyPath] = {}
        for path, content_key in files.compute_content_keys(image_paths).items():
            if (first_path := distinct_paths.setdefault(content_key, path)) != path:
                objects.setdefault(first_path.name, objects.get(path.name, []))
        images = [
            SourceImage(path, *zip(*objects.get(path.name, ()), strict=True))
            for path in distinct_paths.values()
        ]
        return cls(images, autoencoded)

    def sample_image(self, rng: Rng, outlined: bool = False) -> SourceImage:
        """Sample a readable image; with `outlined`, one that has objects if any does."""
        image = rng.sample_element(self.outlined if outlined and self.outlined else self.photos)
        while not image.is_readable():
            if all(other.path in _unreadable_paths for other in self.photos):
                raise DataError(f"no image in the pool is readable, including {image.path}")
            image = rng.sample_element(self.photos)
        return image

    def split(self) -> tuple[PhotoPool, PhotoPool]:
        """Return the (training, held-out) pools, assigned by a hash of each file name."""
        training, held_out = split_holdout(
            self.photos, lambda image: hash_key(image.path.name), HOLDOUT_FRACTION
        )
        return PhotoPool(training, self.autoencoded), PhotoPool(held_out)


@lru_cache(maxsize=256)
def _read_downscaled(path: AnyPath) -> np.ndarray:
    return _limit_short_side(read_image(path).pixels)


def _limit_short_side(pixels: np.ndarray) -> np.ndarray:
    scale = MAX_SHORT_SIDE / min(pixels.shape[:2])
    if scale < 1:
        return cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return pixels


def _read_coco_objects(path: AnyPath) -> ObjectsByName:
    objects: ObjectsByName = defaultdict(list)
    try:
        coco = json.loads(path.read_bytes())
        images = {image["id"]: image for image in coco["images"]}
        for annotation in coco["annotations"]:
            image, polygons = images[annotation["image_id"]], annotation.get("segmentation")
            size = np.array([image["width"], image["height"]], np.float32)
            if not isinstance(polygons, list):  # A run-length encoded crowd is not an object.
                continue
            outline = tuple(np.array(flat, np.float32).reshape(-1, 2) / size for flat in polygons)
            if sum(map(cv2.contourArea, outline)) >= MIN_OBJECT_AREA:
                category = annotation.get("category_id", 0)
                objects[Path(image["file_name"]).name].append((outline, category))
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is not COCO JSON: {error!r}") from error
    return objects


def _extract_tfds_images(name: str) -> AnyPath:
    """Write the training images of TFDS dataset `name` once, and return their directory."""
    tfds = import_extra("tensorflow_datasets", "tfds")
    try:
        builder = tfds.builder(name)
    except tfds.core.registered.DatasetNotFoundError as error:
        raise DataError(f"TensorFlow Datasets has no dataset named {name!r}") from error
    builder.download_and_prepare()
    directory = parse_path(builder.data_dir) / "tfedge-photos"
    files.validate_directory_complete(directory)
    if not directory.exists():
        # Copy the encoded bytes, because TFDS's JPEG decoding is inexact.
        dataset = builder.as_dataset("train", decoders={"image": tfds.decode.SkipDecoding()})
        with files.write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            for index, encoded in enumerate(record["image"].numpy() for record in dataset):
                extension = "png" if encoded.startswith(b"\x89PNG") else "jpg"
                (temporary_directory / f"{index:07}.{extension}").write_bytes(encoded)
    return directory
