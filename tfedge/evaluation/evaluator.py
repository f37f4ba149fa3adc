"""Evaluates a predictor's results against labelled examples."""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from tfedge.errors import ImageError
from tfedge.evaluation import metrics
from tfedge.inference.predictor import Predictor
from tfedge.structures import DEFAULT_THRESHOLD, Example, Predictions, Result
from tfedge.utils.text import escape_unprintable

MIN_REGION_SCORE = 1e-12  # A threshold that keeps all regions, for the precision-recall curve.
FALSE_POSITIVE_RATES = {"recall_at_5%": 0.05, "recall_at_1%": 0.01}
AUTHENTIC_KEYS = ("untouched", "false_alarms", "false_alarm_rate")  # Not reported by type.
BOOTSTRAP_SAMPLE_COUNT = 1000
MIN_BOOTSTRAP_IMAGES = 10
PIXEL_KEYS = ("pixel_f1", "best_pixel_f1", "best_pixel_precision", "best_pixel_recall", "pixel_auc")
# One row per image. "type" is the manipulation type, or empty if authentic; "detections" (R, 2)
# holds every region's score and whether it is matched. A value that does not apply is NaN.
FLOAT_COLUMNS = ("score", "box_count", *PIXEL_KEYS)
COLUMNS = dict.fromkeys(("image", "type", "detections"), object) | dict.fromkeys(
    FLOAT_COLUMNS, float
)
type Metrics = dict[str, float]
type Pairs = Iterable[tuple[Example, Result]]


def predict_examples(predictor: Predictor, examples: Iterable[Example]) -> Pairs:
    """Pair `examples` with their results, in the form that `Evaluator.update` takes.

    An image that `predictor` rejects is skipped with a warning. A predictor that gives only a
    heatmap is run only on the examples that have a tampered mask.
    """

    def predict_example(example: Example) -> tuple[Example, Result] | None:
        try:
            predictions = predictor.predict_image(example.to_stored_image())
            return example, create_result(predictor.name, predictions, example)
        except ImageError as error:
            message = escape_unprintable(f"skipped {example.name}: {error}")
            logging.getLogger(__name__).warning("%s", message)
            return None

    examples = examples if predictor.predicts_label else filter(has_tampered_mask, examples)
    with ThreadPoolExecutor(predictor.concurrency) as threads:
        pairs = threads.map(predict_example, examples, buffersize=predictor.concurrency)
        yield from filter(None, pairs)


def create_result(name: str, predictions: Predictions, example: Example) -> Result:
    """Create a result with all regions, in the frame of the stored pixels, like the label."""
    image = replace(example.to_stored_image(), orientation=1)
    return Result.from_predictions(name, predictions, image, MIN_REGION_SCORE)


def has_tampered_mask(example: Example) -> bool:
    """Return whether pixel metrics apply to `example`."""
    return example.mask is not None and bool(example.mask.any())


