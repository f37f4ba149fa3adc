"""Converts the trace branch's logits (B, h, w) to regions and a heatmap, and fuses them."""

from typing import NamedTuple

from keras import ops

from tfedge.models.branch import MASK_MARGIN, FusionContext, compute_mask_opacity
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import NormalizedBoxes, Regions, concatenate_fields, find_regions
from tfedge.models.trace.quantization import BLOCK_SIZE
from tfedge.ops.boxes import compute_area, compute_intersection, get_box_scale, rasterize_boxes
from tfedge.ops.tensor import Tensor, apply_mean_filter, create_range, resample_maps

# In cells, about the height of a word. Larger windows miss retyped text and gain little.
SMOOTHING_WINDOW = 3
# The maximum of more cells is higher by chance. These fit its growth on authentic images.
REFERENCE_CELL_COUNT = 4096
SIZE_SLOPE = 0.8
MIN_PEAK = 2.0  # A weaker map is raised to this logit, so that a positive image has a region.
MIN_OVERLAP = 0.2  # The fraction of the smaller of two boxes for them to be the same region.


class TraceEvidence(NamedTuple):
    logits: Tensor  # (B, R) per region, in descending order; the first is also the image's
    boxes: NormalizedBoxes  # (B, R, 4)
    heatmap: Tensor  # (B, H, W) from 0 to 1
    decoded_logit: Tensor  # (B,) the mean logit of generative decoding; 0 if not predicted


def compute_image_logit(logits: Tensor) -> Tensor:
    """Compute (B,): the smoothed maximum, minus what an image of this size reaches by chance."""
    smoothed = apply_mean_filter(logits, SMOOTHING_WINDOW)
    return ops.max(smoothed, axis=(1, 2)) - _compute_size_bias(logits)


def decode_maps(
    maps: Tensor, content_box: Tensor, height: Tensor, width: Tensor, count: int
) -> TraceEvidence:
    """Convert the maps of `TraceBranch` to evidence.

    Args:
        maps: Logits (B, h, w, 1 or 2).
        content_box: (4,), the part of the image to decode, in pixels. Boxes are relative to it.
        height: The heatmap's height.
        width: The heatmap's width.
        count: The number of regions.
    """
    box, logits = ops.cast(content_box, "float32") / BLOCK_SIZE, maps[..., 0]
    y, x = create_range(ops.shape(maps)[1])[None, :, None], create_range(ops.shape(maps)[2])
    is_inside = (x + 1 > box[0]) & (y + 1 > box[1]) & (x < box[2]) & (y < box[3])
    logits = ops.where(is_inside, logits, ops.min(logits, axis=(1, 2), keepdims=True) - 1)
    smoothed = apply_mean_filter(logits, SMOOTHING_WINDOW)
    gain = ops.relu(MIN_PEAK - ops.max(smoothed, axis=(1, 2), keepdims=True))
    boxes, peaks = find_regions(smoothed + gain > 0, smoothed - _compute_size_bias(logits), count)
    origin, size = ops.tile(box[:2], [2]), ops.tile(box[2:] - box[:2], [2])
    heatmap = ops.sigmoid(resample_maps(logits + gain, box, height, width))
    inside = ops.cast(is_inside, "float32")
    decoded = ops.sum(maps[..., 1:] * inside[..., None], axis=(1, 2, 3))
    decoded /= ops.maximum(ops.sum(inside, axis=(1, 2)), 1.0)
    return TraceEvidence(peaks, ops.clip((boxes - origin) / size, 0.0, 1.0), heatmap, decoded)


def fuse_traces(
    predictions: BatchPredictions, evidence: TraceEvidence, context: FusionContext
) -> BatchPredictions:
    """Implement `Branch.fuse`."""
    (weights,), mask, point = context.weights, predictions.mask, context.mask_point
    logits = evidence.logits * weights[0] + weights[1]
    traces = Regions.create("trace", ops.sigmoid(logits - context.operating_point), evidence.boxes)
    # A trace shows that two areas differ, but less reliably which one is tampered. Where other
    # evidence has marked its best region, it therefore needs a higher logit to enter the mask.
    size = ops.shape(mask)[1:]
    best_box = evidence.boxes[:, :1] * get_box_scale(*size)
    in_box = rasterize_boxes(best_box, ops.ones_like(best_box[..., 0]), *size)
    is_marked = ops.max(in_box * ops.maximum(mask, predictions.source_mask), axis=(1, 2)) > 0.5
    competing_logit = ops.max(ops.stack(list(predictions.logits.values())), axis=0)
    threshold = ops.where(is_marked, ops.maximum(competing_logit + 2 * MASK_MARGIN, point), point)
    opacity = compute_mask_opacity(logits[:, 0] - threshold)[:, None, None]
    return predictions._replace(
        logits=predictions.logits | {"trace": logits[:, 0]},
        regions=_merge_regions(predictions.regions, traces),
        mask=ops.maximum(mask, evidence.heatmap * opacity),
    )


def _merge_regions(others: Regions, traces: Regions) -> Regions:
    """Of two overlapping regions, keep the higher score, or a positive one that has a source."""

    def is_overlapping(boxes: Tensor) -> Tensor:
        min_area = ops.minimum(compute_area(boxes)[:, :, None], compute_area(traces.boxes)[:, None])
        return compute_intersection(boxes, traces.boxes) > MIN_OVERLAP * min_area

    is_same = is_overlapping(others.boxes) | is_overlapping(others.copy_of)
    has_priority = (compute_area(others.copy_of) > 0) & (others.scores >= 0.5)
    is_preferred = (others.scores[:, :, None] >= traces.scores[:, None]) | has_priority[..., None]
    others = others.suppress(ops.any(is_same & ~is_preferred, axis=2))
    return concatenate_fields(others, traces.suppress(ops.any(is_same & is_preferred, axis=1)))


def _compute_size_bias(logits: Tensor) -> Tensor:
    cell_count = ops.cast(ops.shape(logits)[1] * ops.shape(logits)[2], "float32")
    return SIZE_SLOPE * ops.log(ops.maximum(cell_count / REFERENCE_CELL_COUNT, 1))
