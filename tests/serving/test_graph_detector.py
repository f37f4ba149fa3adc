"""Detection inside tf.data and Beam, and on the elements of a dataset."""

import pickle

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf
from apache_beam.testing.util import assert_that, equal_to

import tfedge
from tests.support import assert_same_result, create_noise_patch_example, save_test_image
from tfedge.serving.protocol import ImageStatus, parse_outputs

PIXELS = np.stack([create_noise_patch_example(seed).pixels for seed in range(2)])


@pytest.fixture(scope="module", name="graph_detector")
def create_graph_detector(tiny_model_path):
    return tfedge.GraphDetector(tiny_model_path)


@pytest.fixture(name="paths")
def save_images(tmp_path):
    """An authentic image, a tampered one, a truncated file and a missing one."""
    paths = [save_test_image(tmp_path / f"é{index}.png", PIXELS[index]) for index in range(2)]
    (tmp_path / "truncated.png").write_bytes(paths[0].read_bytes()[:-900])
    return list(map(str, [*paths, tmp_path / "truncated.png", tmp_path / "missing.png"]))


def assert_matches_detect(rows, detector):
    for row, pixels in zip(rows, PIXELS, strict=True):
        assert parse_outputs(row).score == pytest.approx(detector.detect(pixels).score, abs=1e-3)
    assert [row["tampered"] for row in rows] == [False, True]


def test_paths_are_mapped_and_invalid_files_have_a_status(graph_detector, detector, paths):
    dataset = tf.data.Dataset.from_tensor_slices(paths)
    rows = list(dataset.map(graph_detector.detect_paths, 2).as_numpy_iterator())
    assert_matches_detect(rows[:2], detector)
    assert [row["status"] for row in rows[2:]] == [ImageStatus.DAMAGED, ImageStatus.UNREADABLE]


def test_batches_of_files_and_pixels_are_mapped(graph_detector, detector, paths):
    files = tf.data.Dataset.from_tensor_slices(paths[:2]).map(tf.io.read_file)
    for dataset in files, tf.data.Dataset.from_tensor_slices(PIXELS):
        rows = dataset.batch(2).map(graph_detector).unbatch().as_numpy_iterator()
        assert_matches_detect(list(rows), detector)


def test_beam_maps_an_unpickled_detector(graph_detector, paths):
    graph_detector.detect_paths(paths[0])
    assert len(pickle.dumps(graph_detector)) < 1000
    with beam.Pipeline("FnApiRunner") as pipeline:
        outputs = pipeline | beam.Create(paths) | beam.Map(graph_detector.detect_paths)
        labels = outputs | beam.Map(lambda row: (int(row["status"]), bool(row["tampered"])))
        assert_that(labels, equal_to([(0, False), (0, True), (4, False), (5, False)]))


def test_invalid_tensor_is_rejected(graph_detector):
    with pytest.raises(tfedge.ImageError, match=r"must be uint8 .* received float32"):
        graph_detector(np.float32(PIXELS))


@pytest.mark.parametrize("method", ["detect", "detect_many"])
def test_eager_method_in_a_graph_names_the_alternative(detector, method):
    with pytest.raises(tfedge.TfedgeError, match=r"use `tfedge\.GraphDetector`"):
        tf.data.Dataset.from_tensors(PIXELS[0]).map(getattr(detector, method))


def test_detect_many_reads_datasets_of_paths_and_of_files(detector, paths):
    dataset = tf.data.Dataset.from_tensor_slices(paths)
    *results, truncated, missing = detector.detect_many(dataset)
    results += detector.detect_many(dataset.take(2).map(tf.io.read_file))
    for actual, pixels in zip(results, [*PIXELS, *PIXELS], strict=True):
        assert_same_result(actual, detector.detect(pixels))
    assert "truncated" in str(truncated) and "No such file" in str(missing)
    with pytest.raises(tfedge.ImageError, match="not an image"):
        detector.detect(paths[0].encode())  # An upload's bytes must never select a file.
