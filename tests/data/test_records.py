"""The record format, conversion, and the detection of corrupt shards."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import tfedge
from tests.support import (
    create_box_mask,
    create_test_image,
    encode_test_image,
    save_test_image,
    write_test_records,
)
from tfedge.data.layouts import read_index
from tfedge.data.records.convert import convert_dataset
from tfedge.data.records.reading import RecordSet
from tfedge.data.records.schema import Record, serialize_example
from tfedge.errors import DataError
from tfedge.imaging.reading import read_image
from tfedge.structures import Example

MASK = create_box_mask((16, 8, 56, 40)) | create_box_mask((90, 60, 110, 80))
TAMPERED = Example.from_mask(create_test_image(), MASK, "splice")
FILE = encode_test_image(create_test_image())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    "example",
    [
        TAMPERED,
        replace(TAMPERED, mask=None),
        replace(TAMPERED, mask=None, boxes=None),
        Example.create_authentic(create_test_image()),
    ],
    ids=["mask", "boxes", "label", "authentic"],
)
def test_example_round_trips_through_a_record(example):
    actual = Record(serialize_example(example, FILE, "a", 1)).decode_example()
    added_fields = {"name": "a", "stored_image": actual.stored_image, "source": "unknown"}
    np.testing.assert_equal(vars(actual), vars(example) | added_fields)
    assert actual.stored_image.encoded_file == FILE


def test_records_are_compatible_with_the_object_detection_api():
    def decode_message():
        return Record(message.SerializeToString()).decode_example()

    message = tf.train.Example.FromString(serialize_example(TAMPERED, FILE, "a.png", 7))
    features = message.features.feature
    assert features["image/object/bbox/xmin"].float_list.value == [16 / 128, 90 / 128]
    assert features["image/object/class/label"].int64_list.value == [1, 1]
    instance = tf.io.decode_png(features["image/object/mask"].bytes_list.value[1])[..., 0]
    np.testing.assert_array_equal(instance, create_box_mask((90, 60, 110, 80)))

    for key in [key for key in features if key.startswith(("tfedge/", "image/segmentation"))]:
        del features[key]
    np.testing.assert_array_equal(decode_message().mask, MASK)
    del features["image/object/mask"]
    assert decode_message().annotation == "boxes"
    features["image/object/bbox/xmax"].float_list.value[0] = 56
    with pytest.raises(DataError, match=r"a\.png: its box coordinates must be normalized"):
        decode_message()
    for key in [key for key in features if key.startswith("image/object")]:
        del features[key]
    features["image/class/label"].int64_list.value.append(1)
    with pytest.raises(DataError, match="classification record"):
        decode_message()
    features["tfedge/format_version"].int64_list.value.append(2)
    with pytest.raises(DataError, match="newer tfedge"):
        decode_message()


def test_convert_preserves_files_groups_sources_and_reports_skips(
    cli, source_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (source_directory / "3/broken.jpg").write_bytes(b"junk")
    save_test_image(source_directory / "3/broken_mask.png", MASK)
    status, output, _ = cli("convert", "in", tmp_path / "out")
    assert status == 0 and "broken.jpg: not an image" in output and "Wrote 20 images" in output
    [note] = json.loads((tmp_path / "out/summary.json").read_text())["notes"]
    assert note["path"] == "in/3/broken.jpg"
    splits_by_source = {}
    for split in ("train", "validation", "test"):
        serialized = RecordSet.open(tmp_path / "out", split).read_serialized()
        for record in map(Record, serialized.as_numpy_iterator()):
            path = source_directory / record.get_bytes("image/filename").decode()
            assert path.suffix == ".tif" or record.file == path.read_bytes()
            np.testing.assert_array_equal(read_image(record.file).pixels, read_image(path).pixels)
            assert splits_by_source.setdefault(path.parent, split) == split
    assert Counter(splits_by_source.values()) == {"train": 8, "validation": 1, "test": 1}
    contents = read_files(tmp_path / "out")
    assert cli("convert", source_directory, tmp_path / "out")[0] == 1
    assert read_files(tmp_path / "out") == contents


@pytest.mark.parametrize("command", ["convert", "synth"])
def test_output_is_independent_of_the_runner(cli, source_directory, tmp_path, monkeypatch, command):
    def write_dataset(name, *options):
        sizes = ["--count", 8, "--size", 64] if command == "synth" else []
        assert cli(command, source_directory, tmp_path / name, *sizes, *options)[0] == 0
        return read_files(tmp_path / name)

    # Only a dataset of more than one full shard starts worker processes.
    monkeypatch.setattr("tfedge.data.records.writing.MAX_SHARD_IMAGES", 6)
    expected = write_dataset("serial", "--workers", 1)
    assert write_dataset("processes", "--workers", 2) == expected
    assert write_dataset("beam", "--beam") == expected
    assert write_dataset("reseeded", "--workers", 1, "--seed", 1) != expected


def test_interrupted_conversion_leaves_no_files(source_directory, tmp_path):
    def interrupt_progress(summaries, _):
        yield next(summaries)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert_dataset(read_index(source_directory), tmp_path / "out", progress=interrupt_progress)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_synthetic_images_keep_their_splits_when_converted(cli, image_directory, tmp_path):
    arguments = ["--count", 20, "--size", 64, "--images", "--recipe", "paper"]
    assert cli("synth", image_directory, tmp_path / "images", *arguments)[0] == 0
    summary = convert_dataset(read_index(tmp_path / "images"), tmp_path / "out")
    totals = {split: counts.total() for split, counts in summary.counts.items()}
    assert totals == {"train": 17, "validation": 3}


def test_corrupt_and_missing_shards_raise_with_their_names(records, tmp_path):
    shard = next(records.glob("train*")).read_bytes()
    (tmp_path / "train-00000-of-00002.tfrecord").write_bytes(shard)
    with pytest.raises(DataError, match="only 1 of the 2 files"):
        tfedge.dataset(tmp_path)
    corrupted = shard[:5000] + bytes([shard[5000] ^ 1]) + shard[5001:]
    cases = {"truncated": shard[:-99], "corrupted": corrupted, "no records": b""}
    for reason, content in cases.items():
        (tmp_path / "train-00001-of-00002.tfrecord").write_bytes(content)
        for read in (tfedge.dataset, lambda path: list(RecordSet.open(path).read_examples())):
            with pytest.raises(DataError, match=f"00001-of-00002.*{reason}"):
                read(tmp_path)


def test_summary_distinguishes_truncated_from_empty_shards(records, tmp_path):
    directory = shutil.copytree(records, tmp_path / "records")
    shard = next(directory.glob("train*"))
    (directory / "train-extra.tfrecord").touch()
    assert len(RecordSet.open(directory, "train").metadata) == 42
    (directory / "train-extra.tfrecord").unlink()
    write_test_records(
        shard, list(RecordSet.open(shard).read_serialized().take(40).as_numpy_iterator())
    )
    with pytest.raises(DataError, match="40 records, but 42 were written"):
        tfedge.dataset(directory)
