"""Checks a graph against the ops and CPU kernels of the TensorFlow release in the model server.

`REGISTRY_PATH` is a snapshot of that release. To create it, unpack its wheel and run
`python -m tests.serving.op_registry DIRECTORY/tensorflow/libtensorflow_cc.so.2`.
"""

import ctypes as c
import sys
import zipfile
from collections import defaultdict
from functools import cache
from pathlib import Path

REGISTRY_PATH = Path(__file__).with_name("op_registry.zip")


class Buffer(c.Structure):
    _fields_ = [("data", c.c_void_p), ("length", c.c_size_t)]


def write_registry(library_path):
    """Query the C API, in a process that has not imported another release of TensorFlow."""
    library = c.CDLL(library_path)
    library.TF_Version.restype, library.TF_NewStatus.restype = c.c_char_p, c.c_void_p
    status = c.c_void_p(library.TF_NewStatus())
    with zipfile.ZipFile(REGISTRY_PATH, "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("version", library.TF_Version())
        for name, function in (
            ("ops.pb", library.TF_GetAllOpList),
            ("kernels.pb", library.TF_GetAllRegisteredKernels),
        ):
            function.restype = c.POINTER(Buffer)
            buffer = function(status).contents
            archive.writestr(name, c.string_at(buffer.data, buffer.length))


@cache
def read_registry():
    """Return the release's version, and its `OpDef` and CPU `KernelDef`s by op name."""
    from tensorflow.core.framework.kernel_def_pb2 import KernelList
    from tensorflow.core.framework.op_def_pb2 import OpList

    with zipfile.ZipFile(REGISTRY_PATH) as archive:
        version, ops, kernel_list = map(archive.read, ("version", "ops.pb", "kernels.pb"))
    kernels = defaultdict(list)
    for kernel in KernelList.FromString(kernel_list).kernel:
        if kernel.device_type in ("CPU", "DEFAULT") and not kernel.label:
            kernels[kernel.op].append(kernel)
    return version.decode(), {op.name: op for op in OpList.FromString(ops).op}, kernels


def list_incompatibilities(node):
    """List the reasons why the release cannot run the `NodeDef` `node` on a CPU."""
    _, ops, kernels = read_registry()
    if node.op not in ops:
        return [f"{node.op} is unknown"]
    definitions = {attribute.name: attribute for attribute in ops[node.op].attr}
    values = {
        name: d.default_value for name, d in definitions.items() if d.HasField("default_value")
    }
    values |= {name: node.attr[name] for name in node.attr if not name.startswith("_")}
    if names := sorted(values.keys() ^ definitions.keys()):
        return [f"{node.op} has the unknown or missing attribute {name}" for name in names]
    reasons = [
        f"{node.op} has an unsupported {name}"
        for name, definition in definitions.items()
        if definition.HasField("allowed_values")
        and not is_allowed(values[name], definition.allowed_values)
    ]
    has_kernel = any(
        all(is_allowed(values[rule.name], rule.allowed_values) for rule in kernel.constraint)
        for kernel in kernels[node.op]
    )
    return reasons if has_kernel else [*reasons, f"{node.op} has no CPU kernel for its types"]


def is_allowed(value, allowed_values):
    if (field := value.WhichOneof("value")) == "list":
        return set(value.list.type) <= set(allowed_values.list.type)
    return getattr(value, field) in getattr(allowed_values.list, field)


if __name__ == "__main__":
    write_registry(sys.argv[1])
