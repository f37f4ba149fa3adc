"""The example generators: a host, its manipulations, and subsequent processing."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from tfedge.data.synthesis import annotations, camera, hosts, shapes
from tfedge.data.synthesis.edits import EDITS, Mix, apply_edits, sample_host
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng, Seed
from tfedge.data.synthesis.scene import Scene, crop_random_view
from tfedge.errors import DataError
from tfedge.imaging.masks import rasterize_polygons
from tfedge.imaging.reading import read_image
from tfedge.imaging.sizing import JPEG_MCU_SIZE
from tfedge.structures import Content, Example

type ExampleGenerator = Callable[[PhotoPool, Seed, int], Example]  # (pool, seed, size)

MIX = {
    "untouched": 0.33,
    "splice": 0.3,
    "copy-move": 0.25,
    "removal": 0.02,
    "healing": 0.03,
    "patch-fill": 0.02,
    "smooth-fill": 0.03,
    "generated": 0.01,
    "retyped": 0.01,
}
STORED_MIX = {
    "untouched": 0.33,
    "splice": 0.05,
    "copy-move": 0.01,
    "removal": 0.05,
    "healing": 0.03,
    "patch-fill": 0.08,
    "smooth-fill": 0.18,
    "generated": 0.19,
    "retyped": 0.07,
    "moved-text": 0.01,
}
STORED_ANNOTATION_SCALE = 3  # A stamp or a redaction can fill a crop of a large image.
# How a stored example is exported, with the same weights for both classes.
EXPORT_WEIGHTS = {"lossless": 0.3, "jpeg": 0.57, "cropped": 0.04, "messenger": 0.09}
PAPER_BLUR_PROBABILITY = 0.7
# Not in the paper, but the image-level prediction cannot be trained or calibrated without it.
PAPER_AUTHENTIC_PROBABILITY = 0.2


def get_generator(name: str, pool: PhotoPool, mix: Mix | None = None) -> ExampleGenerator:
    """Return the "full", "stored" or "paper" generator, with `mix` replacing its default weights.

    Raises:
        DataError: If `mix` is invalid, or cannot be synthesized from `pool`.
    """
    if name == "paper":
        if mix:
            raise DataError(f"recipe 'paper' makes only splices and takes no mix; received {mix}")
        return synthesize_paper_example
    generator = {"full": synthesize_example, "stored": synthesize_stored_example}[name]
    if not mix:
        return generator
    if unknown := mix.keys() - (names := ["untouched", *EDITS]):
        raise DataError(f"mix keys must be among {', '.join(names)}; received {min(unknown)!r}")
    if not (all(0 <= weight < np.inf for weight in mix.values()) and any(mix.values())):
        raise DataError(f"mix weights must be finite, >= 0 and not all 0; received {mix}")
    if mix.get("generated") and not pool.autoencoded:
        raise DataError("mix key 'generated' requires files of scripts/autoencode.py in the pool")
    return partial(generator, mix=mix)


def synthesize_example(pool: PhotoPool, seed: Seed, size: int = 256, mix: Mix = MIX) -> Example:
    """Synthesize a downscaled view for the R-CNN branch.

    Args:
        pool: The source images.
        seed: Determines the example.
        size: The width and the height.
        mix: The sampling weight of each example type.

    Returns:
        An example with a mask and content labels; authentic if no manipulation attempt succeeds.
    """
    rng, host_size = Rng(seed), size
    if rng.sample_bernoulli(0.3):  # Resized after the manipulation, by a user or by detection.
        host_size = round(size * rng.sample_log_uniform(0.85, 1.7))
    name, host = sample_host(mix, hosts.sample_downscaled_host, pool, host_size, rng)
    pixels, labels = _manipulate_host(name, host, pool, rng, 2 if rng.sample_bernoulli(0.1) else 1)
    # A network that memorizes a small pool classifies anything unfamiliar as tampered, so vary
    # the orientation and the hue.
    rotation_count = rng.sample_element((1, 2, 3)) if rng.sample_bernoulli(0.3) else 0
    if rng.sample_bernoulli(0.25):
        pixels = pixels[..., rng.permutation(3)]
    pixels, labels = np.rot90(pixels, rotation_count), np.rot90(labels, rotation_count)
    pixels, labels = annotations.add_annotations(pixels, labels, rng, host.is_document)
    if host_size != size and rng.sample_bernoulli(0.35):
        pixels = camera.resize_with_random_kernel(pixels, size, size, rng)
    pixels = _resize_square(camera.apply_postprocessing(pixels, rng), size)
    return _create_example(pixels, labels, name, host.source)


def synthesize_stored_example(
    pool: PhotoPool, seed: Seed, size: int = 256, mix: Mix = STORED_MIX
) -> Example:
    """Synthesize a crop at stored resolution for the trace branch; see `synthesize_example`."""
    rng = Rng(seed)
    export = rng.sample_weighted(EXPORT_WEIGHTS)
    margins = {"cropped": JPEG_MCU_SIZE, "messenger": round(size * rng.uniform(0.1, 0.8))}
    host_size = size + margins.get(export, 0)
    name, host = sample_host(mix, hosts.sample_stored_host, pool, host_size, rng)
    pixels, labels = _manipulate_host(name, host, pool, rng, rng.sample_element((1, 1, 2)))
    if rng.sample_bernoulli(0.15 if host.is_document else 0.3):  # Text is nearly always upright.
        rotation_count, step = int(rng.integers(4)), rng.sample_element((1, -1))
        pixels, labels = (np.rot90(array, rotation_count)[:, ::step] for array in (pixels, labels))
    pixels, labels = annotations.add_annotations(
        pixels, labels, rng, host.is_document, STORED_ANNOTATION_SCALE
    )
    if export == "cropped":
        top, left = rng.integers(JPEG_MCU_SIZE, size=2)
        pixels, labels = (array[top : top + size, left : left + size] for array in (pixels, labels))
    elif export == "messenger":
        pixels = camera.simulate_jpeg_export(pixels, rng)
        pixels = camera.resize_with_random_kernel(pixels, size, size, rng)
    if export != "lossless":
        pixels = camera.simulate_jpeg_export(pixels, rng)
    return _create_example(pixels, labels, name, host.source)


def synthesize_paper_example(pool: PhotoPool, seed: Seed, size: int = 256) -> Example:
    """Paste an object into another image that contains its category, as the paper does.

    There is no camera pipeline, hard negative or blending. A pool without outlines yields random
    shapes.
    """
    rng, candidates = Rng(seed), []
    donor = pool.sample_image(rng, outlined=True)
    donor_pixels = _resize_square(donor.read_pixels(), size)
    if donor.outlines:
        index = rng.integers(len(donor.outlines))
        selection = rasterize_polygons([xy * size for xy in donor.outlines[index]], size, size)
        same_category = pool.images_by_category[donor.categories[index]]
        candidates = [image for image in same_category if image is not donor]
    else:
        selection = shapes.select_shape(donor_pixels, pool, rng)
    candidates = candidates or [image for image in pool.photos if image is not donor]
    host = rng.sample_element(candidates or [donor])
    mask = (selection > 0) & (not rng.sample_bernoulli(PAPER_AUTHENTIC_PROBABILITY))
    host = host if host.is_readable() else pool.sample_image(rng)
    pixels = np.where(mask[..., None], donor_pixels, _resize_square(host.read_pixels(), size))
    if rng.sample_bernoulli(PAPER_BLUR_PROBABILITY):
        pixels = camera.blur_image(pixels, rng.uniform(0.5, 1.0))
    return Example.from_mask(pixels, mask, "splice" if mask.any() else "untouched", host.path.name)


def generate_authentic_views(pool: PhotoPool, count: int) -> Iterator[Example]:
    """Yield `count` calibration examples, minus unreadable ones.

    Every image is first yielded unchanged, then at random sizes with random camera pipelines.
    """
    for index in range(count):
        source, rng = pool.photos[index % len(pool.photos)], Rng(index)
        if not source.is_readable():
            continue
        if index < len(pool.photos):
            image = read_image(source.path)
            yield Example(image.pixels, False, stored_image=image, source=source.path.name)
            continue
        side = round(rng.sample_log_uniform(240, 520))
        height, width = rng.permutation([side, round(side * rng.uniform(1, 1.6))]).tolist()
        view = crop_random_view(source, height, width, rng)
        pixels = camera.apply_postprocessing(camera.simulate_camera_pipeline(view.pixels, rng), rng)
        yield Example.create_authentic(pixels, view.source)


def _manipulate_host(
    name: str, host: Scene, pool: PhotoPool, rng: Rng, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels after `apply_edits`, and their uint8 label map (H, W)."""
    pixels, mask = apply_edits(name, host, pool, rng, count)
    flags = annotations.TAMPERED | (Content.DECODED if name == "generated" else 0)
    return pixels, np.where(mask, np.uint8(flags), np.uint8(host.content))


def _create_example(pixels: np.ndarray, labels: np.ndarray, name: str, source: str) -> Example:
    """Resize the label map to `pixels`, and split it into the mask and the content flags."""
    labels = cv2.resize(labels, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    mask = labels >= annotations.TAMPERED
    example = Example.from_mask(pixels, mask, name if mask.any() else "untouched", source)
    return replace(example, content=labels % annotations.TAMPERED)


def _resize_square(pixels: np.ndarray, size: int) -> np.ndarray:
    return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA)
