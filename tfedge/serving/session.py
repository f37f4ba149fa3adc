"""Loads a SavedModel into a session, as a server does, to run it only a few times."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfedge.serving.protocol import GRAPH_FILE


@contextmanager
def open_session(directory: Path) -> Iterator[tuple[Any, Any]]:
    """Yield a session with the restored variables, and the `SignatureDef`s by name."""
    [meta_graph] = SavedModel.FromString((directory / GRAPH_FILE).read_bytes()).meta_graphs
    # Optimizing a signature takes many times longer than running it once.
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    graph_def = meta_graph.graph_def
    for nodes in graph_def.node, *(function.node_def for function in graph_def.library.function):
        for node in nodes:
            if "config_proto" in node.attr:  # A function call ignores the session's config.
                node.attr["config_proto"].s = config.SerializeToString()
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        saver = meta_graph.saver_def
        checkpoint_prefix = str(directory / "variables/variables")
        session.run(saver.restore_op_name, {saver.filename_tensor_name: checkpoint_prefix})
        yield session, meta_graph.signature_def
