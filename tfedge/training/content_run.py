"""Trains only the content head, on synthesis from authentic and generated images.

Size, aspect ratio and format differ by class in most collections. The images are therefore
equalized first; otherwise the head would learn these properties.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfedge.data.pipeline.on_the_fly import ForgeryBatches
from tfedge.data.pipeline.targets import MIN_BOX_ROWS, Batch, collate_examples
from tfedge.data.synthesis import PhotoPool, camera, synthesize_example
from tfedge.data.synthesis.rng import Rng
from tfedge.models.network import Network
from tfedge.models.targets import complete_targets
from tfedge.structures import Example
from tfedge.training.callbacks import Validation
from tfedge.training.config import TrainConfig
from tfedge.training.run import Run
from tfedge.training.sources import VALIDATION_SEED
from tfedge.utils.paths import AnyPath

SIDE_LENGTH_RANGE = (64, 512)
# Every type also receives redactions and overlays. Smooth inpaintings are their hard negatives.
MIX = {"untouched": 0.4, "synthesized": 0.4, "smooth-fill": 0.12, "splice": 0.08}
synthesize_content = partial(synthesize_example, mix=MIX)


def select_side_length(*classes: Iterable[np.ndarray]) -> int:
    """Select a side length that the median image of each class has without upscaling."""
    medians = (np.median([min(pixels.shape[:2]) for pixels in images]) for images in classes)
    return int(np.clip(min(medians), *SIDE_LENGTH_RANGE))


def equalize_image(pixels: np.ndarray, side_length: int, seed: int) -> np.ndarray:
    """Crop the central square of `pixels` (H, W, 3), resize it, and JPEG-compress it."""
    side, rng = min(pixels.shape[:2]), Rng(seed)
    top, left = (np.array(pixels.shape[:2]) - side) // 2
    square = pixels[top : top + side, left : left + side]
    resized = camera.resize_with_random_kernel(square, side_length, side_length, rng)
    return camera.simulate_jpeg_export(resized, rng)


class ContentRun(Run):
    """Selects the best epoch by the content loss on synthesis from `validation_pool`."""

    def __init__(
        self, config: TrainConfig, training_pool: PhotoPool, validation_pool: PhotoPool
    ) -> None:
        super().__init__(config)
        self._training_pool, self._validation_pool = training_pool, validation_pool
        self.steps_per_epoch = None

    def build(self) -> Network:
        model = super().build()
        for weight in model.weights:
            weight.trainable = False
        model.content_head.trainable = True
        return model

    def dataset(self, model: Network) -> ForgeryBatches:
        config, pool = self.config, self._training_pool
        return ContentBatches(pool, config.steps, config.batch_size, config.sizes, config.seed, 1)

    def create_validation(self, model: Network, log_directory: AnyPath | None) -> Validation:
        pool, side_length = self._validation_pool, self.config.sizes[0]
        seeds = ((VALIDATION_SEED, index) for index in range(self.config.validation_size))
        return ContentValidation([synthesize_content(pool, seed, side_length) for seed in seeds])


class ContentBatches(ForgeryBatches):
    """Batches with the additional target `content` (B, H, W)."""

    def __getitem__(self, index: int) -> Batch:
        seeds = ((self.seed, self.epoch, index, row) for row in range(self.batch_size))
        side_length = self.sizes[index % len(self.sizes)]
        return _create_batch([synthesize_content(self.pool, seed, side_length) for seed in seeds])


class ContentValidation(Validation):
    """Logs `val_quality`: the negated loss on redactions, overlays and generated pixels."""

    def on_train_begin(self, logs: Any = None) -> None:
        def compute_loss(images: tf.Tensor, targets: dict[str, tf.Tensor]) -> tf.Tensor:
            outputs = self.model(images)
            return self.model.loss_parts(outputs, complete_targets(images, targets))["content"]

        self._compute_loss = tf.function(compute_loss, autograph=False)

    def compute_metrics(self, epoch: int | None = None) -> dict[str, float]:
        losses = [self._compute_loss(*_create_batch([example])) for example in self.examples]
        return {"quality": -float(np.mean(losses))}


def _create_batch(examples: Sequence[Example]) -> Batch:
    images, targets = collate_examples(examples, MIN_BOX_ROWS)
    return images, targets | {"content": np.array([example.content for example in examples])}
