"""Greedy non-maximum suppression with a fixed output shape."""

from keras import ops

from tfedge.ops.backend import is_compiled
from tfedge.ops.boxes import compute_iou
from tfedge.ops.tensor import Tensor, gather_rows

MAX_UNROLLED_COUNT = 32
BLOCK_SIZE = 128  # Boxes resolved per loop iteration.


def apply_nms(boxes: Tensor, scores: Tensor, max_iou: float, count: int) -> tuple[Tensor, Tensor]:
    """Select the highest-scoring boxes that no selected box with a higher score suppresses.

    Args:
        boxes: (B, N, 4).
        scores: (B, N). A score of 0 or less marks padding.
        max_iou: A selected box suppresses those whose IoU with it exceeds this.
        count: The number of outputs.

    Returns:
        Boxes (B, count, 4) and scores (B, count), by descending score and padded with zeros.
    """
    boxes, scores = ops.stop_gradient(boxes), ops.stop_gradient(ops.where(scores > 0, scores, 0.0))
    is_small = count <= MAX_UNROLLED_COUNT and (scores.shape[1] or 0) <= 2 * BLOCK_SIZE
    # XLA takes many minutes to compile the unrolled form.
    select_boxes = _select_unrolled if is_small and not is_compiled() else _select_in_blocks
    boxes, scores = select_boxes(boxes, scores, max_iou, count)
    return ops.where(scores[..., None] > 0, boxes, 0.0), scores


def _select_unrolled(boxes: Tensor, scores: Tensor, max_iou: float, count: int) -> tuple:
    """NMS without a while loop, in which a GPU waits for the host at every iteration."""
    batch_size, box_count = ops.shape(scores)
    index = ops.arange(box_count, dtype="int32")
    is_compatible = (compute_iou(boxes, boxes) <= max_iou) & ops.not_equal(index[:, None], index)
    is_compatible = ops.reshape(ops.cast(is_compatible, "float32"), (-1, box_count))
    row_offsets = ops.arange(batch_size, dtype="int32") * box_count
    remaining, selected = [scores], []
    for _ in range(count):
        selected.append(ops.argmax(remaining[-1], axis=1))
        remaining.append(remaining[-1] * ops.take(is_compatible, selected[-1] + row_offsets, 0))
    selected_scores = ops.max(ops.stack(remaining[:-1], axis=1), axis=2)
    return gather_rows(boxes, ops.stack(selected, axis=1)), selected_scores


def _select_in_blocks(boxes: Tensor, scores: Tensor, max_iou: float, count: int) -> tuple:
    """NMS for the paper's presets, which select hundreds of boxes from thousands."""
    box_count = ops.shape(scores)[1]
    block_size = min(BLOCK_SIZE, scores.shape[1] or BLOCK_SIZE)
    scores, order = ops.top_k(scores, box_count)
    boxes = gather_rows(boxes, order)
    offsets = ops.arange(block_size, dtype="int32")

    def has_pending_boxes(start: Tensor, _kept: Tensor, kept_scores: Tensor) -> Tensor:
        is_pending = ops.take(scores, ops.minimum(start, box_count - 1), axis=1) > 0
        return (start < box_count) & ops.any(is_pending & (kept_scores[:, -1] <= 0))

    def resolve_block(start: Tensor, kept: Tensor, kept_scores: Tensor) -> tuple[Tensor, ...]:
        indices = ops.minimum(start + offsets, box_count - 1)
        block, block_scores = ops.take(boxes, indices, axis=1), ops.take(scores, indices, axis=1)
        eligible = (start + offsets < box_count) & ~ops.any(compute_iou(kept, block) > max_iou, 1)
        suppresses = (compute_iou(block, block) > max_iou) & (offsets[:, None] < offsets)
        block_scores = ops.where(_find_unsuppressed(eligible, suppresses), block_scores, 0.0)
        top_scores, top = ops.top_k(ops.concatenate([kept_scores, block_scores], axis=1), count)
        top_boxes = gather_rows(ops.concatenate([kept, block], axis=1), top)
        return start + block_size, ops.where(top_scores[..., None] > 0, top_boxes, 0.0), top_scores

    padding = ops.tile(ops.zeros_like(boxes[:, :1]), (1, count, 1))
    initial = (ops.array(0, "int32"), padding, padding[..., 0])
    return ops.while_loop(has_pending_boxes, resolve_block, initial)[1:]


def _find_unsuppressed(eligible: Tensor, suppresses: Tensor) -> Tensor:
    """Return the `eligible` boxes (B, T) that no kept box `suppresses` (B, T, T).

    Each iteration resolves at least one box.
    """

    def update_kept(kept: Tensor, _changed: Tensor) -> tuple[Tensor, Tensor]:
        updated = eligible & ~ops.any(suppresses & kept[..., None], axis=1)
        return ops.reshape(updated, ops.shape(kept)), ops.any(ops.not_equal(updated, kept))

    initial = (eligible, ops.array(True, "bool"))
    return ops.while_loop(lambda _, changed: changed, update_kept, initial)[0]
