"""Detects the layout of a labelled dataset and reads its index."""

from collections.abc import Callable
from dataclasses import replace

from tfedge.data.index import DatasetIndex, Polarity, format_reasons
from tfedge.data.layouts import annotations, benchmarks, casia, coco, directories, manifest, voc
from tfedge.data.layouts.file_tree import FileTree
from tfedge.data.layouts.loading import infer_polarity
from tfedge.errors import DataError
from tfedge.utils.paths import PathLike, parse_path

# A reader adds entries and notes to the index, and adds nothing if its layout is absent.
# They are tried in this order: an annotation file is more specific than directory names.
READERS: dict[str, Callable[[FileTree, DatasetIndex], None]] = {
    "nist16": benchmarks.read_nist16,
    "casia": casia.read_casia,
    "columbia": benchmarks.read_columbia,
    "coverage": benchmarks.read_coverage,
    "imd2020": benchmarks.read_imd2020,
    "csv": manifest.read_manifest,
    "benco": annotations.read_benco,
    "coco": coco.read_coco,
    "voc": voc.read_voc,
    "masks": directories.read_mask_directories,
    "rgbn": annotations.read_rgbn,
    "labelled": directories.read_class_directories,
}
FILE_LAYOUTS = ("nist16", "csv", "benco", "coco", "voc", "rgbn")
# Notes alone do not identify these in a directory: a README can resemble an RGB-N list.
AMBIGUOUS_LAYOUTS = ("columbia", "rgbn", "labelled")


def read_index(
    source: PathLike, layout: str | None = None, polarity: Polarity = "auto"
) -> DatasetIndex:
    """Index the dataset at `source`, without decoding its images.

    Args:
        source: A directory, or an annotation file in the dataset's root directory.
        layout: A key of `READERS`, or None to detect the layout.
        polarity: How masks mark tampered pixels. Benchmark layouts define their own.

    Raises:
        DataError: `source` does not have the layout, or has no usable image.
    """
    if layout is not None and layout not in READERS:
        raise DataError(f"layout must be one of {', '.join(READERS)}; received {layout!r}")
    tree = FileTree(path := parse_path(source))
    for name in [layout] if layout else FILE_LAYOUTS if tree.annotation_file else READERS:
        index = DatasetIndex(tree.root, path.parent if tree.annotation_file else path, name)
        READERS[name](tree, index)
        index.merge_duplicates()
        if index.entries:
            polarity = infer_polarity(index.entries) if polarity == "auto" else polarity
            index.entries = [
                replace(entry, polarity=polarity) if entry.polarity == "auto" else entry
                for entry in index.entries
            ]
            return index
        if index.notes and (tree.annotation_file or name not in AMBIGUOUS_LAYOUTS):
            reasons = format_reasons(index.notes)
            raise DataError(f"{source} has the {name} layout, but no usable image{reasons}")
    expected = f"the {layout} layout" if layout else f"any known layout ({', '.join(READERS)})"
    raise DataError(f"{source} does not have {expected}")
