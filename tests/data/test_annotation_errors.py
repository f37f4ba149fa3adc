"""Inconsistent annotations give the correct label or a reported skip, never a wrong label."""

import json
from collections import Counter
from contextlib import nullcontext

import cv2
import numpy as np
import pytest

from tests.support import create_box_mask, create_test_image, save_test_image
from tfedge.data.index import DatasetEntry
from tfedge.data.layouts import read_index
from tfedge.data.layouts.loading import load_entries, load_entry
from tfedge.data.records.convert import validate_class_retention
from tfedge.data.records.writing import DatasetSummary
from tfedge.errors import DataError

BOX, OTHER_BOX = [16, 8, 56, 40], [80, 48, 112, 80]
BBOX = {"image_id": 1, "bbox": [16, 8, 40, 32]}
VOC_OBJECT = (
    "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    "</bndbox></object>"
)


@pytest.fixture(name="root")
def write_images(tmp_path):
    for seed, name in enumerate("abc"):
        save_test_image(tmp_path / f"{name}.jpg", create_test_image(seed=seed))
    return tmp_path


def load_boxes(root):
    """Return every loaded image's boxes by stem, and the reasons for all skips."""
    index = read_index(root)
    boxes = {
        entry.image.stem: example.boxes.tolist() for entry, example in load_entries(index.entries)
    }
    return boxes, "\n".join(note.reason for note in index.notes)


def write_coco(root, annotations, image_ids=(1, 2, 3), categories=()):
    images = [
        {"id": image_id, "file_name": f"{name}.jpg"}
        for image_id, name in zip(image_ids, "abc", strict=True)
    ]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / "coco.json").write_text(json.dumps(document))


def write_voc(root, **contents):
    for name in "abc":
        (root / f"{name}.xml").write_text(f"<annotation>{contents.get(name, '')}</annotation>")


def create_color_mask(*regions):
    mask = np.zeros((96, 128, 3), np.uint8)
    for box, color in regions:
        mask[create_box_mask(box)] = color
    return mask


@pytest.mark.parametrize("duplicate", [1, "1", 1.0])
def test_coco_images_with_a_duplicate_id_are_skipped(root, duplicate):
    write_coco(root, [BBOX], (1, duplicate, 3))
    assert load_boxes(root) == ({"c": []}, "2 images have the id 1\n2 images have the id 1")


def test_coco_unmatched_image_id_leaves_no_image_authentic(root):
    write_coco(root, [BBOX, BBOX | {"image_id": 77}])
    boxes, reasons = load_boxes(root)
    assert boxes == {"a": [BOX]} and reasons.count("image_id 77") == 3


def test_coco_ids_that_are_off_by_one_are_rejected(root):
    write_coco(root, [BBOX | {"image_id": image_id} for image_id in (1, 2, 3)], (0, 1, 2))
    with pytest.raises(DataError, match=r"off by \+1"):
        read_index(root)


@pytest.mark.parametrize(
    "segmentation",
    [
        [[]],
        [],
        None,
        {"counts": [], "size": [96, 128]},
        [[1, 1, 9, 9]],
        [[0] * 8],
        [[], [16.5, 8.5, 55.5, 8.5, 55.5, 39.5, 16.5, 39.5]],
        [16.5, 8.5, 55.5, 8.5, 55.5, 39.5, 16.5, 39.5],
    ],
    ids=str,
)
def test_coco_empty_polygons_are_dropped(root, segmentation):
    write_coco(root, [BBOX | {"segmentation": segmentation}])
    assert load_boxes(root) == ({"a": [BOX], "b": [], "c": []}, "")


def test_coco_polygon_without_bbox_joins_other_boxes(root):
    write_coco(root, [BBOX, {"image_id": 1, "segmentation": [[80, 48, 112, 48, 112, 80]]}])
    assert load_boxes(root)[0]["a"] == [BOX, OTHER_BOX]


def test_coco_category_id_must_identify_one_category(root):
    categories = [{"id": 1, "name": "forged"}, {"id": 2, "name": "Authentic "}]
    pairs = (1, 1), (2, "2"), (3, 9)
    annotations = [BBOX | {"image_id": image, "category_id": category} for image, category in pairs]
    write_coco(root, annotations, categories=categories)
    boxes, reasons = load_boxes(root)
    assert boxes == {"a": [BOX], "b": []} and "category_id 9" in reasons


@pytest.mark.parametrize("has_xml", [True, False])
@pytest.mark.parametrize("directory", ["SegmentationClass", "SegmentationObject"])
def test_voc_masks_are_labels(root, directory, has_xml):
    if has_xml:
        write_voc(root)
    (root / "labelmap.txt").write_text(
        "background:0,0,0::\nauthentic:0,200,0::\nforged:250,50,83::"
    )
    authentic = OTHER_BOX, (0, 200, 0)
    save_test_image(root / directory / "a.png", create_color_mask((BOX, (250, 50, 83)), authentic))
    save_test_image(root / directory / "b.png", create_color_mask(authentic))
    save_test_image(root / directory / "c.png", create_color_mask())
    save_test_image(root / "SegmentationClassVisualization/a.jpg")
    assert load_boxes(root) == ({"a": [BOX], "b": [], "c": []}, "")


