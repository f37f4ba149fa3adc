"""Seeded property tests of box operations, mask-to-box conversion and the annotation parsers."""

import json
import math
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from tests.support import create_box_mask, create_test_image, encode_test_image
from tfedge.data.layouts import read_index
from tfedge.data.layouts.loading import load_entry
from tfedge.data.layouts.masks import rasterize_segmentations
from tfedge.errors import DataError
from tfedge.evaluation.metrics import match_boxes
from tfedge.imaging.masks import compute_mask_boxes
from tfedge.imaging.orientation import apply_orientation, orient_boxes
from tfedge.ops import boxes as box_ops
from tfedge.ops.nms import apply_nms

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
IMAGE_FILE = encode_test_image(create_test_image(), "JPEG")
BOX_LAYOUTS = ["csv", "rgbn", "voc", "coco"]


def create_interval_strategy(max_value):
    return st.lists(st.integers(0, max_value), min_size=2, max_size=2, unique=True).map(sorted)


box = st.builds(
    lambda x, y: (x[0], y[0], x[1], y[1]),
    create_interval_strategy(128),
    create_interval_strategy(96),
)
boxes = st.lists(box, min_size=1, max_size=5, unique=True)


@seeded
@given(boxes, boxes)
def test_iou_matches_pycocotools_and_deltas_invert(first, second):
    a, b = np.float32(first), np.float32(second)
    xywh_boxes = [np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]) for xyxy in (a, b)]
    np.testing.assert_allclose(
        box_ops.compute_iou(a, b), coco_mask.iou(*xywh_boxes, [0] * len(b)), atol=1e-6
    )
    anchors = box_ops.expand_boxes(b[:1], 1, 2)  # A scale over 62 is clamped.
    np.testing.assert_allclose(
        box_ops.decode_boxes(box_ops.encode_boxes(a, anchors), anchors), a, atol=1e-3
    )
    assert match_boxes(a, a).all()


@seeded
@given(st.integers(0, 2**31), st.integers(1, 400), st.integers(1, 200), st.floats(0.05, 0.95))
def test_nms_is_greedy_across_its_blocks_and_with_ties(seed, box_count, count, max_iou):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (box_count, 2))
    candidates = np.float32(np.hstack([corners, corners + rng.uniform(5, 40, (box_count, 2))]))
    scores = np.float32(rng.integers(0, 50, box_count))
    overlaps, kept = np.array(box_ops.compute_iou(candidates, candidates)), []
    for index in np.argsort(-scores, kind="stable"):
        kept += [index] if scores[index] and not (overlaps[index, kept] > max_iou).any() else []
    actual = np.array(apply_nms(candidates[None], scores[None], max_iou, count)[0][0])
    np.testing.assert_array_equal(actual[: len(kept)], candidates[kept[:count]])
    assert not actual[len(kept) :].any()


@seeded
@given(boxes)
def test_mask_boxes_are_tight_and_omit_only_small_components(drawn):
    mask = np.any([create_box_mask(corners) for corners in drawn], axis=0)
    actual = compute_mask_boxes(mask).astype(int)
    for x0, y0, x1, y1 in actual:
        part = mask[y0:y1, x0:x1]
        assert part[0].any() and part[-1].any() and part[:, 0].any() and part[:, -1].any()
    covered = np.any([create_box_mask(corners) for corners in actual], axis=0)
    assert 1 <= len(actual) <= len(drawn) and (mask & covered).sum() >= 0.92 * mask.sum()


@seeded
@given(box, st.integers(1, 8))
def test_box_and_mask_orientation_agree(drawn, orientation):
    oriented = np.ascontiguousarray(apply_orientation(create_box_mask(drawn), orientation))
    normalized = orient_boxes(np.array([drawn]) / (128, 96, 128, 96), orientation)
    np.testing.assert_allclose(
        normalized * (oriented.shape[::-1] * 2), compute_mask_boxes(oriented), atol=1e-6
    )


@seeded
@given(boxes)
def test_run_length_decoding_inverts_pycocotools(drawn):
    mask = np.logical_xor.reduce([create_box_mask(corners) for corners in drawn])
    encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    segmentation = {"size": encoded["size"], "counts": encoded["counts"].decode()}
    np.testing.assert_array_equal(rasterize_segmentations([segmentation], 96, 128), mask)


