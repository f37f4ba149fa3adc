"""Trains the verifier of the copy-move branch on mined examples."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
from keras import ops

from rebuild_stages.copy_mining import QUANTIZATION_STEP, PairExample, mine_examples
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.models.copy_move.branch import CopyMoveBranch
from tfedge.models.copy_move.features import (
    FEATURE_COUNT,
    SHARED_CHANNELS,
    SIDE_CHANNELS,
    WINDOW_CELLS,
)
from tfedge.models.copy_move.verifier import Verifier
from tfedge.ops.tensor import Tensor
from tfedge.training.optimizer import ConvMuon, WarmHoldDecay, is_hidden_kernel
from tfedge.utils.files import write_atomically

PASS_COUNT = 3
STEP_COUNT = 10_000
MIN_STEP_COUNT = 150  # With fewer, the verifier accepts no pair, and the fusion has no data.
BATCH_SIZE = 32
EPOCH_COUNT = 10  # Only for progress reports.
PEAK_RATE = 3e-3
LOSS_WEIGHTS = {"copy": 1.0, "mask": 3.0, "side": 1.5}

Batch = tuple[PairExample, PairExample, PairExample]  # Inputs, targets and sample weights.


def train_copy_branch(pool: PhotoPool, work_directory: Path, scale: float) -> CopyMoveBranch:
    """Mine examples from `pool` and train a verifier, or load the result of an earlier run.

    Args:
        work_directory: Stores each step's output. Delete its copy_search.npz to train again.
        scale: Multiplies the numbers of passes and steps.
    """
    keras.utils.set_random_seed(0)
    branch, path = CopyMoveBranch(), work_directory / "copy_search.npz"
    if path.exists():
        with np.load(path) as arrays:
            branch.set_weights(list(arrays.values()))
        return branch
    shards = mine_examples(pool, work_directory / "examples", max(round(PASS_COUNT * scale), 1))
    _train_verifier(branch.verifier, shards, max(round(STEP_COUNT * scale), MIN_STEP_COUNT))
    with write_atomically(path) as partial_path:
        np.savez(partial_path, *branch.get_weights())
    return branch


def _train_verifier(verifier: Verifier, shards: Sequence[Path], step_count: int) -> None:
    map_shape = (WINDOW_CELLS, WINDOW_CELLS, 2 * SIDE_CHANNELS + SHARED_CHANNELS)
    maps = keras.Input(map_shape, dtype="int8", name="maps")
    features = keras.Input((FEATURE_COUNT,), name="figures")
    outputs = verifier(ops.cast(maps, "float32") * QUANTIZATION_STEP, features)
    model = keras.Model({"maps": maps, "figures": features}, outputs)
    uses_muon = list(map(is_hidden_kernel, model.trainable_variables))
    optimizer = ConvMuon(
        [1.0] * len(uses_muon),
        uses_muon,
        learning_rate=WarmHoldDecay(PEAK_RATE, step_count),
        weight_decay=0.1,
        global_clipnorm=2.0,
    )
    losses = dict.fromkeys(LOSS_WEIGHTS, _compute_cross_entropy)
    model.compile(optimizer, loss=losses, loss_weights=LOSS_WEIGHTS)
    batches = _generate_batches(_read_shards(shards), np.random.default_rng(0))
    epoch_steps = -(-step_count // EPOCH_COUNT)
    model.fit(batches, epochs=EPOCH_COUNT, steps_per_epoch=epoch_steps, shuffle=False, verbose=2)


def _compute_cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    losses = ops.binary_crossentropy(targets, logits, from_logits=True)
    return ops.mean(ops.reshape(losses, (ops.shape(losses)[0], -1)), axis=1)


def _read_shards(paths: Sequence[Path]) -> list[PairExample]:
    examples, names = [], ("maps", "figures", *LOSS_WEIGHTS)
    for path in paths:
        with np.load(path) as shard:
            rows = zip(*(shard[name] for name in names), strict=True)
        examples += [dict(zip(names, row, strict=True)) for row in rows]
    return examples


def _generate_batches(examples: list[PairExample], rng: np.random.Generator) -> Iterator[Batch]:
    """Yield augmented batches indefinitely. Only copies train the `mask` and `side` outputs."""
    while True:
        indices = rng.integers(len(examples), size=BATCH_SIZE)
        rows = [_rotate_and_flip(examples[index], rng) for index in indices]
        batch = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        targets = {name: batch.pop(name).astype("float32") for name in LOSS_WEIGHTS}
        is_copy = targets["copy"]
        yield batch, targets, {"copy": np.ones_like(is_copy), "mask": is_copy, "side": is_copy}


def _rotate_and_flip(example: PairExample, rng: np.random.Generator) -> PairExample:
    rotation, step = int(rng.integers(4)), rng.choice((-1, 1))
    return example | {name: np.rot90(example[name], rotation)[::step] for name in ("maps", "mask")}
