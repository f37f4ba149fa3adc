"""The tf.data pipeline."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfedge
from tests import support
from tests.support import create_box_mask, create_test_image, encode_test_image, write_test_records
from tfedge.data.layouts import read_index
from tfedge.data.pipeline.batches import create_mixed_batches
from tfedge.data.pipeline.targets import collate_examples
from tfedge.data.records.convert import convert_dataset
from tfedge.data.records.parsing import parse_record
from tfedge.data.records.reading import RecordSet
from tfedge.data.records.schema import Record, serialize_example
from tfedge.imaging.masks import compute_mask_boxes
from tfedge.imaging.reading import read_image
from tfedge.imaging.sizing import Sizing
from tfedge.preprocessing.resizing import resize_to_input_size
from tfedge.structures import Example

MASK = create_box_mask((16, 8, 56, 40)) | create_box_mask((90, 60, 110, 80))
# Its pixels are white exactly where it is tampered.
TAMPERED = Example.from_mask(np.repeat(MASK[..., None], 3, 2) * np.uint8(255), MASK)
LABEL_ONLY = Example(create_test_image(), True)
AUTHENTIC = Example.create_authentic(create_test_image())
IMAGE_FILE, MASK_FILE = encode_test_image(create_test_image()), encode_test_image(MASK)


def list_samples(batches):
    return list(batches.unbatch().as_numpy_iterator())


def create_third_party_record(file=IMAGE_FILE, mask=None, has_boxes=True, class_names=None):
    """Serialize `TAMPERED` as the Object Detection API does; `mask` is a file or a float array."""
    message = tf.train.Example.FromString(serialize_example(TAMPERED, file, "a", 1))
    features = message.features.feature
    prefixes = ["tfedge/", "image/segmentation", "image/object/mask"]
    prefixes += [] if has_boxes else ["image/object/bbox"]
    for key in [key for key in features if key.startswith(tuple(prefixes))]:
        del features[key]
    if isinstance(mask, bytes):
        features["image/object/mask"].bytes_list.value.append(mask)
    elif mask is not None:
        features["image/object/mask"].float_list.value.extend(mask.ravel())
    if class_names:
        features["image/object/class/text"].bytes_list.value[:] = class_names
    return message.SerializeToString()


def test_pipeline_pixels_equal_inference_pixels(source_directory, tmp_path):
    index = read_index(source_directory)
    convert_dataset(index, tmp_path / "out", (0, 0, 1))
    images = [tf.constant(read_image(entry.image).pixels[None]) for entry in index.entries]
    for sizing in Sizing(), Sizing(short_side=100):
        expected = {resize_to_input_size(image, sizing).numpy().tobytes() for image in images}
        batches = tfedge.dataset(tmp_path / "out", "test", size=None, **sizing._asdict())
        samples = list_samples(batches)
        assert {image.tobytes() for image, _ in samples} == expected
        for targets in (targets for _, targets in samples if targets["tampered"]):
            expected_boxes = compute_mask_boxes(targets["mask"] > 0)
            np.testing.assert_allclose(targets["boxes"][:1], expected_boxes, atol=1)


def test_graph_parser_equals_reference_parser(tmp_path):
    examples = TAMPERED, replace(TAMPERED, mask=None), LABEL_ONLY, AUTHENTIC
    parsable = [serialize_example(example, IMAGE_FILE, "a", 1) for example in examples]
    parsable.append(create_third_party_record(mask=MASK_FILE))
    cmyk_file = encode_test_image(Image.fromarray(create_test_image()).convert("CMYK"), "JPEG")
    transparent_file = encode_test_image(MASK * np.uint16(40000), transparency=0)
    red_on_white = np.where(MASK[..., None], (255, 0, 0), 255).astype(np.uint8)
    unparsable = [
        serialize_example(TAMPERED, cmyk_file, "a", 1),
        serialize_example(TAMPERED, transparent_file, "a", 1),
        create_third_party_record(encode_test_image(create_test_image(), "BMP"), MASK_FILE),
        create_third_party_record(mask=encode_test_image(red_on_white)),
        create_third_party_record(mask=MASK_FILE, has_boxes=False),
    ]
    files = [write_test_records(tmp_path / "parsable.tfrecord", parsable)]
    for index, record in enumerate(unparsable):
        files.append(write_test_records(tmp_path / f"{index}.tfrecord", [record]))
    interleaved = [parsable[0], *unparsable, *parsable[1:]]
    for record, actual in zip(interleaved, tfedge.dataset(files, None, size=None), strict=True):
        expected = collate_examples([Record(record).decode_example()])
        tf.nest.map_structure(np.testing.assert_array_equal, actual, expected)
    [(_, scanned_file)] = RecordSet.open(files[0]).scans
    assert scanned_file == files[0]
    with pytest.raises(tfedge.DataError, match="require conversion"):
        tfedge.dataset(tf.data.TFRecordDataset(files[1]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="CMYK JPEG"):
        parse_record(unparsable[0], is_scanned=False)


def test_third_party_records_follow_the_rules_of_annotation_files(tmp_path):
    validation_records = [
        create_third_party_record(class_names=(b"forged", b"Authentic")),
        create_third_party_record(class_names=(b"authentic",) * 2),
        create_third_party_record(mask=MASK.astype(float)),
        create_third_party_record(encode_test_image(create_test_image(), "JPEG", orientation=3)),
    ]
    for name, records in ("train", [create_third_party_record()]), ("valid", validation_records):
        (tmp_path / name).mkdir()
        write_test_records(tmp_path / name / "a.tfrecord", records)
    samples = list_samples(tfedge.dataset(tmp_path, "validation", size=None))
    one_box, authentic, masked, rotated = (targets for _, targets in samples)
    assert one_box["boxes"][:2].tolist() == [[16, 8, 56, 40], [0] * 4]
    assert not authentic["tampered"]
    np.testing.assert_array_equal(masked["mask"], MASK)
    assert rotated["boxes"][0].tolist() == [72, 56, 112, 88]
    assert len(RecordSet.open(tmp_path, "train").metadata) == 1


def test_lists_streams_and_gzip_give_the_same_images(records, tmp_path):
    serialized = RecordSet.open(records, "validation").read_serialized()
    gzip_file = write_test_records(tmp_path / "val", serialized.as_numpy_iterator(), "GZIP")
    expected = [example.pixels for example in RecordSet.open(records, "validation").read_examples()]
    for source in ([gzip_file], tf.data.TFRecordDataset(gzip_file, "GZIP").repeat()):
        samples = list_samples(tfedge.dataset(source, "validation", 9, 64).take(2))
        np.testing.assert_array_equal([image for image, _ in samples], expected)


@pytest.fixture(scope="module", name="training_batches")
def create_training_batches(records):
    return tfedge.dataset(records, batch_size=8, size=64, degrade=True)


def test_graph_has_no_python_op_and_runs_on_the_tf_data_service(training_batches):
    graph = tf.compat.v1.GraphDef.FromString(training_batches._as_serialized_graph().numpy())
    op_types = {node.op for function in graph.library.function for node in function.node_def}
    assert "DecodeJpeg" in op_types and not [op for op in op_types if "PyFunc" in op]

    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    address = dispatcher.target.split("://")[1]
    workers = [service.WorkerServer(service.WorkerConfig(address)) for _ in range(2)]
    distributed = training_batches.apply(service.distribute("distributed_epoch", dispatcher.target))
    assert sum(len(images) for images, _ in distributed) == 42
    for server in (*workers, dispatcher):
        server.stop()


def test_only_training_batches_differ_between_epochs(training_batches, records):
    def read_two_epochs(batches):
        return [np.concatenate([images for images, _ in batches]) for _ in range(2)]

    first, second = read_two_epochs(training_batches)
    assert first.shape == (42, 64, 64, 3) and not np.array_equal(first, second)
    assert len(training_batches) == 6
    validation_batches = tfedge.dataset(records, "validation", size=64, degrade=True)
    np.testing.assert_array_equal(*read_two_epochs(validation_batches))


def test_degradation_changes_most_images_slightly(tmp_path):
    pixels = create_test_image(64, 64)
    file = write_test_records(tmp_path / "a.tfrecord", [Example.create_authentic(pixels)] * 100)
    samples = list_samples(tfedge.dataset(file, None, size=64, degrade=True))
    changes = np.array([abs(image - pixels.astype(int)).mean() for image, _ in samples])
    assert 0.45 < (changes > 0).mean() < 0.8 and changes.max() < 8


def test_sources_are_sampled_by_weight(image_directory, tmp_path):
    def create_example(pool, seed, side_length):
        return support.create_noise_patch_example(seed % 1000, side_length)

    file = write_test_records(tmp_path / "a.tfrecord", [LABEL_ONLY])
    sources = [RecordSet.open(file), tfedge.PhotoPool.from_folder(image_directory)]
    dataset = create_mixed_batches(sources, (3, 1), 50, sizes=(64, 80), recipe=create_example)
    batches = list(dataset.take(4))
    assert [images.shape[1] for images, _ in batches] == [64, 80, 64, 80]
    assert 0.15 < np.mean([targets["has_mask"] for _, targets in batches]) < 0.35


@pytest.mark.parametrize("size", [64, 112, 160])
def test_labels_stay_aligned_through_flips_crops_and_padding(tmp_path, size):
    examples = [TAMPERED, replace(TAMPERED, mask=None)] * 30
    file = write_test_records(tmp_path / "a.tfrecord", examples)
    samples = list_samples(tfedge.dataset(file, size=size))
    for image, targets in samples:
        mask, boxes = image[..., 0] > 0, [box for box in targets["boxes"].tolist() if any(box)]
        expected = [box for box in compute_mask_boxes(mask) if min(box[2:] - box[:2]) > 1]
        assert image.shape == (size, size, 3) and targets["tampered"] == mask.any()
        assert all(box.tolist() in boxes for box in expected) and len(boxes) <= 2
        if targets["has_mask"]:
            np.testing.assert_array_equal(mask, targets["mask"])
    assert len({image.tobytes() for image, _ in samples}) >= (2 if size == 160 else 15)


def test_label_only_and_authentic_images_are_downscaled_equally(tmp_path):
    file = write_test_records(tmp_path / "a.tfrecord", [LABEL_ONLY, AUTHENTIC])
    (tampered, _), (authentic, _) = list_samples(tfedge.dataset(file, None, size=64))
    np.testing.assert_array_equal(tampered, authentic)
    expected = create_test_image().reshape(48, 2, 64, 2, 3).mean((1, 3))
    np.testing.assert_allclose(tampered[:48], expected, atol=1)


def test_no_box_is_truncated_to_background(tmp_path):
    boxes = [(x, y, x + 8, y + 8) for x in range(0, 128, 16) for y in (9, 50)]
    example = Example.from_mask(create_test_image(), np.any(list(map(create_box_mask, boxes)), 0))
    [batch] = tfedge.dataset(
        write_test_records(tmp_path / "a.tfrecord", [example]), None, size=None
    )
    for _, targets in (batch, collate_examples([example])):
        np.testing.assert_array_equal(targets["boxes"][0], example.boxes)
    assert len(example.boxes) == 16 and collate_examples([example], 8)[1]["has_boxes"] == 0
