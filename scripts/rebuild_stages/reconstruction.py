"""Writes reconstructions of images by Stable Diffusion's autoencoders."""

import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

from rebuild_stages.autoencoder import LATENT_CHANNELS, STRIDE, Autoencoder
from tfedge.data.synthesis.pool import AUTOENCODED_SUFFIX, SourceImage
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import crop_random_view
from tfedge.utils.files import write_atomically

# The maximum latent noise of each; SDXL's decoder tolerates less.
AUTOENCODERS = {"stabilityai/sd-vae-ft-mse": 0.3, "stabilityai/sdxl-vae": 0.11}
SIDE_LENGTH = 512
BATCH_SIZE = 8


def autoencode_images(
    images: Sequence[SourceImage],
    output_directory: Path,
    side: int = SIDE_LENGTH,
    dtype: str = "float32",
) -> None:
    """Write each missing PNG of three panels: a view, its reconstruction, and a perturbed one."""
    paths = {image: get_output_path(image, output_directory) for image in images}
    for index, (name, max_noise) in enumerate(AUTOENCODERS.items()):
        pending = [
            image
            for image in images
            if _hash_name(image) % len(AUTOENCODERS) == index and not paths[image].exists()
        ]
        if not pending:
            continue
        tensors = load_file(hf_hub_download(name, "diffusion_pytorch_model.safetensors"))
        autoencoder, batch_size = Autoencoder(tensors, dtype), min(BATCH_SIZE, len(pending))

        def read_inputs(image: SourceImage, max_noise: float = max_noise) -> tuple | None:
            rng = Rng(_hash_name(image))
            return (
                (image, *_sample_inputs(image, side, max_noise, rng))
                if image.is_readable()
                else None
            )

        with ThreadPoolExecutor() as readers, ThreadPoolExecutor() as writers:
            writes, prepared = [], readers.map(read_inputs, pending, buffersize=8 * batch_size)
            for rows in batched(filter(None, prepared), batch_size, strict=False):
                # A short batch is padded, since each new shape is compiled again.
                sources, *inputs = zip(*(rows * batch_size)[:batch_size], strict=True)
                outputs = autoencoder.predict_on_batch(tuple(map(np.stack, inputs)))
                panels = np.concatenate([np.stack(inputs[0]), *outputs], axis=2)
                writes += [
                    writers.submit(_write_png, pixels, paths[source])
                    for source, pixels in zip(sources[: len(rows)], panels, strict=False)
                ]
        for write in writes:
            write.result()


def get_output_path(image: SourceImage, output_directory: Path) -> Path:
    return output_directory / f"{_hash_name(image):016x}{AUTOENCODED_SUFFIX}"


def _hash_name(image: SourceImage) -> int:
    name = f"{image.path.parent.name}/{image.path.name}"
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8])


def _sample_inputs(image: SourceImage, side: int, max_noise: float, rng: Rng) -> list[np.ndarray]:
    """Sample the inputs of `Autoencoder` for one image, without the batch axis."""
    white = rng.standard_normal((side // STRIDE, side // STRIDE, LATENT_CHANNELS), np.float32)
    noise: np.ndarray = cv2.GaussianBlur(white, (0, 0), rng.uniform(0.2, 0.8))
    noise *= max_noise * rng.uniform(0.2, 1) / noise.std()
    # A low gain gives the washed-out texture of an object removal.
    gain = rng.uniform(0.55, 0.85) if rng.sample_bernoulli(0.25) else rng.uniform(0.95, 1.2)
    return [
        crop_random_view(image, side, side, rng).pixels,
        noise,
        np.full((1, 1, 1), gain, np.float32),
    ]


def _write_png(pixels: np.ndarray, path: Path) -> None:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(file.getvalue())
