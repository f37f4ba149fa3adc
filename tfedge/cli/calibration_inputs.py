"""Lists the inputs of `tfedge calibrate`: image files, rows of `detect --out`, and manifests."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from tfedge import api
from tfedge.cli.options import print_above_progress
from tfedge.data.index import DatasetEntry
from tfedge.data.layouts import read_index
from tfedge.data.layouts.file_tree import normalize_name
from tfedge.data.layouts.loading import infer_label
from tfedge.data.layouts.review import GROUP_PREFIX, get_row_path
from tfedge.errors import DataError
from tfedge.jobs.inputs import InputFile, find_inputs
from tfedge.jobs.results_file import RESULTS_SUFFIXES, ResultsFile
from tfedge.report.text import Row, format_line
from tfedge.utils.groups import GroupRule, find_group
from tfedge.utils.paths import AnyPath, parse_path, read_header, resolve_path
from tfedge.utils.text import escape_unprintable

type Entry = InputFile | Row | DatasetEntry

MAX_HEADER_BYTES = 4096


class _Inputs(NamedTuple):
    unlabelled: list[Entry]  # Files and rows.
    negatives: list[DatasetEntry]  # This and `positives` are from manifests.
    positives: list[DatasetEntry]


def list_inputs(options: argparse.Namespace) -> tuple[list[Entry], list[Entry]]:
    """Return the authentic and the positive inputs.

    A manifest in UNTOUCHED labels the other inputs: its positives move to the second list, and
    their files and groups leave the first.
    """
    inputs, forgeries = (
        _read_paths(paths, options) for paths in (options.authentic, options.forgeries)
    )
    listed_keys = set().union(*map(_get_file_keys, inputs.unlabelled))
    negatives = (
        entry for entry in inputs.negatives if resolve_path(entry.image) not in listed_keys
    )
    authentic = _exclude_paths([*inputs.unlabelled, *negatives], options.exclude)
    if inputs.negatives and not inputs.unlabelled:
        print(
            "note: the rate holds only for images like the manifest's. If only leads were "
            "reviewed, also pass the results file, so that all images count",
            file=sys.stderr,
        )
    confirmed = [*inputs.positives, *forgeries.positives]
    confirmed_keys = set().union(*map(_get_file_keys, confirmed))
    removed = [entry for entry in authentic if _get_file_keys(entry) & confirmed_keys]
    authentic = [entry for entry in authentic if not _get_file_keys(entry) & confirmed_keys]
    if (rule := options.group_by) is not None:
        groups = {get_group(entry, rule) for entry in [*removed, *inputs.positives]}
        authentic = [entry for entry in authentic if get_group(entry, rule) not in groups]
    # A stored score saves running the model.
    rows = {(row["sha256"], row["picture"]): row for row in removed if isinstance(row, dict)}
    positives = [rows.get((entry.sha256, entry.picture), entry) for entry in confirmed]
    if options.forgeries and not (forgeries.unlabelled or forgeries.positives):
        raise DataError("--forgeries contains no readable image")
    return authentic, [*forgeries.unlabelled, *positives]


def get_group(entry: Entry, rule: GroupRule, member: str | None = None) -> str:
    """Return the normalized group of `entry`, or of the `member` of an input file."""
    if isinstance(entry, InputFile):
        return normalize_name(str(entry.find_group(rule, member)))
    if isinstance(entry, dict):
        name, member = entry["path"], entry.get("member")
        group = entry.get("group") if isinstance(rule, int) else None
    else:
        name = str(entry.image)
        group = entry.sources[0].removeprefix(GROUP_PREFIX) if entry.sources else None
    if not group and isinstance(rule, int):
        raise DataError(
            f"--group-by {rule} counts directories below a PATH, and {name} is listed without a "
            "group; pass a pattern, or run `detect` with the same --group-by"
        )
    return normalize_name(group or find_group(rule, name, name, member))


def print_skipped(message: str) -> None:
    print_above_progress(escape_unprintable(f"skipped {message}"), sys.stderr)


def _read_paths(paths: list[AnyPath], options: argparse.Namespace) -> _Inputs:
    for path in paths:
        path.stat()  # Raises for a missing path.
    manifests = list(filter(_is_manifest, paths))
    paths = [path for path in paths if path not in manifests]
    results_paths = [path for path in paths if path.suffix.lower() in RESULTS_SUFFIXES]
    files, skipped_counts, _ = find_inputs(str(path) for path in paths if path not in results_paths)
    if skipped_counts:
        print_skipped(f"{skipped_counts.total()} files: hidden, or not images")
    rows = (row for path in results_paths for row in _read_rows(path, options.model))
    inputs = _Inputs([*files.values(), *rows], [], [])
    for index in (read_index(path, "csv") for path in manifests):
        generated = [entry for entry in index.unlabelled if entry.manipulation_type == "generated"]
        labels = [(entry, infer_label(entry)) for entry in index.entries]
        inputs.negatives.extend(entry for entry, label in labels if label is False)
        tampered = [entry for entry, label in labels if label]
        inputs.positives.extend(generated if options.generated else tampered)
        unlabelled_names = {entry.name for entry in index.unlabelled}
        for note in index.notes:
            if note.path not in unlabelled_names:
                print_skipped(f"{note.path}: {note.reason}")
    return inputs


def _is_manifest(path: AnyPath) -> bool:
    """A results file is never one, even if edited: its `tampered` is a prediction, not a label."""
    if path.suffix.lower() not in (".csv", ".tsv") or path.is_dir():
        return False
    return b"model_id" not in read_header(path, MAX_HEADER_BYTES)


def _exclude_paths(entries: list[Entry], excluded: Sequence[AnyPath]) -> list[Entry]:
    if not (excluded_paths := set(map(resolve_path, excluded))):
        return entries
    if unmatched := excluded_paths.difference(*map(_get_resolved_paths, entries)):
        raise DataError(f"--exclude matches no input: {', '.join(sorted(map(str, unmatched)))}")
    return [entry for entry in entries if excluded_paths.isdisjoint(_get_resolved_paths(entry))]


def _get_resolved_paths(entry: Entry) -> Iterable[AnyPath]:
    if isinstance(entry, dict):
        # A row also matches by its printed name, which is relative to another working directory.
        return get_row_path(entry), resolve_path(parse_path(entry["path"]))
    return [resolve_path(entry.path if isinstance(entry, InputFile) else entry.image)]


def _get_file_keys(entry: Entry) -> set[AnyPath | str]:
    """Return the resolved path of the file of `entry`, and its hash if that is known."""
    if isinstance(entry, dict):
        return {get_row_path(entry), entry["sha256"]}
    sha256 = entry.sha256 if isinstance(entry, DatasetEntry) else ""
    return {*_get_resolved_paths(entry), *filter(None, [sha256])}


def _read_rows(path: AnyPath, model: str) -> list[Row]:
    """Read the scored rows of `model`. The scores of another model have another scale."""
    expected_id = api.get_model_id(model)
    all_rows = list(chain.from_iterable(ResultsFile(path).read_rows_by_file()))
    rows = [row for row in all_rows if row["model_id"] == expected_id]
    if not rows:
        models = sorted({f"{row['model']} ({row['model_id']})" for row in all_rows})
        raise DataError(
            f"{path} has no scores from --model {model} (model_id {expected_id}); "
            f"its rows are from: {', '.join(models) or 'no model'}"
        )
    if other_count := len(all_rows) - len(rows):
        print_skipped(f"{other_count} rows of {path}: scored by another model")
    for row in rows:
        if row["error"] and not row.get("skipped"):
            print_skipped(format_line(row, None))
    if skipped_count := sum(bool(row.get("skipped")) for row in rows):
        print_skipped(f"{skipped_count} rows of {path}: hidden, or not images")
    return [row for row in rows if not row["error"]]
