"""Matches the rows of earlier runs to input files, from any working directory."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache, cached_property
from itertools import chain
from pathlib import PurePath

from tfedge.jobs.inputs import InputFile
from tfedge.jobs.map_files import MAP_COLUMNS, clear_shared_masks
from tfedge.jobs.results_file import ResultsFile
from tfedge.jobs.stored_images import read_regular_file
from tfedge.report.text import Row
from tfedge.utils.paths import (
    AnyPath,
    BucketPath,
    get_path_parts,
    parse_path,
    resolve_path,
)

type ResultKey = tuple[AnyPath, str | None, str | None, float]  # See `_get_result_key`.


class ResultStore:
    """The rows of `results_file` in memory, except those of failed `inputs`, which are retried.

    Attributes:
        rows_by_key: The rows of each input file, once for each content, model and threshold.
    """

    def __init__(self, results_file: ResultsFile, inputs: Mapping[AnyPath, InputFile]) -> None:
        self._file, self._inputs = results_file, inputs
        self.compute_sha256 = cache(lambda path: read_regular_file(path)[1])
        self.rows_by_key: dict[ResultKey, list[Row]] = {}
        self._has_replaced_rows = False
        for rows in results_file.read_rows_by_file() if results_file.path.exists() else ():
            path = self._locate_file(rows, any(row["error"] for row in rows))
            if path not in inputs or _is_reusable(rows, inputs[path]):
                self.rows_by_key[_get_result_key(path, rows[0])] = rows
        clear_shared_masks(chain.from_iterable(self.rows_by_key.values()))

    def add_rows(self, path: AnyPath, rows: list[Row]) -> None:
        """Append the `rows` of the resolved `path`. They inherit the maps of rows they replace."""
        key = _get_result_key(path, rows[0])
        replaced_rows = {row.get("picture"): row for row in self.rows_by_key.get(key, ())}
        for row in rows:
            replaced_row = replaced_rows.get(row.get("picture"), {})
            for column in MAP_COLUMNS:
                if row.get(column):
                    row["locations"][column] = resolve_path(parse_path(row[column]))
                    continue
                row[column] = replaced_row.get(column)
                if location := replaced_row.get("locations", {}).get(column):
                    row["locations"][column] = location
        self._file.append(rows)
        self._has_replaced_rows |= bool(replaced_rows)
        self.rows_by_key[key] = rows

    def save(self) -> None:
        """Rewrite the file from `rows_by_key`."""
        self._file.rewrite(chain.from_iterable(self.rows_by_key.values()))

    def close(self) -> None:
        """Remove the replaced rows, and finish writing. After a kill, the next run removes them."""
        with closing(self._file):
            if self._has_replaced_rows:
                self.save()

    def _locate_file(self, rows: list[Row], has_error: bool) -> AnyPath:
        """Return the resolved path of one file's `rows`, and update their recorded location."""
        name, sha256 = rows[0]["path"], rows[0]["sha256"]
        recorded = rows[0]["locations"].get("path")
        # A bucket path is absolute, so it is accepted without a request.
        is_known = recorded in self._inputs or isinstance(recorded, BucketPath)
        if recorded and (is_known or recorded.exists()):
            return recorded
        # Either the rows are of version 1, or the results file was moved apart from the images.
        typed_path = resolve_path(parse_path(name))
        for path in chain([typed_path], () if recorded else self._search_file(name)):
            # The content of a file that failed may have been repaired since.
            if has_error and path in self._inputs:
                return path
            if sha256 and self.compute_sha256(path) == sha256:
                for row in rows:
                    row["locations"]["path"] = path
                return path
        return recorded or typed_path

    def _search_file(self, name: str) -> Iterator[AnyPath]:
        """Yield the candidates for a `name` that was typed in an unknown working directory."""
        if not isinstance(path := parse_path(name), BucketPath):
            yield resolve_path(self._file.directory / path)
        relative_parts = (part for part in PurePath(os.path.normpath(name)).parts if part != "..")
        parts = get_path_parts(path) if path == path.absolute() else tuple(relative_parts)
        yield from self._inputs_by_suffix.get(_normalize_escapes(parts), ())

    @cached_property
    def _inputs_by_suffix(self) -> dict[tuple[bytes, ...], list[AnyPath]]:
        index = defaultdict(list)
        for path, file in self._inputs.items():
            for parts in map(_normalize_escapes, {get_path_parts(path), get_path_parts(file.path)}):
                for start in range(len(parts)):
                    index[parts[start:]].append(path)
        return index


def _is_reusable(rows: list[Row], file: InputFile) -> bool:
    """Return False if the file failed, or is no longer skipped. A member can fail alone."""
    if rows[0]["skipped"] and not rows[0]["sha256"]:
        return file.is_skipped
    return all(row["skipped"] or row["member"] or not row["error"] for row in rows)


def _get_result_key(path: AnyPath, row: Row) -> ResultKey:
    return path, row["sha256"], row["model_id"], row["threshold"]


def _normalize_escapes(parts: tuple[str, ...]) -> tuple[bytes, ...]:
    """Make a control character equal to its escape, which is what a CSV row contains."""
    return tuple(part.encode("unicode_escape").replace(b"\\\\", b"\\") for part in parts)
