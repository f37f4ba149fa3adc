"""Samples the two windows of a hypothesis, and refines its transform on their pixels.

A window is a fixed grid of samples at any area. The samples are not averaged, so that even a large
window shows whether the finest detail agrees. Points are x, y in pixels, between pixel edges.
"""

import numpy as np
from keras import ops

from tfedge.layers.filters import TO_YCC, apply_blockwise_conv, create_gaussian_kernel
from tfedge.models.copy_move.arithmetic import (
    INTENSITY_STEP,
    promote_to_float64,
    quantize_kernels,
    round_to_float32,
    round_to_step,
)
from tfedge.models.copy_move.voting import Hypotheses
from tfedge.ops.tensor import Tensor, average_blocks, depth_to_space, gather_rows

FILTER_RADIUS = 5
BLOCK_SIZE = 4  # Of `apply_blockwise_conv`.
WINDOW_SIZE = 48  # Samples across a window during refinement.
CELL_SIZE = 4  # Samples across one of its cells.
NOISE_VARIANCE = 0.01  # In squared intensity levels. Weaker detail is ignored.
WINDOW_GROWTH = 3.3  # A window's radius, in standard deviations of the agreeing area.
DAMPING = 0.032  # Keeps a transform constant in directions that the pixels do not constrain.
EDGE_DISCOUNT = 0.6  # Any two straight edges agree, so their weight is reduced by this fraction.


def create_grid(size: int) -> np.ndarray:
    """Create the cell centers (size * size, 2) of a square, row by row, as x, y from -1 to 1."""
    steps = np.linspace(-1, 1, 2 * size + 1, dtype="float32")[1::2]
    return np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)


def sample_nearest(maps: Tensor, points: Tensor) -> Tensor:
    """Sample `maps` (B, H, W, C) at `points` (B, ..., 2), clamped to the edges: (B, ..., C)."""
    return _gather_pixels(maps, *ops.unstack(points, axis=-1))


def sample_bilinear(maps: Tensor, points: Tensor) -> Tensor:
    """Interpolate `maps` (B, H, W, C) at `points` (B, K, P, 2), clamped: (B, K, P, C)."""
    x, y = ops.unstack(points[:, None] - 0.5, axis=-1)
    steps = np.array([0, 1], "float32")[:, None, None]
    columns, rows = ops.floor(x) + steps, ops.floor(y) + steps
    values = _gather_pixels(maps, columns[:, None], rows[:, :, None])
    for fraction in (y - ops.floor(y), (x - ops.floor(x))[:, 0]):
        low, high = ops.unstack(values, axis=1)
        values = low + (high - low) * fraction[..., None]
    return values


