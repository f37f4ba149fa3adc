"""Authentic square host images, with hard negatives: effects that resemble tampering.

A host receives these effects whether or not it is then manipulated, so that they are no evidence
of either class.
"""

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np

from tfedge.data.synthesis import camera, shapes
from tfedge.data.synthesis.compositing import blend_images
from tfedge.data.synthesis.documents import create_page
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene, crop_on_jpeg_grid, crop_random_view, sample_view
from tfedge.imaging.masks import rasterize_polygons

MIN_PANEL_LENGTH = 8


def sample_downscaled_host(pool: PhotoPool, size: int, rng: Rng) -> Scene:
    """Sample most of an image, downscaled as for the R-CNN branch."""
    # Many hosts are centered on an authentic object, so that saliency is no evidence.
    view = sample_view(pool, size, rng, centered=rng.sample_bernoulli(0.15))
    # Optical effects precede the camera pipeline, and software effects follow it.
    if rng.sample_bernoulli(0.05):
        view = Scene(_repeat_content(view.pixels, rng), [], view.source)
    elif rng.sample_bernoulli(0.09):
        view = replace(view, pixels=_simulate_shallow_focus(view, rng))
    if rng.sample_bernoulli(0.7):
        view = replace(view, pixels=camera.simulate_camera_pipeline(view.pixels, rng))
    return replace(view, pixels=_apply_phone_effects(view, pool, rng))


def sample_stored_host(pool: PhotoPool, size: int, rng: Rng) -> Scene:
    """Sample a crop that keeps the stored pixels' traces, or a downscaled view with new traces."""
    image = pool.sample_image(rng)
    if rng.sample_bernoulli(0.58) and min((pixels := image.read_stored_pixels()).shape[:2]) >= size:
        view = Scene(crop_on_jpeg_grid(pixels, size, rng), [], image.path.name)
    elif rng.sample_bernoulli(0.5):
        return sample_downscaled_host(pool, size, rng)
    else:
        view = sample_view(pool, size, rng)
    pixels = _apply_phone_effects(view, pool, rng)
    if rng.sample_bernoulli(0.3):
        # Clipped colors resemble tampering, and are rare in the source images.
        pixels = camera.boost_colors(pixels, rng) if rng.sample_bernoulli(0.5) else pixels
        pixels = camera.compress_random_jpeg(pixels, (65, 98), rng)
    return replace(view, pixels=pixels)


def create_collage(pool: PhotoPool, size: int, rng: Rng) -> Scene:
    """Arrange rows of images, each with its own camera pipeline, with or without gutters."""
    gutter = rng.sample_element((0, round(size * rng.sample_log_uniform(0.004, 0.04))))
    color = rng.sample_element((255, 255, 0, rng.integers(256, size=3)))
    pixels = np.full((size, size, 3), color, np.uint8)
    row_count = rng.sample_element((1, 1, 2, 2, 3))
    column_count = rng.sample_element((2, 2, 3) if row_count == 1 else (1, 2, 2, 3))
    is_grid, columns = rng.sample_bernoulli(0.7), _partition_axis(size, column_count, gutter, rng)
    is_transposed = rng.sample_bernoulli(0.5)
    for row in _partition_axis(size, row_count, gutter, rng):
        if not is_grid:
            columns = _partition_axis(size, rng.sample_element((1, 2, 3)), gutter, rng)
        for column in columns:
            panel = pixels[column, row] if is_transposed else pixels[row, column]
            view = crop_random_view(pool.sample_image(rng), panel.shape[0], panel.shape[1], rng)
            panel[:] = view.pixels
            if rng.sample_bernoulli(0.5):
                panel[:] = camera.simulate_camera_pipeline(view.pixels, rng)
    return Scene(pixels, [], view.source)


