"""Every use of a private TensorFlow API. Importing this module does not import TensorFlow."""

from collections.abc import Callable, Sequence
from itertools import chain
from pkgutil import resolve_name
from typing import Any

DT_BFLOAT16 = 14  # In TensorFlow's `DataType` enum.
PRIVATE_APIS = {
    "callable_options": "tensorflow.core.protobuf.config_pb2:CallableOptions",
    "make_callable": "tensorflow:compat.v1.Session._make_callable_from_options",
    "onednn_enabled": "tensorflow.python.util._pywrap_util_port:IsMklEnabled",
    "op_determinism": "tensorflow.python.framework.config:is_op_determinism_enabled",
    "optimize_graph": "tensorflow.python.grappler.tf_optimizer:OptimizeGraph",
    "xla_context": "tensorflow:__internal__.get_enclosing_xla_context",
}


def load_private_api(name: str) -> Any:
    """Import `PRIVATE_APIS[name]`, or raise an `ImportError` that names it."""
    try:
        return resolve_name(PRIVATE_APIS[name])
    except (ImportError, AttributeError) as error:
        message = f"this TensorFlow version lacks the private API {PRIVATE_APIS[name]}"
        raise ImportError(f"{message}; install the version that tfedge requires") from error


def is_onednn_enabled() -> bool:
    """Whether the imported TensorFlow uses oneDNN kernels."""
    return load_private_api("onednn_enabled")()


def is_op_determinism_enabled() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` is in effect."""
    return load_private_api("op_determinism")()


def is_in_xla_context() -> bool:
    """Whether the function being traced has `jit_compile=True`."""
    return load_private_api("xla_context")() is not None


def optimize_graph(config: Any, meta_graph: Any) -> Any:
    """Run Grappler with a `ConfigProto` on a `MetaGraphDef`, and return the `GraphDef`."""
    graph = load_private_api("optimize_graph")(config, meta_graph)
    function_nodes = (function.node_def for function in graph.library.function)
    for node in chain(graph.node, *function_nodes):
        # Importing rejects this op in bfloat16. A session would replace it with oneDNN's anyway.
        if node.op == "_FusedConv2D" and node.attr["T"].type == DT_BFLOAT16:
            node.op, node.attr["_kernel"].s = "_MklNativeFusedConv2D", b"MklNameChangeOp"
    return graph


def create_session_callable(session: Any, feeds: Sequence[str], fetches: Sequence[str]) -> Callable:
    """Bind `session.run` to fixed node names, which skips its per-call validation in Python.

    Returns:
        A function from one array per name in `feeds` to a list of one per name in `fetches`.
    """
    options = load_private_api("callable_options")(feed=feeds, fetch=fetches)
    return load_private_api("make_callable")(session, options)
