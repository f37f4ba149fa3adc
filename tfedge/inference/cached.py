"""Runs a model file through a graph that is traced and optimized once, then cached on disk.

Building, tracing and optimizing a model take twice as long as importing TensorFlow does.
"""

import ctypes
import gc
import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib.resources import files
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tfedge.inference import local
from tfedge.layers.core import get_named_weights
from tfedge.models.detector import Detector
from tfedge.models.serialization import StoredModel, require_detector, use_dtype_policy
from tfedge.ops.tensor import Tensor, Tensors
from tfedge.utils import tf_compat
from tfedge.utils.files import get_cache_directory, write_atomically
from tfedge.utils.runtime import is_bfloat16_enabled

MAX_CACHE_SIZE = 8  # Graphs. Each is about 2 MB, and contains no weights.
# Each inter-op thread retains up to 64 MB of freed memory. Large ops still use every core.
MAX_INTER_OP_THREADS = 3
WEIGHT_PREFIX, OUTPUT_PREFIX = "weight.", "output."  # Of the names of the graph's nodes.


class CachedPredictor(local.LocalDetector):
    """Runs the cached graph on the CPU, without building the Keras model.

    Accessing `model` builds it. Since the caller may modify it, it replaces the cached graph,
    and detection then always runs in float32.
    """

    def __init__(self, stored_model: StoredModel, name: str) -> None:
        self.name, self._stored_model = name, stored_model
        self._create_locks()
        definition, graph = _load_graph(stored_model), tf.Graph()
        with graph.as_default():
            tf.graph_util.import_graph_def(definition, name="")
        self._detect = SessionDispatcher(partial(_start_session, graph, stored_model.weights))

    @cached_property
    def model(self) -> Detector:  # type: ignore[override]
        super().__init__(require_detector(self._stored_model.build(), "run"), self.name)
        return self.model


class SessionDispatcher:
    """Splits the ops of a single image across the cores, but not those of concurrent images.

    Splitting costs up to a third more CPU time, which helps only while cores are idle.

    Args:
        start_session: Maps a session config to a function of pixels and orientation.
    """

    def __init__(self, start_session: Callable[[tf.compat.v1.ConfigProto], Callable]) -> None:
        self._detect = start_session(config := _create_session_config())
        self._get_unsplit = cache(partial(start_session, _create_session_config(is_split=False)))
        self._lock, self._active_count = threading.Lock(), 0
        # Without oneDNN the rounding depends on the thread count, and so would depend on timing.
        self._has_unsplit = (
            tf_compat.is_onednn_enabled()
            and config.intra_op_parallelism_threads != 1
            and (os.process_cpu_count() or 1) <= local.MAX_CONCURRENT_IMAGES
        )

    def __call__(self, pixels: np.ndarray, orientation: int) -> Tensors:
        with self._lock:
            is_unsplit = self._has_unsplit and self._active_count > 0
            detect = self._get_unsplit() if is_unsplit else self._detect
            self._active_count += 1
        try:
            return detect(pixels, orientation)
        finally:
            with self._lock:
                self._active_count -= 1


def _select_policy(stored_model: StoredModel) -> str:
    """Use bfloat16 only for a ViT backbone, whose labels were compared with those of float32."""
    has_vit = stored_model.config.get("rgb", {}).get("kind") == "vit"
    return "mixed_bfloat16" if is_bfloat16_enabled() and has_vit else "float32"


def _get_cache_path(stored_model: StoredModel) -> Path:
    """Name the cache entry by a hash of all that determines the graph, tfedge's source included."""
    shapes = sorted((name, values.shape) for name, values in stored_model.weights.items())
    environment = tf.__version__, keras.__version__, np.__version__, tf_compat.is_onednn_enabled()
    model = stored_model.config, shapes, _select_policy(stored_model)
    key = hashlib.sha256(repr((model, environment)).encode())
    for source_path in sorted(Path(str(files("tfedge"))).rglob("*.py")):
        key.update(source_path.read_bytes())
    return get_cache_directory() / f"{key.hexdigest()[:32]}.pb"


