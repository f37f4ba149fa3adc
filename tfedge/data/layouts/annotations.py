"""Reads annotation files, and the two list layouts: IMDL-BenCo's and RGB-N's."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tfedge.data.index import AUTHENTIC_NAMES, DatasetEntry, DatasetIndex
from tfedge.data.layouts.file_tree import FileTree, normalize_name
from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath

RGBN_LINE = re.compile(rb"\S(?:[ \t]+-?[\d.]+){4}")
RGBN_BOX = re.compile(r"\s+([-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?)" * 4 + r"(?:\s+([a-z]\S*))?", re.I)


def read_text(path: AnyPath) -> str:
    """Decode `path` as UTF-8, with or without a byte order mark."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text; in Excel, save it as 'CSV UTF-8'") from error


def read_json_files(tree: FileTree, root_type: type) -> Iterator[tuple[AnyPath, Any]]:
    """Yield the path and content of every JSON file whose top-level value is a `root_type`."""
    for path in tree.list_annotation_files(".json"):
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise DataError(f"{path} is not valid JSON: {error}") from error
        if isinstance(content, root_type):
            yield path, content


def read_benco(tree: FileTree, index: DatasetIndex) -> None:
    """Read JSON lists of [image, mask or "Negative"] pairs."""
    for path, pairs in read_json_files(tree, list):
        if not any(isinstance(pair, list) for pair in pairs):
            continue
        for number, pair in enumerate(pairs, 1):
            with index.skip_on_error(f"{path}, entry {number}") as pending:
                image_name, mask_name = pair
                pending.tampered = normalize_name(mask_name.strip()) != "negative"
                mask = tree.resolve_image(mask_name, path) if pending.tampered else None
                image, split = tree.resolve_image(image_name, path), tree.get_split(path)
                entry = DatasetEntry(image, None if mask else False, mask, split=split)
                index.entries.append(entry)


def read_rgbn(tree: FileTree, index: DatasetIndex) -> None:
    """Read one image per line: `name x1 y1 x2 y2 [label]`, with the box and label repeated."""
    for path in tree.list_annotation_files(".txt", ".lst"):
        if not RGBN_LINE.search(path.read_bytes()):
            continue
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if line.strip():
                with index.skip_on_error(f"{path}, line {number}"):
                    index.entries.append(_parse_rgbn_line(tree, path, line.strip()))


def _parse_rgbn_line(tree: FileTree, path: AnyPath, line: str) -> DatasetEntry:
    name = RGBN_BOX.split(line)[0]
    if unparsed := RGBN_BOX.sub("", line.removeprefix(name)).strip():
        raise DataError(f"{unparsed!r} is not part of `name x1 y1 x2 y2 [label]`")
    boxes = tuple(
        tuple(map(float, corners))
        for *corners, label in RGBN_BOX.findall(line)
        if normalize_name(label) not in AUTHENTIC_NAMES
    )
    image = tree.resolve_image(name, path)
    return DatasetEntry(image, bool(boxes), boxes=boxes, split=tree.get_split(path))
