"""Records written without TensorFlow equal TensorFlow's own, byte for byte."""

import tensorflow as tf

from tfedge.data.records.schema import ExampleMessage
from tfedge.data.records.writing import open_record_writer


def serialize_message(message_class):
    message = message_class()
    features = message.features.feature
    features["bytes"].bytes_list.value.extend([b"", b"\xff" * 300])
    features["floats"].float_list.value.extend([0.25, -1])
    features["integers"].int64_list.value.extend([-1, 2**40])
    features["empty"].float_list.value.extend([])
    return message.SerializeToString(deterministic=True)


def test_record_bytes_equal_tensorflows(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "expected")) as writer:
        writer.write(serialize_message(tf.train.Example))
    with open_record_writer(tmp_path / "actual") as write_record:
        write_record(serialize_message(ExampleMessage))
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
