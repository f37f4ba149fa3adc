"""Columbia, COVERAGE, NIST16 and IMD2020 in their published layouts."""

import csv
import re
from dataclasses import replace

from tfedge.data.index import DatasetEntry, DatasetIndex
from tfedge.data.layouts.annotations import read_text
from tfedge.data.layouts.file_tree import FileTree, get_stem, normalize_name
from tfedge.utils.paths import AnyPath, read_header

COVERAGE_MASK = re.compile(r"\d+forged$", re.IGNORECASE)
NIST16_TYPES = {"Removal": "removal", "Splice": "splice", "CopyClone": "copy-move"}


def read_columbia(tree: FileTree, index: DatasetIndex) -> None:
    """Read `4cam_auth`, and `4cam_splc` with its `edgemask` directory."""
    by_stem = {(path.parent, get_stem(path)): path for path in tree.images}
    for path in tree.images:
        directory = (tree.get_directories(path) or [tree.root_name])[-1]
        if directory not in ("4cam_auth", "4cam_splc"):
            continue
        if "_old" in get_stem(path):
            index.skip(path, "an obsolete version of another image", image_count=0)
        elif directory == "4cam_auth":  # These have masks too, which are meaningless.
            _add_entry(index, DatasetEntry(path, False, paper_split="test"))
        else:
            mask = by_stem.get((path.parent / "edgemask", f"{get_stem(path)}_edgemask"))
            entry = DatasetEntry(path, True, mask, "green", paper_split="test")
            _add_entry(index, entry, "splice")


def read_coverage(tree: FileTree, index: DatasetIndex) -> None:
    """Read the authentic images `N`, the tampered images `Nt` and their masks `Nforged`."""
    masks = {get_stem(path): path for path in tree.images if COVERAGE_MASK.match(path.stem)}
    mask_directories = {path.parent for path in masks.values()}
    for path in tree.images if masks else ():
        name = re.fullmatch(r"(\d+)(t?)", get_stem(path))
        if name and path.parent not in mask_directories:
            mask = masks.get(f"{name[1]}forged") if name[2] else None
            entry = DatasetEntry(path, bool(name[2]), mask, "white", sources=(name[1],))
            _add_entry(index, entry, "copy-move")


def read_imd2020(tree: FileTree, index: DatasetIndex) -> None:
    """Read one directory `X` per source image `X_orig`, with its forgeries and their masks."""
    by_stem = {(path.parent, get_stem(path)): path for path in tree.images}
    if not any(stem == normalize_name(f"{parent.name}_orig") for parent, stem in by_stem):
        return
    for path in tree.images:
        if not (stem := get_stem(path)).endswith("_mask"):
            tampered, sources = not stem.endswith("_orig"), (path.parent.name,)
            mask = by_stem.get((path.parent, f"{stem}_mask")) if tampered else None
            _add_entry(index, DatasetEntry(path, tampered, mask, "white", sources=sources))


def read_nist16(tree: FileTree, index: DatasetIndex) -> None:
    """Read the reference table of the manipulation task, in either of its two schemas."""
    tables = list(filter(_is_nist16_table, tree.list_annotation_files(".csv")))
    if not tables:
        return
    # The tables of the removal and splice tasks list the same probes again.
    table = min(tables, key=lambda path: "manipulation" not in get_stem(path))
    root = next((parent for parent in table.parents if (parent / "probe").is_dir()), tree.root)
    lines = read_text(table).splitlines()
    for row in csv.DictReader(lines, delimiter="|", quoting=csv.QUOTE_NONE, restval=""):
        probe = row.get("ProbeFileName") or row.get("ImgFName", "")
        if not (root / probe).is_file():
            # The table covers the entire release, of which users download parts.
            index.skip(root / probe, "it is in the table but not on disk", image_count=0)
            continue
        tampered = (row.get("IsTarget") or row.get("isTarget")) == "Y"
        mask_name = row.get("ProbeMaskFileName") or row.get("MaskFName")
        mask = root / mask_name if tampered and mask_name else None
        names = probe, row.get("BaseFileName"), row.get("CorrespondingControlFileName")
        sources = tuple(filter(None, names))
        flags = (key for key in NIST16_TYPES if row.get(f"IsManipulationType{key}") == "Y")
        entry = DatasetEntry(root / probe, tampered, mask, "black", sources=sources)
        _add_entry(index, entry, next(map(NIST16_TYPES.__getitem__, flags), ""))


def _is_nist16_table(path: AnyPath) -> bool:
    header = read_header(path, 2000).partition(b"\n")[0]
    return b"TaskID|" in header and b"|istarget" in header.lower()


def _add_entry(index: DatasetIndex, entry: DatasetEntry, manipulation_type: str = "") -> None:
    if not entry.tampered:
        index.entries.append(entry)
    elif entry.mask:
        index.entries.append(replace(entry, manipulation_type=manipulation_type))
    else:
        index.skip(entry.image, "it has no mask", tampered=True)
