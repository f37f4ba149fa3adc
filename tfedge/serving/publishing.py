"""Publishes a version so that a server never finds a version directory that it cannot load."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfedge.serving.protocol import GRAPH_FILE, VARIABLES_INDEX_FILE, list_versions
from tfedge.serving.session import open_session
from tfedge.utils.files import upload_atomically, validate_output_directory, write_atomically
from tfedge.utils.paths import AnyPath, BucketPath, resolve_path

INIT_SIGNATURE = "__saved_model_init_op"  # The loader runs its output once.

logger = logging.getLogger(__name__)


@contextmanager
def stage_version(base_directory: AnyPath) -> Iterator[tuple[Path, AnyPath]]:
    """Yield a local directory to fill, and the version directory that it becomes on success."""
    versions = list_versions(base_directory)
    for path in (base_directory / str(version) for version in versions):
        if not (path / GRAPH_FILE).exists():
            logger.warning("%s has no %s and stops a server; delete it", path, GRAPH_FILE)
    destination = base_directory / str(max(versions, default=0) + 1)
    if isinstance(target := resolve_path(destination), Path):
        # Renaming onto a non-empty directory fails, so a concurrent export is never overwritten.
        with write_atomically(target) as directory:
            yield directory, destination
    else:
        with tempfile.TemporaryDirectory() as name:
            yield Path(name), destination
            _upload_version(Path(name), target)


def _upload_version(directory: Path, destination: BucketPath) -> None:
    """Upload `directory`, so that `destination` is absent or loadable after every request.

    An object store cannot rename a directory, and a server loads a version as soon as its first
    object exists. That object is therefore a graph that needs no other file.
    """
    _embed_weights(directory)
    names = [
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    ]
    # A loader reads the checkpoint only if its index exists.
    names.sort(key=lambda name: (name != GRAPH_FILE, name == VARIABLES_INDEX_FILE, name))
    validate_output_directory(destination)
    for name in names:
        upload_atomically(directory / name, destination / name)


def _embed_weights(directory: Path) -> None:
    """Make the graph's init op assign every variable from a constant."""
    with open_session(directory) as (session, _):
        handles = [op for op in session.graph.get_operations() if op.type == "VarHandleOp"]
        reads = [
            tf.raw_ops.ReadVariableOp(resource=op.outputs[0], dtype=op.get_attr("dtype"))
            for op in handles
        ]
        weights = dict(zip((op.name for op in handles), session.run(reads), strict=True))
    saved_model = SavedModel.FromString((directory / GRAPH_FILE).read_bytes())
    [meta_graph] = saved_model.meta_graphs
    init_name = meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name
    [init_node] = [node for node in meta_graph.graph_def.node if node.name == init_name]
    add_node = meta_graph.graph_def.node.add
    for name, values in weights.items():
        tensor = tf.make_tensor_proto(values)
        dtype = {"dtype": {"type": tensor.dtype}}
        constant = add_node(name=f"{name}/embedded", op="Const", attr=dtype)
        constant.attr["value"].tensor.CopyFrom(tensor)
        inputs = name, constant.name
        add_node(name=f"{name}/assign_embedded", op="AssignVariableOp", input=inputs, attr=dtype)
        init_node.input.append(f"^{name}/assign_embedded")
    (directory / GRAPH_FILE).write_bytes(saved_model.SerializeToString())
