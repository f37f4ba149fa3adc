"""The row schema, and the CSV or JSON Lines file of `detect --out`."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from tfedge.errors import DataError
from tfedge.report.text import Row
from tfedge.utils.appending import AppendableFile, open_appendable
from tfedge.utils.files import open_local_copy, write_atomically
from tfedge.utils.paths import AnyPath, parse_path, resolve_path
from tfedge.utils.text import escape_controls, escape_unprintable

FORMAT_VERSION = 3
RESULTS_SUFFIXES = (".csv", ".jsonl")
# Each column in file order, and its CSV encoding: "path", "text" or "json".
VERSION_1_COLUMNS = {
    "path": "path",
    **dict.fromkeys(("page", "picture", "pictures"), "json"),
    **dict.fromkeys(("tampered", "score", "regions", "declares_ai"), "json"),
    **{"same_as": "path", "error": "text", "width": "json", "height": "json"},
    **{"camera": "text", "date": "text", "software": "text", "mask": "path", "sha256": "text"},
    **{"model": "text", "model_id": "text", "threshold": "json", "format_version": "json"},
}
VERSION_2_COLUMNS = VERSION_1_COLUMNS | {
    **dict.fromkeys(("generated", "generated_score", "redactions"), "json"),
    **{"heatmap": "path", "locations": "json"},
}
# To store a new field, append it here and increment `FORMAT_VERSION`. Older rows read it as None.
COLUMNS = VERSION_2_COLUMNS | {
    **{"member": "path", "member_sha256": "text", "skipped": "json", "group": "path"},
    **{"perceptual_hash": "text", "similar_to": "path", "differences": "json"},
    "similar_to_source": "json",
    **{"inconclusive": "text", "jpeg_quality": "json", "metadata_flags": "json"},
    **{"content_credentials": "json", "gps": "json", "provenance_options": "json"},
    **{"examined_at": "text", "run_started_at": "text", "overlay": "text"},
}
# A spreadsheet would evaluate these as formulas, or convert them to numbers, dates or booleans.
NOT_PLAIN_TEXT = re.compile(r"(?i)\s*[-=+@'].*|[\d\s.,:/%$-]*\d(e[-+]?\d+)?|true|false")
VERSION_1_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


def write_table(path: AnyPath, rows: Iterable[Row], columns: dict[str, str], version: int) -> None:
    """Replace `path` atomically with `rows` of format `version`, as CSV or JSON Lines by suffix."""
    is_csv, fields = path.suffix.lower() == ".csv", {"format_version": version}
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        file.write(encode_csv_header(columns) if is_csv else b"")
        file.writelines(encode_line(row | fields, columns, is_csv) for row in rows)


def encode_csv_header(columns: Iterable[str]) -> bytes:
    """Encode a header, whose byte order mark tells Excel that the file is UTF-8."""
    return ("\ufeff" + ",".join(columns) + "\r\n").encode()


def encode_line(values: Row, encodings: Mapping[str, str], is_csv: bool) -> bytes:
    """Encode one row. `encodings` has each column in order, with its CSV encoding."""
    values = {column: values.get(column) for column in encodings}
    if not is_csv:
        return (json.dumps(values) + "\n").encode()
    line = io.StringIO()
    csv.writer(line).writerow(map(_encode_cell, encodings.values(), values.values(), strict=True))
    return line.getvalue().encode()


# Each version has a prefix of `COLUMNS`.
CSV_HEADERS = [
    encode_csv_header(list(COLUMNS)[:count])
    for count in range(len(VERSION_1_COLUMNS), len(COLUMNS) + 1)
]


class ResultsFile:
    """A results file with one row per line. The rows of one input file are consecutive.

    The path columns of a row are as the user typed them. `row["locations"]` maps those columns to
    resolved paths, which are stored relative to `directory`, so that they are independent of the
    working directory and remain valid if the job's directory is moved.
    """

    def __init__(self, path: AnyPath) -> None:
        if path.suffix.lower() not in RESULTS_SUFFIXES or path.is_dir():
            raise DataError(f"--out must be a file that ends in .csv or .jsonl; received {path}")
        self.path, self.is_csv = path, path.suffix.lower() == ".csv"
        self.directory = resolve_path(path).parent

    def rewrite(self, rows: Iterable[Row]) -> None:
        """Replace the file atomically with `rows`, in the current format."""
        header = CSV_HEADERS[-1] if self.is_csv else b""
        self._writer.rewrite(chain([header], map(self._encode_row, rows)))

    def append(self, rows: Iterable[Row]) -> None:
        """Append `rows` in a single write. A `rewrite` must come first."""
        self._writer.append(b"".join(map(self._encode_row, rows)))

    def close(self) -> None:
        """Finish writing. Until then, an object in a bucket can lack the latest rows."""
        self._writer.close()

    @cached_property
    def _writer(self) -> AppendableFile:
        return open_appendable(self.path)

    def read_rows_by_file(self) -> Iterator[list[Row]]:
        """Yield the rows of each input file, omitting a file whose last rows were not written."""
        rows: list[Row] = []
        for row in self._read_rows():
            rows = [row] if (row["picture"] or 1) == 1 else [*rows, row]
            if len(rows) == (row["pictures"] or 1):
                yield rows

    def _read_rows(self) -> Iterator[Row]:
        with open_local_copy(self.path) as path, path.open("rb") as file:
            header, line_number = file.readline(len(CSV_HEADERS[-1])) if self.is_csv else b"", 1
            columns = list(COLUMNS)[: header.count(b",") + 1]
            try:
                if not any(known_header.startswith(header) for known_header in CSV_HEADERS):
                    raise ValueError("unknown header")
                for line_number, line in enumerate(file, 1 + self.is_csv):
                    # A kill can truncate the last line, if tfedge wrote the file.
                    if line.endswith(b"\n") or not (line_number > 1 or _is_truncated_row(line)):
                        yield self._decode_row(line.decode(), columns)
            except (ValueError, LookupError, TypeError, csv.Error) as error:
                raise DataError(
                    f"{self.path}, line {line_number}, is not in tfedge's results format: another "
                    "program wrote or edited the file. It is unchanged; choose another --out"
                ) from error

    def _encode_row(self, row: Row) -> bytes:
        locations = {name: self._encode_location(path) for name, path in row["locations"].items()}
        values = row | {"format_version": FORMAT_VERSION, "locations": locations}
        return encode_line(values, COLUMNS, self.is_csv)

    def _decode_row(self, line: str, csv_columns: list[str]) -> Row:
        if self.is_csv:
            cells = zip(csv_columns, next(csv.reader([line]), []), strict=True)
            row = {column: _decode_cell(column, cell) for column, cell in cells}
        else:
            row = json.loads(line)
        if row["format_version"] > FORMAT_VERSION:
            raise DataError(f"{self.path} is from a newer tfedge: upgrade tfedge")
        if row["format_version"] == 1:
            row |= {"redactions": None if row["error"] else [], "locations": {}}
            for column in row if self.is_csv else ():
                if row[column] and COLUMNS[column] == "path":
                    row[column] = VERSION_1_ESCAPE.sub(_unescape_match, row[column])
        row = dict.fromkeys(COLUMNS.keys() - VERSION_1_COLUMNS) | row
        locations = dict(row["locations"])
        row["locations"] = {name: self._decode_location(locations[name]) for name in locations}
        return {column: row[column] for column in COLUMNS}

    def _encode_location(self, path: AnyPath) -> str:
        base = self.directory
        if isinstance(path, Path) and isinstance(base, Path) and path.anchor == base.anchor:
            return "./" + path.relative_to(base, walk_up=True).as_posix()
        return str(path)

    def _decode_location(self, location: str) -> AnyPath:
        is_relative = location[0] == "."
        return resolve_path(self.directory / location if is_relative else parse_path(location))


def _is_truncated_row(line: bytes) -> bool:
    """Return whether `line` is an incomplete JSON Lines row."""
    try:
        json.loads(line)
    except ValueError:
        return b'{"path": "'.startswith(line[:10])
    return False


def _unescape_match(match: re.Match[str]) -> str:
    """Undo an escape of version 1, whose CSV escapes every unprintable character."""
    character = chr(int(match[0][2:], 16))
    return match[0] if character.isprintable() else character


def _encode_cell(encoding: str, value: Any) -> str:
    if value is None or encoding == "json":
        return "" if value is None else json.dumps(value)
    text = escape_controls(value) if encoding == "path" else escape_unprintable(value)
    return "'" + text if NOT_PLAIN_TEXT.fullmatch(text) else text


def _decode_cell(column: str, cell: str) -> Any:
    if not cell:
        return None
    return json.loads(cell) if COLUMNS[column] == "json" else cell.removeprefix("'")
