"""Which images are linked, and the differences that a match reports."""

import pickle
import random

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.alterations import HELD_OUT_ALTERATIONS, SINGLE_ALTERATIONS, encode_image
from tests.reuse.images import create_receipt, create_scene
from tests.support import encode_test_image
from tfedge.examples import EXAMPLE
from tfedge.reuse import ReuseIndex, Source, extract_features

SCENE = create_scene(0)
ALTERATIONS = SINGLE_ALTERATIONS | HELD_OUT_ALTERATIONS


def match_pair(earlier, query):
    with ReuseIndex() as index:
        index.add_image(extract_features(earlier), Source("earlier"))
        return index.find_match(extract_features(query))


@pytest.mark.parametrize("name", ALTERATIONS)
def test_altered_copy_is_linked_in_either_order(name):
    original = Image.open(EXAMPLE).convert("RGB")
    copy = encode_image(ALTERATIONS[name](original, random.Random(2)), 80)
    for match in (match_pair(original, copy), match_pair(copy, original)):
        assert match.source == Source("earlier")
        assert bool(match.differences) == (name == "stamped")


def test_other_scene_is_not_linked():
    assert match_pair(SCENE, create_scene(1)) is None


def test_other_viewpoint_is_not_linked():
    """The displacement varies with depth, by up to 4 pixels, so that no affine transform fits."""
    rows, columns = np.indices(SCENE.shape[:2], np.float32)
    parallax = 4 * np.sin(rows / 40) * np.cos(columns / 70)
    assert match_pair(SCENE, cv2.remap(SCENE, columns + parallax, rows, cv2.INTER_CUBIC)) is None


def test_shared_logo_is_not_linked():
    other = create_scene(1)
    other[:150, :200] = SCENE[:150, :200]
    assert match_pair(SCENE, other) is None


def test_receipts_from_one_shop_are_not_linked():
    with ReuseIndex() as index:
        for seed in range(5):
            features = extract_features(create_receipt(seed))
            assert index.link_image(features, Source(str(seed))) is None


def test_changed_amount_is_the_only_difference():
    match = match_pair(create_receipt(0, total="118.00"), create_receipt(0, total="748.00"))
    ((left, top, right, bottom),) = [difference.box for difference in match.differences]
    assert 445 <= left < right <= 485 and 500 <= top < bottom <= 530


def test_difference_is_located_in_both_upright_frames():
    edited = SCENE.copy()
    edited[100:140, 60:120] = 255, 0, 0
    copy = cv2.resize(edited[50:, ::-1], None, fx=2, fy=2)
    # Orientation 6 is displayed rotated clockwise.
    match = match_pair(SCENE, encode_test_image(np.rot90(copy), orientation=6))
    (difference,) = match.differences
    np.testing.assert_allclose(difference.box, (560, 100, 680, 180), atol=6)
    np.testing.assert_allclose(difference.earlier_box, (60, 100, 120, 140), atol=3)
    expected = cv2.resize(SCENE[50:, ::-1], match.aligned_pixels.shape[1::-1])
    assert cv2.absdiff(match.aligned_pixels, expected).mean() < 6


def test_overlapping_differences_are_merged():
    edited = SCENE.copy()
    edited[100:110, 100:200] = edited[100:200, 100:110] = edited[150:170, 150:170] = 255, 0, 0
    edited[20:40, 300:340] = 0, 0, 255
    boxes = [difference.box for difference in match_pair(SCENE, edited).differences]
    np.testing.assert_allclose(boxes, [(100, 100, 200, 200), (300, 20, 340, 40)], atol=2)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (70000, 1), (300, 400)])
def test_blank_images_are_not_linked(shape):
    pixels = np.full((*shape, 3), 200, np.uint8)
    assert match_pair(pixels, pixels) is None


def test_perceptual_hash_is_near_for_copies_and_far_for_other_images():
    images = SCENE, encode_image(Image.fromarray(SCENE).resize((200, 150)), 50), create_scene(1)
    original, copy, other = (int(extract_features(image).perceptual_hash, 16) for image in images)
    assert (original ^ copy).bit_count() <= 4
    assert (original ^ other).bit_count() >= 20


def test_features_survive_pickling():
    with ReuseIndex() as index:
        index.add_image(features := extract_features(SCENE), Source("earlier"))
        assert index.find_match(pickle.loads(pickle.dumps(features))).source.path == "earlier"
