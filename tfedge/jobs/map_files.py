"""Names, writes and reuses the mask and heatmap PNGs of each image, model and threshold."""

import base64
import hashlib
import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath

import numpy as np
from PIL import Image

from tfedge.data.layouts.file_tree import normalize_name
from tfedge.errors import DataError, ImageError
from tfedge.imaging.reading import read_image
from tfedge.jobs.inputs import InputFile
from tfedge.report.tagged_png import read_png_tag, write_tagged_png
from tfedge.report.text import Row
from tfedge.report.thumbnails import OVERLAY_LEVEL_COUNT, compute_overlay_levels
from tfedge.structures import EMPTY_HEATMAP, Result
from tfedge.utils.paths import AnyPath, get_path_parts, parse_path, resolve_path

MAX_STEM_BYTES = 230
MAP_COLUMNS = ("mask", "heatmap")


def assign_map_stems(inputs: dict[AnyPath, InputFile], directories: Iterable[AnyPath]) -> None:
    """Set a unique `map_stem` in each of `inputs`.

    It is the file's stem, or its path below their common directory if files have the same stem.

    Raises:
        DataError: If a map in `directories` would overwrite a file that is not an earlier map.
    """
    stems = {
        file: _truncate_stem(file.path.stem) for file in inputs.values() if not file.is_skipped
    }
    counts = Counter(map(normalize_name, stems.values()))
    conflicts = [file for file, stem in stems.items() if counts[normalize_name(stem)] > 1]
    parents = [get_path_parts(file.path)[:-1] for file in conflicts]
    common_depth = len(os.path.commonprefix(parents))  # noqa: RUF071 (compares whole components)
    used_stems = {stem for stem, count in counts.items() if count == 1}
    for file in conflicts:
        joined_path = "_".join(get_path_parts(file.path)[common_depth:])
        stems[file] = _truncate_stem(joined_path[::-1])[::-1]  # Keep the end, which is distinct.
        while normalize_name(stems[file]) in used_stems:
            stems[file] += "_"
        used_stems.add(normalize_name(stems[file]))
    for directory in directories:
        # One listing replaces a request for each path. Some file systems ignore case.
        entries: Iterable[AnyPath] = directory.iterdir() if directory.is_dir() else ()
        names = {normalize_name(path.name) for path in entries}
        for path in (directory / f"{stem}.png" for stem in stems.values()):
            if resolve_path(path) in inputs:
                raise DataError(f"a map would overwrite the input {path}; choose another directory")
            if normalize_name(path.name) in names and read_png_tag(path) is None and path.exists():
                raise DataError(f"{path} would be overwritten, and tfedge did not write it")
    inputs |= {path: file._replace(map_stem=stems.get(file, "")) for path, file in inputs.items()}


def _truncate_stem(stem: str) -> str:
    """Truncate to `MAX_STEM_BYTES` at a character boundary."""
    while sum(len(os.fsencode(character)) for character in stem) > MAX_STEM_BYTES:
        stem = stem[: min(len(stem) - 1, MAX_STEM_BYTES)]
    return stem


def compute_map_tags(
    column: str, row: Row, input_path: AnyPath, by_content: bool = True
) -> list[str]:
    """Compute the tags that identify the PNG of `row[column]` for the resolved `input_path`.

    With `by_content`, rows of a results file refer to the PNG, so other bytes at the same path or
    another threshold must not replace it.

    Returns:
        The current tag and, for a mask, that of version 1, whose masks are raw heatmaps of an
        unnamed model.
    """
    number, threshold = row.get("picture") or 1, column == "mask" and row["threshold"]
    image = f"{row['sha256']} {threshold}" if by_content else input_path
    identities = [f"{column} {image} {number} {row['model_id']}"]
    if column == "mask":
        identities.append(f"{input_path} {number} {by_content and row['sha256']}")
    return [hashlib.sha256(os.fsencode(identity)).hexdigest() for identity in identities]


def write_map(path: AnyPath, row: Row, pixels: np.ndarray, tags: list[str]) -> AnyPath:
    """Write at `path`, or beside it if that file has none of `tags`, and return the path used."""
    stem = f"{path.stem}-{row['picture']}" if row.get("picture") else path.stem
    hashed_path = path.with_name(f"{stem}-{tags[0][:8]}.png")
    # Another input may be named a-2, so the map of a page or member always has the hash.
    for candidate in [hashed_path] if row.get("picture") else [path, hashed_path]:
        if not candidate.exists() or read_png_tag(candidate) in tags:
            write_tagged_png(candidate, pixels, tags[0])
            return candidate
    raise DataError(f"{hashed_path} would be overwritten, and is not the map of {row['path']}")


def encode_overlay(result: Result) -> str | None:
    """Encode a small mask as a base64 PNG, from which any later run can render the report."""
    if result.tampered is False:
        return None
    image = Image.fromarray(compute_overlay_levels(result))
    image.putpalette(np.linspace(0, 255, OVERLAY_LEVEL_COUNT, dtype=np.uint8).repeat(3).tobytes())
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def decode_overlay(overlay: str | None) -> np.ndarray:
    """Invert `encode_overlay`: uint8 (h, w)."""
    return read_image(base64.b64decode(overlay)).pixels[..., 0] if overlay else EMPTY_HEATMAP


def read_stored_map(row: Row, input_path: AnyPath) -> np.ndarray:
    """Read the overlay of `row`, its mask or its heatmap. Without any, return `EMPTY_HEATMAP`."""
    if row["overlay"] or row["tampered"] is False:
        return decode_overlay(row["overlay"])
    for column in filter(row.get, MAP_COLUMNS):
        path = row["locations"].get(column) or parse_path(row[column])
        if read_png_tag(path) in compute_map_tags(column, row, input_path):
            with suppress(ImageError):
                return read_image(path).pixels[..., 0]
    return EMPTY_HEATMAP


def reuse_maps(row: Row, input_path: AnyPath, directories: Mapping[str, AnyPath]) -> bool:
    """Return whether `directories`, by column, contain the maps of `row`; update its paths."""
    for column, directory in directories.items():
        if not row[column]:
            return False
        location = row["locations"].get(column)
        path = directory / (location or PurePath(row[column])).name
        tags = compute_map_tags(column, row, input_path)
        if (tag := read_png_tag(path)) not in tags:
            return False
        if tag != tags[0]:
            # A version 1 mask is the raw heatmap, so upgrading it needs no model.
            try:
                result = Result.from_dict(row, read_image(path).pixels[..., 0])
            except ImageError:
                return False
            write_tagged_png(path, result.mask_uint8, tags[0])
        row["locations"][column] = resolve_path(path)
        if location not in (None, row["locations"][column]):
            row[column] = str(path)
    return True


def clear_shared_masks(rows: Iterable[Row]) -> None:
    """Clear `mask` in version 1 rows whose models or thresholds overwrote one another's file."""
    rows_by_mask = defaultdict(list)
    for row in rows:
        if row["mask"] and "mask" not in row["locations"]:
            rows_by_mask[PurePath(row["mask"]).name, row["sha256"]].append(row)
    for mask_rows in rows_by_mask.values():
        if len({(row["model_id"], row["threshold"]) for row in mask_rows}) > 1:
            for row in mask_rows:
                row["mask"] = None
