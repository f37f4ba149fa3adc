"""Converts an indexed dataset to sharded TFRecords."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tfedge.data.index import DatasetIndex
from tfedge.data.layouts.loading import infer_label, load_entry
from tfedge.data.records import writing
from tfedge.data.records.schema import serialize_example
from tfedge.data.records.writing import DatasetSummary, Progress, Shard
from tfedge.data.splits import SPLITS, split_index
from tfedge.errors import DataError
from tfedge.imaging.encoding import encode_for_upload, transcode_for_graph
from tfedge.utils.executors import TaskRunner
from tfedge.utils.files import validate_output_directory
from tfedge.utils.paths import AnyPath, PathLike, parse_path

MAX_SKIPPED_FRACTION = 0.25
# Images of unknown class are attributed to a class that has no other image only above this
# fraction of the dataset, since many datasets have one class and a few unrelated files.
MAX_UNRELATED_FRACTION = 0.05


def convert_dataset(
    index: DatasetIndex,
    output_directory: PathLike,
    weights: Sequence[float] | str | None = None,
    seed: int = 0,
    runner: TaskRunner | None = None,
    progress: Progress | None = None,
) -> DatasetSummary:
    """Write the entries of `index` as TFRecords.

    `split_index` describes `weights` and `seed`, and `write_dataset` the other arguments.
    """
    validate_output_directory(directory := parse_path(output_directory))
    splits = split_index(index, weights, seed)
    source_ids = {entry.name: number for number, entry in enumerate(index.entries, 1)}
    shards = []
    for split in filter(splits.__contains__, SPLITS):
        # A group of entries with shared source images is named after its first image.
        items = [
            (entry, source_ids[entry.name], index.get_image_name(group[0]))
            for group in splits[split]
            for entry in group
        ]
        random.Random(seed).shuffle(items)
        byte_count = sum(entry.image.stat().st_size for entry, *_ in items if entry.image.exists())
        shards += writing.create_shards(split, items, byte_count)
    write = partial(_write_shard, DatasetIndex(index.root, index.display_root))
    notes = list(map(index.shorten_paths, index.notes))
    summary = DatasetSummary(notes=notes, skipped=index.skipped.copy())
    is_local = all(isinstance(entry.image, Path) for entry in index.entries)
    return writing.write_dataset(directory, write, shards, summary, runner, progress, is_local)


def _write_shard(index: DatasetIndex, directory: AnyPath, shard: Shard) -> DatasetSummary:
    """`index` has only its root paths, so that the entries are not sent to every worker."""
    summary = DatasetSummary()
    with writing.open_record_writer(directory / shard.file_name) as write_record:
        for entry, source_id, source in shard.items:
            example, notes = load_entry(entry)
            summary.notes += map(index.shorten_paths, notes)
            if example is None:
                summary.skipped[infer_label(entry)] += 1
                continue
            if entry.picture:
                file = encode_for_upload(example.to_stored_image())
            else:
                file = transcode_for_graph(entry.image.read_bytes())
            name = index.get_image_name(entry)
            write_record(serialize_example(replace(example, source=source), file, name, source_id))
            summary.count_example(shard.split, example)
    return summary


def validate_class_retention(summary: DatasetSummary) -> None:
    """Raise `DataError` if over `MAX_SKIPPED_FRACTION` of either class was skipped.

    An image whose class is unknown counts against both. One image alone counts only if it is
    known to be its entire class.
    """
    total = sum(counts.total() for counts in summary.counts.values())
    authentic_count = sum(counts["untouched"] for counts in summary.counts.values())
    unknown_count = summary.skipped[None]
    are_unrelated = unknown_count <= MAX_UNRELATED_FRACTION * (total + summary.skipped.total())
    for tampered, written in ((True, total - authentic_count), (False, authentic_count)):
        known_count = summary.skipped[tampered]
        skipped = known_count + unknown_count
        if not (written or known_count) and are_unrelated:
            continue
        if skipped < 2 and (written or not known_count):
            continue
        if skipped > MAX_SKIPPED_FRACTION * (written + skipped):
            name = "tampered" if tampered else "authentic"
            raise DataError(
                f"over {MAX_SKIPPED_FRACTION:.0%} of the {name} images are missing from the "
                f"records (written: {written}; skipped: {known_count}; skipped with an unknown "
                f"class: {unknown_count}). summary.json lists each cause"
            )
