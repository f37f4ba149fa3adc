"""The verifier's inputs: maps that compare a hypothesis's two windows, and scalar features."""

import numpy as np
from keras import ops

from tfedge.layers.filters import TO_YCC
from tfedge.models.copy_move import alignment
from tfedge.models.copy_move.alignment import NOISE_VARIANCE
from tfedge.models.copy_move.voting import Hypotheses
from tfedge.ops.tensor import Tensor, average_blocks

WINDOW_CELLS = 48  # Across a window. Each has 2 x 2 samples.
SIDE_CHANNELS, SHARED_CHANNELS = 7, 7  # Channels that describe one window, and both.
FEATURE_COUNT = 8
FEATURE_LIMIT = 4.0  # Maps and features are clipped to this magnitude.


def compare_windows(pixels: Tensor, bands: Tensor, size: Tensor, pairs: Hypotheses) -> Tensor:
    """Compute the maps that compare the two windows of each hypothesis.

    Args:
        pixels: (B, H, W, 3), the image.
        bands: The result of `compute_detail_bands`.
        size: (2,), the image's width and height.
        pairs: K quantized hypotheses.

    Returns:
        (B * K, WINDOW_CELLS, WINDOW_CELLS, C): the channels of the first window, of the second,
        then the shared ones. A window has the power of its fine and medium detail, the medium
        detail, its luma and chroma edges, its luma, and its relative scale. They share each band's
        correlation and difference, the edges and magnitude of their color difference, and whether
        both are inside the image.
    """
    points = alignment.compute_sample_points(pairs, 2 * WINDOW_CELLS)
    first, second, inside = alignment.sample_windows(bands, size, *points, 2 * WINDOW_CELLS)
    first, second = first[..., :2], second[..., :2]
    moments = ops.concatenate([first * first, second * second, first * second, inside], axis=-1)
    moments = average_blocks(moments, 2)
    *powers, product, inside = ops.split(moments, [2, 4, 6], -1)
    local_moments = ops.average_pool(moments[..., :6], 3, 1, "same")
    *local_powers, local_product = ops.split(local_moments, 3, -1)
    total_power = local_powers[0] + local_powers[1] + NOISE_VARIANCE
    colors = [_sample_colors(pixels, window_points) * inside for window_points in points]
    zoom = ops.reshape(_compute_log_scale(pairs.linear), (-1, 1, 1, 1)) * inside
    maps = []
    for side, (detail, scale) in enumerate(((first, -zoom), (second, zoom))):
        medium = average_blocks(detail[..., 1:], 2) * ops.rsqrt(total_power[..., 1:])
        edges, luma = _compress_power(_compute_edges(colors[side])), colors[side][..., :1] / 64 - 2
        maps += [_compress_power(powers[side]), medium, edges, luma, scale]
    difference = colors[0] - colors[1]
    variances = [power + NOISE_VARIANCE for power in local_powers]
    maps += [
        2 * local_product * ops.rsqrt(variances[0] * variances[1]),
        ops.log(ops.relu(powers[0] + powers[1] - 2 * product) / total_power + 0.01) / 2 + 1,
        _compress_power(ops.sum(_compute_edges(difference), axis=-1, keepdims=True)),
        _compress_power(ops.sum(difference * difference, axis=-1, keepdims=True)),
    ]
    return ops.clip(ops.concatenate([*maps, inside], axis=-1), -FEATURE_LIMIT, FEATURE_LIMIT)


def compute_features(pairs: Hypotheses, repetition: Tensor) -> Tensor:
    """Compute (B * K, FEATURE_COUNT). `repetition` (B, 1) is all candidates' mean agreement."""
    xx, xy, yx, yy = ops.unstack(ops.reshape(pairs.linear, (-1, 4)), axis=-1)
    radius = ops.sqrt(ops.prod(pairs.radii, axis=-1))
    shift = ops.sqrt(ops.sum(ops.square(pairs.matched_centers - pairs.centers), axis=-1) + 1)
    # An editor's transform is exact. Similar but genuine objects always differ in perspective.
    distortion = ops.abs(ops.abs(xx) - 1) + ops.abs(ops.abs(yy) - 1) + ops.abs(xy) + ops.abs(yx)
    skew = ops.abs(xx * xx + yx * yx - xy * xy - yy * yy) + 2 * ops.abs(xx * xy + yx * yy)
    columns = [
        ops.log(distortion + 2e-3) / 2 + 2,
        ops.log(skew + 2e-3) / 2 + 2,
        ops.abs(_compute_log_scale(pairs.linear)),
        ops.cast(xx * yy < xy * yx, "float32"),
        ops.log(radius / WINDOW_CELLS),
        ops.log(shift / radius),
        ops.log(pairs.votes + 1) - 2,
        4 * repetition - 2 + ops.zeros_like(radius),
    ]
    features = ops.stack([ops.reshape(column, (-1,)) for column in columns], axis=-1)
    return ops.clip(features, -FEATURE_LIMIT, FEATURE_LIMIT)


def _sample_colors(pixels: Tensor, points: Tensor) -> Tensor:
    """Sample luma and chroma at each window's `points`: (B * K, WINDOW_CELLS, WINDOW_CELLS, 3)."""
    colors = ops.matmul(ops.cast(alignment.sample_nearest(pixels, points), "float32"), TO_YCC)
    return average_blocks(ops.reshape(colors, (-1, 2 * WINDOW_CELLS, 2 * WINDOW_CELLS, 3)), 2)


def _compute_log_scale(linear: Tensor) -> Tensor:
    """Compute the logarithm of the factor by which `linear` (..., 2, 2) scales areas."""
    determinant = linear[..., 0, 0] * linear[..., 1, 1] - linear[..., 0, 1] * linear[..., 1, 0]
    return ops.log(ops.abs(determinant) + 1e-3)


def _compress_power(power: Tensor) -> Tensor:
    return ops.log(power + NOISE_VARIANCE) / 3 - 0.5


def _compute_edges(colors: Tensor) -> Tensor:
    """(N, S, S, 3) -> (N, S, S, 2): mean squared differences to 4 neighbors, in luma and chroma."""
    kernel = np.zeros((3, 3, 3, 4, 3), "float32")
    kernel[1, 1] = -np.eye(3)[:, None]
    kernel[(0, 2, 1, 1), (1, 1, 0, 2), :, range(4)] = np.eye(3)
    squares = ops.square(ops.conv(colors, kernel.reshape(3, 3, 3, 12), 1, "same", "channels_last"))
    return ops.matmul(squares, np.tile(np.array([(1, 0), (0, 1), (0, 1)], "float32"), (4, 1)) / 4)
