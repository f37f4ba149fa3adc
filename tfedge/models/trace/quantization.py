"""Features of JPEG quantization in the luma's 8x8 blocks, on the file's own grid."""

import numpy as np
from keras import ops

from tfedge.layers.filters import TO_YCC
from tfedge.ops.tensor import Tensor, space_to_depth

BLOCK_SIZE = 8
FREQUENCY_COUNT = 32  # The lowest frequencies, each of which has a histogram per image.
BIN_COUNT = 128  # The last bin takes every larger value, and gives no evidence.
MAX_STEP = 24  # The largest quantization step that is detected.
HISTOGRAM_CHANNELS = 3 * FREQUENCY_COUNT
DCT_CHANNELS = 2 * BLOCK_SIZE**2 + HISTOGRAM_CHANNELS + 2


def _create_dct_basis() -> np.ndarray:
    """Create the (64, 64) matrix from a block to its DCT, by increasing frequency, DC last."""
    index = np.arange(BLOCK_SIZE)
    waves = np.cos(np.pi * (index[:, None] + 0.5) * index / BLOCK_SIZE)
    waves /= np.linalg.norm(waves, axis=0)
    order = np.roll(np.argsort(np.hypot(index[:, None], index), axis=None, kind="stable"), -1)
    return np.kron(waves, waves)[:, order].astype("float32")


def compute_dct_features(pixels: Tensor) -> Tensor:
    """Convert float32 `pixels` (B, H, W, 3) from 0 to 255 to (B, H / 8, W / 8, DCT_CHANNELS)."""
    cells = space_to_depth(pixels, BLOCK_SIZE)
    (batch, rows, columns, _), blocks = ops.shape(cells), ops.reshape(cells, (-1, cells.shape[3]))
    magnitudes = ops.abs(ops.matmul(blocks, np.kron(_create_dct_basis(), TO_YCC[:, :1])))
    low_frequencies = ops.reshape(magnitudes[:, :FREQUENCY_COUNT], (batch, -1, FREQUENCY_COUNT))
    # Clipping a bright or saturated color moves a block off the quantization steps, as edits do.
    clipping = ops.mean(ops.relu(ops.abs(blocks - 127.5) - 124.5), axis=-1, keepdims=True)
    is_clipped = ops.tanh(8 * clipping)
    histogram = _compute_histogram_features(low_frequencies) * (1 - 0.75 * is_clipped)
    near_zero = 1 / (0.5 + magnitudes * magnitudes)
    parts = [0.5 * ops.log(magnitudes + 0.3), near_zero, histogram, 3 * is_clipped, clipping]
    return ops.reshape(ops.concatenate(parts, axis=-1), (batch, rows, columns, DCT_CHANNELS))


def _compute_histogram_features(magnitudes: Tensor) -> Tensor:
    """Describe each of `magnitudes` (B, N, F) in its frequency's histogram: (B * N, 3 * F).

    In an uncompressed image, larger values are rarer. An earlier JPEG compression empties some
    bins, which stay empty through a later one except where an edit added values. The features are
    the depth of a value's histogram valley, the same allowing for rounding, and its peak's height.
    """
    batch, block_count, _ = ops.shape(magnitudes)
    values = ops.cast(ops.minimum(magnitudes + 0.5, BIN_COUNT - 1), "int32")
    values += BIN_COUNT * ops.arange(batch, dtype="int32")[:, None, None]
    bins = ops.reshape(values * FREQUENCY_COUNT + np.arange(FREQUENCY_COUNT, dtype="int32"), (-1,))
    ones = ops.ones_like(bins, "float32")
    counts = ops.segment_sum(ones, bins, batch * FREQUENCY_COUNT * BIN_COUNT)
    counts = ops.reshape(counts, (-1, BIN_COUNT, FREQUENCY_COUNT))[:, :-1]
    counts *= 1 + np.eye(BIN_COUNT - 1, 1, dtype="float32")  # The other bins count both signs.
    prior = 1 + 0.002 * ops.cast(block_count, "float32")
    upper_max = ops.max_pool(ops.pad(counts, ((0, 0), (0, MAX_STEP), (0, 0))), MAX_STEP + 1, 1)
    local_max, mean = ops.max_pool(counts, 3, 1, "same"), ops.average_pool(counts, 9, 1, "same")
    ratios = [(upper_max, counts), (ops.maximum(upper_max, local_max), local_max), (counts, mean)]
    table = ops.stack([ops.log((a + prior) / (b + prior)) for a, b in ratios], axis=-1)
    table = ops.reshape(ops.pad(table, ((0, 0), (0, 1), (0, 0), (0, 0))), (-1, len(ratios)))
    return ops.reshape(ops.take(table, bins, axis=0), (-1, HISTOGRAM_CHANNELS))
