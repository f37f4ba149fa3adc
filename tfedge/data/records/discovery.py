"""Finds record files and their splits by name, without importing TensorFlow."""

import logging
import re
from collections import Counter

from tfedge.data.index import group_by
from tfedge.data.splits import find_split_in_name, parse_split_name
from tfedge.errors import DataError
from tfedge.utils.files import validate_directory_complete
from tfedge.utils.paths import AnyPath, expand_glob
from tfedge.utils.text import escape_unprintable

RECORD_NAME = re.compile(r"^[^.].*(\.(tfrecords?|records?|tfrec)\b|-\d+-of-\d+(\.gz)?$)")
SHARD_PATH = re.compile(r"(.*-)\d+(-of-(\d+).*)")
SUMMARY_NAME = "summary.json"


def find_record_files(path: AnyPath) -> list[AnyPath]:
    """List the record files in a file, a glob pattern, or a directory and its split directories."""
    if path.is_dir():
        paths: list[AnyPath] = list(path.iterdir())
        directories = [child for child in paths if parse_split_name(child.name) and child.is_dir()]
        paths += [file for directory in directories for file in directory.iterdir()]
    else:
        paths = [path] if path.is_file() else expand_glob(path)
    return sorted((file for file in paths if RECORD_NAME.match(file.name)), key=str)


def collect_record_files(*paths: AnyPath) -> list[AnyPath]:
    """List the distinct record files of `paths`; raise `DataError` if any are missing."""
    if not paths:
        raise DataError("the list of TFRecord files is empty")
    distinct: dict[AnyPath, AnyPath] = {}
    for path in paths:
        files = find_record_files(path) or ([path] if path.is_file() else [])
        for directory in {file.parent for file in files} or [path]:
            validate_directory_complete(directory)
        if not files:
            raise DataError(f"{path} holds no TFRecords; `tfedge convert` writes them")
        if path.is_dir():
            _validate_shard_counts(files)
        distinct |= {file.resolve(): file for file in files}
    return list(distinct.values())


def find_record_splits(*paths: AnyPath) -> dict[str, list[AnyPath]]:
    """Group the record files of `paths` by the split that their names denote.

    A directory's name takes precedence over a file's, unless it is the only directory and was
    specified directly. Files that name no split are for training, unless others name that split.
    """
    files = collect_record_files(*paths)
    parents = {file.parent for file in files}
    is_nested = len(parents) > 1 or any(path.is_dir() and path not in parents for path in paths)

    def get_split(file: AnyPath) -> str:
        return (is_nested and parse_split_name(file.parent.name)) or find_split_in_name(file.name)

    splits = group_by(files, get_split)
    if "" in splits and "train" in splits:
        names = escape_unprintable(", ".join(file.name for file in splits.pop("")))
        logging.getLogger(__name__).warning("Ignoring files that name no split: %s", names)
    return {split or "train": members for split, members in splits.items()}


def _validate_shard_counts(files: list[AnyPath]) -> None:
    """A shard that was lost in copying would otherwise reduce the dataset silently."""
    matches = filter(None, (SHARD_PATH.fullmatch(str(file)) for file in files))
    for (prefix, suffix, total), count in Counter(match.groups() for match in matches).items():
        if count < int(total):
            raise DataError(f"only {count} of the {int(total)} files {prefix}*{suffix} exist")