def _gather_pixels(maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
    batch, height, width, channels = ops.shape(maps)
    x, y = ops.cast(x, "int32"), ops.cast(y, "int32")
    indices = ops.clip(y, 0, height - 1) * width + ops.clip(x, 0, width - 1)
    return gather_rows(ops.reshape(maps, (batch, -1, channels)), indices)


def compute_luma(pixels: Tensor) -> Tensor:
    """Convert `pixels` (B, H, W, 3) to (B, H, W, 1), in multiples of `INTENSITY_STEP`."""
    kernel = np.round(TO_YCC[None, None, :, :1] * 2**16) / 2**16  # Exact on 8-bit pixels.
    luma = ops.conv(ops.cast(pixels, "float32"), kernel, 1, "valid", "channels_last")
    return round_to_step(luma, INTENSITY_STEP)


def compute_detail_bands(gray: Tensor) -> Tensor:
    """Filter `gray` (B, H, W, 1) into fine detail, medium detail and its x and y gradients.

    Returns:
        (B, H', W', 4), with the sides rounded up to multiples of `BLOCK_SIZE`.
    """
    point, small, large = (create_gaussian_kernel(s, FILTER_RADIUS) for s in (0.1, 0.9, 2.0))
    medium = small - large
    kernels = np.stack([point - small, medium, *(-np.gradient(medium, axis=a) for a in (1, 0))])
    kernels = quantize_kernels(kernels - kernels.mean(axis=(1, 2), keepdims=True))
    extra = -2 * FILTER_RADIUS % BLOCK_SIZE
    kernel = np.pad(kernels.transpose(1, 2, 0), ((0, extra), (0, extra), (0, 0)))[:, :, None]
    sides = ops.shape(gray)[1:3]
    margins = [(FILTER_RADIUS, FILTER_RADIUS + extra + -side % BLOCK_SIZE) for side in sides]
    padded = ops.pad(gray, ((0, 0), *margins, (0, 0)))
    return depth_to_space(apply_blockwise_conv(padded, kernel, BLOCK_SIZE), BLOCK_SIZE)


def compute_sample_points(hypotheses: Hypotheses, size: int) -> tuple[Tensor, Tensor]:
    """Compute pixel centers in each quantized window, and their matches: (B, K, size**2, 2)."""
    # The samples of a quantized window lie on multiples of 1 / size, some exactly on pixel edges.
    offsets = ops.floor(hypotheses.radii[:, :, None] * create_grid(size) + 0.5 / size)
    points = hypotheses.centers[:, :, None] + offsets + 0.5
    return points, hypotheses.transform_points(points)


def sample_windows(
    bands: Tensor, image_size: Tensor, first: Tensor, second: Tensor, size: int
) -> list[Tensor]:
    """Sample both windows of each hypothesis.

    Args:
        bands: The result of `compute_detail_bands`.
        image_size: (2,), the image's width and height.
        first: The first result of `compute_sample_points`.
        second: Its second result.
        size: The number S of samples across a window.

    Returns:
        Each window's samples (B * K, S, S, 4), and (B * K, S, S, 1): 1 where both are in the image.
    """
    margin = ops.minimum(ops.minimum(first, second), image_size - ops.maximum(first, second))
    inside = ops.cast(ops.minimum(margin[..., :1], margin[..., 1:]) > FILTER_RADIUS - 2, "float32")
    windows = sample_nearest(bands, first) * inside, sample_bilinear(bands, second) * inside, inside
    return [ops.reshape(window, (-1, size, size, window.shape[-1])) for window in windows]


def refine_hypotheses(bands: Tensor, size: Tensor, pairs: Hypotheses) -> tuple[Hypotheses, Tensor]:
    """Take one Lucas-Kanade step on the agreeing area, and fit each window to that area.

    Args:
        bands: The result of `compute_detail_bands`.
        size: (2,), the image's width and height.
        pairs: The hypotheses to refine.

    Returns:
        The refined hypotheses, and their maximum agreement (B, K) before the step: both float64.
    """
    pairs = pairs.quantize(WINDOW_SIZE / 2)
    points = compute_sample_points(pairs, WINDOW_SIZE)
    first, second = map(promote_to_float64, sample_windows(bands, size, *points, WINDOW_SIZE)[:2])
    agreement, peak = _compute_agreement(first, second)
    weights = ops.relu(agreement - peak / 2) + 1e-9
    weights /= ops.sum(weights, axis=(1, 2), keepdims=True)
    pairs = _fit_windows(_align_windows(pairs.promote(), first, second, weights), weights, size)
    return pairs, ops.reshape(peak, (-1, pairs.votes.shape[1]))


def _compute_local_means(maps: list[Tensor]) -> list[Tensor]:
    """Average each of `maps` (N, S, S, 1) over 3 x 3 cells, with one output per cell."""
    means = ops.average_pool(average_blocks(ops.concatenate(maps, -1), CELL_SIZE), 3, 1, "same")
    return ops.split(means, len(maps), -1)


def _compute_agreement(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Correlate the detail of two windows per cell. Also return the maximum, (N, 1, 1, 1)."""
    # Soft signs, so that a strong edge cannot outweigh the adjacent texture.
    signs = [x * ops.rsqrt(x * x + NOISE_VARIANCE) for x in (first[..., :2], second[..., :2])]
    dx, dy = ops.split(first[..., 2:], 2, -1)
    products = [ops.mean(signs[0] * signs[1], axis=-1, keepdims=True), dx * dx, dy * dy, dx * dy]
    agreement, xx, yy, xy = _compute_local_means(products)
    coherence = 1 - 4 * (xx * yy - xy * xy) / (ops.square(xx + yy) + 1e-9)
    discounted = agreement * (1 - EDGE_DISCOUNT * coherence)
    return agreement, ops.max(discounted, axis=(1, 2), keepdims=True)


def _align_windows(pairs: Hypotheses, first: Tensor, second: Tensor, weights: Tensor) -> Hypotheses:
    """Take an inverse compositional step on the contrast-normalized medium detail."""
    gradients, first, second = first[..., 2:], first[..., 1:2], second[..., 1:2]
    powers = _compute_local_means([first * first, second * second])
    factors = ops.concatenate([*(ops.rsqrt(x + NOISE_VARIANCE) for x in powers), weights], axis=-1)
    factors = promote_to_float64(
        ops.image.resize(round_to_float32(factors), (WINDOW_SIZE, WINDOW_SIZE))
    )
    first_gain, second_gain, weights = ops.split(factors, 3, -1)
    error = ops.reshape(second * second_gain - first * first_gain, (-1, WINDOW_SIZE**2, 1))
    gradients = ops.reshape(gradients * first_gain, (-1, WINDOW_SIZE**2, 2))
    basis = np.pad(create_grid(WINDOW_SIZE), ((0, 0), (0, 1)), constant_values=1)
    jacobian = ops.concatenate([gradients[..., :1] * basis, gradients[..., 1:] * basis], axis=-1)
    weighted = jacobian * ops.reshape(weights, (-1, WINDOW_SIZE**2, 1))
    hessian, gradient = (ops.einsum("npi,npj->nij", weighted, x) for x in (jacobian, error))
    step = ops.solve(hessian + DAMPING * np.eye(6, dtype="float32"), gradient)
    step = ops.matmul(pairs.linear, ops.reshape(step, (-1, pairs.votes.shape[1], 2, 3)))
    linear = pairs.linear - step[..., :2] / pairs.radii[:, :, None]
    return pairs._replace(matched_centers=pairs.matched_centers - step[..., 2], linear=linear)


def _fit_windows(pairs: Hypotheses, weights: Tensor, image_size: Tensor) -> Hypotheses:
    """Center each window on its cells' `weights`. Uniform weights nearly double its radius."""
    grid = create_grid(WINDOW_SIZE // CELL_SIZE)
    weights = ops.reshape(weights, (-1, pairs.votes.shape[1], len(grid)))
    mean = ops.matmul(weights, grid)
    deviation = ops.sqrt(ops.relu(ops.matmul(weights, grid**2) - ops.square(mean)) + 0.01)
    radii = ops.minimum(WINDOW_GROWTH * deviation * pairs.radii, image_size / 2)
    return pairs.recenter(pairs.centers + mean * pairs.radii)._replace(radii=radii)
