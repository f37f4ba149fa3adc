"""Split names, partitions of a dataset, and the hold-out split."""

import shutil
from collections import Counter
from itertools import chain

import pytest

import tfedge
from tests.support import create_test_image, save_test_image
from tfedge.data.layouts import read_index
from tfedge.data.records.convert import convert_dataset
from tfedge.data.records.generate import generate_dataset
from tfedge.data.records.reading import RecordSet
from tfedge.data.splits import find_split_in_name, hash_key, split_holdout, split_index
from tfedge.errors import DataError
from tfedge.imaging.sizing import Sizing
from tfedge.training.sources import DataSources


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("coco_testdev.record-00000-of-00001", "test"),
        ("holdout.tfrecord", "test"),
        ("my_held-out.tfrecord", "test"),
        ("TestSet.record", "test"),
        ("test-dev2017.record", "test"),
        ("coco_minival.record", "validation"),
        ("val2017.tfrecord", "validation"),
        ("pets_train_val.record", "train"),
        ("latest_medieval_contest.tfrecord", ""),
    ],
)
def test_file_name_determines_split(name, split):
    assert find_split_in_name(name) == split


def test_no_record_file_is_in_two_splits(records, tmp_path, caplog):
    def list_training_files(source):
        return [file.name for file in RecordSet.open(source, "train").files]

    for source in (records, f"{records}/*", sorted(records.glob("*.tfrecord"))):
        counts = [len(RecordSet.open(source, split).metadata) for split in ("train", "validation")]
        assert counts == [42, 18]
    shutil.copy(next(records.glob("train*")), tmp_path / "data.tfrecord")
    shutil.copy(next(records.glob("val*")), tmp_path / "holdout.tfrecord")
    assert list_training_files(f"{tmp_path}/*") == ["data.tfrecord"]
    with pytest.raises(DataError, match="no validation split"):
        tfedge.dataset(f"{tmp_path}/data*", "validation")
    shutil.copy(tmp_path / "data.tfrecord", tmp_path / "train.tfrecord")
    assert list_training_files(tmp_path) == ["train.tfrecord"]
    assert "name no split: data.tfrecord" in caplog.text


def test_holdout_membership_equals_that_of_release_0_5():
    names = [f"{index}.jpg" for index in range(60)]
    training, held_out = split_holdout(names, hash_key, 0.12)
    assert held_out == ["26.jpg", "36.jpg", "34.jpg", "38.jpg"] and sorted(
        training + held_out
    ) == sorted(names)


def test_holdout_leaves_an_item_on_each_side():
    for fraction, expected in (0, ([0.5, 0.9], [0.3])), (1, ([0.9], [0.3, 0.5])):
        assert split_holdout([0.9, 0.3, 0.5], float, fraction) == expected
    with pytest.raises(DataError, match="at least 2"):
        split_holdout([0.3], float, 0.5)


def test_source_images_are_held_out_without_a_validation_split(records):
    training, held_out = (
        [example.source for example in split.read_examples()]
        for split in RecordSet.open_with_validation(next(records.glob("train*")))
    )
    assert len(training) + len(held_out) == 42 and len(training) > len(held_out) > 0
    assert set(training).isdisjoint(held_out)


def test_validation_excludes_the_test_split_and_training_images(records, tmp_path):
    def open_sources():
        return DataSources(tfedge.TrainConfig("", (str(records),), validation=str(tmp_path)))

    shutil.copy(next(records.glob("val*")), tmp_path / "test.tfrecord")
    with pytest.raises(DataError, match="no validation split, only test"):
        open_sources()
    shutil.copy(next(records.glob("train*")), tmp_path / "val-a.tfrecord")
    with pytest.raises(tfedge.TrainingError, match="among the training records"):
        open_sources()
    shutil.copy(tmp_path / "test.tfrecord", tmp_path / "val-b.tfrecord")
    assert len(open_sources().read_validation_examples(Sizing())) == 18


def test_synth_and_on_the_fly_training_hold_out_the_same_images(image_directory, tmp_path):
    pool = tfedge.PhotoPool.from_folder(image_directory)
    generate_dataset(pool, tmp_path / "out", 24, 64, validation_fraction=0.5)
    split_pools = DataSources(tfedge.TrainConfig("", photos=str(image_directory))).pools
    for split, split_pool in zip(("train", "validation"), split_pools, strict=True):
        examples = RecordSet.open(tmp_path / "out", split).read_examples()
        expected = {image.path.name for image in split_pool.photos}
        assert {example.source for example in examples} <= expected


def test_identical_files_share_a_split(tmp_path):
    for index in range(30):
        save_test_image(tmp_path / f"in/tampered/{index}.png", create_test_image(8, 8, index % 10))
    for groups in split_index(read_index(tmp_path / "in"), (1, 1, 1), 0).values():
        seed_counts = Counter(int(entry.image.stem) % 10 for entry in chain(*groups))
        assert set(seed_counts.values()) == {3}
    save_test_image(tmp_path / "in/holdout/tampered/other name.png", create_test_image(8, 8, 0))
    summary = convert_dataset(read_index(tmp_path / "in"), tmp_path / "out")
    totals = {split: counts.total() for split, counts in summary.counts.items()}
    assert totals == {"train": 27, "test": 1}
    assert ["in the test split" in note.reason for note in summary.notes] == [True] * 3
