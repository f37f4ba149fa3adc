"""Reads a table from a CSV or TSV file, as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable

from tfedge.data.layouts.annotations import read_text
from tfedge.data.layouts.file_tree import normalize_name
from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath

type Row = dict[str, str]
IMAGE_COLUMNS = ("image", "imagepath", "imagefile", "path", "file", "filename")
EXTRA_CELLS = "+"  # The key of the text that a row has beyond its last column.


def read_table(
    path: AnyPath,
    parse_names: Callable[[list[str]], list[str]],
    is_header: Callable[[list[str]], bool],
) -> list[tuple[int, Row]] | None:
    """Read the non-blank rows, with line numbers, below the header, which can follow a title.

    Args:
        path: UTF-8 text, delimited by commas, semicolons, tabs or bars.
        parse_names: Maps a row's cells, reduced to lowercase letters and digits, to column names.
        is_header: Whether such names are the header.

    Returns:
        None if there is no header.
    """

    def parse_cells(cells: list[str]) -> list[str]:
        return parse_names([re.sub(r"[^a-z0-9]", "", normalize_name(cell)) for cell in cells])

    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        try:
            if header := next(filter(is_header, map(parse_cells, reader)), None):
                return [
                    (reader.line_num, _pair_cells(header, cells))
                    for cells in ([cell.strip() for cell in row] for row in reader)
                    if any(cells) and parse_cells(cells) != header
                ]
        except csv.Error as error:
            raise DataError(f"{path}, line {reader.line_num}: {error}") from error
    return None


def _pair_cells(header: list[str], cells: list[str]) -> Row:
    row = dict(zip(header, cells, strict=False))
    return row | ({EXTRA_CELLS: extra} if (extra := "".join(cells[len(header) :])) else {})
