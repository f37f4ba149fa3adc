"""Synthesis in worker processes, with each example reused a few times to keep a GPU busy."""

import math
import mmap
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any, Self

import cv2
import numpy as np

from tfedge.data.pipeline.targets import MIN_BOX_ROWS, Batch, encode_targets
from tfedge.data.synthesis.edits import Mix
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.errors import TrainingError
from tfedge.structures import Content, Example

CHUNK_SIZE = 4  # Examples that are written and sampled together, so that pairs share a batch.
BUFFERED_BATCHES = 200  # Of each size.
MIN_RING_LENGTH = 4
POLL_INTERVAL = 0.005  # Seconds.


@dataclass(frozen=True)
class SynthesisPlan:
    """`generator(pool, seed, size, mix)` makes an example; `batch_sizes` is keyed by side."""

    generator: Any
    pool: PhotoPool
    mix: Mix
    batch_sizes: Mapping[int, int]

    def generate_examples(self, size: int, seed: tuple[int, ...]) -> Iterator[Example]:
        """Yield examples indefinitely. Each reconstruction precedes its original."""
        for index in count():
            example = self.generator(self.pool, (*seed, index), size, self.mix)
            yield example
            flags = example.content[size // 2, size // 2]
            if not example.tampered and flags == Content.DECODED:
                yield self.generator(self.pool, (*seed, index), size, {"original": 1})


class ReplayBuffer:
    """A ring of recent examples in shared memory, for each side length and worker.

    Enter it before the Keras backend starts its threads: the workers are forked, so that they
    share the decoded images.
    """

    def __init__(self, plan: SynthesisPlan, worker_count: int, max_reuse: float, seed: int) -> None:
        self.plan, self.worker_count, self.max_reuse = plan, worker_count, max_reuse
        self.seed = seed
        self.chunk_counts = {
            side: -(-size // CHUNK_SIZE) for side, size in plan.batch_sizes.items()
        }
        self.rings = {side: self._allocate_ring(side) for side in self.chunk_counts}
        self.written = {
            side: _allocate_shared((worker_count,), np.int64) for side in self.chunk_counts
        }
        self.sampled_count = _allocate_shared((1,), np.int64)
        self.rng = np.random.default_rng(seed)

    def __enter__(self) -> Self:
        context = multiprocessing.get_context("fork")
        self.workers = [
            context.Process(target=self._fill_rings, args=(index, os.getpid()), daemon=True)
            for index in range(self.worker_count)
        ]
        for worker in self.workers:
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()

    def count_written(self) -> int:
        """Count the chunks synthesized so far."""
        return sum(int(counts.sum()) for counts in self.written.values())

    def generate_batches(self) -> Iterator[Batch]:
        """Yield batches indefinitely, cycling through the side lengths."""
        for side in cycle(self.rings):
            yield self._sample_batch(side)

    def _allocate_ring(self, side: int) -> dict[str, np.ndarray]:
        length = BUFFERED_BATCHES * self.chunk_counts[side] // self.worker_count
        shape = (self.worker_count, max(length, MIN_RING_LENGTH), CHUNK_SIZE)
        return {
            "images": _allocate_shared((*shape, side, side, 3), np.uint8),
            "mask": _allocate_shared((*shape, side, side), np.uint8),
            "content": _allocate_shared((*shape, side, side), np.uint8),
            "boxes": _allocate_shared((*shape, MIN_BOX_ROWS, 4), np.float32),
            "tampered": _allocate_shared(shape, np.float32),
            "has_boxes": _allocate_shared(shape, np.float32),
        }

    def _fill_rings(self, worker: int, parent_id: int) -> None:
        cv2.setNumThreads(0)
        os.nice(5)  # The training process must not wait for a core.
        streams = {
            side: self.plan.generate_examples(side, (self.seed, worker, side))
            for side in self.rings
        }
        max_lead = BUFFERED_BATCHES * sum(self.chunk_counts.values()) / 4
        for side in cycle(
            [side for side, chunk_count in self.chunk_counts.items() for _ in range(chunk_count)]
        ):
            while (
                os.getppid() == parent_id
                and self.count_written() > self.sampled_count[0] + max_lead
            ):
                time.sleep(10 * POLL_INTERVAL)
            if os.getppid() != parent_id:
                return
            ring = self.rings[side]
            slot = self.written[side][worker] % ring["images"].shape[1]
            for row, example in zip(range(CHUNK_SIZE), streams[side], strict=False):
                values = encode_targets(example, MIN_BOX_ROWS)
                for name, array in ring.items():
                    array[worker, slot, row] = (
                        values | {"images": example.pixels, "content": example.content}
                    )[name]
            self.written[side][worker] += 1

    def _sample_batch(self, side: int) -> Batch:
        ring, chunk_count = self.rings[side], self.chunk_counts[side]
        while (
            self.written[side].sum() < chunk_count
            or self.sampled_count[0] > self.max_reuse * self.count_written()
        ):
            if not all(worker.is_alive() for worker in self.workers):
                raise TrainingError("a synthesis worker stopped; it may have run out of memory")
            time.sleep(POLL_INTERVAL)
        written, length = self.written[side].copy(), ring["images"].shape[1]
        workers = self.rng.choice(self.worker_count, chunk_count, p=written / written.sum())
        # The oldest quarter of a full ring is left out, since its worker may be overwriting it.
        ages = self.rng.integers(np.minimum(written[workers], length * 3 // 4))
        slots = (written[workers] - 1 - ages) % length
        batch = {
            name: array[workers, slots].reshape(-1, *array.shape[3:])
            for name, array in ring.items()
        }
        self.sampled_count[0] += chunk_count
        if self.rng.random() < 0.5:
            _flip_horizontally(batch)
        return batch.pop("images"), batch


def _flip_horizontally(batch: dict[str, np.ndarray]) -> None:
    side = batch["mask"].shape[2]
    for name in ("images", "mask", "content"):
        rows = batch[name].reshape(-1, *batch[name].shape[2:])
        batch[name] = cv2.flip(rows, 1).reshape(batch[name].shape)
    boxes = batch["boxes"]
    is_box = boxes[..., 2:3] > boxes[..., :1]
    boxes[..., ::2] = np.where(is_box, side - boxes[..., [2, 0]], 0)


def _allocate_shared(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Allocate a zeroed array that forked processes share."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)
