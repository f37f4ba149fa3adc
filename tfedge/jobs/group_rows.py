"""Aggregates image rows into one row per group, for `--group-by`."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tfedge.errors import DataError
from tfedge.jobs.results_file import encode_csv_header, write_table
from tfedge.report.text import Row, format_score
from tfedge.utils.files import validate_writable
from tfedge.utils.paths import AnyPath, read_header
from tfedge.utils.text import escape_unprintable

FORMAT_VERSION = 1
# Each count of a group, and the condition on a row without an error that increments it.
IMAGE_COUNTS: dict[str, Callable[[Row], object]] = {
    "images": lambda row: True,
    "tampered": lambda row: row["tampered"],
    "reused": lambda row: row.get("similar_to") or row.get("same_as"),
    "generated": lambda row: row["generated"],
    "flagged": lambda row: (
        row["declares_ai"]
        or row["metadata_flags"]
        or (row["content_credentials"] or {}).get("status") == "invalid"
    ),
    "inconclusive": lambda row: row["tampered"] is False and row["inconclusive"],
}
COUNT_NAMES = *IMAGE_COUNTS, "errors", "skipped"
LEAD_NAMES = "tampered", "reused", "generated", "flagged"  # By descending priority.
COLUMNS = {"group": "path"} | dict.fromkeys(("score", *COUNT_NAMES, "format_version"), "json")


class GroupTotals:
    """Accumulates the counts and the highest score of each group."""

    def __init__(self) -> None:
        self._totals = defaultdict[str, Row](
            lambda: {"score": None} | dict.fromkeys(COUNT_NAMES, 0)
        )

    def add_row(self, row: Row) -> None:
        totals = self._totals[row["group"]]
        if row.get("error"):
            totals["skipped" if row.get("skipped") else "errors"] += 1
            return
        for name, condition in IMAGE_COUNTS.items():
            totals[name] += bool(condition(row))
        if row["score"] is not None:
            totals["score"] = max(totals["score"] or 0, row["score"])

    def list_rows(self) -> list[Row]:
        """List the groups, most suspicious first. A group of skipped files alone is last."""

        def compute_sort_key(row: Row) -> tuple:
            has_input = row["images"] or row["errors"]
            leads = (not row[name] for name in LEAD_NAMES)
            return *leads, -(row["score"] or 0), not has_input, row["group"]

        rows = ({"group": group} | totals for group, totals in self._totals.items())
        return sorted(rows, key=compute_sort_key)


class GroupsFile:
    """The group rows of `results_path`, in its format: `a.csv` has `a.groups.csv`."""

    def __init__(self, results_path: AnyPath) -> None:
        self.path = get_groups_path(results_path)
        is_csv = self.path.suffix.lower() == ".csv"
        signature = encode_csv_header(COLUMNS) if is_csv else b'{"group": "'
        if self.path.exists() and read_header(self.path, len(signature)) not in (signature, b""):
            raise DataError(f"{self.path} would be overwritten, and is not tfedge's group rows")
        validate_writable(self.path, str(self.path))

    def write_rows(self, rows: Sequence[Row]) -> None:
        """Replace the file atomically."""
        write_table(self.path, rows, COLUMNS, FORMAT_VERSION)


def get_groups_path(results_path: AnyPath) -> AnyPath:
    """Return the path of the `GroupsFile` of `results_path`."""
    return results_path.with_name(f"{results_path.stem}.groups{results_path.suffix}")


def format_group_line(row: Row) -> str:
    """Format a group's row for the terminal, without its zero counts."""
    counts = [f"{name}: {row[name]}" for name in COUNT_NAMES if row[name] or name == "images"]
    score = [] if row["score"] is None else [f"highest score: {format_score(row['score'])}"]
    return f"Group {escape_unprintable(row['group'])}: {'; '.join(counts + score)}"
