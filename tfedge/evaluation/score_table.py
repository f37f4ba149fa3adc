"""Reads another tool's image scores from a CSV file, as predictions to evaluate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from tfedge.data.layouts.file_tree import normalize_name
from tfedge.data.layouts.tables import EXTRA_CELLS, IMAGE_COLUMNS, Row, read_table
from tfedge.errors import DataError
from tfedge.evaluation.evaluator import create_result
from tfedge.structures import Example, Predictions, Result
from tfedge.utils.paths import AnyPath

COLUMN_ALIASES = {
    **dict.fromkeys((*IMAGE_COLUMNS, "imagename", "filepath"), "image"),
    **dict.fromkeys(("score", "probability", "prob"), "score"),
    "picture": "picture",
}


class _ScoreRow(NamedTuple):
    line_number: int
    directories: list[str]  # Normalized, from the innermost.
    cells: Row


class ScoreTable:
    """One score per image, on any scale on which higher means tampered."""

    def __init__(self, path: AnyPath) -> None:
        if (rows := read_table(path, _parse_column_names, _is_header)) is None:
            raise DataError(f"{path} has no header row with an `image` and a `score` column")
        self.path, self._rows_by_name = path, defaultdict(list)
        for line_number, cells in rows:
            name = cells.get("image", "").removeprefix("'")
            picture = f"#{cells['picture']}" if cells.get("picture") else ""
            file, directories = _split_path(name + picture)
            self._rows_by_name[file].append(_ScoreRow(line_number, directories, cells))

    def read_predictions(
        self, examples: Iterable[Example], requires_probabilities: bool
    ) -> Iterator[tuple[Example, Result]]:
        """Pair every example, without its mask and boxes, with its score's result.

        Args:
            examples: Each must match exactly one row.
            requires_probabilities: Whether a score outside [0, 1] is an error.
        """
        owners: dict[int, str] = {}
        for example in examples:
            row = self._find_row(example.name)
            location = f"{self.path}, line {row.line_number}"
            if (owner := owners.setdefault(row.line_number, example.name)) != example.name:
                raise DataError(f"{location}, could be the score of {owner} or {example.name}")
            score = _parse_score(row.cells, location)
            if requires_probabilities and not 0 <= score <= 1:
                raise DataError(
                    f"{location}: the score {score:g} is outside [0, 1], so the default "
                    "threshold does not apply; pass that tool's with --scores-threshold"
                )
            result = create_result(str(self.path), Predictions(score), example)
            yield replace(example, mask=None, boxes=None), result

    def _find_row(self, name: str) -> _ScoreRow:
        """Match the file name, or its stem, and then as many parent directories as possible."""
        file, directories = _split_path(name)
        rows_by_depth = defaultdict(list)
        for row in self._rows_by_name[file] or self._rows_by_name[PurePosixPath(file).stem]:
            is_equal = map(str.__eq__, row.directories, directories, strict=False)
            rows_by_depth[sum(takewhile(bool, is_equal))].append(row)
        if not rows_by_depth:
            # Skipping the image would favor a tool that writes no row when it fails.
            raise DataError(f"{self.path} has no score for {name}")
        row, *others = rows_by_depth[max(rows_by_depth)]
        if others:
            lines = f"lines {row.line_number} and {others[0].line_number}"
            raise DataError(f"{self.path}, {lines}, could both be the score of {name}")
        return row


def _split_path(name: str) -> tuple[str, list[str]]:
    file, *directories = reversed(normalize_name(name).replace("\\", "/").split("/"))
    return file, directories


def _parse_column_names(words: list[str]) -> list[str]:
    return [COLUMN_ALIASES.get(word, "") for word in words]


def _is_header(names: list[str]) -> bool:
    if not {"image", "score"} <= set(names):
        return False
    if duplicates := [name for name in ("image", "score") if names.count(name) > 1]:
        raise DataError(f"--scores has two columns that mean `{duplicates[0]}`; rename one")
    return True


def _parse_score(cells: Row, location: str) -> float:
    if EXTRA_CELLS in cells:  # Such as an unquoted decimal comma.
        raise DataError(f"{location}, has more cells than the header")
    text = cells.get("score", "")
    try:
        number = float(text.removesuffix("%").replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise DataError(f"{location}: the score must be a finite number; received {text!r}")
    return number / 100 if text.endswith("%") else number
