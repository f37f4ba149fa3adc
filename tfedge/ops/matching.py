"""Assigns training labels to candidate boxes, and samples a balanced subset."""

from typing import NamedTuple

from keras import ops

from tfedge.ops.boxes import compute_iou
from tfedge.ops.tensor import Tensor, gather_rows, padded_top_k


class Matches(NamedTuple):
    """The labels of N candidates. One that is neither positive nor negative is ignored."""

    boxes: Tensor  # (B, N, 4): the ground-truth box with the highest IoU
    positive: Tensor  # bool (B, N)
    negative: Tensor  # bool (B, N)


class SampledMatches(NamedTuple):
    """S sampled candidates."""

    indices: Tensor  # (B, S), into the candidates
    positive: Tensor  # float32 (B, S), 0 or 1
    valid: Tensor  # float32 (B, S), 0 for padding


def match_boxes(
    candidates: Tensor, ground_truth: Tensor, positive_iou: float, negative_iou: float
) -> Matches:
    """Label candidates by their maximum IoU with the ground truth.

    The best candidates of each ground-truth box are positive at any IoU above 0, so that a box
    with an unusual shape is still learned.

    Args:
        candidates: (B or 1, N, 4).
        ground_truth: (B, G, 4), padded with zeros.
        positive_iou: The minimum IoU of a positive.
        negative_iou: Negatives have an IoU below this.
    """
    ious = compute_iou(candidates, ground_truth)  # (B, N, G)
    max_ious = ops.max(ious, axis=2)
    is_best_candidate = (ious >= ops.max(ious, axis=1, keepdims=True)) & (ious > 0)
    positive = (max_ious >= positive_iou) | ops.any(is_best_candidate, axis=2)
    matched_boxes = gather_rows(ground_truth, ops.argmax(ious, axis=2))
    return Matches(matched_boxes, positive, (max_ious < negative_iou) & ~positive)


def sample_matches(
    matches: Matches, count: int, positive_fraction: float, noise: Tensor
) -> SampledMatches:
    """Sample candidates without replacement.

    Args:
        matches: The labels of N candidates.
        count: The sample size S.
        positive_fraction: The maximum fraction of positives in the sample.
        noise: (B, N), uniform in [0, 1).
    """
    sort_keys = ops.where(matches.positive, noise, -1.0)
    cutoff = padded_top_k(sort_keys, int(count * positive_fraction), -1.0)[0][:, -1:]
    is_sampled_positive = matches.positive & (sort_keys >= cutoff)
    priority = ops.where(is_sampled_positive, 2 + noise, ops.where(matches.negative, noise, -1.0))
    top, indices = padded_top_k(priority, count, -1.0)
    return SampledMatches(indices, ops.cast(top >= 2, "float32"), ops.cast(top >= 0, "float32"))