def format_annotation(layout, stem, drawn):
    """Return the name and the content of an annotation file for the image `stem`.jpg."""
    if layout == "csv":
        rows = (f'"{stem}.jpg",' + ",".join(map(str, b)) for b in drawn)
        return "m.csv", "\n".join(["image,xmin,ymin,xmax,ymax", *rows])
    if layout == "rgbn":
        objects = ("{} {} {} {} tamper".format(*b) for b in drawn)
        return "list.txt", " ".join([f"{stem}.jpg", *objects])
    if layout == "voc":
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        template = f"<object><name>tamper</name><bndbox>{corners}</bndbox></object>"
        objects = (template.format(*b) for b in drawn)
        return f"{stem}.xml", f"<annotation>{''.join(objects)}</annotation>"
    if layout == "benco":
        return "x.json", json.dumps([[f"{stem}.jpg", "Negative"]])
    image = {"id": 1, "file_name": f"{stem}.jpg", "width": 128, "height": 96}
    objects = [{"image_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]} for x0, y0, x1, y1 in drawn]
    return "x.json", json.dumps({"images": [image], "annotations": objects})


def load_annotation(layout, stem, file_name, content):
    """Return the loaded examples, and the messages of all errors, skips and repairs."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"{stem}.jpg").write_bytes(IMAGE_FILE)
        Path(directory, file_name).write_text(content, "utf-8")
        try:
            index = read_index(directory, layout)
        except DataError as error:
            return [], [str(error)]
        loaded = [load_entry(entry) for entry in index.entries]
    notes = [*index.notes, *(note for _, notes in loaded for note in notes)]
    return [example for example, _ in loaded if example], list(map(str, notes))


@pytest.mark.parametrize("layout", BOX_LAYOUTS)
@settings(seeded, max_examples=15)
@given(st.text("aZ9_-é写Я", min_size=1, max_size=8), boxes)
def test_annotated_boxes_round_trip(layout, stem, drawn):
    [example], _ = load_annotation(layout, stem, *format_annotation(layout, stem, drawn))
    assert sorted(map(tuple, example.boxes.round().tolist())) == sorted(drawn)


@pytest.mark.parametrize("layout", BOX_LAYOUTS)
@pytest.mark.parametrize(
    ("annotated_box", "expected_boxes"),
    [
        ((16, 8, 560, 40), [[16, 8, 128, 40]]),
        ((16, -80, 56, 40), [[16, 0, 56, 40]]),
        ((56, 8, 16, 40), []),
        ((16, 8, 16, 40), []),
        ((160, 8, 560, 40), []),
        ((16, 8, math.nan, 40), []),
    ],
    ids=["overhanging", "negative", "inverted", "empty", "outside", "nan"],
)
def test_invalid_box_is_clipped_or_skipped_with_a_message(layout, annotated_box, expected_boxes):
    annotation = format_annotation(layout, "a", [annotated_box])
    examples, messages = load_annotation(layout, "a", *annotation)
    assert [example.boxes[0].round().tolist() for example in examples] == expected_boxes
    assert messages


@pytest.mark.parametrize("layout", [*BOX_LAYOUTS, "benco"])
def test_corrupted_annotation_gives_valid_boxes_or_a_message(layout):
    file_name, content = format_annotation(layout, "a", [(16, 8, 56, 40)])
    rng, example_counts = random.Random(0), Counter()
    for _ in range(150):
        start = rng.randint(0, len(content))
        inserted = "".join(rng.choices('0-.e,;"<>/[]{}: \nan', k=rng.randint(0, 3)))
        corrupted = content[:start] + inserted + content[start + rng.randint(0, 6) :]
        examples, messages = load_annotation(layout, "a", file_name, corrupted)
        assert examples or messages, corrupted
        example_counts[len(examples)] += 1
        for example in examples:
            for x0, y0, x1, y1 in () if example.boxes is None else example.boxes:
                assert 0 <= x0 < x1 <= 128 and 0 <= y0 < y1 <= 96, corrupted
    # Without both outcomes, a parser that rejects or accepts everything would pass.
    assert example_counts[0] and example_counts[1]
