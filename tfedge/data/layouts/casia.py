"""CASIA v1 and v2, whose file names encode the labels and whose masks are often misnamed."""

import re
from collections.abc import Callable
from dataclasses import replace

from tfedge.data.index import DatasetEntry, DatasetIndex, Note, group_by
from tfedge.data.layouts.file_tree import FileTree, get_stem
from tfedge.utils.paths import AnyPath

TAMPERED_STEM = re.compile(r"(sp|tp)_[ds]_.*\d", re.IGNORECASE)
AUTHENTIC_STEM = re.compile(r"au_[a-z]{3}_?\d+", re.IGNORECASE)
SOURCE_NAME = re.compile(r"([a-z]{3})_?(\d{4,5})")
MASK_SUFFIX = re.compile(r"_gt\d*$")


def read_casia(tree: FileTree, index: DatasetIndex) -> None:
    """Read the images `Au_*`, `Sp_*` and `Tp_*`, and the masks `*_gt`, from any directories."""
    paths = [path for path in tree.images if TAMPERED_STEM.match(path.stem)]
    masks = [path for path in paths if MASK_SUFFIX.search(get_stem(path))]
    if not masks:
        return
    images = sorted(set(paths) - set(masks))
    pairs = _match_masks(images, masks)
    for image in images:
        if (mask := pairs.get(image)) is None:
            index.skip(image, "no mask has its name, or its number and source images", True)
            continue
        if _get_name(mask) != _get_name(image):
            reason = f"paired with {mask.name} by its number and source images"
            index.notes.append(Note("repaired", str(image), reason))
        index.entries.append(_create_entry(image, mask))
    index.skip_unused_masks(set(masks) - set(pairs.values()))
    authentic_images = (path for path in tree.images if AUTHENTIC_STEM.match(path.stem))
    index.entries += map(_create_entry, authentic_images)


def _create_entry(image: AnyPath, mask: AnyPath | None = None) -> DatasetEntry:
    # The paper trains on v2, whose numbers have five digits, and tests on v1.
    split = "train" if _get_name(image).startswith("tp") or len(_get_number(image)) == 5 else "test"
    sources = tuple(sorted(_get_sources(image) | _get_sources(mask or image)))
    entry = DatasetEntry(image, bool(mask), mask, "white", sources=sources, paper_split=split)
    # Where the two names differ, the mask's is the corrected one.
    manipulation_type = "splice" if mask and _get_name(mask)[3] == "d" else "copy-move"
    return replace(entry, manipulation_type=manipulation_type) if mask else entry


def _match_masks(images: list[AnyPath], masks: list[AnyPath]) -> dict[AnyPath, AnyPath]:
    """Apply progressively looser rules, accepting only matches that are unique both ways."""
    pairs: dict[AnyPath, AnyPath] = {}
    rules: list[Callable[[AnyPath, AnyPath], bool]] = [
        lambda image, mask: _get_name(image) == _get_name(mask),
        lambda image, mask: _get_sources(image) == _get_sources(mask),
        lambda image, mask: bool(_get_sources(image) & _get_sources(mask)),
    ]
    for is_match in rules:
        unmatched = group_by(set(masks) - set(pairs.values()), _get_number)
        images_by_mask: dict[AnyPath, list[AnyPath]] = {}
        for image in (image for image in images if image not in pairs):
            same_number = unmatched.get(_get_number(image), ())
            matches = [mask for mask in same_number if is_match(image, mask)]
            if len(matches) == 1:
                images_by_mask.setdefault(matches[0], []).append(image)
        for mask, candidates in images_by_mask.items():
            # A download can contain an image twice under one name; the first copy is used.
            if len(set(map(_get_name, candidates))) == 1:
                pairs[candidates[0]] = mask
    return pairs


def _get_name(path: AnyPath) -> str:
    return MASK_SUFFIX.sub("", get_stem(path))


def _get_number(path: AnyPath) -> str:
    return re.findall(r"\d+", _get_name(path))[-1]


def _get_sources(path: AnyPath) -> set[str]:
    return {category + number for category, number in SOURCE_NAME.findall(_get_name(path))}
