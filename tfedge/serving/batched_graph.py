"""Runs the detection stages on a request's images, with one batch for each input size."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfedge.inference import stages
from tfedge.inference.local import STORED_IMAGE_SPECS, create_graph_function
from tfedge.models.detector import Detector
from tfedge.ops.tensor import Tensors
from tfedge.serving.protocol import ImageStatus

MAX_PARALLEL_IMAGES = 2  # In preprocessing, where each image can take a gigabyte.
MAX_BATCH_SIZE = 16  # Larger batches gain little, and self-matching takes 30 MB an image.
map_structure = tf.nest.map_structure


class BatchedGraph:
    """Traces each stage once, for all the signatures that call it.

    Args:
        model: The detector to run.
        encode_outputs: Maps one image's `postprocess` outputs and geometry to its final outputs.
    """

    def __init__(self, model: Detector, encode_outputs: Callable[..., Tensors]) -> None:
        def preprocess(pixels: tf.Tensor, orientation: tf.Tensor) -> tuple:
            images, evidence, geometry = stages.preprocess(model, pixels, orientation)
            shapes = tf.concat(list(map(tf.shape, tf.nest.flatten((images, evidence)))), axis=0)
            return (images, evidence), geometry, shapes

        def postprocess(predictions: Any, geometry: stages.ImageGeometry) -> Tensors:
            return encode_outputs(stages.postprocess(model, predictions, geometry), geometry)

        self._preprocess = trace_function(preprocess, *STORED_IMAGE_SPECS)
        input_specs, geometry_spec, _ = _get_output_specs(self._preprocess)
        self._batch_specs = map_structure(
            lambda spec: tf.TensorSpec((None, *spec.shape[1:]), spec.dtype), input_specs
        )
        self._detect = trace_function(model.detect_batch, *self._batch_specs)
        prediction_specs = _get_output_specs(self._detect)
        self._postprocess = trace_function(postprocess, prediction_specs, geometry_spec)

    def __call__(self, image_count: tf.Tensor, read_image: Callable) -> Tensors:
        """Return the stacked outputs and "status". The other outputs of an invalid image are zero.

        Args:
            image_count: An int32 scalar.
            read_image: Maps an index to pixels, orientation and `ImageStatus`.
        """

        def preprocess_image(index: tf.Tensor) -> tuple:
            pixels, orientation, status = read_image(index)
            return self._preprocess(pixels, orientation), status

        status_array = tf.TensorArray(tf.int32, image_count, element_shape=())
        (inputs, geometries, size_array), status_array = _fill_arrays(
            (_create_arrays(self._preprocess, image_count), status_array),
            tf.range(image_count),
            preprocess_image,
            parallel_iterations=MAX_PARALLEL_IMAGES,
        )
        sizes, statuses = size_array.stack(), status_array.stack()

        def run_batch(is_pending: tf.Tensor, outputs: Any) -> tuple:
            # Only images of one size are batched, because padding would change the scores.
            is_selected = is_pending & tf.reduce_all(sizes == sizes[tf.argmax(is_pending)], axis=1)
            is_selected &= tf.cumsum(tf.cast(is_selected, tf.int32)) <= MAX_BATCH_SIZE
            indices = tf.cast(tf.where(is_selected)[:, 0], tf.int32)

            def gather_batch(array: tf.TensorArray, spec: tf.TensorSpec) -> tf.Tensor:
                return tf.ensure_shape(array.gather(indices)[:, 0], spec.shape)

            batch = self._detect(*map_structure(gather_batch, inputs, self._batch_specs))

            def postprocess_row(row: tf.Tensor) -> Tensors:
                predictions = map_structure(lambda values: values[row : row + 1], batch)
                geometry = map_structure(lambda array: array.read(indices[row]), geometries)
                return self._postprocess(predictions, geometry)

            return is_pending & ~is_selected, _fill_arrays(outputs, indices, postprocess_row)

        is_valid = tf.equal(statuses, ImageStatus.OK.value)
        state = is_valid, _create_arrays(self._postprocess, image_count)
        _, outputs = tf.while_loop(
            lambda is_pending, _: tf.reduce_any(is_pending), run_batch, state, parallel_iterations=1
        )
        return {name: array.stack() for name, array in outputs.items()} | {"status": statuses}


def trace_function(function: Callable, *input_specs: Any) -> Any:
    """Return a concrete function, because saving would trace a `tf.function` a second time."""
    return create_graph_function(function, *input_specs).get_concrete_function()


def _get_output_specs(function: Any) -> Any:
    outputs = function.structured_outputs
    return map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), outputs)


def _create_arrays(function: Any, size: tf.Tensor) -> Any:
    """Create a `TensorArray` for each output of `function`. Elements can differ in dynamic axes."""
    return map_structure(
        lambda spec: tf.TensorArray(spec.dtype, size, element_shape=spec.shape, infer_shape=False),
        function.structured_outputs,
    )


def _fill_arrays(arrays: Any, indices: tf.Tensor, compute_row: Callable, **options: int) -> Any:
    """Write `compute_row(row)` to `arrays` at each `indices[row]`, in a loop with `options`."""

    def write_row(row: tf.Tensor, arrays: Any) -> tuple:
        index, values = indices[row], compute_row(row)
        arrays = map_structure(lambda array, value: array.write(index, value), arrays, values)
        return row + 1, arrays

    count = tf.size(indices)
    return tf.while_loop(lambda row, _: row < count, write_row, (0, arrays), **options)[1]
