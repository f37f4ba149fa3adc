"""The Keras callbacks of a run: NaN detection, validation and checkpoints."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfedge.api import create_predictor
from tfedge.errors import TrainingError
from tfedge.evaluation.evaluator import Evaluator, predict_examples
from tfedge.imaging.drawing import create_image_grid, draw_overlay
from tfedge.imaging.reading import StoredImage
from tfedge.inference.local import convert_predict_outputs
from tfedge.inference.predictor import Predictor
from tfedge.models.detector import Detector
from tfedge.ops.backend import IS_TENSORFLOW_BACKEND
from tfedge.structures import DEFAULT_THRESHOLD, Example, Predictions
from tfedge.training.run_directory import RunDirectory
from tfedge.utils.paths import AnyPath

MONITORED_METRICS = ("pixel_f1", "box_ap", "image_auc")  # Their mean is the validation quality.
MAX_LOGGED_IMAGES = 8
TILE_SIZE = 256
NAN_ADVICE = "Saved checkpoints and models are unchanged; try a lower learning rate, or float32"
log = logging.getLogger(__name__)


class StopOnNaN(keras.callbacks.Callback):
    """Raises `TrainingError` before the epoch's checkpoint, which `TerminateOnNaN` would save."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(loss := logs["loss"]):
            raise TrainingError(f"the loss became {loss} at step {batch + 1}. {NAN_ADVICE}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # The loss of the last step was computed before its update.
        if not all(np.isfinite(weight.numpy()).all() for weight in self.model.trainable_weights):
            raise TrainingError(f"a weight became NaN or infinite. {NAN_ADVICE}")


class Validation(keras.callbacks.Callback):
    """Logs `MONITORED_METRICS` with the prefix `val_`, computed from the inference graph.

    Args:
        log_directory: If set, TensorBoard also receives images: labels above, predictions below.
    """

    def __init__(self, examples: Sequence[Example], log_directory: AnyPath | None = None) -> None:
        super().__init__()
        self.examples, self.log_directory = examples, log_directory
        self.quality = -math.inf  # Of the last completed epoch.

    def on_train_begin(self, logs: Any = None) -> None:
        uses_graph = IS_TENSORFLOW_BACKEND or not isinstance(self.model, Detector)
        self.predictor = (create_predictor if uses_graph else _KerasPredictor)(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = self.compute_metrics(epoch)
        self.quality = compute_quality(metrics)
        logs.update({f"val_{name}": value for name, value in metrics.items()})

    def compute_metrics(self, epoch: int | None = None) -> dict[str, float]:
        """Compute the monitored metrics. With `epoch`, also log images at that step."""
        evaluator, labels, predictions = Evaluator(), list[np.ndarray](), []
        logs_images = self.log_directory and epoch is not None
        for example, result in predict_examples(self.predictor, self.examples):
            evaluator.update(example, result)
            if logs_images and len(labels) < MAX_LOGGED_IMAGES:
                labels.append(example.render_tile(TILE_SIZE))
                boxes = [item.box for item in result.regions if item.score >= DEFAULT_THRESHOLD]
                predictions.append(
                    draw_overlay(example.pixels, result.raw_heatmap, boxes, TILE_SIZE)
                )
        if labels:
            self._log_image(create_image_grid(labels + predictions, len(labels)), epoch)
        metrics = evaluator.compute_metrics()
        return {name: metrics[name] for name in MONITORED_METRICS if name in metrics}

    def _log_image(self, image: np.ndarray, epoch: int | None) -> None:
        import tensorflow as tf

        writer = tf.summary.create_file_writer(str(self.log_directory))
        with writer.as_default():
            tf.summary.image("labels_and_predictions", image[None], step=epoch)
        writer.close()


class _KerasPredictor(Predictor):
    """Predicts without TensorFlow. It does not resize, so it accepts only synthetic examples."""

    concurrency = 1

    def __init__(self, model: Detector) -> None:
        self.model, self.name = model, model.config.name

    def predict_image(self, image: StoredImage) -> Predictions:
        outputs = self.model.predict_on_batch(image.pixels[None])
        return Predictions.from_batch(convert_predict_outputs(outputs))


class Checkpointer(keras.callbacks.Callback):
    """Saves a checkpoint after each epoch, and the model with the best validation quality.

    Args:
        validation: It must precede this callback in the list of callbacks.
        initial_weights: If set, they are validated as epoch 0, which later epochs must match.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        validation: Validation,
        initial_weights: list[np.ndarray] | None,
    ) -> None:
        super().__init__()
        self.run_directory, self.validation = run_directory, validation
        self.initial_weights = initial_weights

    def on_train_begin(self, logs: Any = None) -> None:
        if self.initial_weights is None:
            return
        restored_weights = self.model.get_weights()  # Those of a checkpoint, in a resumed run.
        self.model.set_weights(self.initial_weights)
        quality = compute_quality(self.validation.compute_metrics())
        log.info("Validation quality of the initial model: %.4f.", quality)
        self.run_directory.save_if_best(self.model, 0, quality)
        self.model.set_weights(restored_weights)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.run_directory.save_if_best(self.model, epoch + 1, self.validation.quality)
        self.run_directory.save_checkpoint(self.model, epoch + 1)


def compute_quality(metrics: dict[str, float]) -> float:
    """Average the output of `Validation.compute_metrics`."""
    # Labels of a single class give no metric; all epochs then tie, and the latest is kept.
    return float(np.mean([*metrics.values()] or [0]))
