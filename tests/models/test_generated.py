"""Redactions and overlays: their boxes, and the evidence that they suppress."""

import numpy as np

from tfedge.layers.core import crop_padding
from tfedge.models.config import TraceConfig
from tfedge.models.copy_move.branch import PADDING_LOGIT, CopyMoveBranch
from tfedge.models.copy_move.evidence import CopyMoveEvidence
from tfedge.models.generated.head import add_redactions, mark_annotated
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import Regions
from tfedge.models.trace.branch import TraceBranch
from tfedge.models.trace.evidence import TraceEvidence

HEIGHT, WIDTH = 120, 200
REDACTION, OVERLAY, UNANNOTATED = (0.1, 0.1, 0.3, 0.3), (0.6, 0.8, 0.9, 0.9), (0.5, 0.1, 0.7, 0.4)
EMPTY_BOX = (0, 0, 0, 0)
ONES = np.ones((1, HEIGHT, WIDTH), np.float32)


def create_logits():
    logits = np.full((1, 32, 52, 2), -6, np.float32)
    logits[0, 3:9, 5:15, 0] = logits[0, 24:27, 30:45, 1] = 4
    logits[0, 30:, :, 0] = 5  # In the padding.
    return crop_padding(logits, HEIGHT, WIDTH)


def test_redactions_exclude_overlays_and_padding():
    regions = Regions.create("seam", np.zeros((1, 2), "f"), np.zeros((1, 2, 4), "f"))
    predictions = BatchPredictions(None, {}, regions, ONES, ONES, {}, {})
    actual = add_redactions(predictions, create_logits()).to_dict()
    np.testing.assert_allclose(actual["redaction_boxes"][0], [REDACTION, EMPTY_BOX], atol=1e-6)
    np.testing.assert_allclose(actual["redaction_scores"][0], [0.982, 0], atol=1e-3)


def test_copy_is_suppressed_only_if_both_regions_are_annotated():
    boxes = np.float32([[(OVERLAY, OVERLAY), (OVERLAY, UNANNOTATED), (UNANNOTATED, UNANNOTATED)]])
    evidence = CopyMoveEvidence(np.float32([[5, 4, 3]]), None, boxes, None, None, None)
    actual = CopyMoveBranch().suppress_annotated(evidence, mark_annotated(create_logits()))
    np.testing.assert_array_equal(actual.logits[0], [PADDING_LOGIT, 4, 3])


def test_trace_outside_a_redaction_becomes_the_first():
    boxes = np.float32([[REDACTION, UNANNOTATED, (0, 0, 1, 1)]])
    evidence = TraceEvidence(np.float32([[9, 4, 2]]), boxes, ONES, None)
    branch = TraceBranch(TraceConfig("trace"))
    actual = branch.suppress_annotated(evidence, mark_annotated(create_logits()))
    np.testing.assert_allclose(actual.boxes[0], [UNANNOTATED, (0, 0, 1, 1), EMPTY_BOX])
    np.testing.assert_array_equal(actual.logits[0, :2], [4, 2])
    assert np.asarray(actual.heatmap)[0, 24, [40, 120]].tolist() == [0, 1]