class Evaluator:
    """Accumulates results with `update`, then gives `compute_metrics` and `compute_intervals`.

    As in published results, pixel and box metrics count only tampered images. docs/evaluation.md
    defines the keys.
    """

    def __init__(self, threshold: float = DEFAULT_THRESHOLD) -> None:
        """`threshold` is the minimum score of a positive image or region."""
        self.threshold = threshold
        self._rows: list[tuple] = []

    def update(self, example: Example, result: Result) -> None:
        """Add one image. `result` must be as `create_result` gives it."""
        row: dict[str, Any] = {"image": example.name, "type": "", "score": result.score}
        if example.tampered:
            row["type"] = example.manipulation_type or "other"
        if example.mask is not None and example.mask.any():
            valid = np.s_[:] if example.ignored is None else ~example.ignored
            row |= metrics.compute_pixel_metrics(result.heatmap_uint8[valid], example.mask[valid])
        if result.score is not None and example.tampered and example.boxes is not None:
            boxes = np.array([region.box for region in result.regions], float).reshape(-1, 4)
            scores = [region.score for region in result.regions]
            row["detections"] = np.column_stack([scores, metrics.match_boxes(boxes, example.boxes)])
            row["box_count"] = len(example.boxes)
        self._rows.append(tuple(map(row.get, COLUMNS)))

    def compute_metrics(self) -> Metrics:
        """Return the counts and the computable metrics, overall and as `metric/type`."""
        table = np.array(self._rows, list(COLUMNS.items()))
        return _compute_metrics_by_type(table, set(table["type"]), self.threshold)

    def compute_intervals(self) -> dict[str, tuple[float, float]]:
        """Return 95% confidence intervals, from a bootstrap that is stratified by class.

        A bootstrap of few images, or of identical values, would give too narrow an interval.
        Those metrics get Wilson's interval, as proportions do.
        """
        table, rng = np.array(self._rows, list(COLUMNS.items())), np.random.default_rng(0)
        strata = np.flatnonzero(table["type"] == ""), np.flatnonzero(table["type"] != "")
        samples, types = [], set(table["type"])
        for _ in range(BOOTSTRAP_SAMPLE_COUNT):
            indices = np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata])
            samples.append(_compute_metrics_by_type(table[indices], types, self.threshold))
        intervals = {}
        for key, value in self.compute_metrics().items():
            if isinstance(value, float):  # Counts are integers.
                metric, _, manipulation_type = key.partition("/")
                count = _count_images(table, metric, manipulation_type)
                intervals[key] = metrics.compute_wilson_interval(value, count)
                if metric not in ("recall", "false_alarm_rate") and count >= MIN_BOOTSTRAP_IMAGES:
                    values = [sample[key] for sample in samples if key in sample]
                    lower, upper = np.percentile(values, (2.5, 97.5)).tolist()
                    if upper - lower > 1e-9:
                        intervals[key] = lower, upper
        return intervals

    def list_image_rows(self) -> list[dict[str, Any]]:
        """Return the label, prediction and pixel metrics of each image; None if inapplicable."""
        return [
            {
                "image": row["image"],
                "label": "tampered" if row["type"] else "untouched",
                "kind": row["type"] or None,
                "score": row["score"],
                "predicted": None if row["score"] is None else row["score"] >= self.threshold,
                **{key: row[key] for key in PIXEL_KEYS},
            }
            for row in (dict(zip(COLUMNS, values, strict=True)) for values in self._rows)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics with their "intervals", for JSON."""
        return {**self.compute_metrics(), "intervals": self.compute_intervals()}


def evaluate_predictions(pairs: Pairs, threshold: float = DEFAULT_THRESHOLD) -> Evaluator:
    """Return an evaluator that is updated with every (example, result) of `pairs`."""
    evaluator = Evaluator(threshold)
    for example, result in pairs:
        evaluator.update(example, result)
    return evaluator


def evaluate_predictor(predictor: Predictor, examples: Iterable[Example]) -> Metrics:
    """Run `predictor` on `examples`, and return `Evaluator.compute_metrics`."""
    return evaluate_predictions(predict_examples(predictor, examples)).compute_metrics()


def _count_images(table: np.ndarray, metric: str, manipulation_type: str) -> int:
    """Return the sample size of `metric`; if it compares the classes, that of the smaller."""
    authentic_count = int((table["type"] == "").sum())
    if metric == "false_alarm_rate":
        return authentic_count
    rows = table[table["type"] == manipulation_type if manipulation_type else table["type"] != ""]
    column = metric if metric in PIXEL_KEYS else "box_count" if "box" in metric else "score"
    count = int(np.isfinite(rows[column]).sum())
    return min(count, authentic_count) if metric in ("image_auc", *FALSE_POSITIVE_RATES) else count


def _compute_metrics_by_type(table: np.ndarray, types: set[str], threshold: float) -> Metrics:
    values, manipulation_types = _compute_metrics(table, threshold), sorted(types - {""})
    for name in manipulation_types if len(manipulation_types) > 1 else ():
        subset = _compute_metrics(table[(table["type"] == name) | (table["type"] == "")], threshold)
        values |= {f"{key}/{name}": subset[key] for key in subset if key not in AUTHENTIC_KEYS}
    return values


def _compute_metrics(table: np.ndarray, threshold: float) -> Metrics:
    is_tampered, scores = table["type"] != "", table["score"]
    values: Metrics = {"tampered": int(is_tampered.sum()), "untouched": int((~is_tampered).sum())}
    if np.isfinite(scores).any():
        values |= _compute_image_metrics(scores[is_tampered], scores[~is_tampered], threshold)
    if box_count := int(np.nansum(table["box_count"])):
        detections = np.concatenate(table["detections"][np.isfinite(table["box_count"])])
        values |= _compute_box_metrics(detections[:, 0], detections[:, 1] > 0, box_count, threshold)
    for key in PIXEL_KEYS:
        if (is_valid := np.isfinite(table[key])).any():
            values[key] = float(table[key][is_valid].mean())
    return values


def _compute_image_metrics(
    tampered: np.ndarray, authentic: np.ndarray, threshold: float
) -> Metrics:
    values: Metrics = {}
    if len(tampered):
        values["detected"] = int((tampered >= threshold).sum())
        values["recall"] = values["detected"] / len(tampered)
    if len(authentic):
        values["false_alarms"] = int((authentic >= threshold).sum())
        values["false_alarm_rate"] = values["false_alarms"] / len(authentic)
    if len(tampered) and len(authentic):
        values["image_auc"] = metrics.compute_image_auc(tampered, authentic)
        for key, rate in FALSE_POSITIVE_RATES.items():
            if len(authentic) * rate >= 1:  # Fewer images cannot resolve the rate.
                values[key] = metrics.compute_recall_at_rate(tampered, authentic, rate)
    return values


def _compute_box_metrics(
    scores: np.ndarray, is_matched: np.ndarray, box_count: int, threshold: float
) -> Metrics:
    reported = is_matched[scores >= threshold]
    true_positives = int(reported.sum())
    return {
        "box_ap": metrics.compute_average_precision(scores, is_matched, box_count),
        "box_precision": true_positives / max(len(reported), 1),
        "box_recall": true_positives / box_count,
        "box_f1": 2 * true_positives / (len(reported) + box_count),
    }
