"""The options, inputs and output that several commands share."""

import argparse
import math
import random
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from tqdm import tqdm

from tfedge.errors import DataError
from tfedge.utils.groups import GroupRule, parse_group_rule
from tfedge.utils.paths import AnyPath, parse_path
from tfedge.utils.text import escape_unprintable

if TYPE_CHECKING:
    from tfedge.data.index import DatasetIndex
    from tfedge.data.records.writing import DatasetSummary
    from tfedge.structures import Example
    from tfedge.utils.executors import TaskRunner

ALL_SPLITS = "all"
PROGRESS_DELAY = 1.5  # Seconds. A shorter task shows no progress bar.


def create_positive_type(number_type: type, maximum: float = math.inf) -> Callable[[str], float]:
    """Create an argparse type that accepts a `number_type` in (0, `maximum`]."""

    def parse_number(text: str) -> float:
        if not 0 < number_type(text) <= maximum:
            raise argparse.ArgumentTypeError(f"must be in (0, {maximum:g}]; received {text}")
        return number_type(text)

    parse_number.__name__ = number_type.__name__  # argparse prints it for a malformed value.
    return parse_number


def add_beam_option(parser: argparse.ArgumentParser) -> None:
    text = "run on Apache Beam: alone for its direct runner, or --beam='--runner=...'"
    parser.add_argument("--beam", nargs="?", const=[], type=shlex.split, metavar="FLAGS", help=text)


def add_group_option(parser: argparse.ArgumentParser) -> None:
    """Add `--group-by`, which is parsed into a `GroupRule`. Depth 0 is valid, and falsy."""

    def parse_rule(text: str) -> GroupRule:
        try:
            return parse_group_rule(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    text = "group files into claims: by a directory depth below PATH, or by a regular expression"
    parser.add_argument("--group-by", type=parse_rule, metavar="DEPTH|PATTERN", help=text)


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    count_type = create_positive_type(int)
    parser.add_argument("--workers", type=count_type, metavar="N", help="processes (all cores)")
    add_beam_option(parser)


def create_runner(options: argparse.Namespace) -> TaskRunner:
    from tfedge.utils.executors import BeamRunner, LocalRunner

    if options.beam is None:
        return LocalRunner(options.workers)
    return BeamRunner(options.beam, options.out.absolute().parent)


def add_layout_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `read_index_with_options` reads."""
    add = parser.add_argument
    add("--format", metavar="LAYOUT", help="the dataset layout, if it is not detected")
    add("--edit-colour", choices=("white", "black"), default="auto", help="of tampered mask pixels")


def read_index_with_options(source: AnyPath, options: argparse.Namespace) -> DatasetIndex:
    """Read the index of the dataset at `source`."""
    from tfedge.data.layouts import read_index

    return read_index(source, options.format, options.edit_colour)


def add_mix_option(add: Callable) -> None:
    """Add `--mix`, which is parsed into sampling weights by manipulation type."""

    def parse_mix(text: str) -> dict[str, float]:
        pairs = (pair.split("=") for pair in text.split(","))
        return {name.strip(): float(weight) for name, weight in pairs}

    parse_mix.__name__ = "TYPE=WEIGHT,..."
    add("--mix", type=parse_mix, metavar="TYPE=WEIGHT,...", help="as in untouched=1,healing=2")


def add_dataset_options(parser: argparse.ArgumentParser, default_split: str) -> None:
    """Add the options that `open_dataset` reads. `default_split` is help text."""
    add, splits = parser.add_argument, ("train", "validation", "test", ALL_SPLITS)
    add("data", type=parse_path, metavar="DATA", help="TFRecords, or what `convert` reads")
    add("--split", choices=splits, help=f"({default_split})")
    add_layout_options(parser)


def open_dataset(
    options: argparse.Namespace, shuffle: bool, default_splits: Sequence[str] = ()
) -> tuple[str, Callable[[], Iterable[Example]]]:
    """Open `options.data`, which is TFRecords or a dataset layout.

    Args:
        options: See `add_dataset_options`.
        shuffle: Whether to shuffle a layout's entries. TFRecords are shuffled already.
        default_splits: Without `options.split`, the first that exists is read, or else all splits.

    Returns:
        The selected split, and a function that reads its examples again at each call.
    """
    from tfedge.data.layouts.loading import load_entries
    from tfedge.data.records.discovery import find_record_files, find_record_splits

    has_records = bool(find_record_files(options.data))
    index = None if has_records else read_index_with_options(options.data, options)
    splits = {entry.split for entry in index.entries} if index else find_record_splits(options.data)
    split = options.split or next((name for name in default_splits if name in splits), ALL_SPLITS)
    if index is None:
        from tfedge.data.records.reading import RecordSet

        return split, RecordSet.open(options.data, *{split} - {ALL_SPLITS}).read_examples
    _print_notes([note for note in index.notes if note.action == "skipped"], 5, sys.stderr)
    entries = [entry for entry in index.entries if split in (ALL_SPLITS, entry.split)]
    if not entries:
        raise DataError(f"{options.data} has no {split} split")
    if shuffle:
        random.Random(0).shuffle(entries)
    reported_notes: set = set()
    return split, lambda: (example for _, example in load_entries(entries, reported_notes))


def print_above_progress(line: str, stream: TextIO) -> None:
    """Print and flush `line` without corrupting a progress bar."""
    tqdm.write(line, stream)
    stream.flush()


def show_progress[T](items: Iterable[T], total: int | None, unit: str) -> Iterable[T]:
    """Show a bar on standard error, if that is a terminal, after `PROGRESS_DELAY`."""
    return tqdm(items, total=total, unit=unit, delay=PROGRESS_DELAY, disable=None, leave=False)


def show_shard_progress(shards: Iterable, total: int) -> Iterable:
    """The progress callback of the dataset writers."""
    return show_progress(shards, total, "shard")


def print_summary(summary: DatasetSummary, output_directory: AnyPath) -> None:
    """Print the notes and the image counts of a dataset that was written."""
    _print_notes(summary.notes, 50, sys.stdout)
    for split, counts in summary.counts.items():
        print(f"{split}:", ", ".join(f"{count} {label}" for label, count in sorted(counts.items())))
    written_count = sum(counts.total() for counts in summary.counts.values())
    skipped_count = sum(note.action == "skipped" for note in summary.notes)
    print(
        f"Wrote {written_count} images to {escape_unprintable(output_directory)}. {skipped_count} "
        f"skipped, {len(summary.notes) - skipped_count} repaired; summary.json there lists each."
    )


def _print_notes(notes: Iterable, max_per_reason: int, stream: TextIO) -> None:
    notes_by_reason = defaultdict(list)
    for note in notes:
        notes_by_reason[note.reason].append(note)
    for reason, group in notes_by_reason.items():
        if len(group) > max_per_reason:
            group[max_per_reason:] = [f"... and {len(group) - max_per_reason} more: {reason}"]
        print(*map(escape_unprintable, group), sep="\n", file=stream)
