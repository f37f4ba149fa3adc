"""Random crops of source images, with their object outlines transformed to match."""

from dataclasses import dataclass

import numpy as np

from tfedge.data.synthesis.camera import resize_with_random_kernel
from tfedge.data.synthesis.pool import Outline, PhotoPool, SourceImage
from tfedge.data.synthesis.rng import Rng
from tfedge.imaging.sizing import JPEG_MCU_SIZE


@dataclass(frozen=True)
class Scene:
    """An image that a manipulation is applied to or copies from."""

    pixels: np.ndarray  # (H, W, 3) uint8
    objects: list[Outline]  # Objects whose center is visible, in pixel coordinates.
    source: str = ""  # The file name of the source image.
    reconstructed: np.ndarray | None = None  # The same view from a generative model's decoder.
    is_document: bool = False  # If True, `objects` are words, each given as two corners.
    content: int = 0  # The `Content` flags of every pixel.


def compute_bounds(outline: Outline) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the size of `outline`, each as (x, y)."""
    points = np.concatenate(outline)
    low, high = points.min(axis=0), points.max(axis=0)
    return (low + high) / 2, high - low


def sample_view(pool: PhotoPool, size: int, rng: Rng, centered: bool = False) -> Scene:
    """Sample a `size` x `size` view of a random image; if `centered`, near one of its objects."""
    image = pool.sample_image(rng, outlined=centered)
    subject = rng.sample_element(image.outlines) if centered and image.outlines else None
    return crop_random_view(image, size, size, rng, subject)


def crop_random_view(
    image: SourceImage, height: int, width: int, rng: Rng, subject: Outline | None = None
) -> Scene:
    """Randomly crop, resize and flip `image` to (`height`, `width`).

    Args:
        subject: One of `image.outlines`, which the crop is approximately centered on.
    """
    pixels = image.read_pixels()
    image_size, size = np.array(pixels.shape[1::-1]), np.array([width, height])
    zoom = rng.sample_weighted({"out": 0.7, "none": 0.15, "in": 0.15})
    scale = {"out": rng.uniform(0.55, 1.05), "none": 1, "in": rng.sample_log_uniform(1, 2.5)}[zoom]
    if zoom == "out":
        scale *= min(1, 1.5 * max(size / image_size))  # Keep most of a large image visible.
    crop_size = np.clip(np.round(size / max(scale, *size / image_size)), 1, image_size).astype(int)

    if subject is None:
        corner = rng.random(2) * (image_size - crop_size + 1)
    else:
        corner = compute_bounds(subject)[0] * image_size - crop_size * rng.uniform(0.35, 0.65, 2)
    corner = np.clip(corner, 0, image_size - crop_size).astype(int)
    view = resize_with_random_kernel(pixels[get_window(corner, crop_size)], height, width, rng)

    factor, offset = image_size * size / crop_size, -corner * size / crop_size
    if rng.sample_bernoulli(0.5):
        view = np.ascontiguousarray(view[:, ::-1])
        factor, offset = factor * (-1, 1), offset * (-1, 1) + (width, 0)
    objects = (tuple(points * factor + offset for points in outline) for outline in image.outlines)
    visible = [obj for obj in objects if (abs(compute_bounds(obj)[0] / size - 0.5) < 0.5).all()]
    return Scene(view, visible, image.path.name)


def crop_on_jpeg_grid(pixels: np.ndarray, size: int, rng: Rng) -> np.ndarray:
    """Crop a random square that preserves the JPEG grid; `size` must not exceed either side."""
    margin = np.array(pixels.shape[:2]) - size
    top, left = rng.integers(margin // JPEG_MCU_SIZE + 1) * JPEG_MCU_SIZE
    return np.ascontiguousarray(pixels[top : top + size, left : left + size])


def get_window(corner: np.ndarray, size: np.ndarray) -> tuple[slice, slice]:
    """Return the (row, column) slices of a rectangle; `corner` and `size` are (x, y)."""
    return slice(corner[1], corner[1] + size[1]), slice(corner[0], corner[0] + size[0])
