"""Bilinear resizing of regions of a feature map (section 3.2 of the paper)."""

from keras import ops

from tfedge.ops.backend import IS_TENSORFLOW_BACKEND, is_compiled
from tfedge.ops.tensor import Tensor, create_range, gather_rows
from tfedge.utils.tf_compat import is_op_determinism_enabled

if IS_TENSORFLOW_BACKEND:
    import tensorflow as tf


def resize_rois(maps: Tensor, boxes: Tensor, stride: int, size: int) -> Tensor:
    """Sample `maps` at the bin centers of a grid over each box, with edge padding.

    Args:
        maps: (B, h, w, C).
        boxes: (B, R, 4) in image pixels.
        stride: Pixels per cell of `maps`.
        size: The number of bins along each side of the grid.

    Returns:
        (B, R, size, size, C).
    """
    boxes = ops.stop_gradient(boxes) / stride
    # JAX and XLA lack the CropAndResize kernel, and its GPU gradient is nondeterministic.
    if is_compiled() or (is_op_determinism_enabled() and tf.config.list_logical_devices("GPU")):
        return gather_and_resize(maps, boxes, size)
    return crop_and_resize(maps, boxes, size)


def crop_and_resize(maps: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Implement `resize_rois`, for boxes in cells, with `tf.image.crop_and_resize`."""
    batch_size, height, width, channels = ops.shape(maps)
    sides, box_count = ops.cast(ops.stack([height, width]), "float32"), ops.shape(boxes)[1]
    # The kernel raises on NaN, which should propagate to the loss instead.
    boxes = ops.reshape(ops.where(ops.isfinite(boxes), boxes, 0.0), (-1, 2, 2))[..., ::-1] - 0.5
    # The kernel samples from corner to corner, so it receives the centers of the outer bins.
    half_bin = (boxes[:, 1:] - boxes[:, :1]) / (2 * size)
    corners = boxes + ops.concatenate([half_bin, -half_bin], axis=1)
    # The kernel returns zeros outside the map, so the map is edge-padded to contain every box.
    overhang = ops.max(ops.maximum(-corners, corners - sides + 1), axis=(0, 1))
    margins = ops.cast(ops.clip(overhang, 0.0, sides + 8), "int32") + 2
    padded = ops.cast(maps, "float32")  # The kernel does not support bfloat16.
    for axis, side in enumerate((height, width)):
        indices = tf.range(-margins[axis], side + margins[axis])
        padded = tf.gather(padded, tf.clip_by_value(indices, 0, side - 1), axis=axis + 1)
    margins = ops.cast(margins, "float32")
    normalized_boxes = ops.reshape((corners + margins) / (sides + 2 * margins - 1), (-1, 4))
    batch_indices = tf.range(batch_size * box_count) // box_count
    crops = tf.image.crop_and_resize(padded, normalized_boxes, batch_indices, (size, size))
    return ops.cast(ops.reshape(crops, (batch_size, box_count, size, size, channels)), maps.dtype)


def gather_and_resize(maps: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Implement `resize_rois`, for boxes in cells, with gathers, which compile on every backend."""
    batch_size, height, width, channels = ops.shape(maps)
    cells = ops.reshape(maps, (batch_size, height * width, channels))
    rows = _find_neighbors(boxes[..., 1], boxes[..., 3], height, size)
    columns = _find_neighbors(boxes[..., 0], boxes[..., 2], width, size)
    return sum(
        gather_rows(cells, row[..., :, None] * width + column[..., None, :])
        * ops.cast(row_weight[..., :, None] * column_weight[..., None, :], maps.dtype)[..., None]
        for row, row_weight in rows
        for column, column_weight in columns
    )


def _find_neighbors(start: Tensor, end: Tensor, length: Tensor, size: int) -> list[tuple]:
    """Return (index, weight), each (B, R, size), for the cells before and after each sample."""
    points = start[..., None] + (end - start)[..., None] * ((create_range(size) + 0.5) / size) - 0.5
    points = ops.clip(points, 0.0, ops.cast(length - 1, "float32"))
    weight = points - ops.floor(points)
    index = ops.clip(ops.cast(points, "int32"), 0, length - 1)  # NaN casts to an arbitrary integer.
    return [(index, 1 - weight), (ops.minimum(index + 1, length - 1), weight)]
