"""COCO JSON, in which every annotation is a tampered region unless its category is authentic."""

from collections.abc import Set
from typing import Any

import numpy as np

from tfedge.data.index import AUTHENTIC_NAMES, Box, DatasetEntry, DatasetIndex, group_by
from tfedge.data.layouts.annotations import read_json_files
from tfedge.data.layouts.file_tree import FileTree, normalize_name
from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath

type Json = dict[str, Any]
OBJECT_CATEGORIES = {"person", "bicycle", "car"}


def read_coco(tree: FileTree, index: DatasetIndex) -> None:
    """Read every JSON file that has the keys "images" and "annotations"."""
    for path, document in read_json_files(tree, dict):
        if {"images", "annotations"} <= document.keys():
            images = document["images"]
            with index.skip_on_error(path, len(images) if isinstance(images, list) else 1):
                _read_document(tree, path, document, index)


def _read_document(tree: FileTree, path: AnyPath, document: Json, index: DatasetIndex) -> None:
    categories = {
        category_id: {normalize_name(category["name"].strip()) for category in entries}
        for category_id, entries in _group_by_id(document.get("categories") or [], "id").items()
    }
    if set().union(*categories.values()) >= OBJECT_CATEGORIES:
        reason = "it annotates objects, not tampered regions; pass it to `tfedge synth` instead"
        index.skip(path, reason, image_count=0)
        return
    images = _group_by_id(document["images"], "id")
    annotations = _group_by_id(document["annotations"], "image_id")
    if unmatched_ids := [image_id for image_id in annotations if image_id not in images]:
        _validate_no_id_offset(images.keys(), annotations.keys())
    for image_id in unmatched_ids:
        reason = f"its image_id {image_id} is the id of no image"
        index.skip(f"{path}, annotation of image {image_id}", reason, tampered=True)

    for image_id, entries in images.items():
        is_duplicate = len({str(image.get("file_name")) for image in entries}) > 1
        for image in entries:
            location = f"{path}, image {image.get('file_name', image_id)}"
            with index.skip_on_error(location) as pending:
                regions = _select_tampered(annotations.get(image_id, []), categories)
                # An id that no annotation refers to can be shared without ambiguity.
                if regions and is_duplicate:
                    raise DataError(f"{len(entries)} images have the id {image_id}")
                if not regions and unmatched_ids:
                    raise DataError(f"the unmatched image_id {unmatched_ids[0]} could refer to it")
                pending.tampered = bool(regions)
                index.entries.append(_create_entry(tree, path, image, regions))


def _group_by_id(entries: list[Json], key: str) -> dict[str, list[Json]]:
    return group_by(entries, lambda entry: _normalize_id(entry[key]))


def _normalize_id(value: object) -> str:
    """Exporters write one id as 1, 1.0 or "1"."""
    return str(value).strip().removesuffix(".0")


def _validate_no_id_offset(image_ids: Set[str], annotated_ids: Set[str]) -> None:
    """If one list counts from 0 and the other from 1, the ids that match are wrong too."""
    if all(map(str.isdecimal, image_ids | annotated_ids)):
        for offset in (-1, 1):
            if {str(int(image_id) + offset) for image_id in annotated_ids} == image_ids:
                raise DataError(f"every annotation's image_id is off by {-offset:+} from `images`")


def _select_tampered(annotations: list[Json], categories: dict[str, set[str]]) -> list[Json]:
    def is_tampered(annotation: Json) -> bool:
        category_id = _normalize_id(annotation.get("category_id"))
        labels = {name not in AUTHENTIC_NAMES for name in categories.get(category_id, ())}
        if len(labels) != 1:
            raise DataError(f"category_id {category_id} must identify exactly one category")
        return labels.pop()

    has_authentic_category = any(names & AUTHENTIC_NAMES for names in categories.values())
    return list(filter(is_tampered, annotations)) if has_authentic_category else annotations


def _create_entry(tree: FileTree, path: AnyPath, image: Json, regions: list[Json]) -> DatasetEntry:
    segmentations = tuple(map(_read_segmentation, regions))
    is_segmented = all(segmentations)
    return DatasetEntry(
        tree.resolve_image(image["file_name"], path),
        bool(regions),
        segmentations=segmentations if is_segmented else (),
        boxes=() if is_segmented else tuple(map(_read_box, regions, segmentations, strict=True)),
        annotated_size=tuple(int(float(image.get(side) or 0)) for side in ("height", "width")),
        split=tree.get_split(path),
    )


def _read_segmentation(annotation: Json) -> list | dict:
    """Return the run lengths, or the polygons that have an area; empty if there are none."""
    segmentation = annotation.get("segmentation") or []
    if isinstance(segmentation, dict):
        return segmentation if segmentation.get("counts") else []
    if not all(isinstance(polygon, list | None) for polygon in segmentation):
        segmentation = [segmentation]
    polygons = (np.array(polygon or [], float).reshape(-1, 2) for polygon in segmentation)
    return [xy.tolist() for xy in polygons if len(xy) >= 3 and np.ptp(xy, axis=0).min() >= 1]


def _read_box(annotation: Json, segmentation: list | dict) -> Box:
    if annotation.get("bbox"):
        x, y, width, height = map(float, annotation["bbox"])
        return x, y, x + width, y + height
    if not segmentation or isinstance(segmentation, dict):
        raise DataError("an annotation has neither a polygon nor a bbox")
    points = np.concatenate(segmentation)
    return *points.min(axis=0).tolist(), *points.max(axis=0).tolist()
