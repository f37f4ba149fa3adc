import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import binomtest
from sklearn import metrics as reference

from tests.support import create_box_mask, create_test_image
from tfedge.evaluation import metrics
from tfedge.evaluation.evaluator import Evaluator
from tfedge.structures import Example, Region, Result


def test_pixel_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    ground_truth = rng.random((40, 50)) < 0.3
    heatmap = (rng.integers(0, 180, ground_truth.shape) + 60 * ground_truth).astype(np.uint8)
    actual, ground_truth, scores = (
        metrics.compute_pixel_metrics(heatmap, ground_truth),
        ground_truth.ravel(),
        heatmap.ravel() / 255,
    )
    precision, recall, _ = reference.precision_recall_curve(ground_truth, scores)
    f1_scores = 2 * precision * recall / (precision + recall)
    assert actual == pytest.approx(
        {
            "pixel_f1": reference.f1_score(ground_truth, scores > 0.5),
            "pixel_auc": reference.roc_auc_score(ground_truth, scores),
            "best_pixel_f1": f1_scores.max(),
            "best_pixel_precision": precision[f1_scores.argmax()],
            "best_pixel_recall": recall[f1_scores.argmax()],
        }
    )


def test_image_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    ground_truth = rng.random(500) < 0.3
    scores = (rng.random(500) * 0.7 + 0.3 * ground_truth).round(2)
    groups = scores[ground_truth], scores[~ground_truth]
    assert metrics.compute_image_auc(*groups) == pytest.approx(
        reference.roc_auc_score(ground_truth, scores)
    )
    false_positive_rates, recalls, _ = reference.roc_curve(
        ground_truth, scores, drop_intermediate=False
    )
    for rate in (0.01, 0.05):
        assert metrics.compute_recall_at_rate(*groups, rate) == pytest.approx(
            recalls[false_positive_rates <= rate].max()
        )


def test_box_ap_agrees_with_pycocotools():
    rng, evaluator, annotations, detections = np.random.default_rng(0), Evaluator(), [], []
    for image in range(60):
        boxes = np.array([[5, 5, 45, 45], [30, 40, 90, 90]], np.float32)[: 1 + image % 2]
        predicted = (boxes.repeat(2, 0) + rng.integers(-12, 13, (2 * len(boxes), 4))).tolist()
        regions = list(
            map(Region, predicted, sorted(rng.random(len(predicted)), reverse=True), strict=True)
        )
        evaluator.update(
            Example(create_test_image(), True, None, boxes),
            Result("m", 128, 96, True, 1, regions, None),
        )
        for destination, entries in (
            (annotations, [Region(box, 1) for box in boxes]),
            (detections, regions),
        ):
            for region in entries:
                x0, y0, x1, y1 = region.box
                entry = {"image_id": image, "category_id": 1, "iscrowd": 0, "area": 99}
                box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": region.score}
                destination.append({"id": len(destination) + 1, **entry, **box})
    coco = COCO()
    images = [{"id": image} for image in range(60)]
    coco.dataset = {
        "info": {},
        "images": images,
        "categories": [{"id": 1}],
        "annotations": annotations,
    }
    coco.createIndex()
    coco_evaluator = COCOeval(coco, coco.loadRes(detections), "bbox")
    # COCO reads the curve at 101 recalls; at every recall that can occur, that is VOC's area.
    coco_evaluator.params.recThrs = (np.arange(len(annotations)) + 0.5) / len(annotations)
    coco_evaluator.evaluate()
    coco_evaluator.accumulate()
    expected = coco_evaluator.eval["precision"][0, :, 0, 0, -1].mean()
    assert 0.3 < expected < 0.95 and evaluator.compute_metrics()["box_ap"] == pytest.approx(
        expected
    )


