"""Indexing, padding and resampling for static and dynamic shapes, on every backend."""

from functools import reduce
from typing import Any

import numpy as np
from keras import ops

type Tensor = Any  # The active backend's tensor type.
type Tensors = dict[str, Tensor]


def min_size(first: Tensor, second: Tensor) -> Tensor:
    """Return the smaller of two dimensions: an `int` if both are, as XLA requires of shapes."""
    is_static = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if is_static else ops.minimum(first, second)


def max_size(first: Tensor, second: Tensor) -> Tensor:
    """Return the larger of two dimensions: an `int` if both are."""
    return -min_size(-first, -second)


def create_range(length: Tensor) -> Tensor:
    """Return 0, 1, ..., length - 1 as float32, for a static or dynamic integer `length`."""
    return ops.cast(ops.arange(length, dtype="int32"), "float32")


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Gather along axis 1 per batch element: (B, N, *D), indices (B, *I) -> (B, *I, *D)."""
    batch_size, row_count, *row_shape = ops.shape(values)
    offsets = ops.arange(batch_size, dtype="int32") * row_count
    offsets = ops.reshape(offsets, (-1,) + (1,) * (indices.ndim - 1))
    return ops.take(ops.reshape(values, (-1, *row_shape)), indices + offsets, axis=0)


def padded_top_k(values: Tensor, k: int, fill: float) -> tuple[Tensor, Tensor]:
    """Return the top `k` of `values` (B, N) and their indices, padded with `fill` if N < k."""
    top, indices = ops.top_k(ops.pad(values, ((0, 0), (0, k)), constant_values=fill), k)
    return top, ops.minimum(indices, ops.shape(values)[1] - 1)


def top_k_by_blocks(blocks: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute `top_k` of long rows in half the time, from the `k` blocks with the highest maxima.

    Args:
        blocks: (N, block count, block length): each row, split into at least `k` blocks.
        k: The number of values per row.

    Returns:
        The values (N, k), and their indices (N, k) in the unsplit rows.
    """
    length = ops.shape(blocks)[2]
    _, block_indices = ops.top_k(ops.max(blocks, axis=-1), k)
    top, indices = ops.top_k(ops.reshape(gather_rows(blocks, block_indices), (-1, k * length)), k)
    return top, gather_rows(block_indices, indices // length) * length + indices % length


def pad_to_multiple(images: Tensor, multiple: int, min_length: int) -> Tensor:
    """Pad at the bottom and right by repeating the last row and column.

    Zero padding would add an edge, and reflection would resemble a copy-move.

    Args:
        images: (B, H, W, C).
        multiple: The padded height and width are multiples of this, or else `min_length`.
        min_length: The minimum padded height and width.
    """
    for axis in (1, 2):
        length = ops.shape(images)[axis]
        padded_length = max_size((length + multiple - 1) // multiple * multiple, min_length)
        if not isinstance(length, int) or padded_length != length:
            # Gathering all columns, rather than only the added ones, is many times slower.
            indices = ops.minimum(ops.arange(length, padded_length, dtype="int32"), length - 1)
            images = ops.concatenate([images, ops.take(images, indices, axis=axis)], axis)
    return images


def space_to_depth(images: Tensor, block: int) -> Tensor:
    """Flatten blocks in row-major order: (B, H, W, C) -> (B, H / block, W / block, block² * C)."""
    batch_size, height, width, channels = ops.shape(images)
    rows, columns = height // block, width // block
    strips = ops.reshape(images, (-1, block, columns, block * channels))
    return ops.reshape(ops.swapaxes(strips, 1, 2), (batch_size, rows, columns, block**2 * channels))


def depth_to_space(cells: Tensor, block: int) -> Tensor:
    """Invert `space_to_depth`."""
    batch_size, rows, columns, depth = ops.shape(cells)
    strips = ops.swapaxes(ops.reshape(cells, (-1, columns, block, depth // block)), 1, 2)
    return ops.reshape(strips, (batch_size, rows * block, columns * block, depth // block**2))


def apply_mean_filter(maps: Tensor, window: int) -> Tensor:
    """Average `maps` (B, h, w) over an odd `window`, which is truncated at the borders.

    Two matrix products are many times faster on a CPU than pooling a single channel.
    """
    weights = []
    for side in ops.shape(maps)[1:]:
        index = ops.arange(side, dtype="int32")
        in_window = ops.cast(ops.abs(index[:, None] - index) <= window // 2, maps.dtype)
        weights.append(in_window / ops.sum(in_window, axis=1, keepdims=True))
    return ops.einsum("bix,jx->bij", ops.einsum("iy,byx->bix", weights[0], maps), weights[1])


def apply_max_filter(maps: Tensor, window: int) -> Tensor:
    """Take the maximum of non-negative `maps` (B, h, w) over an odd `window`."""
    for _ in range(2):
        padded = ops.pad(maps, ((0, 0), (window // 2, window // 2), (0, 0)))
        shifted = (padded[:, shift : shift - window + 1 or None] for shift in range(window))
        maps = ops.swapaxes(reduce(ops.maximum, shifted), 1, 2)
    return maps


def normalize_rms(values: Tensor) -> Tensor:
    """Scale `values` to a root mean square of 1 along the last axis."""
    return values * ops.rsqrt(ops.mean(values * values, axis=-1, keepdims=True) + 1e-6)


def average_blocks(maps: Tensor, block: int) -> Tensor:
    """Average-pool statically shaped maps: (B, h, w, C) -> (B, h / block, w / block, C).

    For few channels, this is much faster than `ops.average_pool`.
    """
    _, height, width, channels = maps.shape
    row_sums = ops.sum(ops.reshape(maps, (-1, block, width * channels)), axis=1)
    weights = np.tile(np.eye(channels, dtype="float32") / block**2, (block, 1))
    means = ops.matmul(ops.reshape(row_sums, (-1, block * channels)), weights)
    return ops.reshape(means, (-1, height // block, width // block, channels))


def upsample_maps(maps: Tensor, factor: int) -> Tensor:
    """Upsample bilinearly: (B, h, w, C) -> (B, h * factor, w * factor, C)."""
    _, height, width, _ = ops.shape(maps)
    # In float32, because XLA gives a half-precision resize a gradient of the wrong dtype.
    upsampled = ops.image.resize(ops.cast(maps, "float32"), (height * factor, width * factor))
    return ops.cast(upsampled, maps.dtype)


def resample_maps(
    maps: Tensor, box: Tensor, height: Tensor, width: Tensor, outside: float | None = None
) -> Tensor:
    """Crop `maps` to `box`, and resize the crop bilinearly.

    Args:
        maps: (B, h, w).
        box: x0, y0, x1, y1 in cells. It may extend beyond `maps`.
        height: The output height.
        width: The output width.
        outside: The value of samples beyond `maps`. None repeats the nearest edge.

    Returns:
        (B, height, width).
    """
    for axis, size, start, end in ((1, height, box[1], box[3]), (2, width, box[0], box[2])):
        last, broadcast = ops.shape(maps)[axis] - 1, (slice(None), *[None] * (2 - axis))
        step = (end - start) / ops.cast(size, "float32")
        points = start + (create_range(size) + 0.5) * step - 0.5
        index = ops.cast(ops.floor(points), "int32")
        low, high = (ops.take(maps, ops.clip(index + n, 0, last), axis=axis) for n in (0, 1))
        maps = low + (high - low) * (points - ops.floor(points))[broadcast]
        if outside is not None:
            is_inside = (points >= -0.5) & (points <= ops.cast(last, "float32") + 0.5)
            maps = ops.where(is_inside[broadcast], maps, outside)
    return maps


def compute_cell_centers(height: Tensor, width: Tensor) -> Tensor:
    """Return the (x, y) center of each cell of a grid, in row-major order: (height * width, 2)."""
    index = ops.arange(height * width, dtype="int32")
    return ops.cast(ops.stack([index % width, index // width], axis=-1), "float32") + 0.5
