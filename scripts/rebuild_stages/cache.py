"""A disk cache for model outputs, keyed by the model's weights and its inputs."""

import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path

import keras

from tfedge.utils.files import write_atomically


class OutputCache:
    """Stores outputs of `model`, with the weights that it has now, in `directory`."""

    def __init__(self, directory: Path, model: keras.Layer) -> None:
        self._directory, self._weights_hash = directory, hashlib.sha256()
        for weight in model.weights:
            self._weights_hash.update(weight.numpy().tobytes())

    def load_or_compute[T](self, name: str, input_key: bytes, compute: Callable[[], T]) -> T:
        """Load the value stored for `name` and `input_key`, or store the result of `compute`."""
        digest = self._weights_hash.copy()
        digest.update(input_key)
        path = self._directory / f"{name}-{digest.hexdigest()[:20]}.pickle"
        if not path.exists():
            with write_atomically(path) as partial_path:
                partial_path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())