def test_intervals_and_metrics_by_manipulation_type():
    rng, evaluator, f1_scores = np.random.default_rng(0), Evaluator(), []
    ground_truth = create_box_mask((0, 0, 50, 96))
    for width in rng.integers(1, 50, 200):
        heatmap = create_box_mask((0, 0, width, 96)) * np.uint8(255)
        evaluator.update(
            Example.from_mask(create_test_image(), ground_truth, "splice"),
            Result("m", 128, 96, True, 1, (), heatmap),
        )
        f1_scores.append(2 * width / (width + 50))
    evaluator.update(
        Example.from_mask(create_test_image(), ground_truth, "removal"),
        Result("m", 128, 96, False, 0, (), 0 * heatmap),
    )
    for _ in range(5):
        evaluator.update(
            Example.create_authentic(create_test_image()),
            Result("m", 128, 96, False, 0.1, (), heatmap),
        )
    values, intervals = evaluator.compute_metrics(), evaluator.compute_intervals()
    assert (values["recall/splice"], values["recall/removal"], values["image_auc/removal"]) == (
        1,
        0,
        0,
    )
    normal_interval = np.mean(f1_scores) + np.array([-1.96, 1.96]) * np.std(f1_scores) / 200**0.5
    assert intervals["pixel_f1/splice"] == pytest.approx(normal_interval, abs=0.005)
    wilson = binomtest(0, 5).proportion_ci(method="wilson")
    assert intervals["false_alarm_rate"] == pytest.approx(tuple(wilson))


def test_average_precision_is_the_area_under_the_envelope():
    is_matched = np.array([True, False, False, True, True])
    actual = metrics.compute_average_precision(np.array([5, 4, 3, 2, 1]), is_matched, 4)
    assert actual == pytest.approx((1 + 3 / 5 + 3 / 5) / 4)


def test_boxes_match_at_pycocotools_iou_and_only_once():
    ground_truth = np.array([[10.0, 10, 30, 30]])
    for shift in range(12):
        iou = coco_mask.iou([[10 + shift, 11, 20, 20]], [[10, 10, 20, 20]], [0])[0, 0]
        box = [10 + shift, 11, 30 + shift, 31]
        assert metrics.match_boxes(np.array([box, box]), ground_truth).tolist() == [
            iou >= 0.5,
            False,
        ]


def test_box_f1_counts_only_regions_above_the_default_threshold():
    box, evaluator = (8, 8, 40, 40), Evaluator()
    forged = Example.from_mask(create_test_image(), create_box_mask(box))
    for example, score in (
        (forged, 0.9),
        (forged, 0.2),
        (Example.create_authentic(create_test_image()), 0.6),
    ):
        heatmap = create_box_mask(box) * np.uint8(255)
        evaluator.update(example, Result("m", 128, 96, True, score, (Region(box, score),), heatmap))
    expected = {
        "recall": 0.5,
        "false_alarms": 1,
        "image_auc": 0.5,
        "pixel_f1": 1,
        "box_ap": 1,
        "box_f1": 2 / 3,
    }
    assert expected.items() <= evaluator.compute_metrics().items()


@pytest.mark.parametrize("types", ["abcde", "aaaaa", "a" * 40 + "b"])
def test_small_or_constant_samples_give_non_empty_intervals(types, monkeypatch):
    monkeypatch.setattr("tfedge.evaluation.evaluator.BOOTSTRAP_SAMPLE_COUNT", 100)
    evaluator, ground_truth = Evaluator(), create_box_mask((0, 0, 50, 96))
    for index, manipulation_type in enumerate(types):
        result = Result("m", 128, 96, True, 0.9, (), ground_truth * np.uint8(255 * (index != 4)))
        evaluator.update(
            Example.from_mask(create_test_image(), ground_truth, manipulation_type), result
        )
    evaluator.update(
        Example.create_authentic(create_test_image()),
        Result("m", 128, 96, False, 0.1, (), ground_truth),
    )
    values, intervals = evaluator.compute_metrics(), evaluator.compute_intervals()
    assert all(low <= values[key] <= high > low + 0.01 for key, (low, high) in intervals.items())
    assert intervals["image_auc"][0] < 0.25  # Its sample is one authentic image.
    if len(types) == 5:
        assert intervals["pixel_f1"] == pytest.approx((0.376, 0.964), abs=1e-3)
