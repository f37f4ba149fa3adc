"""The fusion of the R-CNN's predictions with copy-move and trace evidence."""

import numpy as np
import pytest

from tests.support import create_box_mask
from tfedge.models.branch import FusionContext
from tfedge.models.config import TraceConfig
from tfedge.models.copy_move.branch import MASK_SIZE, PADDING_LOGIT, PAIR_COUNT, CopyMoveBranch
from tfedge.models.copy_move.evidence import CopyMoveEvidence
from tfedge.models.fusion.layer import Fusion
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import Regions
from tfedge.models.trace.branch import TraceBranch
from tfedge.models.trace.evidence import TraceEvidence
from tfedge.structures import EVIDENCE_TYPES

LEFT, RIGHT, BOTTOM = (0.1, 0.1, 0.3, 0.3), (0.6, 0.1, 0.8, 0.3), (0.3, 0.7, 0.6, 0.9)
EMPTY_BOX = (0, 0, 0, 0)
ROTATION = ((0, 1), (-1, 0))
BRANCHES = {CopyMoveEvidence: CopyMoveBranch(), TraceEvidence: TraceBranch(TraceConfig("trace"))}


def rasterize_box(box, size=80):
    return create_box_mask(np.round(np.multiply(box, size)).astype(int), size, size).astype("f")


def pad_boxes(boxes):
    return np.float32([boxes + [EMPTY_BOX] * (8 - len(boxes))])


def create_copies(*pairs, is_truncated=False):
    """Each pair is (logit, side logit, first box, second box)."""
    pairs += ((PADDING_LOGIT, 0, EMPTY_BOX, EMPTY_BOX),) * (PAIR_COUNT - len(pairs))
    fields = (
        [pair[0] for pair in pairs],
        [pair[1] for pair in pairs],
        [pair[2:] for pair in pairs],
        [[rasterize_box(box, MASK_SIZE) for box in pair[2:]] for pair in pairs],
        np.broadcast_to(ROTATION, (PAIR_COUNT, 2, 2, 2)),
    )
    batched = (np.float32([field]) for field in fields)
    return CopyMoveEvidence(*batched, np.full((1, PAIR_COUNT), is_truncated))


def fuse_evidence(rcnn_logit, rcnn_boxes, evidence, operating_point=2.0, side_weights=(1.0, 0.0)):
    """Return the outputs of one image, and "regions": a list of (evidence type, box, source)."""
    mask = np.max([rasterize_box(box) for box in rcnn_boxes], axis=0)[None]
    score = 1 / (1 + np.exp(operating_point - rcnn_logit))
    regions = Regions.create("seam", np.full((1, 8), score, "f"), pad_boxes(rcnn_boxes))
    logits = {"image": np.float32([rcnn_logit])}
    predictions = BatchPredictions(score, logits, regions, mask, 0 * mask, {}, {})
    fusion = Fusion(list(BRANCHES.values()))
    fusion.side_weights.assign(np.float32(side_weights))
    assert not fusion.trainable_weights
    context = FusionContext(operating_point, 2.0, 10 * mask[:, ::4, ::4] - 5)
    fused = fusion.fuse(predictions, [(BRANCHES[type(evidence)], evidence)], context)
    outputs = {name: np.asarray(values[0]) for name, values in fused.to_dict().items()}
    rows = zip(*(outputs[k] for k in ("box_scores", "evidence", "boxes", "copy_of")), strict=True)
    outputs["regions"] = [
        (EVIDENCE_TYPES[index], *(tuple(box.astype(float).round(3)) for box in boxes))
        for score, index, *boxes in rows
        if score
    ]
    return outputs


@pytest.mark.parametrize("pairs", [[], [(-8, 3, LEFT, RIGHT)]], ids=["no pair", "genuine pair"])
def test_rcnn_predictions_are_unchanged_without_a_copy(pairs):
    outputs = fuse_evidence(3.0, [LEFT], create_copies(*pairs))
    assert outputs["image_logit"] == pytest.approx(3.0, abs=1e-3)
    assert outputs["regions"] == [("seam", LEFT, EMPTY_BOX)]
    np.testing.assert_allclose(outputs["mask"], rasterize_box(LEFT), atol=1e-3)
    assert outputs["source_mask"].max() < 1e-3


