"""Connected components of masks, and the agreement between a mask and boxes."""

from keras import ops

from tfedge.ops.boxes import EPSILON, compute_area, expand_boxes
from tfedge.ops.tensor import Tensor, create_range, gather_rows, pad_to_multiple, padded_top_k

CELL_SIZE = 4  # Pixels. Foreground pixels in adjacent cells belong to one component.
MAX_COORDINATE = 2.0**16
CONTEXT_FACTOR, CONTEXT_MARGIN = 1.5, 2.0  # Expand a box to its context. The margin is in cells.


def reduce_components(
    foreground: Tensor, values: Tensor, sweep_count: int | None = None
) -> tuple[Tensor, Tensor]:
    """Compute the channel-wise maximum of `values` over each 4-connected component.

    Args:
        foreground: bool (B, h, w).
        values: float32 (B, h, w, C), with a static C.
        sweep_count: How often maxima propagate along all rows and then all columns. A fixed count
            needs no while loop, but splits a component with more bends. None runs to convergence.

    Returns:
        The maxima of each cell's component, (B, h * w, C), and a bool (B, h * w) that is true for
        exactly one cell of each component.
    """
    batch_size, height, width = ops.shape(foreground)
    indices = ops.reshape(create_range(height * width), (height, width, 1))
    initial = ops.concatenate([values, indices + ops.zeros_like(values[..., :1])], axis=-1)

    def sweep_grid(state: Tensor, _changed: Tensor = None) -> tuple[Tensor, Tensor]:
        transposed = ops.swapaxes(_reduce_runs(state, foreground), 1, 2)
        updated = ops.swapaxes(_reduce_runs(transposed, ops.swapaxes(foreground, 1, 2)), 1, 2)
        return ops.reshape(updated, ops.shape(initial)), ops.any(updated > state)

    maxima, changed = initial, ops.array(True, "bool")
    if sweep_count is None:
        maxima, _ = ops.while_loop(lambda _, changed: changed, sweep_grid, (maxima, changed))
    for _ in range(sweep_count or 0):
        maxima, _ = sweep_grid(maxima)
    is_root = ops.reshape(foreground & (maxima[..., -1] <= initial[..., -1]), (batch_size, -1))
    return ops.reshape(maxima[..., :-1], (batch_size, -1, values.shape[-1])), is_root


def _reduce_runs(values: Tensor, foreground: Tensor) -> Tensor:
    """Give each cell of (B, h, w, C) the maximum over its horizontal run of `foreground`."""
    continues_run = foreground & ops.pad(foreground, ((0, 0), (0, 0), (1, 0)))[..., :-1]
    run_ids = ops.cumsum(ops.reshape(ops.cast(~continues_run, "int32"), (-1,)), axis=0) - 1
    cells = ops.reshape(values, (-1, values.shape[-1]))
    maxima = ops.segment_max(cells, run_ids, ops.shape(run_ids)[0])
    return ops.reshape(ops.take(maxima, run_ids, axis=0), ops.shape(values))


def compute_component_boxes(
    masks: Tensor, count: int, min_area_fraction: float
) -> tuple[Tensor, Tensor]:
    """Compute the tight boxes of each mask's largest components.

    This is the in-graph counterpart of `tfedge.imaging.masks.compute_mask_boxes`.

    Args:
        masks: float32 (B, H, W), 0 or 1.
        count: The maximum number of boxes per mask.
        min_area_fraction: A box below this fraction of the largest box's area is dropped.

    Returns:
        Boxes (B, count, 4) by descending area, padded with zeros, and a float32 (B,) that is 1
        where `count` boxes were enough.
    """
    _, height, width = ops.shape(masks)
    y = create_range(height)[:, None] + 0 * masks[:1]
    x = create_range(width) + 0 * y
    # Each cell's box as four positive maxima, which are 0 in an empty cell.
    extrema = ops.stack([MAX_COORDINATE - x, MAX_COORDINATE - y, x + 1, y + 1], axis=-1)
    extrema = pad_to_multiple(extrema * masks[..., None], CELL_SIZE, CELL_SIZE)
    cells = ops.max_pool(extrema, CELL_SIZE, CELL_SIZE)
    # Filling the corner between two diagonal cells makes the components 8-connected.
    occupied = ops.pad(cells[..., 2] > 0, ((0, 0), (0, 1), (1, 1)))
    is_corner = occupied[:, 1:, 1:-1] & (occupied[:, :-1, :-2] | occupied[:, :-1, 2:])
    maxima, is_root = reduce_components(occupied[:, :-1, 1:-1] | is_corner, cells)
    boxes = ops.concatenate([MAX_COORDINATE - maxima[..., :2], maxima[..., 2:]], axis=-1)
    areas, indices = padded_top_k(ops.where(is_root, compute_area(boxes), 0.0), count + 1, 0.0)
    is_kept = ops.cast(areas > min_area_fraction * areas[:, :1], "float32")
    return (gather_rows(boxes, indices) * is_kept[..., None])[:, :count], 1 - is_kept[:, count]


def score_mask_fit(boxes: Tensor, mask: Tensor) -> Tensor:
    """Score how closely each box bounds a large component of `mask`.

    The score falls if a box has empty rows or columns, if the component continues outside the
    box, or if the box contains a small fraction of the mask.

    Args:
        boxes: (B, R, 4) in cells.
        mask: (B, h, w) probabilities.

    Returns:
        (B, R) in [0, 1].
    """
    rows, columns = _compute_coverage(boxes, mask)
    row_sums, column_sums = ops.matmul(columns, ops.swapaxes(mask, 1, 2)), ops.matmul(rows, mask)
    tightness = _compute_occupancy(row_sums, rows) * _compute_occupancy(column_sums, columns)
    box_sum = ops.sum(column_sums * columns, axis=-1)
    rows, columns = _compute_coverage(expand_boxes(boxes, CONTEXT_FACTOR, CONTEXT_MARGIN), mask)
    context_sum = ops.sum(ops.matmul(rows, mask) * columns, axis=-1) + EPSILON
    mask_sum = ops.sum(mask, axis=(1, 2))[:, None] + EPSILON
    return tightness * (box_sum / context_sum) ** 2 * ops.sqrt(box_sum / mask_sum)


def _compute_coverage(boxes: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fraction of each row (B, R, h) and each column (B, R, w) that a box spans."""
    y, x = (create_range(side) for side in ops.shape(mask)[1:])
    rows = ops.minimum(boxes[..., 3, None], y + 1) - ops.maximum(boxes[..., 1, None], y)
    columns = ops.minimum(boxes[..., 2, None], x + 1) - ops.maximum(boxes[..., 0, None], x)
    return ops.relu(rows), ops.relu(columns)


def _compute_occupancy(sums: Tensor, coverage: Tensor) -> Tensor:
    """Return the fraction of a box's rows, or columns, that contain foreground."""
    return ops.sum(ops.minimum(sums, 1.0) * coverage, -1) / (ops.sum(coverage, -1) + EPSILON)
