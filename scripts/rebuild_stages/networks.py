"""The stages of scripts/rebuild.py that train networks. They run on TensorFlow and on JAX."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

import tfedge
from rebuild_stages.fit_loop import Budget, train_branch
from rebuild_stages.replay import ReplayBuffer, SynthesisPlan
from tfedge.data.synthesis import PhotoPool, synthesize_example, synthesize_stored_example
from tfedge.data.synthesis.edits import Mix
from tfedge.data.synthesis.pool import CachedSourceImage, SourceImage
from tfedge.errors import ModelError
from tfedge.layers.core import get_named_weights
from tfedge.models.network import Network
from tfedge.models.serialization import StoredModel, use_dtype_policy
from tfedge.utils.files import write_atomically

# By directory name. Camera files, uncompressed and professional images are few, and are the
# likeliest false positives.
SAMPLING_WEIGHTS = {"camera": 6, "cid22": 3, "clic2025": 6, "dashcam": 2}
MAX_REUSE = 4


class Hyperparameters(NamedTuple):
    config: Any
    generator: Any
    mix: Mix
    batch_sizes: Mapping[int, int]  # By side length.
    peak_rate: float
    steps: int
    core_fraction: float  # For synthesis, when both networks train concurrently.


NETWORKS = {
    "scene": Hyperparameters(
        tfedge.preset("default", copy_search=False, trace=False, generated=True),
        synthesize_example,
        {
            "untouched": 0.27,
            "splice": 0.24,
            "copy-move": 0.18,
            "removal": 0.025,
            "healing": 0.025,
            "patch-fill": 0.02,
            "smooth-fill": 0.03,
            "generated": 0.09,
            "retyped": 0.01,
            "synthesized": 0.08,
            "reconstruction": 0.03,
        },
        {320: 48},
        2.5e-3,
        24_000,
        0.66,
    ),
    "trace": Hyperparameters(
        tfedge.preset("trace", generated=True),
        synthesize_stored_example,
        {
            "untouched": 0.32,
            "splice": 0.06,
            "copy-move": 0.01,
            "removal": 0.1,
            "healing": 0.04,
            "patch-fill": 0.09,
            "smooth-fill": 0.16,
            "generated": 0.1,
            "retyped": 0.09,
            "moved-text": 0.01,
            "synthesized": 0.02,
        },
        {192: 48, 320: 24},
        2.5e-3,
        40_000,
        0.34,
    ),
}


def load_pool(
    authentic: Sequence[SourceImage], autoencoded: Sequence[Path], generated: Sequence[SourceImage]
) -> PhotoPool:
    """Decode every image once, so that forked workers share the pixels."""

    def decode_image(image: SourceImage) -> list[SourceImage]:
        cached = CachedSourceImage(image.path, image.outlines, image.categories)
        repeat_count = SAMPLING_WEIGHTS.get(image.path.parent.name, 1)
        return [cached] * repeat_count if cached.is_readable() else []

    groups = authentic, list(map(SourceImage, autoencoded)), generated
    with ThreadPoolExecutor() as executor:
        decoded = [list(chain.from_iterable(executor.map(decode_image, group))) for group in groups]
    return PhotoPool(*decoded)


def train_network(
    name: str,
    pool: PhotoPool,
    work_directory: Path,
    scale: float,
    minutes: float,
    precision: str,
    initial_model: Path | None,
    worker_count: int,
) -> None:
    """Train `NETWORKS[name]` from pretrained backbones, and write `work_directory/NAME.npz`.

    `scale` multiplies the number of steps, and `minutes` limits the training time. The R-CNN
    ("scene") starts from `initial_model` instead, if that is given.
    """
    network, checkpoint_path = NETWORKS[name], work_directory / f"{name}-checkpoint.npz"
    budget = Budget(max(round(network.steps * scale), 2), minutes)
    # A reduced run also takes smaller batches, so that it fits a CPU's memory.
    batch_sizes = {
        side: max(round(size * min(scale**0.5, 1)), 1) for side, size in network.batch_sizes.items()
    }
    plan = SynthesisPlan(network.generator, pool, network.mix, batch_sizes)
    # A resumed run must not repeat the examples that it has seen.
    seed = checkpoint_path.stat().st_mtime_ns if checkpoint_path.exists() else 0
    with ReplayBuffer(plan, worker_count, MAX_REUSE, seed) as buffer:
        keras.utils.set_random_seed(0)
        with use_dtype_policy(precision):
            model = tfedge.build(network.config, pretrained=name == "scene" and not initial_model)
        if name == "scene" and initial_model:
            assign_arrays(model, read_shared_weights(initial_model, get_named_weights(model)))
        model.trainable = True
        train_branch(model, buffer, network.peak_rate, budget, checkpoint_path)
    # In the precision of the pretrained model's file.
    arrays = {key: item.numpy().astype("float16") for key, item in get_named_weights(model).items()}
    with write_atomically(work_directory / f"{name}.npz") as partial_path:
        np.savez(partial_path, allow_pickle=False, **arrays)


def assign_arrays(model: Network, arrays: Mapping[str, np.ndarray]) -> None:
    """Set the weights of `model` that `arrays` names."""
    weights = get_named_weights(model)
    for name, values in arrays.items():
        weights[name].assign(values.astype("float32"))


def read_shared_weights(model_path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """Read those of the weights `names` that the .keras file `model_path` has."""
    if (stored := StoredModel.read(model_path)) is None:
        raise ModelError(f"{model_path} has an old format: load and save it first")
    return {name: values for name, values in stored.weights.items() if name in names}
