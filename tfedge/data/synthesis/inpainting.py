"""Inpainting manipulations. A `selection` is the uint8 inpainting mask (H, W), 0 or 255.

Diffusion models are imitated with the output of their autoencoder, from the files that
scripts/autoencode.py writes. Each has three square panels: a view of an image, its reconstruction,
and a reconstruction from perturbed latents, whose detail the decoder invents.
"""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfedge.data.synthesis import camera, shapes
from tfedge.data.synthesis.compositing import MaskedImage, blend_images, match_tones
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene, crop_on_jpeg_grid, sample_view
from tfedge.structures import Content

CANDIDATE_PATCH_COUNT = 400
BLENDED_PROBABILITY = 0.2  # Blending with the original hides the decoder's spectrum.
UNSCALED_PROBABILITY = 0.5

# (pixels, selection, rng) -> content (H, W, 3) for the selection, or None if there is none.
type Inpainter = Callable[[np.ndarray, np.ndarray, Rng], np.ndarray | None]


def inpaint_region(inpainter: Inpainter, host: Scene, pool: PhotoPool, rng: Rng) -> MaskedImage:
    """Replace a random region of `host` with the output of `inpainter`, hard-edged or feathered."""
    selection = _select_inpainting_region(host, pool, rng)
    content = inpainter(host.pixels, selection, rng)
    if content is None:
        return host.pixels, np.zeros(selection.shape, bool)
    alpha = selection
    if not rng.sample_bernoulli(0.55):
        alpha = camera.blur_image(selection, rng.sample_log_uniform(0.6, 4))
    return blend_images(content, host.pixels, alpha), selection > 127


def inpaint_by_propagation(pixels: np.ndarray, selection: np.ndarray, rng: Rng) -> np.ndarray:
    """Diffuse the surrounding pixels into `selection`."""
    if rng.sample_bernoulli(0.4):  # A harmonic inpainting, which resembles a blurred redaction.
        content = match_tones(np.zeros_like(pixels), pixels, selection > 0)
    else:
        content = _diffuse_surroundings(pixels, selection, rng.sample_element((1, 2, 2, 4)), rng)
    if rng.sample_bernoulli(0.4):
        content = camera.add_noise(content, rng.uniform(0.3, 3), rng)
    return content


def inpaint_by_healing(pixels: np.ndarray, selection: np.ndarray, rng: Rng) -> np.ndarray:
    """Imitate a healing brush: nearby texture with the tones of the covered region."""
    return match_tones(_translate_randomly(pixels, rng), pixels, selection > 127)