def _load_graph(stored_model: StoredModel) -> tf.compat.v1.GraphDef:
    path = _get_cache_path(stored_model)
    with suppress(OSError, DecodeError):
        if (graph := tf.compat.v1.GraphDef.FromString(path.read_bytes())).HasField("versions"):
            return graph
    with use_dtype_policy(_select_policy(stored_model)):
        graph = _trace_graph(require_detector(stored_model.build(), "run"))
    # Tracing leaves hundreds of megabytes in a malloc arena that the session's threads do not use.
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):  # An unwritable cache only slows down each start.
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(graph.SerializeToString())
        entries = sorted(path.parent.glob("?" * 32 + ".pb"), key=os.path.getmtime)
        for entry in entries[:-MAX_CACHE_SIZE]:
            entry.unlink()
    return graph


def _trace_graph(model: Detector) -> tf.compat.v1.GraphDef:
    """Trace and optimize `run_all_stages`, with the weights as inputs rather than constants."""
    weights = get_named_weights(model)

    # TensorFlow names the first two placeholders after their parameters.
    def detect(pixels: Tensor, orientation: Tensor, *values: Tensor) -> list[Tensor]:
        mapping = list(zip(weights.values(), values, strict=True))
        with tf.device("CPU:0"), keras.StatelessScope(mapping, initialize_variables=False):
            outputs = local.run_all_stages(model, pixels, orientation)
            return [tf.identity(outputs[name], OUTPUT_PREFIX + name) for name in outputs]

    specs = [tf.TensorSpec(weights[name].shape, name=WEIGHT_PREFIX + name) for name in weights]
    function = local.create_graph_function(detect, *local.STORED_IMAGE_SPECS, *specs)
    graph = function.get_concrete_function().graph
    meta_graph = tf.compat.v1.train.export_meta_graph(graph_def=graph.as_graph_def(), graph=graph)
    output_names = [op.name for op in graph.get_operations() if op.name.startswith(OUTPUT_PREFIX)]
    meta_graph.collection_def["train_op"].node_list.value.extend(output_names)  # Not to be pruned.
    return tf_compat.optimize_graph(tf.compat.v1.ConfigProto(), meta_graph)


def _start_session(
    graph: tf.Graph, weights: Tensors, config: tf.compat.v1.ConfigProto
) -> Callable[..., Tensors]:
    """Return a function of pixels and orientation that runs `graph` with `weights`."""
    session = tf.compat.v1.Session(graph=graph, config=config)
    names = [operation.name for operation in graph.get_operations()]
    feeds = [name for name in names if name.startswith(WEIGHT_PREFIX)]
    fetches = [name for name in names if name.startswith(OUTPUT_PREFIX)]
    values = [weights[name.removeprefix(WEIGHT_PREFIX)] for name in feeds]
    output_names = [name.removeprefix(OUTPUT_PREFIX) for name in fetches]
    # `session.run` would validate each weight in Python on each call: 25 ms for the default model.
    run = tf_compat.create_session_callable(session, ["pixels", "orientation", *feeds], fetches)

    def detect(pixels: np.ndarray, orientation: int) -> Tensors:
        outputs = run(pixels, np.array(orientation, "int32"), *values)
        return dict(zip(output_names, outputs, strict=True))

    # This also runs at exit, before the interpreter clears TensorFlow's modules. After that, the
    # destructor of `run` would print a traceback if the session were still open.
    weakref.finalize(detect, session.close)
    return detect


def _create_session_config(is_split: bool = True) -> tf.compat.v1.ConfigProto:
    """Configure the thread pools. Unless `is_split`, each op runs on one thread."""
    max_count = MAX_INTER_OP_THREADS if is_split else local.MAX_CONCURRENT_IMAGES
    intra_count = tf.config.threading.get_intra_op_parallelism_threads()
    intra_count = intra_count or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    thread_count = tf.config.threading.get_inter_op_parallelism_threads()
    thread_count = thread_count or int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0)
    thread_count = thread_count or min(max_count, os.process_cpu_count() or 1)
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=intra_count if is_split else 1,
        inter_op_parallelism_threads=thread_count,
        use_per_session_threads=True,
    )
    # The graph is already optimized.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config
