"""The additional columns of the manifest that the report's reviewer downloads."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfedge.data.index import DatasetEntry
from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath, parse_path, resolve_path
from tfedge.utils.text import escape_controls

REVIEW_VERSION = 1
# As `manifest` normalizes them. They have these meanings only beside the first.
REVIEW_COLUMNS = ("reviewversion", "decision", "finding", "picture", "sha256", "url")
GROUP_PREFIX = "group:"  # It also keeps a spreadsheet from evaluating a group's name.


def get_row_path(row: Mapping[str, Any]) -> AnyPath:
    """Return the resolved path of the file of `row`, a row of `detect`."""
    return row.get("locations", {}).get("path") or resolve_path(parse_path(row["path"]))


def describe_image(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest's cells that identify the image of `row`."""
    path = get_row_path(row)
    name, group = escape_controls(path), row.get("group")
    # A manifest's reader strips cells, and takes a backslash for a separator.
    is_exact = name == str(path).strip() and (os.sep == "\\" or "\\" not in name)
    return {
        "image": name,
        "picture": row.get("picture"),
        "source": escape_controls(GROUP_PREFIX + group) if group else None,
        "sha256": row["sha256"],
        "url": path.as_uri() if isinstance(path, Path) and not is_exact else None,
        "review_version": REVIEW_VERSION,
    }


def find_exact_path(cells: Mapping[str, str]) -> AnyPath | None:
    """Return the file that the `url` cell names, if it exists."""
    if "url" in cells and (path := Path.from_uri(cells["url"])).exists():
        return path
    return None


def apply_review_cells(entry: DatasetEntry, cells: Mapping[str, str]) -> DatasetEntry:
    """Return `entry` with the picture number and the file's hash in the non-empty `cells`."""
    if "reviewversion" in cells and _parse_count(cells, "reviewversion") > REVIEW_VERSION:
        raise DataError("the manifest is from a newer tfedge: upgrade tfedge")
    picture = _parse_count(cells, "picture") if "picture" in cells else None
    return replace(entry, picture=picture, sha256=cells.get("sha256", "").lower())


def _parse_count(cells: Mapping[str, str], column: str) -> int:
    if not (match := re.fullmatch(r"0*([1-9]\d*)([.,]0+)?", cells[column])):
        raise DataError(f"{column} must be a positive integer; received {cells[column]!r}")
    return int(match[1])
