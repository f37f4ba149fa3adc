"""Implements the `class_weight` of `fit`, which Keras supports only if `y` is an array of labels.

The weights travel inside `y`, because an image's class is known only from `complete_targets`.
"""

import math
from collections.abc import Callable, Generator, Mapping
from functools import partial
from numbers import Real
from typing import Any

import keras
import numpy as np

from tfedge.errors import DataError
from tfedge.ops.tensor import Tensor

WEIGHTS_KEY, TARGETS_KEY = "class_weights", "targets"


def attach_class_weights(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword `arguments` of `fit`, with `class_weight` moved into the training data."""
    arguments = dict(arguments)
    if (class_weight := arguments.pop("class_weight", None)) is None:
        return arguments
    weights, x, y = _parse_class_weight(class_weight), arguments["x"], arguments.get("y")
    if y is not None:
        rows = _tile_weights(weights, x)
        # As in Keras, the rows that `validation_split` holds out are not weighted.
        rows[math.floor(len(x) * (1.0 - (arguments.get("validation_split") or 0))) :] = 1
        return arguments | {"y": {TARGETS_KEY: y, WEIGHTS_KEY: rows}}
    attach_to_batch = partial(_attach_to_batch, partial(_tile_weights, weights))
    if isinstance(x, keras.utils.PyDataset):
        return arguments | {"x": _MappedPyDataset(x, attach_to_batch)}
    if hasattr(x, "with_options"):
        return arguments | {"x": _map_tf_dataset(x, weights)}
    if isinstance(x, Generator):
        return arguments | {"x": (attach_to_batch(batch) for batch in x)}
    raise DataError(
        "`class_weight` requires arrays `x` and `y`, a tf.data.Dataset, a PyDataset or a "
        f"generator; received x of type {type(x).__name__}"
    )


def split_class_weights(y: Any) -> tuple[Any, Tensor | None]:
    """Return the caller's `y`, and any weights (B, 2) of the authentic and tampered classes."""
    if isinstance(y, dict) and WEIGHTS_KEY in y:
        return y[TARGETS_KEY], y[WEIGHTS_KEY]
    return y, None


def _parse_class_weight(class_weight: Any) -> np.ndarray:
    is_valid = isinstance(class_weight, Mapping) and all(
        label in (0, 1) and isinstance(weight, Real) and 0 <= float(weight) < math.inf
        for label, weight in class_weight.items()
    )
    if not is_valid:
        raise DataError(
            "`class_weight` must map 0 (authentic) and 1 (tampered) to finite, non-negative "
            f"numbers; received {class_weight!r}"
        )
    return np.array([class_weight.get(label, 1) for label in (0, 1)], np.float32)


def _tile_weights(weights: np.ndarray, images: Tensor) -> np.ndarray:
    return np.tile(weights, (len(images), 1))


def _attach_to_batch(tile_weights: Callable[[Tensor], Tensor], batch: Any) -> tuple:
    images, y, *sample_weight = batch
    return images, {TARGETS_KEY: y, WEIGHTS_KEY: tile_weights(images)}, *sample_weight


def _map_tf_dataset(dataset: Any, weights: np.ndarray) -> Any:
    import tensorflow as tf  # `keras.ops` cannot run in tf.data on another backend.

    @tf.autograph.experimental.do_not_convert
    def attach_weights(*batch: Any) -> tuple:
        return _attach_to_batch(lambda x: tf.tile(weights[None], [tf.shape(x)[0], 1]), batch)

    mapped = dataset.map(attach_weights)
    mapped.cardinality = dataset.cardinality  # `tfedge.dataset` overrides it.
    return mapped


class _MappedPyDataset(keras.utils.PyDataset):
    def __init__(self, dataset: keras.utils.PyDataset, function: Callable) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self._dataset, self._function = dataset, function

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def __getitem__(self, index: int) -> tuple:
        return self._function(self._dataset[index])

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()
