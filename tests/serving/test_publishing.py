"""What a server finds in a bucket at every moment of an export."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfedge
from tests.fake_bucket import FakeBucket
from tests.serving import c_loader
from tfedge.serving.protocol import find_latest_version, list_versions
from tfedge.serving.publishing import stage_version
from tfedge.utils.files import find_files
from tfedge.utils.paths import parse_path


def write_saved_model(directory):
    module = tf.Module()
    module.weight = tf.Variable([2.0, 3.0])
    specs = [tf.TensorSpec((2,), tf.uint8)]
    function = tf.function(lambda x: {"y": tf.cast(x, tf.float32) * module.weight}, specs)
    tf.saved_model.save(module, str(directory), {"pixels": function})


def run_in_c_loader(version, directory):
    for path in find_files(version):
        copy = Path(directory, str(path).removeprefix(f"{version}/"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())
    session = c_loader.Session(directory, c_loader.read_tensor_names(directory))
    return session.run("pixels", np.uint8([1, 10]))["y"].tolist()


@pytest.fixture(name="bucket")
def install_bucket():
    with FakeBucket().install() as bucket:
        yield bucket


def test_version_is_absent_or_loadable_after_every_upload(bucket, tmp_path):
    base_directory, states, put_object = parse_path("s3://bucket/models"), [], bucket._put_object
    directories = (tmp_path / str(index) for index in itertools.count())

    def record_state():
        """Return what a server and `tfedge.load` would find if the process were killed now."""
        outputs = [
            run_in_c_loader(base_directory / str(version), next(directories))
            for version in list_versions(base_directory)
        ]
        try:
            states.append((outputs, find_latest_version(base_directory).name))
        except tfedge.ModelError:
            states.append((outputs, None))

    bucket._put_object = lambda *arguments: (record_state(), put_object(*arguments))
    with stage_version(base_directory) as (directory, destination):
        write_saved_model(directory)
    record_state()
    incomplete_states = [([[2, 30]], None)] * (len(find_files(destination)) - 1)
    assert states == [([], None), *incomplete_states, ([[2, 30]], "1")]
    assert [path.name for path in base_directory.iterdir()] == ["1"]
    last_copy = tmp_path / str(len(states) - 2)
    assert tf.saved_model.load(str(last_copy)).weight.numpy().tolist() == [2, 3]


def test_concurrent_export_is_not_overwritten(bucket):
    base_directory = parse_path("s3://bucket/models")
    with (
        pytest.raises(tfedge.DataError, match="already exists"),
        stage_version(base_directory) as (directory, destination),
    ):
        write_saved_model(directory)
        (destination / "saved_model.pb").write_bytes(b"the other export")
    assert [path.read_bytes() for path in find_files(base_directory)] == [b"the other export"]
