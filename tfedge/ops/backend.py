"""Operations whose implementation depends on the Keras backend or on XLA."""

from collections.abc import Callable

import keras
from keras import ops

from tfedge.ops.tensor import Tensor
from tfedge.utils.tf_compat import is_in_xla_context

if IS_TENSORFLOW_BACKEND := keras.backend.backend() == "tensorflow":
    import tensorflow as tf

MAX_PARALLEL_ITERATIONS = 2  # TensorFlow's default of 10 multiplies peak memory.


def is_compiled() -> bool:
    """Whether the current trace is for XLA, which is always so under JAX."""
    return not IS_TENSORFLOW_BACKEND or is_in_xla_context()


def map_rows(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply `function` along axis 0, with at most `MAX_PARALLEL_ITERATIONS` concurrent calls.

    Args:
        function: Maps one row to a float32 tensor.
        rows: (N, ...).

    Returns:
        The stacked outputs, float32 (N, ...).
    """
    if not IS_TENSORFLOW_BACKEND:
        return ops.map(function, rows)
    iterations = 1 if tf.executing_eagerly() else MAX_PARALLEL_ITERATIONS
    return tf.map_fn(function, rows, parallel_iterations=iterations, fn_output_signature="float32")