def inpaint_by_patches(pixels: np.ndarray, selection: np.ndarray, rng: Rng) -> np.ndarray | None:
    """Imitate content-aware fill: average overlapping patches from the rest of the image."""
    side = rng.sample_element((8, 12, 16, 24, 32))
    diffused, stride = _diffuse_surroundings(pixels, selection, 4, rng), side // 2
    guide = np.where(selection[..., None] > 0, diffused, pixels)
    patches = sliding_window_view(guide, (side, side, 3))[:, :, 0]
    dilated = cv2.dilate(selection, np.ones((side, side), np.uint8), anchor=(0, 0))
    overlaps = dilated[: patches.shape[0], : patches.shape[1]] > 0
    targets, sources = np.argwhere(overlaps[::stride, ::stride]) * stride, np.flatnonzero(~overlaps)
    if not (len(targets) and len(sources)):
        return None
    sources = np.column_stack(divmod(rng.choice(sources, CANDIDATE_PATCH_COUNT), overlaps.shape[1]))

    descriptors = patches[:, :, :: side // 4, :: side // 4]
    queries = descriptors[*targets.T].reshape(len(targets), -1).astype(np.float32)
    keys = descriptors[*sources.T].reshape(len(sources), -1).astype(np.float32)
    nearest = sources[((keys**2).sum(axis=1) - 2 * queries @ keys.T).argmin(axis=1)]
    # With a high exponent one patch dominates each pixel, as in image quilting.
    taper = np.hanning(side + 2)[1:-1].astype(np.float32) ** rng.sample_log_uniform(0.3, 4)
    window = np.outer(taper, taper)[..., None]
    sums, weights = guide * np.float32(1e-6), np.full((*selection.shape, 1), 1e-6, np.float32)
    for (top, left), patch in zip(targets, patches[*nearest.T] * window, strict=True):
        sums[top : top + side, left : left + side] += patch
        weights[top : top + side, left : left + side] += window
    return cv2.convertScaleAbs(sums / weights)


def inpaint_smoothly(pixels: np.ndarray, selection: np.ndarray, rng: Rng) -> np.ndarray:
    """Imitate a network: plausible structure without the image's noise or JPEG grid."""
    if rng.sample_bernoulli(0.55):
        pixels = _synthesize_texture(pixels, selection, rng)
    degradations = _reduce_resolution, _reduce_resolution, _remove_noise, _displace_pixels
    pixels = rng.sample_element(degradations)(pixels, rng)
    if rng.sample_bernoulli(0.4):
        pixels = _add_decoder_pattern(pixels, rng)
    if rng.sample_bernoulli(0.3):  # Generative models shift colors slightly.
        pixels = cv2.transform(pixels, np.column_stack([np.eye(3), rng.normal(0, 2, 3)]))
    return pixels


def sample_autoencoded_view(pool: PhotoPool, size: int, rng: Rng, decoded: bool) -> Scene:
    """Sample a view of an original or, if `decoded`, of its reconstruction.

    `decoded` does not affect the random draws, so one seed gives an aligned pair. The view's
    `reconstructed` is aligned inpainting content, or None if another image is to supply that.
    """
    source = rng.sample_element(pool.autoencoded)
    panels = source.read_panels()
    side, crop_size = len(panels[0]), size
    if size > side or not rng.sample_bernoulli(UNSCALED_PROBABILITY):
        crop_size = round(rng.uniform(min(size * 0.8, side * 0.7), side))
    crop_seed, resize_seed = rng.integers(2**32, size=2).tolist()
    crops = (crop_on_jpeg_grid(panel, crop_size, Rng(crop_seed)) for panel in panels)
    original, reconstruction, perturbed = (
        camera.resize_with_random_kernel(crop, size, size, Rng(resize_seed)) for crop in crops
    )
    weight = rng.uniform(0.6, 0.9) if rng.sample_bernoulli(BLENDED_PROBABILITY) else 1
    content_type = rng.sample_weighted({"reconstruction": 0.3, "perturbed": 0.45, "foreign": 0.25})
    if decoded:
        pixels = cv2.addWeighted(reconstruction, weight, original, 1 - weight, 0)
        aligned = None if content_type == "foreign" else perturbed
        return Scene(pixels, [], source.path.name, aligned, content=Content.DECODED)
    aligned = {"reconstruction": reconstruction, "perturbed": perturbed}.get(content_type)
    return Scene(original, [], source.path.name, aligned)


def sample_inpainting_host(pool: PhotoPool, size: int, rng: Rng) -> Scene:
    """Sample an original or a decoded background: only some tools restore the original."""
    host = sample_autoencoded_view(pool, size, rng, decoded=rng.sample_bernoulli(0.45))
    if not host.content and rng.sample_bernoulli(0.3):
        return replace(host, pixels=camera.compress_random_jpeg(host.pixels, (70, 98), rng))
    return host


def inpaint_generated_region(host: Scene, pool: PhotoPool, rng: Rng) -> MaskedImage:
    """Inpaint with the host's own decoded pixels, or with other generated ones matched in tone."""

    def sample_content(pixels: np.ndarray, selection: np.ndarray, rng: Rng) -> np.ndarray:
        if host.reconstructed is not None:
            if not rng.sample_bernoulli(0.2):
                return host.reconstructed
            content = _translate_randomly(host.reconstructed, rng)
        elif pool.generated and rng.sample_bernoulli(0.8):
            content = sample_view(pool.generated, len(pixels), rng).pixels
        else:
            content = sample_autoencoded_view(pool, len(pixels), rng, decoded=True).pixels
        return match_tones(content, pixels, selection > 127)

    return inpaint_region(sample_content, host, pool, rng)


def _translate_randomly(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Translate `pixels` by a random integer offset, with reflected borders."""
    size, angle = pixels.shape[1::-1], rng.uniform(0, 2 * np.pi)
    offset = np.round(np.array(size) * rng.uniform(0.2, 0.5) * (np.cos(angle), np.sin(angle)))
    transform = np.column_stack([np.eye(2), offset])
    return cv2.warpAffine(pixels, transform, size, None, cv2.INTER_NEAREST, cv2.BORDER_REFLECT)


def _select_inpainting_region(host: Scene, pool: PhotoPool, rng: Rng) -> np.ndarray:
    """Select brush strokes, or an object or a shape with a margin."""
    height, width = host.pixels.shape[:2]
    if rng.sample_bernoulli(0.3):
        side, selection = min(height, width), np.zeros((height, width), np.uint8)
        steps = rng.normal(0, side / 7, (rng.integers(2, 6), 2))
        points = rng.uniform(0.2, 0.8, 2) * (width, height) + steps.cumsum(axis=0)
        thickness = round(side * rng.sample_log_uniform(0.08, 0.4))
        return cv2.polylines(selection, [points.astype(np.int32)], False, 255, thickness)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (rng.sample_element((3, 5, 9, 15)),) * 2)
    return cv2.dilate(shapes.select_region(host, pool, rng, 0.4), kernel)


def _diffuse_surroundings(pixels: np.ndarray, mask: np.ndarray, step: int, rng: Rng) -> np.ndarray:
    """Run OpenCV's inpainting within `mask`, at 1 / `step` of the resolution."""
    coarse_size = [max(length // step, 2) for length in mask.shape[::-1]]
    coarse_pixels = cv2.resize(pixels, coarse_size, interpolation=cv2.INTER_AREA)
    coarse_mask = cv2.resize(mask, coarse_size, interpolation=cv2.INTER_AREA)
    method = rng.sample_element((cv2.INPAINT_TELEA, cv2.INPAINT_NS))
    return camera.resize_bicubic(cv2.inpaint(coarse_pixels, coarse_mask, 3, method), mask.T.shape)


def _synthesize_texture(pixels: np.ndarray, selection: np.ndarray, rng: Rng) -> np.ndarray:
    """Add attenuated detail from one or two other positions to the diffused surroundings."""
    first, weight = _translate_randomly(pixels, rng), rng.sample_element((1, 0.5))
    texture = cv2.addWeighted(first, weight, _translate_randomly(pixels, rng), 1 - weight, 0)
    base = camera.blur_image(texture.astype(np.float32), rng.sample_log_uniform(1.5, 6))
    detail = (texture - base) * rng.uniform(0.3, 1)
    return camera.clip_to_uint8(_diffuse_surroundings(pixels, selection, 4, rng) + detail + 0.5)


def _reduce_resolution(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Most tools inpaint a downscaled image and upscale the result."""
    scale = rng.sample_log_uniform(0.25, 0.8)
    downscaled = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    kernel = rng.sample_element((cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_CUBIC))
    pixels = cv2.resize(downscaled, pixels.shape[1::-1], interpolation=kernel)
    return camera.sharpen_image(pixels, rng) if rng.sample_bernoulli(0.6) else pixels


def _remove_noise(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Keep edges sharp and flatten the texture between them."""
    return cv2.bilateralFilter(_displace_pixels(pixels, rng), 5, rng.sample_log_uniform(12, 70), 2)


def _displace_pixels(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Displace details slightly, as a decoder's reconstruction does."""
    (height, width), cell_size = pixels.shape[:2], rng.sample_element((4, 8))
    knots = rng.normal(0, rng.uniform(0.4, 1.3), (height // cell_size, width // cell_size, 2))
    points = camera.resize_bicubic(knots.astype(np.float32), (width, height))
    points += np.indices((width, height), np.float32).T
    kernel = rng.sample_element((cv2.INTER_LINEAR, cv2.INTER_CUBIC))
    return cv2.remap(pixels, points, None, kernel, borderMode=cv2.BORDER_REFLECT)


def _add_decoder_pattern(pixels: np.ndarray, rng: Rng) -> np.ndarray:
    """Add the periodic artifact of upsampling layers, strongest in textured areas."""
    (height, width), period = pixels.shape[:2], rng.sample_element((2, 4, 8, 8))
    tile = rng.standard_normal((period, period, rng.sample_element((1, 1, 3))), np.float32)
    pattern = np.tile(tile, (height // period + 1, width // period + 1, 1))[:height, :width]
    green = pixels[..., 1].astype(np.float32)
    texture = camera.blur_image(abs(green - camera.blur_image(green, 2)), 3)[..., None]
    amplitude = rng.sample_log_uniform(0.1, 0.8) + texture * rng.uniform(0, 0.4)
    return camera.clip_to_uint8(pixels + pattern * amplitude + 0.5)
