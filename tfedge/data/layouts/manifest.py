"""A CSV manifest, with one row per image or per box."""

import re
from dataclasses import replace

from tfedge.data.index import AUTHENTIC_NAMES, TAMPERED_NAMES, DatasetEntry, DatasetIndex, group_by
from tfedge.data.layouts import review
from tfedge.data.layouts.file_tree import FileTree, normalize_name
from tfedge.data.layouts.tables import IMAGE_COLUMNS, Row, read_table
from tfedge.data.splits import parse_split_name
from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath

XYXY_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
XYWH_COLUMNS = ("x", "y", "boxwidth", "boxheight")  # x and y are the top left corner.
SIZE_COLUMNS = ("imageheight", "imagewidth")
COLUMN_ALIASES = {
    **dict.fromkeys(IMAGE_COLUMNS, "image"),
    **dict.fromkeys(("mask", "maskpath", "maskfile"), "mask"),
    **dict.fromkeys(("label", "tampered", "class"), "label"),
    **{name: name for name in ("kind", "split", "source", "width", "height")},
    **{name: name for name in XYXY_COLUMNS + XYWH_COLUMNS + SIZE_COLUMNS},
    **dict(zip(("x1", "y1", "x2", "y2"), XYXY_COLUMNS, strict=True)),
    **dict(zip(("left", "top", "w", "h"), XYWH_COLUMNS, strict=True)),
    **{"right": "xmax", "bottom": "ymax", "group": "source"},
}
ZERO_BASED_ALIASES = dict(zip(("x0", "y0", "x1", "y1"), XYXY_COLUMNS, strict=True))
# Columns that locate a tampered region in a format that is not read. Their names get a "?".
UNSUPPORTED = re.compile(
    r"b?box\w*|[xy](0|cent(er|re))|c(ent(er|re))?[xy]|polygon\w*|segmentation|rle"
)
LABELS = {
    **dict.fromkeys((*TAMPERED_NAMES, "1", "1.0", "true", "yes", "y"), True),
    **dict.fromkeys((*AUTHENTIC_NAMES, "0", "0.0", "false", "no", "n"), False),
}
NULL_VALUES = ("", "-", "na", "n/a", "nan", "none", "null", "negative")


def read_manifest(tree: FileTree, index: DatasetIndex) -> None:
    """Read every CSV or TSV file that has a recognized header row."""
    for path in tree.list_annotation_files(".csv", ".tsv"):
        rows = _read_rows(path, is_required=path == tree.annotation_file)
        if not rows and path == tree.annotation_file:
            index.skip(path, "it has no rows below its header", image_count=0)
        for image_rows in group_by(rows, _get_image_key).values():
            # One invalid row skips the image, since its box would otherwise become background.
            entries = []
            for line_number, row in image_rows:
                with index.skip_on_error(f"{path}, line {line_number}") as pending:
                    pending.tampered = LABELS.get(normalize_name(row.get("label", "")))
                    if row.get("decision") == "confirmed" and not row.get("label"):
                        _add_unlabelled_entry(index, _parse_row(tree, path, row, False), row)
                    else:
                        entries.append(_parse_row(tree, path, row, pending.tampered))
                    continue
                break
            else:
                index.entries += entries


def _get_image_key(numbered_row: tuple[int, Row]) -> tuple:
    line_number, row = numbered_row
    return row.get("image") or line_number, row.get("picture")


def _add_unlabelled_entry(index: DatasetIndex, entry: DatasetEntry, row: Row) -> None:
    """Record an image that a reviewer confirmed as something other than tampered."""
    finding = row.get("finding", "")
    index.unlabelled.append(replace(entry, tampered=None, manipulation_type=finding))
    reason = f"it was confirmed as {finding}, which is neither tampered nor untouched"
    index.skip(entry.name, reason, image_count=0)


def _read_rows(path: AnyPath, is_required: bool) -> list[tuple[int, Row]]:
    if (rows := read_table(path, _parse_column_names, _is_header)) is not None:
        return rows
    if is_required or "manifest" in normalize_name(path.name):
        expected = "an `image` column and a `mask`, `label` or `xmin, ymin, xmax, ymax` column"
        raise DataError(f"{path} has no header row with {expected}")
    return []


