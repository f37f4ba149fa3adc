"""Detection as TensorFlow ops, for `Dataset.map`, `tf.function` and Apache Beam."""

import os
import threading
from functools import lru_cache
from typing import Any

import tensorflow as tf

from tfedge.api import get_model_id, load_model
from tfedge.backbones.resnet import fold_batch_norms
from tfedge.errors import ImageError, ModelError
from tfedge.inference.local import IMAGE_BATCH_SPEC, create_graph_function
from tfedge.models.serialization import require_detector
from tfedge.ops.tensor import Tensors
from tfedge.serving.signatures import DetectionGraph, validate_max_megapixels
from tfedge.utils.paths import BucketPath, PathLike

STRING_BATCH_SPEC = tf.TensorSpec((None,), tf.string)
_load_lock = threading.Lock()


class GraphDetector:
    """Returns the outputs of an export's signatures, as in `dataset.map(GraphDetector())`.

    An invalid file raises no error, and has a nonzero "status". An instance is pickled without
    its model, which each process loads at the first call.

    Args:
        model: "default", "large" or a `.keras` file.
        max_megapixels: The size above which an image is invalid.
    """

    def __init__(self, model: PathLike = "default", max_megapixels: float = 64) -> None:
        validate_max_megapixels(max_megapixels)
        self._arguments = str(model), max_megapixels, get_model_id(str(model))
        self._functions: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_functions": {}}

    @tf.autograph.experimental.do_not_convert
    def __call__(self, images: Any) -> Tensors:
        """Detect on one image or on a batch.

        Args:
            images: Encoded files, string () or (B,); or upright uint8 pixels, (H, W, 3) or
                (B, H, W, 3).

        Returns:
            The outputs, with a batch axis only if `images` has one.
        """
        images = tf.convert_to_tensor(images)
        if images.dtype == tf.string:
            return self._run_function("files", images, STRING_BATCH_SPEC)
        return self._run_function("pixels", images, IMAGE_BATCH_SPEC)

    @tf.autograph.experimental.do_not_convert
    def detect_paths(self, paths: Any) -> Tensors:
        """Behave as a call on the contents of the files at `paths`, string () or (B,)."""
        paths = str(paths) if isinstance(paths, os.PathLike | BucketPath) else paths
        return self._run_function("paths", tf.convert_to_tensor(paths), STRING_BATCH_SPEC)

    def _run_function(self, name: str, inputs: tf.Tensor, spec: tf.TensorSpec) -> Tensors:
        is_single = inputs.shape.rank == spec.shape.rank - 1
        batch = inputs[None] if is_single else inputs
        if inputs.shape.rank is None or not spec.is_compatible_with(batch):
            raise ImageError(
                f"{name} must be {spec.dtype.name} {spec.shape[1:]}, or a batch of them; "
                f"received {inputs.dtype.name} {inputs.shape}"
            )
        # The model's variables must outlive any graph that the caller is tracing.
        with _load_lock, tf.init_scope():
            self._functions = self._functions or _load_functions(*self._arguments)
            function = self._functions[name].get_concrete_function()
        outputs = function(batch)
        return {key: values[0] for key, values in outputs.items()} if is_single else outputs


@lru_cache(maxsize=1)  # A Beam worker unpickles many copies of one detector.
def _load_functions(source: str, max_megapixels: float, model_id: str) -> dict[str, Any]:
    model = require_detector(load_model(source), "run in a graph")
    if get_model_id(source) != model_id:
        raise ModelError(f"{source} has changed since the GraphDetector was created")
    fold_batch_norms(model)
    graph = DetectionGraph(model, max_megapixels, model_id)
    return {
        "files": create_graph_function(graph.detect_files, STRING_BATCH_SPEC),
        "paths": create_graph_function(graph.detect_paths, STRING_BATCH_SPEC),
        "pixels": create_graph_function(graph.detect_pixels, IMAGE_BATCH_SPEC),
    }
