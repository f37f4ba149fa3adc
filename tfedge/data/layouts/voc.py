"""Pascal VOC: one XML file per image, and masks in `SegmentationClass`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, ParseError, fromstring

from tfedge.data.index import AUTHENTIC_NAMES, Box, Color, DatasetEntry, DatasetIndex, group_by
from tfedge.data.layouts.annotations import read_text
from tfedge.data.layouts.file_tree import FileTree, get_stem, normalize_name
from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath

# In order of preference. Labelme writes its masks to the first two, beside visualizations.
MASK_VARIANTS = ("classpng", "class", "classaug", "objectpng", "object")
MASK_DIRECTORIES = [f"segmentation{variant}" for variant in MASK_VARIANTS]
LABEL_DIRECTORY = re.compile(r"segmentation(class|object)\w*|annotationsvisualization")
ENCODING_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([^"']+)""")
LABEL_MAP_LINE = re.compile(r"^([^#:\n]+):(\d+),(\d+),(\d+)", re.MULTILINE)


def read_voc(tree: FileTree, index: DatasetIndex) -> None:
    """Read the XML files and, in a directory, the masks of images that have no XML file."""
    if tree.annotation_file and not tree.list_annotation_files(".xml"):
        return
    image_tree, masks = FileTree(tree.root), []
    image_tree.images = []
    for path in tree.images:
        if not any(map(LABEL_DIRECTORY.fullmatch, tree.get_directories(path))):
            image_tree.images.append(path)
        elif tree.is_under(path, set(MASK_DIRECTORIES)):
            masks.append(path)
    masks_by_stem = group_by(sorted(masks), get_stem)
    failed_stems: set[str] = set()
    for path in tree.list_annotation_files(".xml"):
        # In a directory, a skipped image is counted below, whether or not it has an XML file.
        with index.skip_on_error(path, image_count=int(bool(tree.annotation_file))):
            if (root := _parse_annotation(image_tree, path)) is not None:
                image = _find_image(image_tree, path, root)
                mask = _select_mask(tree, image, masks_by_stem.get(get_stem(image), []))
                index.entries.append(_create_entry(tree, image, root, mask))
            continue
        failed_stems.add(get_stem(path))
    if not tree.annotation_file and (index.entries or index.notes or masks):
        for image in sorted(set(image_tree.images) - {entry.image for entry in index.entries}):
            with index.skip_on_error(image):
                mask = _select_mask(tree, image, masks_by_stem.get(get_stem(image), []))
                if mask is None or get_stem(image) in failed_stems:
                    raise DataError("it has no usable XML file")
                index.entries.append(DatasetEntry(image, None, mask, split=tree.get_split(image)))
        unused_stems = masks_by_stem.keys() - map(get_stem, image_tree.images)
        index.skip_unused_masks(masks_by_stem[stem][0] for stem in unused_stems)
    colors = tuple(_read_authentic_colors(tree)) if index.entries else ()
    index.entries = [replace(entry, authentic_colors=colors) for entry in index.entries]


def _parse_annotation(tree: FileTree, path: AnyPath) -> Element | None:
    """Return the root, with lowercase tags and no namespaces; None for another type of XML."""
    content = path.read_bytes()
    declaration = ENCODING_DECLARATION.match(content)
    encoding = declaration[1].decode("latin-1") if declaration else ""
    try:
        # Expat does not support multi-byte encodings such as GB2312.
        root = fromstring(content.decode(encoding).lstrip() if encoding else content)
    except (ParseError, LookupError, ValueError) as error:
        if not (b"<annotation" in content or get_stem(path) in tree.images_by_name):
            return None
        expected = f"its declared encoding, {encoding}" if encoding else "the encoding UTF-8"
        raise DataError(f"it is not well-formed XML in {expected}: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root if root.tag == "annotation" else None


def _find_image(tree: FileTree, path: AnyPath, root: Element) -> AnyPath:
    # LabelImg pairs files by stem, and <filename> becomes stale when they are renamed.
    same_stem = tree.images_by_name.get(get_stem(path), [])
    siblings = [image for image in same_stem if image.parent == path.parent]
    if len(siblings) == 1:
        return siblings[0]
    filename = PurePosixPath(root.findtext("filename", "").strip().replace("\\", "/"))
    is_stale = same_stem and normalize_name(filename.stem) != get_stem(path)
    return tree.resolve_image(path.stem if is_stale or not filename.name else filename.name, path)


def _select_mask(tree: FileTree, image: AnyPath, candidates: list[AnyPath]) -> AnyPath | None:
    """Prefer the fewest directories that `image` does not share, then `MASK_DIRECTORIES`."""

    def compute_rank(mask: AnyPath) -> tuple[int, int]:
        directories = set(tree.get_directories(mask))
        preference = min(map(MASK_DIRECTORIES.index, directories.intersection(MASK_DIRECTORIES)))
        return len(directories.difference(tree.get_directories(image))), preference

    if not candidates:
        return None
    mask, *others = min(group_by(candidates, compute_rank).items())[1]
    if others:
        raise DataError(f"both {mask} and {others[0]} could be the mask of {image.name}")
    return mask


def _create_entry(
    tree: FileTree, image: AnyPath, root: Element, mask: AnyPath | None
) -> DatasetEntry:
    names = {node: node.findtext("name", "").strip() for node in root.iter("object")}
    regions = [node for node, name in names.items() if normalize_name(name) not in AUTHENTIC_NAMES]
    # With a mask, an object needs no box.
    boxed = [node for node in regions if not mask or node.find("bndbox") is not None]
    boxes = tuple(map(_read_box, boxed))
    if not (mask or names) and root.findtext("segmented", "").strip() == "1":
        raise DataError("<segmented> is 1, but SegmentationClass has no mask for it")
    sides = (root.findtext(f"size/{side}", "").strip() for side in ("height", "width"))
    size, split = tuple(int(float(side or 0)) for side in sides), tree.get_split(image)
    tampered = bool(regions) if regions or not mask else None
    return DatasetEntry(image, tampered, mask, boxes=boxes, annotated_size=size, split=split)


def _read_box(region: Element) -> Box:
    values = [region.findtext(f"bndbox/{side}", "") for side in ("xmin", "ymin", "xmax", "ymax")]
    if not all(values):
        raise DataError("an <object> has no <bndbox> with xmin, ymin, xmax and ymax")
    return tuple(map(float, values))


def _read_authentic_colors(tree: FileTree) -> Iterator[Color]:
    """Read CVAT's labelmap.txt, whose lines are `name:r,g,b::`."""
    for path in (path for path in tree.files if normalize_name(path.name) == "labelmap.txt"):
        for name, *channels in LABEL_MAP_LINE.findall(read_text(path)):
            color = tuple(map(int, channels))
            if normalize_name(name.strip()) in AUTHENTIC_NAMES | {"background"} and any(color):
                yield color
