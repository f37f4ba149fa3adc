"""Layouts without annotation files: images/ with masks/, and tampered/ with untouched/."""

import re

from tfedge.data.index import AUTHENTIC_NAMES, TAMPERED_NAMES, DatasetEntry, DatasetIndex, group_by
from tfedge.data.layouts.file_tree import FileTree, get_stem, normalize_name
from tfedge.utils.paths import AnyPath

IMAGE_DIRECTORIES = {"images", "image", "imgs", "img"}
MASK_DIRECTORIES = {"masks", "mask", "gt", "groundtruth", "ground_truth"}
MASK_SUFFIX = re.compile(r"[-_. ](mask|gt)$")


def read_mask_directories(tree: FileTree, index: DatasetIndex) -> None:
    """Pair images with the masks that have their subdirectories and stem, plus `MASK_SUFFIX`."""
    masks = [path for path in tree.images if tree.is_under(path, MASK_DIRECTORIES)]
    if not masks:
        return
    images = sorted(set(tree.images) - set(masks))
    role_names = IMAGE_DIRECTORIES | MASK_DIRECTORIES | TAMPERED_NAMES

    def get_key(path: AnyPath, name: str = "") -> tuple[str, ...]:
        directories = (part for part in tree.get_directories(path) if part not in role_names)
        return *directories, name or get_stem(path)

    by_stem, images_by_stem = group_by(masks, get_key), group_by(images, get_key)
    by_prefix = group_by(masks, lambda path: get_key(path, MASK_SUFFIX.sub("", get_stem(path))))
    unused = set(masks)
    for image in images:
        key = get_key(image)
        # A mask that is named after the full file name, a.jpg.png, tells a.jpg from a.png.
        exact = by_prefix.get(get_key(image, normalize_name(image.name)))
        matches = exact or by_stem.get(key) or by_prefix.get(key, [])
        unused.difference_update(matches)
        tampered = tree.is_under(image, TAMPERED_NAMES) or None
        if tree.is_under(image, AUTHENTIC_NAMES):
            index.entries.append(_create_entry(tree, image, False))
        elif not matches:
            index.skip(image, "it has no mask; an authentic image needs a black one", tampered)
        elif len(matches) > 1:
            index.skip(image, f"{matches[0].name} or {matches[1].name} could be its mask", tampered)
        elif not exact and len(images_by_stem[key]) > 1:
            index.skip(image, f"{matches[0].name} could also be another image's mask", tampered)
        else:
            index.entries.append(_create_entry(tree, image, tampered, matches[0]))
    index.skip_unused_masks(unused)


def read_class_directories(tree: FileTree, index: DatasetIndex) -> None:
    """Label every image by the name of a directory above it."""
    for path in tree.images:
        tampered = tree.is_under(path, TAMPERED_NAMES)
        if tampered == tree.is_under(path, AUTHENTIC_NAMES):
            index.skip(path, "its directories must name exactly one class: tampered or untouched")
        else:
            index.entries.append(_create_entry(tree, path, tampered))


def _create_entry(
    tree: FileTree, path: AnyPath, tampered: bool | None, mask: AnyPath | None = None
) -> DatasetEntry:
    return DatasetEntry(path, tampered, mask, sources=(get_stem(path),), split=tree.get_split(path))