def create_screenshot(pool: PhotoPool, size: int, rng: Rng) -> Scene:
    """Render a window of text and controls, often with bars, empty space and an embedded image."""
    side = round(size * rng.sample_element((1, rng.uniform(1, 2))))
    view = sample_view(pool, side, rng)
    wallpaper = view.pixels if rng.sample_bernoulli(0.7) else _render_gradient(side, rng)
    pixels = create_page(wallpaper, rng, (side, side + 1))[:side, :side].copy()
    background = pixels[side // 2, 1].copy()
    if rng.sample_bernoulli(0.5):
        pixels[round(side * rng.uniform(0.2, 0.8)) :] = background
    for _ in range(rng.integers(4)):  # Title, status and selection bars.
        height = round(side * rng.sample_log_uniform(0.02, 0.14))
        inset = rng.sample_element((0, 0, side // 25))
        top = rng.sample_element((0, side - height, int(rng.integers(side - height))))
        color = rng.integers(256, size=rng.sample_element((1, 3)))
        bar = pixels[top : top + height, inset : side - inset]
        bar[:] = (bar.astype(int) - background + color).clip(0, 255)
    if rng.sample_bernoulli(0.55):
        height, width = (round(side * min(rng.uniform(0.3, 1.25), limit)) for limit in (0.9, 1))
        top = int(rng.integers(side - height + 1))
        left = (side - width) // rng.sample_element((2, 2, 8))
        embedded = crop_random_view(pool.sample_image(rng), height, width, rng).pixels
        pixels[top : top + height, left : left + width] = camera.apply_postprocessing(embedded, rng)
    pixels = camera.resize_with_random_kernel(pixels, size, size, rng)
    return Scene(pixels, [], view.source, is_document=True)


def create_gradient(pool: PhotoPool, size: int, rng: Rng) -> Scene:
    """Render a color gradient. It is attributed to a random image, which determines its split."""
    return Scene(_render_gradient(size, rng), [], pool.sample_image(rng).path.name)


def _apply_phone_effects(scene: Scene, pool: PhotoPool, rng: Rng) -> np.ndarray:
    """Randomly apply portrait mode, and HDR or retouching."""
    pixels = _apply_portrait_mode(scene, pool, rng) if rng.sample_bernoulli(0.06) else scene.pixels
    if rng.sample_bernoulli(0.05):
        return camera.apply_tone_mapping(pixels, rng)
    return camera.retouch_image(pixels, rng) if rng.sample_bernoulli(0.06) else pixels


def _apply_portrait_mode(scene: Scene, pool: PhotoPool, rng: Rng) -> np.ndarray:
    """Blur outside an estimated subject, which follows the true outline only approximately."""
    size = len(scene.pixels)
    if rng.sample_bernoulli(0.5):
        subject = shapes.select_region(scene, pool, rng, 0.9)
    else:
        center = (rng.uniform(0.35, 0.7, 2) * size).astype(int).tolist()
        radii = (rng.uniform(0.15, 0.5, 2) * size).astype(int).tolist()
        subject = cv2.ellipse(np.zeros((size, size), np.uint8), center, radii, 0, 0, 360, 255, -1)
    blurred, kernel_size = scene.pixels, round(size * rng.sample_log_uniform(0.012, 0.07)) | 3
    for _ in range(rng.sample_element((1, 3, 3))):
        blurred = cv2.blur(blurred, (kernel_size, kernel_size))
    feather = (round(size * rng.sample_log_uniform(0.003, 0.08)) | 1,) * 2
    return blend_images(scene.pixels, blurred, cv2.blur(cv2.blur(subject, feather), feather))


def _simulate_shallow_focus(scene: Scene, rng: Rng) -> np.ndarray:
    """Defocus the background, and sometimes darken it as a flash does."""
    pixels = scene.pixels
    if scene.objects and rng.sample_bernoulli(0.7):
        subject = rasterize_polygons(rng.sample_element(scene.objects), *pixels.shape[:2])
        alpha = camera.blur_image(subject, rng.uniform(1.5, 4))
    else:
        subject = 255 - shapes.select_background(pixels, rng)
        alpha = camera.blur_image(subject, rng.uniform(3, 10))
    # Normalized convolution excludes the subject, since a lens produces no halo around it.
    weights, sigma = (255 - subject).astype(np.float32) / 255 + 1e-3, rng.sample_log_uniform(1.2, 6)
    background = camera.blur_image(pixels * weights[..., None], sigma)
    background /= camera.blur_image(weights, sigma)[..., None]
    background *= rng.uniform(0.15, 0.8) if rng.sample_bernoulli(0.3) else 1
    return blend_images(pixels, camera.clip_to_uint8(background), alpha)


def _repeat_content(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Tile a strip seamlessly, varying geometry and lighting: similar but genuine objects."""
    size = len(pixels)

    def sample_field(sigma: float) -> np.ndarray:
        return camera.resize_bicubic(rng.normal(0, sigma, (5, 5)).astype(np.float32), (size, size))

    width = int(size * rng.uniform(0.22, 0.55))
    left, displacement = rng.integers(size - width + 1), rng.uniform(1.5, 6)
    y, x = np.indices((size, size), dtype=np.float32)
    x, y = x + sample_field(displacement) - rng.uniform(0, width), y + sample_field(displacement)
    strip = pixels[:, left : left + width]
    tiled = cv2.remap(strip, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    return camera.clip_to_uint8(tiled * (1 + sample_field(0.07))[..., None])


def _partition_axis(size: int, count: int, gutter: int, rng: Rng) -> list[slice]:
    lengths = rng.uniform(1, rng.sample_element((1, 2)), count)
    edges = np.round(np.r_[0, lengths.cumsum()] / lengths.sum() * (size - gutter)).astype(int)
    return [
        slice(start + gutter, max(stop, start + gutter + MIN_PANEL_LENGTH))
        for start, stop in pairwise(edges)
    ]


def _render_gradient(size: int, rng: Rng) -> np.ndarray:
    """Return a linear, radial or mesh gradient, uint8 (size, size, 3)."""
    start_color = rng.uniform(0, 255, 3)
    color_range = (rng.uniform(0, 255, 3) - start_color) * rng.sample_element((1, 1, 0.3, 0.05))
    y, x = np.indices((size, size), np.float32) / size
    direction = rng.sample_element([*np.eye(2), rng.uniform(0, 1, 2) + 0.01])
    linear = (x * direction[0] + y * direction[1]) / sum(direction)
    mesh = camera.resize_bicubic(rng.random((3, 3)), (size, size))
    radial = np.hypot(x - rng.random(), y - rng.random()) / 1.42
    position = rng.sample_element((linear, radial, mesh))
    return camera.clip_to_uint8(start_color + position[..., None] * color_range)
