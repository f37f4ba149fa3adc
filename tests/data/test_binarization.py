"""Mask files, the record parser and `fit` binarize a mask identically."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfedge
from tests.support import create_test_image, encode_test_image, write_test_records
from tfedge.data.layouts.masks import read_mask
from tfedge.data.records.parsing import decode_mask
from tfedge.data.records.sample import IGNORED
from tfedge.models.targets import complete_targets

GRADIENT = list(range(0, 256, 17))
# The values of a mask's vertical stripes, those that are tampered, and those that are ignored.
CASES = [
    ([0], [], []),
    ([255], [255], []),
    ([0, 1], [1], []),
    ([0, 255], [255], []),
    ([0, 1, 2], [1, 2], []),
    ([0, 1, 255], [1], [255]),
    ([1, 255], [1], [255]),
    ([0, 1, 2, 255], [1, 2], [255]),
    ([0, 2, 255], [2], [255]),
    ([0, 15, 255], [15], [255]),
    ([*range(12), 255], list(range(1, 12)), [255]),
    ([16, 255], [255], []),
    ([0, 64, 128, 255], [64, 128, 255], []),
    (GRADIENT, GRADIENT[8:], []),
]


def create_mask(values):
    return np.tile(np.repeat(np.resize(np.uint8(values), 16), 4), (64, 1))


def assert_planes_equal(actual, mask, tampered_values, ignored_values):
    tampered, ignored = actual
    np.testing.assert_array_equal(tampered, np.isin(mask, tampered_values))
    np.testing.assert_array_equal(
        False if ignored is None else ignored, np.isin(mask, ignored_values)
    )


@pytest.mark.parametrize(("values", "tampered_values", "ignored_values"), CASES, ids=str)
def test_files_and_record_parser_agree(values, tampered_values, ignored_values):
    mask = create_mask(values)
    modes = [Image.fromarray(mask).convert(mode) for mode in ("L", "RGB", "RGBA")]
    files = [
        *map(encode_test_image, modes),
        encode_test_image(np.uint16(mask)),
        encode_test_image(np.float32(mask), "TIFF"),
    ]
    for file in files:
        assert_planes_equal(read_mask(file), mask, tampered_values, ignored_values)
    parsed = decode_mask(files[0]).numpy()
    assert_planes_equal((parsed == 1, parsed == IGNORED), mask, tampered_values, ignored_values)


def test_fit_agrees_under_xla():
    masks = np.stack([create_mask(values) for values, _, _ in CASES])
    labels = {"mask": masks, "boxes": np.zeros((len(masks), 1, 4))}
    targets = tf.function(complete_targets, jit_compile=True)(np.zeros((*masks.shape, 3)), labels)
    for index, (_, *expected) in enumerate(CASES):
        planes = targets["mask"][index], targets["ignored"][index]
        assert_planes_equal(planes, masks[index], *expected)


def test_antialiased_edge_is_not_a_class():
    mask = create_mask([0, 255])
    mask[:, 3] = 13
    assert_planes_equal(read_mask(encode_test_image(mask)), mask, [255], [])


@pytest.mark.parametrize("is_float", [False, True], ids=["png", "float"])
def test_third_party_records_keep_classes_and_ignored_pixels(tmp_path, is_float):
    mask, record = create_mask([0, 1, 2, 255]), tf.train.Example()
    features = record.features.feature
    features["image/encoded"].bytes_list.value.append(encode_test_image(create_test_image(64, 64)))
    if is_float:
        features["image/object/mask"].float_list.value.extend(mask.ravel().astype(float))
    else:
        features["image/object/mask"].bytes_list.value.append(encode_test_image(mask))
    for name, value in {"xmin": 0, "ymin": 0, "xmax": 1, "ymax": 1}.items():
        features[f"image/object/bbox/{name}"].float_list.value.append(value)
    file = write_test_records(tmp_path / "a.tfrecord", [record.SerializeToString()])
    for source in [file] if is_float else [file, tf.data.TFRecordDataset(str(file))]:
        [(_, targets)] = tfedge.dataset(source, None, size=None)
        assert_planes_equal((targets["mask"][0], targets["ignored"][0]), mask, [1, 2], [255])
