"""On-the-fly synthesis as a Keras dataset. It needs no TensorFlow, so it works on any backend."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import keras

from tfedge.data.pipeline.targets import Batch, synthesize_batch
from tfedge.data.synthesis import ExampleGenerator, PhotoPool, synthesize_example
from tfedge.utils.executors import WorkerPool


class ForgeryBatches(keras.utils.PyDataset):
    """Batches of synthetic examples. No epoch repeats the examples of another.

    Args:
        pool: The source images.
        steps: The number of batches per epoch.
        batch_size: The number of examples per batch.
        sizes: The side lengths that batches cycle through. Repeat one to increase its frequency.
        seed: With the epoch and the position, determines every example.
        workers: The number of worker processes; by default, one per core.
        recipe: The generator, as `--recipe` selects it.
    """

    def __init__(
        self,
        pool: PhotoPool,
        steps: int,
        batch_size: int = 16,
        sizes: Sequence[int] = (256,),
        seed: int = 0,
        workers: int | None = None,
        recipe: ExampleGenerator = synthesize_example,
    ) -> None:
        workers = workers or os.process_cpu_count() or 1
        # Keras's threads wait on a `WorkerPool`. Keras's own processes would import TensorFlow
        # again in every epoch, and `fit` would hang if one were killed.
        super().__init__(workers=workers, max_queue_size=2 * workers)
        self.pool, self.steps, self.batch_size, self.seed = pool, steps, batch_size, seed
        # Distinct sizes go first: Keras infers which dimensions vary from the first two batches.
        counts = Counter(sizes)
        self.sizes = [*counts, *(counts - Counter(set(sizes))).elements()]
        self.epoch = 0
        self._synthesize: Callable[..., Batch] = partial(synthesize_batch, pool, recipe)
        if workers > 1 and not pool.in_bucket:
            self._synthesize = WorkerPool(self._synthesize, workers).run_task

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> Batch:
        seeds = [(self.seed, self.epoch, index, row) for row in range(self.batch_size)]
        return self._synthesize((seeds, self.sizes[index % len(self.sizes)]))

    def on_epoch_end(self) -> None:
        self.epoch += 1
