"""Masks and boxes are decoded and aligned correctly, or the image is skipped with a reason."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco_mask

from tests.support import create_box_mask, create_test_image, encode_test_image, save_test_image
from tfedge.data.index import DatasetEntry
from tfedge.data.layouts.loading import load_entry
from tfedge.data.layouts.masks import rasterize_segmentations, read_mask
from tfedge.imaging.masks import compute_mask_boxes

BOX = (16, 8, 56, 40)
MASK = create_box_mask(BOX)


def create_two_color_mask(background, foreground):
    return np.where(MASK[..., None], foreground, background).astype(np.uint8).squeeze()


def create_palette_image(indices, *colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([value for color in colors for value in color])
    return image


ENCODINGS = {
    "0/255": create_two_color_mask(0, 255),
    "0/1": create_two_color_mask(0, 1),
    "one bit": Image.fromarray(MASK),
    "16-bit 0/1": MASK.astype(np.uint16),
    "16-bit": MASK * np.uint16(65535),
    "RGB 0/1": create_two_color_mask((0, 0, 0), (1, 1, 1)),
    "blue on black": create_two_color_mask((0, 0, 0), (0, 0, 128)),
    "red on white": create_two_color_mask((255, 255, 255), (255, 0, 0)),
    "opaque RGBA": create_two_color_mask((0, 0, 0, 255), (255, 255, 255, 255)),
    "black on transparent": create_two_color_mask((0, 0, 0, 0), (0, 0, 0, 255)),
    "white on transparent white": create_two_color_mask((255, 255, 255, 0), (255, 255, 255, 255)),
    "faint red on transparent": create_two_color_mask((0, 0, 0, 0), (255, 0, 0, 90)),
    "VOC palette": create_palette_image(MASK, (0, 0, 0), (128, 0, 0)),
    "white-first palette": create_palette_image(~MASK, (255, 255, 255), (0, 0, 0)),
    "false colors": create_palette_image(MASK, (68, 1, 84), (253, 231, 37)),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_mask_encodings_decode_identically(encoding):
    np.testing.assert_array_equal(read_mask(encode_test_image(ENCODINGS[encoding]))[0], MASK)


def test_jpeg_and_black_on_white_masks():
    np.testing.assert_array_equal(read_mask(encode_test_image(MASK, "JPEG", quality=60))[0], MASK)
    np.testing.assert_array_equal(read_mask(encode_test_image(~MASK), "black")[0], MASK)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(bool, st.tuples(st.integers(1, 40), st.integers(1, 40))))
def test_run_lengths_agree_with_pycocotools_and_boxes_are_tight(mask):
    runs = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    runs["counts"] = runs["counts"].decode()
    np.testing.assert_array_equal(rasterize_segmentations([runs], *mask.shape), mask)
    boxes = compute_mask_boxes(mask).astype(int)
    assert bool(len(boxes)) == mask.any()
    for x0, y0, x1, y1 in boxes:
        crop = mask[y0:y1, x0:x1]
        assert crop[0].any() and crop[-1].any() and crop[:, 0].any() and crop[:, -1].any()


def test_boxes_merge_nearby_components_and_drop_small_ones():
    mask = (
        MASK
        | create_box_mask((57, 8, 60, 12))
        | create_box_mask((90, 60, 110, 80))
        | create_box_mask((0, 90, 1, 91))
    )
    assert compute_mask_boxes(mask).tolist() == [[16, 8, 60, 40], [90, 60, 110, 80]]


@pytest.mark.parametrize(
    ("mask", "tampered", "reason"),
    [
        (MASK[::2, ::2], True, "it is 128x96, but its mask is 64x48"),
        (np.rot90(MASK), True, "rotation is ambiguous"),
        (MASK & False, True, "its mask is empty"),
        (MASK, False, "labelled authentic"),
    ],
)
def test_inconsistent_mask_is_skipped(tmp_path, mask, tampered, reason):
    image = save_test_image(tmp_path / "a.png", np.zeros((96, 128, 3), np.uint8))
    example, (note,) = load_entry(
        DatasetEntry(image, tampered, save_test_image(tmp_path / "m.png", mask))
    )
    assert example is None and note.action == "skipped" and reason in note.reason


@pytest.mark.parametrize("rotation_count", [1, 3])
def test_rotated_mask_is_aligned_with_image_edges(tmp_path, rotation_count):
    image = save_test_image(tmp_path / "a.png", np.where(MASK[..., None], 0, create_test_image()))
    example, (note,) = load_entry(
        DatasetEntry(
            image, True, save_test_image(tmp_path / "m.png", np.rot90(MASK, rotation_count))
        )
    )
    assert note.action == "repaired"
    np.testing.assert_array_equal(example.mask, MASK)


def test_upright_labels_map_to_stored_pixels(tmp_path):
    image, upright = save_test_image(tmp_path / "a.jpg", orientation=6), np.rot90(MASK, -1).copy()
    for entry in (
        DatasetEntry(image, True, save_test_image(tmp_path / "upright.png", upright)),
        DatasetEntry(image, True, save_test_image(tmp_path / "stored.png", MASK)),
        DatasetEntry(image, True, save_test_image(tmp_path / "tagged.png", MASK, orientation=6)),
        DatasetEntry(image, True, boxes=(tuple(compute_mask_boxes(upright)[0]),)),
        DatasetEntry(image, True, boxes=(BOX,), annotated_size=(96, 128)),
    ):
        np.testing.assert_allclose(load_entry(entry)[0].boxes, [BOX], atol=1e-4)


@pytest.mark.parametrize(
    "box", [(50, 8, 20, 40), (0.1, 0.1, 0.5, 0.5), (200, 0, 220, 9), (np.nan,) * 4]
)
def test_invalid_box_is_skipped(tmp_path, box):
    example, (note,) = load_entry(
        DatasetEntry(save_test_image(tmp_path / "a.png"), True, boxes=(box,))
    )
    assert example is None and "covers no pixel" in note.reason
