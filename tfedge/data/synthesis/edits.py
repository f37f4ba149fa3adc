"""The registry of manipulation types, and how a host is sampled and manipulated."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from tfedge.data.synthesis import hosts, inpainting
from tfedge.data.synthesis.compositing import MaskedImage, splice_region
from tfedge.data.synthesis.copy_move import copy_move_region
from tfedge.data.synthesis.documents import create_receipt
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene
from tfedge.data.synthesis.text import replace_word
from tfedge.structures import Content

type HostSampler = Callable[[PhotoPool, int, Rng], Scene]  # (pool, size, rng) -> a square host.
type Mix = Mapping[str, float]  # The sampling weight of "untouched" and of each manipulation type.

EDITS: dict[str, Callable[[Scene, PhotoPool, Rng], MaskedImage]] = {
    "splice": splice_region,
    "copy-move": copy_move_region,
    "removal": partial(inpainting.inpaint_region, inpainting.inpaint_by_propagation),
    "healing": partial(inpainting.inpaint_region, inpainting.inpaint_by_healing),
    "patch-fill": partial(inpainting.inpaint_region, inpainting.inpaint_by_patches),
    "smooth-fill": partial(inpainting.inpaint_region, inpainting.inpaint_smoothly),
    "generated": inpainting.inpaint_generated_region,
    "retyped": partial(replace_word, retype=True),
    "moved-text": partial(replace_word, retype=False),
}
DOCUMENT_TYPES = ("retyped", "moved-text")
ALIGNED_HOST_PROBABILITY = 0.85  # That a generated region lies in the image it was decoded from.
GRAPHIC_WEIGHTS = {hosts.create_screenshot: 0.8, hosts.create_gradient: 0.2}
GRAPHIC_PROBABILITY = 0.11  # Among authentic examples.
COLLAGE_PROBABILITY = 0.05
# Fractions of the image. Above about a half, it is ambiguous which part is the tampered region.
MIN_AREA, MAX_AREA = 0.002, 0.6
MIN_MEAN_CHANGE = 0.4  # In pixel intensities. An invisible manipulation would be label noise.
MAX_ATTEMPTS = 6


def sample_host(
    mix: Mix, sample_default: HostSampler, pool: PhotoPool, size: int, rng: Rng
) -> tuple[str, Scene]:
    """Sample an example type from `mix`, and a `size` x `size` host that suits it.

    Authentic examples receive the same distribution of hosts as the manipulations. Besides
    "untouched" and the keys of `EDITS`, `mix` may name the untampered types that train the
    generated-image branch: "synthesized", and "reconstruction" with its paired "original".
    """
    mix = {name: weight for name, weight in mix.items() if name != "generated" or pool.autoencoded}
    if not any(mix.values()):  # A held-out pool has no autoencoded files.
        mix = {"smooth-fill": 1}
    name = rng.sample_weighted(mix)
    if name == "synthesized":
        assert pool.generated is not None
        host = sample_default(pool.generated, size, rng)
        return name, replace(host, content=Content.DECODED | Content.SYNTHESIZED)
    if name in ("reconstruction", "original"):
        return name, inpainting.sample_autoencoded_view(pool, size, rng, name == "reconstruction")
    is_authentic = name == "untouched"
    if is_authentic and rng.sample_bernoulli(GRAPHIC_PROBABILITY):
        return name, rng.sample_weighted(GRAPHIC_WEIGHTS)(pool, size, rng)
    edit_weights = {key: weight for key, weight in mix.items() if key in EDITS and weight}
    host_type = rng.sample_weighted(edit_weights) if is_authentic and edit_weights else name
    if host_type in DOCUMENT_TYPES:
        return name, create_receipt(pool, size, rng)
    if host_type == "generated" and rng.sample_bernoulli(ALIGNED_HOST_PROBABILITY):
        return name, inpainting.sample_inpainting_host(pool, size, rng)
    # A manipulation is harder to detect in a collage, so more collages stay authentic.
    is_collage = rng.sample_bernoulli(COLLAGE_PROBABILITY * (2 if is_authentic else 0.6))
    return name, (hosts.create_collage if is_collage else sample_default)(pool, size, rng)


def apply_edits(name: str, host: Scene, pool: PhotoPool, rng: Rng, count: int) -> MaskedImage:
    """Apply manipulation type `name` to `host` up to `count` times.

    Returns:
        The pixels (H, W, 3) and a bool mask (H, W), which is empty if `name` is not in `EDITS`
        or if every attempt is too small, too large or invisible.
    """
    mask = np.zeros(host.pixels.shape[:2], bool)
    for _ in range(MAX_ATTEMPTS if name in EDITS else 0):
        pixels, region = EDITS[name](host, pool, rng)
        change = np.mean(cv2.mean(cv2.absdiff(pixels, host.pixels), region.view(np.uint8))[:3])
        has_valid_area = region.mean() >= MIN_AREA and (mask | region).mean() <= MAX_AREA
        if has_valid_area and change >= MIN_MEAN_CHANGE:
            host, mask, count = replace(host, pixels=pixels), mask | region, count - 1
        if not count:
            break
    return host.pixels, mask
