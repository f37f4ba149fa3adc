"""Expands the paths that the user named into input files, and decodes their images."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tfedge.errors import ImageError
from tfedge.imaging.containers import expansion
from tfedge.imaging.containers.entries import Entry, describe_error, iterate_entries
from tfedge.imaging.formats import SIGNATURE_BYTES
from tfedge.imaging.reading import StoredImage, read_file
from tfedge.report.text import Row
from tfedge.utils import paths
from tfedge.utils.files import walk_directory
from tfedge.utils.groups import GroupRule, find_group
from tfedge.utils.paths import AnyPath, BucketPath


class InputFile(NamedTuple):
    name: str  # As the user typed it, or below a directory that they typed.
    path: AnyPath
    error: str | None = None  # Why it cannot be read, if that is already known.
    map_stem: str = ""  # See `assign_map_stems`.
    root: str = ""  # The directory that the user typed, if the file is below one.
    is_skipped: bool = False  # Whether `error` is expected, as for a hidden file or a text file.

    def find_group(self, rule: GroupRule | None, member: str | None = None) -> str | None:
        """Return the group of this file, or of its `member`; None without a `rule`."""
        return None if rule is None else find_group(rule, self.name, self.root or self.name, member)


def find_inputs(
    names: Iterable[str],
    is_output: Callable[[AnyPath], bool] = lambda _: False,
    include_skipped: bool = False,
) -> tuple[dict[AnyPath, InputFile], Counter[str], int]:
    """Expand `names` into files.

    Args:
        names: Files and directories.
        is_output: Selects files in the directories that are ignored entirely.
        include_skipped: Whether the input files include those with `is_skipped`.

    Returns:
        The input files by resolved path, each under its first name; the counts of the skipped
        files, by extension or as "hidden"; and the number of additional names that resolved to
        the same input files.
    """
    inputs: dict[AnyPath, InputFile] = {}
    alias_count = 0
    for name in dict.fromkeys(names):
        root = paths.parse_path(name)
        files = [InputFile(name, root)]
        if _is_directory(name, root):
            files = list(_scan_directory(name, root, is_output))
            if all(file.is_skipped for file in files):
                files.append(InputFile(name, root, "no images in this directory", root=name))
        for file in files:
            first_file = inputs.setdefault(path := paths.resolve_path(file.path), file)
            alias_count += first_file is not file
            if first_file.is_skipped and not file.is_skipped:
                inputs[path] = file
    skipped_counts = Counter(_get_skipped_type(file) for file in inputs.values() if file.is_skipped)
    if not include_skipped:
        inputs = {path: file for path, file in inputs.items() if not file.is_skipped}
    return inputs, skipped_counts, alias_count


def _is_directory(name: str, path: AnyPath) -> bool:
    if not isinstance(path, BucketPath):
        return os.path.isdir(name)
    # `--from-file` can name thousands of objects, and each query is a request.
    is_object = path.suffix.lower() in expansion.INPUT_EXTENSIONS and not name.endswith("/")
    return not (paths.is_object_store(path) and is_object) and path.is_dir()


def _get_skipped_type(file: InputFile) -> str:
    is_hidden = file.error == expansion.HIDDEN_REASON
    return "hidden" if is_hidden else file.path.suffix.lower() or "with no extension"


def _scan_directory(
    name: str, root: AnyPath, is_output: Callable[[AnyPath], bool]
) -> Iterator[InputFile]:
    separator = "/" if isinstance(root, BucketPath) else os.sep
    root_depth = len(paths.get_path_parts(root))
    prefix = name.removesuffix("/") if isinstance(root, BucketPath) else name.rstrip("/" + os.sep)
    for path, error in walk_directory(root):
        if is_output(path):
            continue
        file_name = separator.join([prefix, *paths.get_path_parts(path)[root_depth:]]) or name
        file = InputFile(file_name, path, root=name)
        if error:
            yield file._replace(error=f"the directory cannot be read: {error.strerror}")
        elif path.name.startswith("."):
            yield file._replace(error=expansion.HIDDEN_REASON, is_skipped=True)
        elif _may_contain_images(path):
            yield file
        else:
            yield file._replace(error=expansion.UNSUPPORTED_REASON, is_skipped=True)


def _may_contain_images(path: AnyPath) -> bool:
    """Return True also for an unreadable file, so that it is reported as an error."""
    try:
        if not paths.is_object_store(path):
            path.stat()
            if not path.is_file():
                return False  # Reading a pipe or a device could block indefinitely.
        if path.suffix.lower() in expansion.INPUT_EXTENSIONS:
            return True
        return expansion.may_contain_images("", paths.read_header(path, SIGNATURE_BYTES))
    except OSError:
        return True


def read_entries(file: InputFile) -> Iterator[tuple[Row, Entry]]:
    """Read and hash `file`, and yield each of its entries with the row that identifies it."""
    file_row: Row = {"path": file.name, "sha256": None}
    try:
        if file.error:
            raise ImageError(file.error)
        content = read_file(file.path)
    except ImageError as error:
        yield file_row, Entry.from_error(str(error), is_skipped=file.is_skipped)
        return
    file_row["sha256"] = hashlib.sha256(content).hexdigest()
    for number, entry in enumerate(iterate_entries(content), 1):
        fields = {"member": entry.member, "member_sha256": entry.member_sha256, "page": entry.page}
        position = {name: value for name, value in fields.items() if value}
        yield file_row | position | ({"picture": number} if position else {}), entry


def process_entry[T](
    row: Row, entry: Entry, function: Callable[[Row, StoredImage], T]
) -> tuple[Row, T | None]:
    """Decode the image of `entry`, and return `row` and `function(row, image)`.

    If either step raises `ImageError` or `MemoryError`, the row has an "error" and the value is
    None.
    """
    try:
        return row, function(row, entry.read())
    except (ImageError, MemoryError) as error:
        skipped = {"skipped": True} if entry.is_skipped else {}
        return row | {"error": describe_error(error)} | skipped, None


def process_images[T](
    file: InputFile, function: Callable[[Row, StoredImage], T]
) -> Iterator[tuple[Row, T | None]]:
    """Yield the result of `process_entry` for each entry of `file`."""
    return (process_entry(row, entry, function) for row, entry in read_entries(file))
