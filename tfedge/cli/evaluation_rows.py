"""The per-image rows of `tfedge evaluate --out`."""

from collections.abc import Iterable

from tfedge.errors import DataError
from tfedge.evaluation.evaluator import PIXEL_KEYS
from tfedge.jobs.results_file import RESULTS_SUFFIXES, write_table
from tfedge.report.text import Row
from tfedge.utils.files import validate_writable
from tfedge.utils.paths import AnyPath, read_header

FORMAT_VERSION = 1
# Each column in file order, and its CSV encoding.
COLUMNS = {
    "image": "path",
    **dict.fromkeys(("model", "split", "degradation", "label", "kind"), "text"),
    **dict.fromkeys(("score", "threshold", "predicted", *PIXEL_KEYS, "format_version"), "json"),
}


def validate_rows_path(path: AnyPath) -> None:
    """Raise `DataError` unless `path` is new, or an earlier output of `write_image_rows`."""
    if path.suffix.lower() not in RESULTS_SUFFIXES or path.is_dir():
        raise DataError(f"--out must be a file that ends in .csv or .jsonl; received {path}")
    first_line = read_header(path, 2**14).partition(b"\n")[0] if path.exists() else None
    if first_line is not None and not all(column.encode() in first_line for column in COLUMNS):
        raise DataError(f"--out {path} would be overwritten, and is not from `evaluate --out`")
    validate_writable(path, f"--out {path}")


def write_image_rows(path: AnyPath, rows: Iterable[Row]) -> None:
    """Replace `path` atomically."""
    write_table(path, rows, COLUMNS, FORMAT_VERSION)
