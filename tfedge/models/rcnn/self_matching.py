"""Copy-move features: the similarity of each cell to distant cells of the same image."""

from keras import ops

from tfedge.layers.core import Layer, build_conv
from tfedge.ops.tensor import Tensor, compute_cell_centers, gather_rows, top_k_by_blocks

MATCH_COUNT = 16
BLEND_COUNT = 3  # The best matches, which are blended into one match per cell.
EXCLUSION_RADIUS = 2  # Cells within this distance are similar in any image.


class SelfMatching(Layer):
    """Adds match features to a map (B, h, w, C).

    Each cell gets its highest similarities, whether its neighbors match at the same offset (true of
    a copy, but not of similar objects), and its match's features (only one of the two has a splice
    boundary). All three are continuous in the input, so rounding cannot flip a result.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__("matching")
        self.describe = build_conv(channels, width, 3, name="describe")
        self.summarize = build_conv(channels, width // 4, name="summarise")
        self.read = build_conv(MATCH_COUNT + 2 + width // 4, width, 3, "relu", name="read")
        self.write = build_conv(width, channels, 3, name="write")

    def call(self, features: Tensor) -> Tensor:
        batch, height, width, _ = ops.shape(features)
        descriptors, summaries = (
            ops.reshape(ops.cast(layer(features), "float32"), (batch, -1, layer.filters))
            for layer in (self.describe, self.summarize)
        )
        descriptors -= ops.mean(descriptors, axis=1, keepdims=True)
        descriptors *= ops.rsqrt(ops.sum(descriptors**2, axis=-1, keepdims=True) + 1e-4)
        similarity = ops.matmul(descriptors, ops.swapaxes(descriptors, 1, 2))
        similarity += _compute_proximity_penalty(height, width)
        # The smallest padded image has `MATCH_COUNT` half rows.
        top = top_k_by_blocks(ops.reshape(similarity, (-1, 2 * height, width // 2)), MATCH_COUNT)
        best, indices = (ops.reshape(values, (batch, -1, MATCH_COUNT)) for values in top)

        margins = ops.stop_gradient(best[..., :BLEND_COUNT] - best[..., BLEND_COUNT, None])
        weights = (margins / (ops.sum(margins, axis=-1, keepdims=True) + 1e-3))[..., None]
        indices, centers = indices[..., :BLEND_COUNT], compute_cell_centers(height, width)
        matched = ops.sum(weights * gather_rows(summaries, indices), axis=2)
        offsets = ops.sum(weights * (ops.take(centers, indices, axis=0) - centers[:, None]), axis=2)
        best, offsets, matched = (
            ops.reshape(rows, (batch, height, width, rows.shape[-1]))
            for rows in (best, offsets, matched)
        )
        consistency = [_compute_offset_consistency(offsets, distance) for distance in (1, 2)]
        update = ops.concatenate([4 * best - 2, *consistency, matched], axis=-1)
        return features + self.write(self.read(update))


def _compute_proximity_penalty(height: Tensor, width: Tensor) -> Tensor:
    """Compute (h * w, h * w), which lowers the similarity of nearby cells below any other."""
    indices = (ops.arange(size, dtype="int32") for size in (height, width))
    y, x = (ops.cast(ops.abs(i[:, None] - i) <= EXCLUSION_RADIUS, "float32") for i in indices)
    penalty = -2 * y[:, None, :, None] * x[None, :, None, :]
    return ops.reshape(penalty, (height * width, height * width))


def _compute_offset_consistency(offsets: Tensor, distance: int) -> Tensor:
    """Compare `offsets` (B, h, w, 2) with those `distance` cells away: (B, h, w, 1), 0 to 1."""
    neighbors = [ops.roll(offsets, step, axis) for step in (-distance, distance) for axis in (1, 2)]
    differences = ops.sum(ops.abs(ops.stack(neighbors) - offsets), axis=-1, keepdims=True)
    return ops.mean(ops.exp(-differences / 3), axis=0)
