"""Box geometry and anchors.

A box is (x0, y0, x1, y1) in float32 pixels, measured between pixel edges: the box of the
top-left pixel is (0, 0, 1, 1), and a box's width is x1 - x0.
"""

import math
from collections.abc import Sequence

from keras import ops

from tfedge.ops.tensor import Tensor, compute_cell_centers, create_range

EPSILON = 1e-6
MAX_LOG_SCALE = math.log(1000 / 16)  # exp() of an untrained head's size delta can overflow.


def to_center_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Convert boxes (..., 4) to centers (..., 2) and sizes (..., 2), both with x first."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def from_center_size(centers: Tensor, sizes: Tensor) -> Tensor:
    """Invert `to_center_size`."""
    return ops.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)


def compute_area(boxes: Tensor) -> Tensor:
    """Compute areas, which are 0 for inverted boxes: (..., 4) -> (...)."""
    return ops.prod(ops.maximum(boxes[..., 2:] - boxes[..., :2], 0.0), axis=-1)


def compute_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Compute pairwise intersection areas: (..., N, 4), (..., M, 4) -> (..., N, M)."""
    a, b = first[..., :, None, :], second[..., None, :, :]
    width = ops.minimum(a[..., 2], b[..., 2]) - ops.maximum(a[..., 0], b[..., 0])
    height = ops.minimum(a[..., 3], b[..., 3]) - ops.maximum(a[..., 1], b[..., 1])
    return ops.maximum(width, 0.0) * ops.maximum(height, 0.0)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute pairwise intersection over union: (..., N, 4), (..., M, 4) -> (..., N, M)."""
    intersection = compute_intersection(first, second)
    union = compute_area(first)[..., None] + compute_area(second)[..., None, :] - intersection
    return intersection / ops.maximum(union, EPSILON)


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Compute the Faster R-CNN deltas (tx, ty, tw, th) from `anchors` to `boxes`, all (..., 4)."""
    centers, sizes = to_center_size(boxes)
    anchor_centers, anchor_sizes = to_center_size(anchors)
    anchor_sizes = ops.maximum(anchor_sizes, EPSILON)
    log_scales = ops.log(ops.maximum(sizes, EPSILON) / anchor_sizes)
    return ops.concatenate([(centers - anchor_centers) / anchor_sizes, log_scales], axis=-1)


def decode_boxes(deltas: Tensor, anchors: Tensor) -> Tensor:
    """Invert `encode_boxes`, with tw and th clamped to `MAX_LOG_SCALE`."""
    centers, sizes = to_center_size(anchors)
    scales = ops.exp(ops.minimum(deltas[..., 2:], MAX_LOG_SCALE))
    return from_center_size(centers + deltas[..., :2] * sizes, sizes * scales)


def get_box_scale(height: Tensor, width: Tensor) -> Tensor:
    """Return float32 (W, H, W, H), the factor from normalized coordinates to pixels."""
    return ops.stack([ops.cast(side, "float32") for side in (width, height, width, height)])


def get_image_box(height: Tensor, width: Tensor) -> Tensor:
    """Return float32 (0, 0, W, H)."""
    return get_box_scale(height, width) * ops.array([0, 0, 1, 1], "float32")


def clip_boxes(boxes: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Clip boxes (..., 4) to an image of this size."""
    return ops.minimum(ops.maximum(boxes, 0.0), get_box_scale(height, width))


def expand_boxes(boxes: Tensor, factor: float, margin: float = 0.0) -> Tensor:
    """Scale boxes (..., 4) by `factor` about their centers, then add `margin` on every side."""
    centers, sizes = to_center_size(boxes)
    return from_center_size(centers, sizes * factor + 2 * margin)


def rasterize_boxes(boxes: Tensor, scores: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Assign each pixel the maximum score of the boxes that contain its center.

    Args:
        boxes: (B, R, 4).
        scores: (B, R), non-negative.
        height: H.
        width: W.

    Returns:
        (B, H, W), zero outside all boxes.
    """
    x, y = create_range(width) + 0.5, create_range(height) + 0.5
    columns = ops.cast((x >= boxes[..., 0, None]) & (x <= boxes[..., 2, None]), "float32")
    rows = ops.cast((y >= boxes[..., 1, None]) & (y <= boxes[..., 3, None]), "float32")
    return ops.max(rows[..., None] * (columns * scores[..., None])[:, :, None], axis=1)


def generate_anchors(
    height: Tensor, width: Tensor, stride: int, sizes: Sequence[float], ratios: Sequence[float]
) -> Tensor:
    """Generate the anchors of a feature map.

    Args:
        height: The map's height in cells.
        width: The map's width in cells.
        stride: Pixels per cell.
        sizes: The square roots of the anchor areas, in pixels.
        ratios: Aspect ratios, as height / width.

    Returns:
        (A, 4), ordered by row, column, size, then ratio.
    """
    shapes = [(size / math.sqrt(r), size * math.sqrt(r)) for size in sizes for r in ratios]
    centers = compute_cell_centers(height, width)[:, None] * stride
    return ops.reshape(from_center_size(centers, ops.array(shapes, "float32")), (-1, 4))
