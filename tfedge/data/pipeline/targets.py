"""Collates examples into the (images, targets) of `fit`.

Worker processes import this module, so it must not import Keras.
"""

from collections.abc import Sequence

import numpy as np

from tfedge.data.records.sample import Sample
from tfedge.data.synthesis import ExampleGenerator, PhotoPool
from tfedge.structures import Example

MIN_BOX_ROWS = 8
Batch = tuple[np.ndarray, dict[str, np.ndarray]]


def encode_targets(example: Example, box_rows: int, has_ignored: bool = True) -> dict:
    """Return the targets of one example, as `Sample.encode_targets` describes them."""
    return Sample.from_example(example).encode_targets(box_rows, has_ignored, np)


def collate_examples(examples: Sequence[Example], box_rows: int | None = None) -> Batch:
    """Stack examples of one size.

    Args:
        examples: B examples of size (H, W).
        box_rows: The number of boxes after padding; by default, enough for every example.

    Returns:
        The images, uint8 (B, H, W, 3), and the targets, each with a leading axis B.
    """
    box_counts = [len(example.boxes) for example in examples if example.boxes is not None]
    box_rows = box_rows or max([MIN_BOX_ROWS, *box_counts])
    has_ignored = any(example.ignored is not None for example in examples)
    targets = [encode_targets(example, box_rows, has_ignored) for example in examples]
    images = np.stack([example.pixels for example in examples])
    return images, {name: np.stack([row[name] for row in targets]) for name in sorted(targets[0])}


def synthesize_batch(pool: PhotoPool, generator: ExampleGenerator, task: tuple[list, int]) -> Batch:
    """Synthesize the batch for `task`: one seed per example, and the side length."""
    seeds, side_length = task
    return collate_examples([generator(pool, seed, side_length) for seed in seeds], MIN_BOX_ROWS)
