"""The output of the copy-move branch, and its fusion with other evidence."""

from typing import NamedTuple

from keras import ops

from tfedge.models.branch import FusionContext, compute_mask_opacity
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import NormalizedBoxes, Regions, concatenate_fields
from tfedge.ops.boxes import compute_area, compute_intersection, compute_iou
from tfedge.ops.tensor import Tensor, apply_max_filter

SAME_REGION_IOU = 0.25
MIN_CONTAINED_FRACTION = 0.7  # Of a copy's box, for an R-CNN box to count as containing it.
MASK_LOGIT_LIMIT = 8.0  # The R-CNN's mask logits are clipped to this.
OVERRIDE_WINDOW = 5  # In mask cells. In this window around a pair, the R-CNN's mask is removed.


class CopyMoveEvidence(NamedTuple):
    """K pairs of matched regions per image, in no order."""

    logits: Tensor  # (B, K) that the pair is a copy and its source; padding is `PADDING_LOGIT`
    side_logits: Tensor  # (B, K) that the pair's first region is the copy
    boxes: NormalizedBoxes  # (B, K, 2, 4)
    masks: Tensor  # (B, K, 2, G, G) from 0 to 1, on a grid over the entire image
    linear: Tensor  # (B, K, 2, 2, 2) maps a normalized offset in each region to one in the other
    is_truncated: Tensor  # (B, K) bool: the regions continue beyond the verified windows


def compute_pair_features(mask_logits: Tensor, pairs: CopyMoveEvidence) -> tuple[Tensor, Tensor]:
    """Compute the inputs of the fusion weights from the R-CNN's unpadded `mask_logits` (B, h, w).

    Returns:
        The features (B, K, 2) of "the pair is a copy", and those of "its first region is the
        copy". The R-CNN contributes only to the second. In the first it would count twice, and
        would classify any similar regions within a splice as a copy.
    """
    mask_logits = ops.image.resize(mask_logits[..., None], pairs.masks.shape[-2:])[..., 0]
    mask_logits = ops.clip(mask_logits / MASK_LOGIT_LIMIT, -1.0, 1.0)
    sums = ops.einsum("bksyx,byx->bks", pairs.masks, mask_logits)
    first, second = ops.unstack(sums / (ops.sum(pairs.masks, axis=(3, 4)) + 0.1), axis=2)
    copy_features = ops.stack([pairs.logits, ops.ones_like(first)], axis=-1)
    return copy_features, ops.stack([pairs.side_logits, first - second], axis=-1)


def fuse_copies(
    predictions: BatchPredictions, evidence: CopyMoveEvidence, context: FusionContext
) -> BatchPredictions:
    """Implement `Branch.fuse`: select each pair's copy, then merge the regions and the masks."""
    copy_features, side_features = compute_pair_features(context.mask_logits, evidence)
    copy_weights, side_weights = context.weights
    logits = ops.sum(copy_features * copy_weights, axis=-1)
    is_first_copy = ops.sum(side_features * side_weights, axis=-1) >= 0

    def split_sides(values: Tensor) -> tuple[Tensor, Tensor]:
        """Split (B, K, 2, ...) into the values (B, K, ...) of the copies and of the sources."""
        first, second = ops.unstack(values, axis=2)
        condition = is_first_copy[(..., *[None] * (first.ndim - 2))]
        return ops.where(condition, first, second), ops.where(condition, second, first)

    (boxes, copy_of), (to_source, _) = map(split_sides, (evidence.boxes, evidence.linear))
    copies = Regions.create("copy", ops.sigmoid(logits - context.operating_point), boxes)
    copies = copies._replace(copy_of=copy_of)
    copies = _extend_truncated(copies, to_source, evidence.is_truncated, predictions.regions)
    opacity = compute_mask_opacity(logits - context.mask_point)[..., None, None, None]
    masks = split_sides(evidence.masks * opacity)
    return _merge_masks(predictions, *masks, evidence.is_truncated, context.mask_point)._replace(
        logits=predictions.logits | {"copy": ops.max(logits, axis=1)},
        regions=_merge_regions(predictions.regions, copies),
    )


def _extend_truncated(
    copies: Regions, to_source: Tensor, is_truncated: Tensor, others: Regions
) -> Regions:
    """Extend each truncated copy to a positive region that contains it, and its source likewise."""
    boxes = copies.boxes[:, :, None]
    intersection = compute_intersection(copies.boxes, others.boxes)
    is_contained = intersection > MIN_CONTAINED_FRACTION * compute_area(boxes)
    is_extended = is_contained & (others.scores[:, None] >= 0.5) & is_truncated[..., None]
    gaps = ops.where(is_extended[..., None], others.boxes[:, None] - boxes, 0.0)
    growth = [-ops.relu(ops.max(-gaps[..., :2], axis=2)), ops.relu(ops.max(gaps[..., 2:], axis=2))]
    # Each edge's displacement in the source's frame; a rotation or flip can map it to any edge.
    shifts = to_source[:, :, None] * ops.stack(growth, axis=2)[:, :, :, None]
    outward = [ops.sum(bound(shifts, 0.0), axis=(2, 4)) for bound in (ops.minimum, ops.maximum)]
    return copies._replace(
        boxes=copies.boxes + ops.concatenate(growth, axis=-1),
        copy_of=ops.clip(copies.copy_of + ops.concatenate(outward, axis=-1), 0.0, 1.0),
    )


def _merge_regions(others: Regions, copies: Regions) -> Regions:
    # Three instances of one object form three pairs, two of which have the same copy.
    is_duplicate = compute_iou(copies.boxes, copies.boxes) > 2 * SAME_REGION_IOU
    is_duplicate &= copies.scores[:, :, None] > copies.scores[:, None]
    # A region at either end of a verified copy is the same detection, and passes on its score.
    iou = ops.maximum(*(compute_iou(end, others.boxes) for end in (copies.boxes, copies.copy_of)))
    is_verified = copies.scores[..., None] >= ops.minimum(others.scores[:, None], 0.5)
    is_same = (iou > SAME_REGION_IOU) & is_verified
    inherited = ops.max(ops.where(is_same, others.scores[:, None], 0.0), axis=2)
    is_dropped = ops.any(is_duplicate, axis=1) | (copies.scores <= 0)
    copies = copies._replace(scores=ops.maximum(copies.scores, inherited)).suppress(is_dropped)
    return concatenate_fields(others.suppress(ops.any(is_same, axis=1)), copies)


def _merge_masks(
    base: BatchPredictions, copies: Tensor, sources: Tensor, is_truncated: Tensor, point: Tensor
) -> BatchPredictions:
    """Merge the masks (B, K, G, G) of copies and of their sources into those of `base`."""
    complete = ops.where(is_truncated[..., None, None], 0.0, copies)
    complete, copies, sources = (ops.max(masks, axis=1) for masks in (complete, copies, sources))
    # This branch outlines a complete copy better than the R-CNN, which also marks sources.
    overridden = apply_max_filter(ops.maximum(complete, sources), OVERRIDE_WINDOW)
    # If a copy explains the label, the R-CNN's mask is attenuated unless it is positive itself.
    attenuation = ops.max(copies, axis=(1, 2)) * ops.sigmoid(point - base.logits["seam"])
    gain = (1 - overridden) * (1 - attenuation[:, None, None])
    maps = ops.stack([gain, copies, sources * (1 - copies)], axis=-1)
    gain, copies, sources = ops.unstack(ops.image.resize(maps, ops.shape(base.mask)[1:]), axis=-1)
    return base._replace(mask=ops.maximum(base.mask * gain, copies), source_mask=sources)
