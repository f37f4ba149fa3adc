"""Box geometry, matching and NMS, compared with reference loops."""

import numpy as np
import pytest
from keras import ops

from tfedge.ops import boxes, matching
from tfedge.ops.boxes import generate_anchors
from tfedge.ops.masks import score_mask_fit
from tfedge.ops.nms import apply_nms


def create_random_boxes(seed, *shape):
    rng = np.random.default_rng(seed)
    start = rng.integers(0, 40, (*shape, 2))
    return np.concatenate([start, start + rng.integers(1, 30, (*shape, 2))], -1).astype("float32")


def compute_pixel_iou(a, b):
    first, second = (
        {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}
        for box in np.int32([a, b])
    )
    return len(first & second) / len(first | second)


def test_iou_counts_pixels():
    a, b = create_random_boxes(0, 9), create_random_boxes(1, 7)
    expected = [[compute_pixel_iou(first_box, second_box) for second_box in b] for first_box in a]
    np.testing.assert_allclose(boxes.compute_iou(a, b), expected, atol=1e-6)
    assert boxes.compute_iou(np.zeros((1, 4), "f"), np.zeros((1, 4), "f")) == 0


def test_deltas_match_faster_rcnn_and_invert():
    actual = boxes.encode_boxes(np.float32([20, 10, 60, 20]), np.float32([10, 10, 30, 50]))
    np.testing.assert_allclose(actual, [20 / 20, -15 / 40, np.log(2), np.log(1 / 4)], atol=1e-6)
    a, b = create_random_boxes(2, 50), create_random_boxes(3, 50)
    np.testing.assert_allclose(boxes.decode_boxes(boxes.encode_boxes(a, b), b), a, atol=1e-3)


def test_large_deltas_decode_to_finite_boxes():
    decoded = boxes.decode_boxes(np.float32([0, 0, 500, 500]), np.float32([0, 0, 10, 10]))
    assert np.isfinite(decoded).all()
    np.testing.assert_array_equal(boxes.clip_boxes(decoded, 30, 50), [0, 0, 50, 30])


def test_anchors_are_ordered_by_row_column_size_and_ratio():
    anchors = np.reshape(generate_anchors(2, 3, 16, (32, 64), (1, 4)), (2, 3, 2, 2, 4))
    np.testing.assert_allclose(anchors[1, 2, 1, 1], [40 - 16, 24 - 64, 40 + 16, 24 + 64])


@pytest.mark.parametrize(("seed", "count"), [(0, 5), (1, 20), (2, 60)])
def test_nms_is_the_greedy_algorithm(seed, count):
    candidates = create_random_boxes(seed, 2, 40)
    scores = np.random.default_rng(seed).uniform(-0.2, 1, (2, 40)).astype("float32")
    kept_boxes, kept_scores = map(np.array, apply_nms(candidates, scores, 0.31, count))
    for image in range(2):
        kept = []
        for index in np.argsort(-scores[image]):
            is_unsuppressed = all(
                compute_pixel_iou(*candidates[image, [index, k]]) <= 0.31 for k in kept
            )
            kept += (
                [index]
                if is_unsuppressed and scores[image, index] > 0 and len(kept) < count
                else []
            )
        np.testing.assert_array_equal(kept_boxes[image, : len(kept)], candidates[image, kept])
        np.testing.assert_array_equal(kept_scores[image, : len(kept)], scores[image, kept])
        assert (
            not kept_boxes[image, len(kept) :].any() and not kept_scores[image, len(kept) :].any()
        )


@pytest.mark.parametrize("score", [0, np.nan])
def test_nms_without_valid_scores_returns_padding(score):
    kept, _ = apply_nms(create_random_boxes(0, 1, 5), np.full((1, 5), score, "f"), 0.5, 3)
    np.testing.assert_array_equal(kept, np.zeros((1, 3, 4)))


def test_matching_labels_candidates_with_and_without_ground_truth():
    candidates = np.float32([[[0, 0, 10, 10], [0, 0, 10, 20], [50, 50, 90, 90], [200, 0, 210, 9]]])
    ground_truth = np.float32([[[0, 0, 10, 10], [50, 50, 60, 60]], np.zeros((2, 4))])
    actual = matching.match_boxes(ops.array(candidates), ops.array(ground_truth), 0.7, 0.3)
    np.testing.assert_array_equal(actual.positive, [[1, 0, 1, 0], [0, 0, 0, 0]])
    np.testing.assert_array_equal(actual.negative, [[0, 0, 0, 1], [1, 1, 1, 1]])
    np.testing.assert_array_equal(actual.boxes[0, 2], ground_truth[0, 1])


def test_sampling_limits_positives_and_marks_padding():
    positive = np.arange(40) < np.array([[30], [1]])
    negative = np.arange(40) >= np.array([[30], [37]])
    noise = np.random.default_rng(0).random((2, 40), "float32")
    actual = matching.sample_matches(
        matching.Matches(None, ops.array(positive), ops.array(negative)), 8, 0.25, noise
    )
    np.testing.assert_array_equal(np.sum(actual.positive, 1), [2, 1])
    np.testing.assert_array_equal(np.sum(actual.valid, 1), [8, 4])
    assert set(np.array(actual.indices)[1, :4]) == {0, 37, 38, 39}


def test_tight_box_has_the_highest_mask_fit():
    mask = np.zeros((1, 30, 40), "float32")
    mask[0, 10:20, 5:25] = 1
    tight, loose, partial, disjoint = np.array(
        score_mask_fit(
            np.float32([[[5, 10, 25, 20], [0, 5, 30, 25], [5, 10, 15, 20], [30, 0, 40, 5]]]), mask
        )
    )[0]
    assert (tight, loose, disjoint) == pytest.approx((1, 1 / 3, 0), abs=1e-4)
    assert 0 < partial < 0.5
