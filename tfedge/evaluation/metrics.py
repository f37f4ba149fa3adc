"""Metrics on NumPy arrays. Boxes are (x0, y0, x1, y1)."""

import math

import cv2
import numpy as np
from scipy.stats import binomtest

MIN_MATCH_IOU = 0.5


def compute_pixel_metrics(heatmap: np.ndarray, ground_truth: np.ndarray) -> dict[str, float]:
    """Compute the pixel metrics of one image. The inverted heatmap is never evaluated.

    Args:
        heatmap: Probabilities as uint8, of any shape.
        ground_truth: A bool mask of the same shape, with at least one tampered pixel.

    Returns:
        "pixel_f1" at probability 0.5; "best_pixel_*" at the threshold that maximizes this image's
        F1; and "pixel_auc" unless every pixel is tampered.
    """
    tampered, total = _compute_histogram(heatmap[ground_truth]), _compute_histogram(heatmap.ravel())
    # Element n counts the pixels whose value is at least n.
    true_positives, predicted = (np.cumsum(counts[::-1])[::-1] for counts in (tampered, total))
    f1_scores = 2 * true_positives / (predicted + tampered.sum())
    best, authentic = f1_scores.argmax(), total - tampered
    metrics = {
        "pixel_f1": f1_scores[128],
        "best_pixel_f1": f1_scores[best],
        "best_pixel_precision": true_positives[best] / predicted[best],
        "best_pixel_recall": true_positives[best] / tampered.sum(),
    }
    if authentic.any():
        concordant_pairs = authentic @ (true_positives - tampered / 2)
        metrics["pixel_auc"] = concordant_pairs / (authentic.sum() * tampered.sum())
    return metrics


def _compute_histogram(values: np.ndarray) -> np.ndarray:
    # OpenCV counts in float32, which is exact only up to 2**24.
    chunks = np.array_split(values[None], values.size // 2**24 + 1, axis=1)
    counts = [cv2.calcHist([chunk], [0], None, [256], [0, 256]).ravel() for chunk in chunks]
    return np.sum(counts, axis=0, dtype=float)


def compute_recall_at_rate(tampered: np.ndarray, authentic: np.ndarray, rate: float) -> float:
    """Compute the best recall on the image scores at a false positive rate of at most `rate`."""
    max_false_positives = int(rate * len(authentic) + 1e-9)
    return float((tampered > np.sort(authentic)[-1 - max_false_positives]).mean())


def compute_wilson_interval(proportion: float, sample_size: int) -> tuple[float, float]:
    """Compute a 95% confidence interval. Unlike a bootstrap's, it is not empty at 0 of 5.

    No mean of values in [0, 1] has more variance than a proportion, so it bounds those too.
    """
    count = round(proportion * sample_size, 6)
    lower = binomtest(math.floor(count), sample_size).proportion_ci(method="wilson").low
    upper = binomtest(math.ceil(count), sample_size).proportion_ci(method="wilson").high
    return float(lower), float(upper)


def compute_image_auc(tampered: np.ndarray, authentic: np.ndarray) -> float:
    """Compute the ROC AUC from the image scores of both classes; ties count as one half."""
    ranked = np.sort(authentic)
    ranks = np.searchsorted(ranked, tampered, "left") + np.searchsorted(ranked, tampered, "right")
    return float(ranks.sum() / (2 * len(tampered) * len(authentic)))


def match_boxes(boxes: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Match boxes greedily at `MIN_MATCH_IOU`.

    Args:
        boxes: Predictions (N, 4), in descending order of score.
        ground_truth: Boxes (G, 4), each of which matches at most one prediction.

    Returns:
        Bool (N,): whether each prediction is a true positive.
    """
    starts = np.maximum(boxes[:, None, :2], ground_truth[:, :2])
    ends = np.minimum(boxes[:, None, 2:], ground_truth[:, 2:])
    intersections = (ends - starts).clip(min=0).prod(axis=-1)
    areas, true_areas = ((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1) for xyxy in (boxes, ground_truth))
    ious = intersections / np.maximum(areas[:, None] + true_areas - intersections, 1e-9)
    is_matched = np.zeros(len(boxes), bool)
    for index, row in enumerate(ious):
        if row.max(initial=0) >= MIN_MATCH_IOU:
            is_matched[index] = True
            ious[:, row.argmax()] = 0
    return is_matched


def compute_average_precision(scores: np.ndarray, is_matched: np.ndarray, box_count: int) -> float:
    """Compute VOC average precision: the area under the precision envelope.

    Args:
        scores: The scores (N,) of the predicted boxes of all images.
        is_matched: Bool (N,), from `match_boxes`.
        box_count: The number of ground-truth boxes.
    """
    is_matched = is_matched[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(is_matched) / np.arange(1, len(is_matched) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[is_matched].sum() / box_count)
