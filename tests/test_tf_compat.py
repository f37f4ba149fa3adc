"""The private TensorFlow APIs, which any release may remove."""

import numpy as np
import pytest
import tensorflow as tf

from tfedge.utils import tf_compat


@pytest.mark.parametrize("name", tf_compat.PRIVATE_APIS)
def test_private_api_exists(name):
    assert callable(tf_compat.load_private_api(name))


@pytest.mark.parametrize("path", ["tensorflow.python.removed:Api", "tensorflow:removed_api"])
def test_missing_api_is_named_in_the_error(monkeypatch, path):
    monkeypatch.setitem(tf_compat.PRIVATE_APIS, "onednn_enabled", path)
    with pytest.raises(ImportError, match=f"lacks the private API {path}"):
        tf_compat.is_onednn_enabled()


def test_optimized_graph_runs_through_a_session_callable():
    with tf.Graph().as_default() as graph:
        value = tf.compat.v1.placeholder(tf.float32, (), "input")
        tf.negative(value, "unused")
        graph.add_to_collection("train_op", tf.add(value, 1.0, "output").op)
        meta_graph = tf.compat.v1.train.export_meta_graph(graph=graph)
    optimized = tf_compat.optimize_graph(tf.compat.v1.ConfigProto(), meta_graph)
    assert "unused" not in {node.name for node in optimized.node}
    with tf.compat.v1.Session(graph=graph) as session:
        run_graph = tf_compat.create_session_callable(session, ["input"], ["output"])
        assert run_graph(np.array(2, "float32")) == [3]
