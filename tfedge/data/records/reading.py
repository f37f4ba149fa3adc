"""Reads the TFRecord files of a split."""

import json
import os
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property

import tensorflow as tf

from tfedge.data.records import discovery
from tfedge.data.records.parsing import BUCKET_COUNT, compute_buckets
from tfedge.data.records.scanning import RecordMetadata, detect_compression, scan_file
from tfedge.data.records.schema import Record
from tfedge.data.splits import find_split_in_name, split_holdout
from tfedge.errors import DataError
from tfedge.structures import Example
from tfedge.utils.paths import AnyPath, BucketPath, PathLike, parse_path

MAX_PARALLEL_FILES = 8


class RecordSet:
    """The records in `files`.

    Attributes:
        buckets: The hash buckets, from `compute_buckets`, of the records that are included.
        excluded_digests: The digests of the images that `read_examples` omits.
    """

    def __init__(self, files: list[AnyPath]) -> None:
        self.files = files
        self.buckets = list(range(BUCKET_COUNT))
        self.excluded_digests: set[bytes] = set()
        if not all(file.stat().st_size for file in files):
            _ = self.scans  # Only the record count tells a lost shard from one with no images.

    @classmethod
    def open(cls, source: PathLike | Sequence[PathLike], *splits: str) -> RecordSet:
        """Open the first of `splits` that `source` has, or all its records if `splits` is empty.

        `source` is a directory, a file, a glob pattern, or a list of these.
        """
        sources = [source] if isinstance(source, str | os.PathLike | BucketPath) else source
        if not splits:
            return cls(discovery.collect_record_files(*map(parse_path, sources)))
        available = discovery.find_record_splits(*map(parse_path, sources))
        for split in splits:
            if split in available:
                return cls(available[split])
        raise DataError(f"{source} has no {splits[0]} split, only {', '.join(available)}")

    @classmethod
    def open_with_validation(cls, source: PathLike) -> tuple[RecordSet, RecordSet]:
        """Open the train and validation splits. Without the latter, hold out one hash bucket."""
        training, held_out = cls.open(source, "train"), cls.open(source, "validation", "train")
        if held_out.files == training.files:
            buckets = {record.bucket for record in training.metadata}
            if len(buckets) < 2:
                raise DataError(f"{source} has too few source images for a hold-out split")
            held_out = copy(training)
            training.buckets, held_out.buckets = split_holdout(
                buckets, lambda bucket: bucket / BUCKET_COUNT, 1 / BUCKET_COUNT
            )
        return training, held_out

    @cached_property
    def scans(self) -> list[tuple[list[RecordMetadata], AnyPath]]:
        """`scan_file` of every file, so that a corrupt one stops a run before it starts."""
        scans, expected = list(map(scan_file, self.files)), _read_expected_count(self.files)
        counts = [len(metadata) for metadata, _ in scans]
        if 0 in counts and (sum(counts) != expected or not expected):
            raise DataError(f"{self.files[counts.index(0)]} has no records; it was truncated")
        if sum(counts) < expected:
            actual = f"the split of {self.files[0]} has {sum(counts)} records"
            raise DataError(f"{actual}, but {expected} were written; a shard was truncated")
        return scans

    @property
    def metadata(self) -> list[RecordMetadata]:
        """The metadata of the included records."""
        return [item for items, _ in self.scans for item in items if item.bucket in self.buckets]

    def read_serialized(self, seed: int | None = None, converted: bool = False) -> tf.data.Dataset:
        """Return the serialized records, interleaved from the files.

        Args:
            seed: Shuffles the files in every epoch, unless it is None.
            converted: Whether to scan the files and read the copies that `parse_record` needs.
        """
        paths = [path for _, path in self.scans] if converted else self.files
        names = [str(path.absolute()) for path in paths]
        files = tf.data.Dataset.from_tensor_slices((names, list(map(detect_compression, paths))))
        if seed is not None:
            files = files.shuffle(len(paths), seed)
        cycle_length = min(MAX_PARALLEL_FILES, len(paths))
        records = files.interleave(tf.data.TFRecordDataset, cycle_length, 1, tf.data.AUTOTUNE)
        if len(self.buckets) == BUCKET_COUNT:
            return records
        buckets = tf.constant(self.buckets, tf.int64)
        return records.filter(lambda record: tf.reduce_any(compute_buckets(record) == buckets))

    def read_examples(self) -> Iterator[Example]:
        """Yield the decoded examples, at full size and in a fixed order."""
        try:
            for record in map(Record, self.read_serialized().as_numpy_iterator()):
                if not (self.excluded_digests and record.compute_digest() in self.excluded_digests):
                    yield record.decode_example()
        except tf.errors.OpError, DataError:
            _ = self.scans  # Raises the error again, with the file's name.
            raise


def _read_expected_count(files: list[AnyPath]) -> int:
    """Return the count in summary.json if `files` are complete splits of a directory, or 0."""
    directory, splits = files[0].parent, {find_split_in_name(file.name) for file in files}
    siblings = discovery.find_record_files(directory)
    if {file for file in siblings if find_split_in_name(file.name) in splits} != set(files):
        return 0
    try:
        counts = json.loads((directory / discovery.SUMMARY_NAME).read_bytes())["counts"]
        return sum(sum(counts.get(split, {}).values()) for split in splits)
    except OSError, ValueError, LookupError, TypeError, AttributeError:
        return 0  # Another tool wrote the records.
