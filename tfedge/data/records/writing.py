"""Writes a dataset directory atomically, from independent shards and without TensorFlow."""

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from tfedge.data.index import Note, format_reasons
from tfedge.data.records.discovery import SUMMARY_NAME
from tfedge.data.records.schema import FORMAT_VERSION
from tfedge.errors import DataError
from tfedge.structures import Example
from tfedge.utils.executors import LocalRunner, TaskRunner
from tfedge.utils.files import create_atomic_directory, write_atomically, write_json
from tfedge.utils.paths import AnyPath

MAX_SHARD_IMAGES = 250  # A shard is also the unit of parallel work.
MAX_SHARD_BYTES = 64 * 2**20
CRC_MASK_DELTA = 0xA282EAD8
type Progress = Callable[[Iterable, int], Iterable]  # Wraps the shards' results, given their count.


class Shard(NamedTuple):
    """One record file to write."""

    split: str
    file_name: str
    items: Sequence  # One per example; the shard's writer defines their type.


@dataclass
class DatasetSummary:
    """The number of written images by split and label, and the skipped or repaired files."""

    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    notes: list[Note] = field(default_factory=list)
    skipped: Counter[bool | None] = field(default_factory=Counter)  # As `DatasetIndex.skipped`.

    def count_example(self, split: str, example: Example) -> None:
        label = f"tampered ({example.annotation})" if example.tampered else "untouched"
        self.counts[split][label] += 1


def create_shards(split: str, items: Sequence, byte_count: int = 0) -> list[Shard]:
    """Distribute `items`, whose files total `byte_count`, round-robin over enough shards."""
    required = max(len(items) / MAX_SHARD_IMAGES, byte_count / MAX_SHARD_BYTES)
    count = min(math.ceil(required), len(items))
    names = (f"{split}-{index:05}-of-{count:05}.tfrecord" for index in range(count))
    return [Shard(split, name, items[index::count]) for index, name in enumerate(names)]


@contextmanager
def open_record_writer(path: AnyPath) -> Iterator[Callable[[bytes], object]]:
    """Yield a function that appends a record. `path` appears atomically, so retries are safe."""
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            yield lambda record: file.write(_frame_record(record))
    except OSError as error:
        raise DataError(f"cannot write {path.name}: {error.strerror}") from error


def _frame_record(record: bytes) -> bytes:
    """A TFRecord file stores a record's length and its content, each with a masked CRC."""
    return _append_crc(struct.pack("<Q", len(record))) + _append_crc(record)


def _append_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + CRC_MASK_DELTA) & 0xFFFFFFFF)


def write_dataset(
    output_directory: AnyPath,
    write_shard: Callable[[AnyPath, Shard], DatasetSummary],
    shards: Sequence[Shard],
    summary: DatasetSummary,
    runner: TaskRunner | None,
    progress: Progress | None,
    has_local_inputs: bool,
) -> DatasetSummary:
    """Write all shards and summary.json. `output_directory` is complete only after the last.

    Args:
        output_directory: Must be absent or empty.
        write_shard: Writes a shard into the given directory. It runs in a worker.
        shards: The tasks.
        summary: What was skipped beforehand. It accumulates the shards' summaries and is returned.
        runner: Runs the tasks; by default, on all local cores.
        progress: Displays the progress.
        has_local_inputs: Whether no input is in a bucket, which would require threads.
    """
    # For at most one shard of images, starting processes takes longer than it saves.
    is_large = sum(len(shard.items) for shard in shards) > MAX_SHARD_IMAGES
    use_processes = is_large and has_local_inputs and isinstance(output_directory, Path)
    with create_atomic_directory(output_directory) as directory:
        runner = runner or LocalRunner()
        parts = runner.map(partial(write_shard, directory), shards, use_processes)
        for part in progress(parts, len(shards)) if progress else parts:
            summary.notes += part.notes
            summary.skipped += part.skipped
            for split, counts in part.counts.items():
                summary.counts[split].update(counts)
        if not summary.counts:
            raise DataError(f"no image could be written{format_reasons(summary.notes)}")
        notes = [note._asdict() for note in summary.notes]
        content = {"format_version": FORMAT_VERSION, "counts": summary.counts, "notes": notes}
        write_json(directory / SUMMARY_NAME, content)
    return summary