def test_copy_alone_is_positive_and_its_source_has_a_separate_mask():
    outputs = fuse_evidence(-3.0, [BOTTOM], create_copies((8, -3, LEFT, RIGHT)))
    assert outputs["image_logit"] == pytest.approx(8.0, abs=1e-3)
    assert outputs["regions"] == [("copy", RIGHT, LEFT)]
    assert outputs["box_scores"][0] == outputs["score"]
    for name, box in ("mask", RIGHT), ("source_mask", LEFT):
        assert np.mean((outputs[name] > 0.5) != rasterize_box(box)) < 0.01


def test_rcnn_regions_are_dropped_only_at_the_ends_of_a_copy():
    outputs = fuse_evidence(9.0, [LEFT, RIGHT, BOTTOM], create_copies((4, 3, LEFT, RIGHT)))
    assert sorted(outputs["regions"]) == [("copy", LEFT, RIGHT), ("seam", BOTTOM, EMPTY_BOX)]
    assert outputs["mask"][rasterize_box(RIGHT) > 0].max() < 0.1
    assert outputs["mask"][rasterize_box(BOTTOM) > 0].min() > 0.9


def test_truncated_copy_and_its_source_extend_to_the_rcnn_region():
    larger_box, pair = (0.1, 0.1, 0.3, 0.45), (8, 3, LEFT, RIGHT)
    outputs = fuse_evidence(6.0, [larger_box], create_copies(pair))
    assert outputs["regions"] == [("copy", LEFT, RIGHT)]
    outputs = fuse_evidence(6.0, [larger_box], create_copies(pair, is_truncated=True))
    # `ROTATION` maps a downward offset of the copy to a rightward offset of the source.
    assert outputs["regions"] == [("copy", larger_box, (0.6, 0.1, 0.95, 0.3))]
    assert outputs["mask"][rasterize_box(larger_box) > 0].min() > 0.9


def test_copy_in_several_pairs_is_reported_once():
    copies = create_copies((7, 3, RIGHT, BOTTOM), (9, 3, RIGHT, LEFT), (8, 3, BOTTOM, LEFT))
    outputs = fuse_evidence(-3.0, [LEFT], copies)
    assert outputs["regions"] == [("copy", RIGHT, LEFT), ("copy", BOTTOM, LEFT)]


def test_rcnn_mask_can_decide_which_region_is_the_copy():
    outputs = fuse_evidence(0.0, [RIGHT], create_copies((8, 1, LEFT, RIGHT)), side_weights=(1, 5))
    assert outputs["regions"] == [("copy", RIGHT, LEFT)]


def test_operating_point_changes_neither_logit_nor_masks():
    copies = create_copies((2, 3, LEFT, RIGHT))
    low, high = (fuse_evidence(1.0, [BOTTOM], copies, point) for point in (-2.0, 9.0))
    assert low["source_mask"].max() > 0.9
    for name in ("image_logit", "mask", "source_mask"):
        np.testing.assert_array_equal(low[name], high[name])


@pytest.mark.parametrize(
    ("rcnn_logit", "trace_logit", "trace_box", "expected_types"),
    [
        (-5, 6, BOTTOM, ["trace"]),
        (6, -5, BOTTOM, ["seam"]),
        (5, 6, BOTTOM, ["trace", "seam"]),
        (5, 6, LEFT, ["trace"]),
        (6, 5, LEFT, ["seam"]),
    ],
)
def test_trace_is_positive_alone_and_merges_with_an_overlapping_region(
    rcnn_logit, trace_logit, trace_box, expected_types
):
    logits = np.float32([[trace_logit] + [-99] * 7])
    evidence = TraceEvidence(logits, pad_boxes([trace_box]), rasterize_box(trace_box)[None], None)
    outputs = fuse_evidence(rcnn_logit, [LEFT], evidence)
    assert [region[0] for region in outputs["regions"]] == expected_types
    assert outputs["image_logit"] == pytest.approx(np.logaddexp(rcnn_logit, trace_logit), abs=1e-4)
    assert (outputs["mask"][64, 36] > 0.5) == (trace_logit > 0 and trace_box == BOTTOM)