def test_voc_boxes_and_masks_are_combined(root):
    contents = {
        "a": VOC_OBJECT.format("forged", *OTHER_BOX),
        "b": VOC_OBJECT.format("forged", *BOX),
    }
    write_voc(root, **contents, c="<segmented>1</segmented>")
    for name in "ab":
        save_test_image(root / f"SegmentationClass/{name}.png", create_box_mask(BOX))
    boxes, reasons = load_boxes(root)
    assert boxes == {"a": [BOX, OTHER_BOX], "b": [BOX]} and "has no mask" in reasons
    annotations = [example.annotation for _, example in load_entries(read_index(root).entries)]
    assert annotations == ["boxes", "mask"]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("GB2312", "篡改"), ("Shift_JIS", "改ざん"), ("windows-1252", "Schäden"), ("UTF-16", "é")],
)
def test_voc_is_read_in_its_declared_encoding(root, encoding, name):
    write_voc(root)
    content = f'<Annotation xmlns="urn:voc">{VOC_OBJECT.format(name, *BOX)}</Annotation>'
    (root / "a.xml").write_text(f'<?xml version="1.0" encoding="{encoding}"?>{content}', encoding)
    assert load_boxes(root) == ({"a": [BOX], "b": [], "c": []}, "")


@pytest.mark.parametrize("encoding", ["", "utf-8", "ANSI"])
def test_voc_in_an_undeclared_encoding_is_skipped(root, encoding):
    write_voc(root)
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>' if encoding else ""
    (root / "a.xml").write_text(f"{declaration}<annotation>ä</annotation>", "cp1252")
    boxes, reasons = load_boxes(root)
    assert boxes.keys() == {"b", "c"} and (encoding or "UTF-8") in reasons


def test_manifest_image_with_an_invalid_row_is_skipped(root):
    rows = ["image,xmin,ymin,xmax,ymax", "a.jpg,16,8,56,40", "b.jpg", "a.jpg,#REF!,48,112,80"]
    (root / "manifest.csv").write_text("\n".join(rows))
    boxes, reasons = load_boxes(root)
    assert boxes == {"b": []} and "#REF!" in reasons


@pytest.mark.parametrize(
    ("mode", "padding"),
    [
        ("symmetric", (5, 3)),
        ("symmetric", (0, 7)),
        ("reflect", (5, 3)),
        ("edge", (21, 3)),
        ("constant", (5, 3)),
    ],
)
def test_mask_is_padded_like_its_image(tmp_path, mode, padding):
    size, widths = (96 - padding[0], 128 - padding[1]), [(0, count) for count in padding]
    mask = create_box_mask((100, 8, 128, 40), *size)
    texture = np.random.default_rng(0).integers(0, 100, (*size, 1), np.uint8)
    pixels = create_test_image(*size) // 2 + texture
    image = save_test_image(tmp_path / "a.jpg", np.pad(pixels, [*widths, (0, 0)], mode), quality=95)
    example, (note,) = load_entry(
        DatasetEntry(image, True, save_test_image(tmp_path / "mask.png", mask))
    )
    assert note.action == "repaired"
    np.testing.assert_array_equal(example.mask, np.pad(mask, widths, mode))


def test_mask_of_a_resized_image_is_not_padded(tmp_path):
    image = save_test_image(tmp_path / "a.png", cv2.resize(create_test_image(91, 125), (128, 96)))
    mask = save_test_image(tmp_path / "mask.png", create_box_mask(BOX, 91, 125))
    example, (note,) = load_entry(DatasetEntry(image, True, mask))
    assert example is None and "do not show that it was padded" in note.reason


@pytest.mark.parametrize(
    ("tampered_count", "authentic_count", "skipped", "lost_class"),
    [
        (24, 1000, {True: 76}, "tampered"),
        (1000, 6, {False: 4}, "authentic"),
        (0, 9, {True: 1}, "tampered"),
        (10, 1000, {None: 30}, "tampered"),
        (100, 0, {None: 20}, "authentic"),
        (100, 0, {None: 2}, None),
        (91, 100, {True: 9}, None),
        (1, 1, {True: 1}, None),
    ],
)
def test_skipping_over_a_quarter_of_a_class_raises(
    tampered_count, authentic_count, skipped, lost_class
):
    counts = Counter({"tampered (mask)": tampered_count, "untouched": authentic_count})
    summary = DatasetSummary({"train": counts}, skipped=Counter(skipped))
    with pytest.raises(DataError, match=f"the {lost_class}") if lost_class else nullcontext():
        validate_class_retention(summary)


@pytest.mark.parametrize("mask_name", ["small.png", "missing.png"])
def test_convert_exits_with_status_1_when_a_class_is_lost(cli, root, mask_name):
    save_test_image(root / "small.png", create_box_mask(BOX, 48, 64))
    (root / "m.csv").write_text(f"image,mask\na.jpg,{mask_name}\nb.jpg,{mask_name}\nc.jpg,\n")
    status, output, error = cli("convert", root, root / "records", "--workers", 1)
    assert status == 1 and "Wrote 1 images" in output and "of the tampered images" in error
