"""Runs a SavedModel as TensorFlow Serving does: through the C++ loader and a session.

As a script it reads pickled (signature, array) requests and writes pickled responses, without
importing tfedge, Keras or TensorFlow's Python package.
"""

import ctypes as c
import importlib.util
import pickle
import sys
from pathlib import Path

import numpy as np

DTYPES = {1: np.float32, 3: np.int32, 4: np.uint8, 10: np.bool_}
STRING, STRING_BYTES = 7, 24
POINTER = c.c_void_p


class Output(c.Structure):
    _fields_ = [("operation", POINTER), ("index", c.c_int)]


class Session:
    """`tensor_names` maps signature signature to the names of its input and output tensors.

    `config` is a serialized `ConfigProto`. `library_path` is the `libtensorflow_cc.so.2` of
    another release.
    """

    def __init__(self, directory, tensor_names, config=b"", library_path=None):
        package = Path(importlib.util.find_spec("tensorflow").origin).parent
        self.library, self.tensor_names = (
            c.CDLL(library_path or str(package / "libtensorflow_cc.so.2")),
            tensor_names,
        )
        self.status, self.graph = (
            self.create_pointer("TF_NewStatus"),
            self.create_pointer("TF_NewGraph"),
        )
        options, tags = self.create_pointer("TF_NewSessionOptions"), (c.c_char_p * 1)(b"serve")
        self.call_function(
            "TF_SetConfig", None, options, config, c.c_size_t(len(config)), self.status
        )
        self.session = self.create_pointer(
            "TF_LoadSessionFromSavedModel",
            *(options, None, str(directory).encode(), tags, 1, self.graph, None, self.status),
        )
        self.check_status()

    def call_function(self, name, return_type, *arguments):
        function = getattr(self.library, name)
        function.restype = return_type
        return function(*arguments)

    def create_pointer(self, name, *arguments):
        return POINTER(self.call_function(name, POINTER, *arguments))

    def check_status(self):
        if self.call_function("TF_GetCode", c.c_int, self.status):
            raise RuntimeError(self.call_function("TF_Message", c.c_char_p, self.status).decode())

    def find_output(self, name):
        operation, index = name.split(":")
        return Output(
            self.create_pointer("TF_GraphOperationByName", self.graph, operation.encode()),
            int(index),
        )

    def to_tensor(self, array):
        is_string = array.dtype == object
        size = c.c_size_t(array.size * STRING_BYTES if is_string else array.nbytes)
        shape = (c.c_int64 * array.ndim)(*array.shape)
        tensor = self.create_pointer(
            "TF_AllocateTensor", STRING if is_string else 4, shape, array.ndim, size
        )
        data = self.call_function("TF_TensorData", POINTER, tensor)
        if not is_string:
            c.memmove(data, array.tobytes(), array.nbytes)
        for index, value in enumerate(array if is_string else ()):
            element = POINTER(data + index * STRING_BYTES)
            self.call_function("TF_StringInit", None, element)
            self.call_function("TF_StringCopy", None, element, value, c.c_size_t(len(value)))
        return tensor

    def to_array(self, tensor):
        rank = self.call_function("TF_NumDims", c.c_int, tensor)
        shape = [self.call_function("TF_Dim", c.c_int64, tensor, axis) for axis in range(rank)]
        data, dtype = (
            self.call_function("TF_TensorData", POINTER, tensor),
            self.call_function("TF_TensorType", c.c_int, tensor),
        )
        if dtype != STRING:
            buffer = c.string_at(data, self.call_function("TF_TensorByteSize", c.c_size_t, tensor))
            return np.frombuffer(buffer, DTYPES[dtype]).reshape(shape)
        elements = [POINTER(data + index * STRING_BYTES) for index in range(shape[0])]
        return np.array([self.to_bytes(element) for element in elements], object)

    def to_bytes(self, element):
        size = self.call_function("TF_StringGetSize", c.c_size_t, element)
        return c.string_at(self.call_function("TF_StringGetDataPointer", POINTER, element), size)

    def run(self, signature, array):
        input_name, output_names = self.tensor_names[signature]
        input_tensor, output_tensors = self.to_tensor(array), (POINTER * len(output_names))()
        self.call_function(
            "TF_SessionRun",
            *(None, self.session, None),
            *(c.byref(self.find_output(input_name)), c.byref(input_tensor), 1),
            *(
                (Output * len(output_names))(*map(self.find_output, output_names.values())),
                output_tensors,
                len(output_names),
            ),
            *(None, 0, None, self.status),
        )
        self.call_function("TF_DeleteTensor", None, input_tensor)
        self.check_status()
        outputs = {
            name: self.to_array(POINTER(pointer))
            for name, pointer in zip(output_names, output_tensors, strict=True)
        }
        for pointer in output_tensors:
            self.call_function("TF_DeleteTensor", None, POINTER(pointer))
        return outputs


def read_tensor_names(directory):
    """Read the names for a `Session`. This imports TensorFlow, so the parent process calls it."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved_model = SavedModel.FromString((Path(directory) / "saved_model.pb").read_bytes())
    return {
        name: (
            next(iter(signature.inputs.values())).name,
            {k: v.name for k, v in signature.outputs.items()},
        )
        for name, signature in saved_model.meta_graphs[0].signature_def.items()
        if signature.inputs
    }


def create_unoptimized_config():
    """Serialize a config without Grappler. This imports TensorFlow too."""
    from tensorflow.core.protobuf.config_pb2 import ConfigProto

    options = {"rewrite_options": {"disable_meta_optimizer": True}}
    return ConfigProto(graph_options=options).SerializeToString()


def main():
    *arguments, requests = pickle.load(sys.stdin.buffer)
    session, responses = Session(*arguments), []
    for signature, array in requests:
        try:
            responses.append(session.run(signature, array))
        except RuntimeError as error:
            responses.append(str(error))
    assert not {"tfedge", "keras", "tensorflow"} & sys.modules.keys()
    pickle.dump(responses, sys.stdout.buffer)


if __name__ == "__main__":
    main()
