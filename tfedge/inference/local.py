"""Runs a Keras detector in this process."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from tfedge.errors import ImageError, ModelError
from tfedge.imaging.reading import OUT_OF_MEMORY_MESSAGE, StoredImage
from tfedge.inference.predictor import Predictor
from tfedge.models.detector import Detector
from tfedge.models.network import Network
from tfedge.models.predictions import quantize_masks
from tfedge.ops.backend import IS_TENSORFLOW_BACKEND
from tfedge.ops.boxes import get_box_scale
from tfedge.ops.tensor import Tensor, Tensors
from tfedge.structures import EVIDENCE_TYPES, Predictions
from tfedge.utils.runtime import disable_tf32

if IS_TENSORFLOW_BACKEND:
    import tensorflow as tf

    from tfedge.inference.stages import postprocess, preprocess
    from tfedge.preprocessing.resizing import resize_to_input_size

    IMAGE_BATCH_SPEC = tf.TensorSpec((None, None, None, 3), tf.uint8, "pixels")
    STORED_IMAGE_SPECS = tf.TensorSpec((None, None, 3), tf.uint8), tf.TensorSpec((), tf.int32)

MAX_CONCURRENT_IMAGES = 4  # Each takes up to 400 MB.
MAX_CONCURRENT_PIXELS = 32_000_000  # A larger image runs alone.


def is_cpu_only_tensorflow() -> bool:
    """Test whether the backend is TensorFlow without a visible GPU."""
    return IS_TENSORFLOW_BACKEND and not tf.config.get_visible_devices("GPU")


def create_graph_function(function: Callable, *inputs: tf.TensorSpec) -> Any:
    """Wrap `function` to be traced once for `inputs`, by default `IMAGE_BATCH_SPEC`.

    Every graph that computes scores is created here, so this also disables TF32.
    """
    disable_tf32()
    return tf.function(function, input_signature=inputs or [IMAGE_BATCH_SPEC], autograph=False)


def create_resizing_function(model: Network, function: Callable[[Tensor], Any]) -> Callable:
    """Create one graph that resizes uint8 (B, H, W, 3) for `model`, then applies `function`."""
    sizing = model.config.sizing
    return create_graph_function(lambda pixels: function(resize_to_input_size(pixels, sizing)))


def convert_predict_outputs(outputs: Tensors) -> Tensors:
    """Convert the result of `model.predict` to the format that `postprocess` returns."""
    scale = get_box_scale(*outputs["mask"].shape[1:])
    boxes = {key: outputs[key] / scale for key in outputs if key.endswith(("boxes", "copy_of"))}
    return quantize_masks(outputs | boxes)


def run_all_stages(model: Detector, pixels: Tensor, orientation: Tensor) -> Tensors:
    """Detect on stored `pixels` (H, W, 3), and return the result of `postprocess`."""
    images, evidence, geometry = preprocess(model, pixels, orientation)
    return postprocess(model, model.detect_batch(images, evidence), geometry)


class LocalDetector(Predictor):
    """Runs `model` as a TensorFlow graph. `name` identifies it in results."""

    def __init__(self, model: Detector, name: str | None = None) -> None:
        if not IS_TENSORFLOW_BACKEND:
            raise ModelError("detection and export need KERAS_BACKEND=tensorflow")
        self.model, self.name = model, name or model.config.name
        self._detect = create_graph_function(partial(run_all_stages, model), *STORED_IMAGE_SPECS)
        self._create_locks()

    def _create_locks(self) -> None:
        # Most ops are too small to split, so one image leaves cores idle that another can use.
        self._max_images = min(os.process_cpu_count() or 1, MAX_CONCURRENT_IMAGES)
        self.concurrency = max(self._max_images, Predictor.concurrency)
        self._semaphore, self._queue_lock = threading.Semaphore(self._max_images), threading.Lock()

    def predict_image(self, image: StoredImage) -> Predictions:
        return Predictions.from_batch(self.compute_outputs(image))

    def compute_logits(self, image: StoredImage) -> dict[str, float]:
        """Compute the uncalibrated logits: of the "image", then of each fused evidence type."""
        outputs = self.compute_outputs(image)
        names = (name for name in ("image", *EVIDENCE_TYPES) if f"{name}_logit" in outputs)
        return {name: float(outputs[f"{name}_logit"][0]) for name in names}

    def compute_outputs(self, image: StoredImage) -> Tensors:
        """Compute every output of `run_all_stages`."""
        is_large = image.pixels[..., 0].size > MAX_CONCURRENT_PIXELS
        with ExitStack() as permits:
            with self._queue_lock:  # Two large images must not hold some of the permits each.
                for _ in range(self._max_images if is_large else 1):
                    permits.enter_context(self._semaphore)
            try:
                return self._detect(image.pixels, image.orientation)
            except tf.errors.ResourceExhaustedError as error:
                raise ImageError(OUT_OF_MEMORY_MESSAGE) from error