def _parse_column_names(words: list[str]) -> list[str]:
    """Return the canonical name of every column, or "" for an irrelevant one."""
    aliases = COLUMN_ALIASES | ZERO_BASED_ALIASES if "x0" in words else COLUMN_ALIASES
    if "reviewversion" in words:
        aliases = aliases | {name: name for name in review.REVIEW_COLUMNS}
    names = [aliases.get(word, f"?{word}" if UNSUPPORTED.fullmatch(word) else "") for word in words]
    if "xmax" in names and "xmin" not in names:
        names = [f"{name}min" if name in ("x", "y") else name for name in names]
    # An unqualified width is the box's if the box has no other, and otherwise the image's.
    prefix = "box" if "x" in names and not {"boxwidth", "xmax"} & set(names) else "image"
    return [prefix + name if name in ("width", "height") else name for name in names]


def _is_header(names: list[str]) -> bool:
    if "image" not in names or not {"mask", "label", "xmin", "x"} & set(names):
        return False
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise DataError(f"the manifest has two columns that mean `{duplicates[0]}`; rename one")
    return True


def _parse_row(tree: FileTree, path: AnyPath, row: Row, tampered: bool | None) -> DatasetEntry:
    cells = {name: cell for name, cell in row.items() if normalize_name(cell) not in NULL_VALUES}
    if "image" not in cells:
        raise DataError("the image cell is empty")
    if "label" in cells and tampered is None:
        raise DataError(f"label must be tampered/untouched, 1/0 or yes/no, not {row['label']!r}")
    if "split" in cells and not parse_split_name(cells["split"]):
        raise DataError(f"split must be train, validation or test, not {cells['split']!r}")
    mask = tree.resolve_image(cells["mask"], path) if "mask" in cells else None
    boxes = _parse_boxes(cells)
    if not (mask or boxes) and (names := [name[1:] for name in cells if name.startswith("?")]):
        raise DataError(f"the `{names[0]}` column is not supported; use xmin, ymin, xmax and ymax")
    size = [cells.get(name, "0") for name in SIZE_COLUMNS]
    if not all(re.fullmatch(r"\d+([.,]0{1,2})?", side) for side in size):
        raise DataError(f"the image's height and width must be integers; received {size}")
    if tampered is None and mask is None:
        if "label" in row and not boxes:
            raise DataError("it has no label, mask or box")
        tampered = bool(boxes)
    if boxes and tampered is False:
        raise DataError("it is labelled authentic, but has a box")
    entry = DatasetEntry(
        review.find_exact_path(cells) or tree.resolve_image(cells["image"], path),
        tampered,
        mask,
        boxes=boxes,
        annotated_size=tuple(int(re.split("[.,]", side)[0]) for side in size),
        manipulation_type=normalize_name(cells.get("kind", "")),
        sources=(normalize_name(cells["source"]),) if "source" in cells else (),
        split=parse_split_name(cells.get("split", "")) or tree.get_split(path),
    )
    return review.apply_review_cells(entry, cells)


def _parse_boxes(cells: Row) -> tuple[tuple[float, ...], ...]:
    """Return the one box of a row, or none."""
    is_xyxy = bool(cells.keys() & XYXY_COLUMNS)
    if not (is_xyxy or "x" in cells or "y" in cells):
        return ()
    values = [cells.get(name, "") for name in (XYXY_COLUMNS if is_xyxy else XYWH_COLUMNS)]
    try:
        # A comma is a decimal separator unless three digits follow it: 1,200 is ambiguous.
        x0, y0, x1, y1 = (float(re.sub(r",(?!\d{3}$)", ".", value)) for value in values)
    except ValueError:
        raise DataError(f"a box must be 4 numbers, such as 12 or 12.5; received {values}") from None
    return ((x0, y0, x1, y1) if is_xyxy else (x0, y0, x0 + x1, y0 + y1),)
