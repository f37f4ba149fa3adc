"""Runs an exported SavedModel in this process, after validating its ops."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfedge.errors import ImageError, ModelError
from tfedge.imaging.encoding import encode_for_upload
from tfedge.imaging.reading import StoredImage
from tfedge.inference.predictor import Predictor
from tfedge.serving.protocol import (
    GRAPH_FILE,
    find_latest_version,
    parse_image_error,
    parse_outputs,
)
from tfedge.structures import Predictions
from tfedge.utils.paths import AnyPath
from tfedge.utils.runtime import disable_tf32

# Stock ops without access to files, sockets or the interpreter. Earlier exports need theirs kept.
ALLOWED_OPS = frozenset(Path(__file__).with_name("allowed_ops.txt").read_text().split())


class SavedModelPredictor(Predictor):
    """Runs the version at `directory`, or the latest complete version in it."""

    def __init__(self, directory: AnyPath) -> None:
        disable_tf32()
        self.name, self._lock = str(directory), threading.Lock()
        path = find_latest_version(directory)
        try:
            validate_allowed_ops(path)
            self._saved_model = tf.saved_model.load(str(path))  # Owns the signatures' variables.
            self._pixel_signature = self._saved_model.signatures["pixels"]
            self._file_signature = self._saved_model.signatures["serving_default"]
        except (OSError, KeyError, ValueError, DecodeError, tf.errors.OpError) as error:
            raise ModelError(f"{path} is not a tfedge export, or is corrupt: {error}") from error

    def predict_image(self, image: StoredImage) -> Predictions:
        try:
            with self._lock:
                if image.orientation == 1:
                    return _run_signature(self._pixel_signature, image.pixels[None])
                # Only an encoded image can carry an orientation.
                return _run_signature(self._file_signature, [encode_for_upload(image)])
        except tf.errors.InvalidArgumentError as error:
            raise ImageError(parse_image_error(error.message) or error.message) from error


def _run_signature(signature: Any, batch: Any) -> Predictions:
    """Call a loaded signature on a batch of one image."""
    outputs = signature(tf.constant(batch))
    return parse_outputs({name: tensor.numpy()[0] for name, tensor in outputs.items()})


def validate_allowed_ops(directory: AnyPath) -> None:
    """Raise `ModelError` if a SavedModel, which is a program, can run an op not in `ALLOWED_OPS`.

    This covers every function that Python's loader can reach. It never calls the graph's saver.
    """
    graphs = SavedModel.FromString((directory / GRAPH_FILE).read_bytes()).meta_graphs
    if len(graphs) != 1 or not graphs[0].HasField("object_graph_def"):
        raise ModelError(f"{directory} is not a tfedge export")
    library, object_graph = graphs[0].graph_def.library.function, graphs[0].object_graph_def
    pending, visited, used_ops = set(object_graph.concrete_functions), set(), set()
    for node in object_graph.nodes:
        pending.add(node.bare_concrete_function.concrete_function_name)
        pending.update(node.function.concrete_functions)
    while pending:
        visited |= pending
        functions = [function for function in library if function.signature.name in pending]
        nodes = [node for function in functions for node in function.node_def]
        used_ops |= {node.op for node in nodes}
        pending = {name for node in nodes for name in _find_callees(node.attr)} - visited
    # A function with the name of an op would run instead of that op.
    shadowed_ops = {function.signature.name for function in library} & ALLOWED_OPS
    if names := ", ".join(sorted(used_ops - ALLOWED_OPS | shadowed_ops)):
        raise ModelError(f"{directory} was not loaded: it uses disallowed ops: {names}")


def _find_callees(attributes: Any) -> Iterator[str]:
    for value in attributes.values():
        for function in (value.func, *value.list.func):
            yield function.name
            yield from _find_callees(function.attr)
