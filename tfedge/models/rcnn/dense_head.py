"""The head that predicts the pixel mask, the boundary map and the image logit, and its loss."""

from keras import ops

from tfedge.layers import core
from tfedge.layers.core import MASK_STRIDE, build_dense, get_output_initializers
from tfedge.models import losses
from tfedge.ops.tensor import Tensor, Tensors

PEAK_SIZES = (1, 4, 16)  # In stride-16 cells; the smallest padded image has 16.
EXCLUDED_LOGIT = -7.0
BOUNDARY_WEIGHT = 2.0


class DenseHead(core.Layer):
    """The pyramid's two maps -> mask_logits and boundary_logits (B, H/4, W/4), image_logit (B,).

    The image logit depends on the mask's peaks and the features at them, so a positive image always
    has a location. Cells where the optional bool `excluded` (B, H/4, W/4) is set are authentic.
    """

    def __init__(self, fine_channels: int, channels: int) -> None:
        super().__init__("dense_head")
        self.predict_maps = core.build_output_conv(fine_channels, 2, -2.0, "predict_maps")
        self.hidden = build_dense(2 * (channels + len(PEAK_SIZES)), channels, "relu", name="weigh")
        self.classify = build_dense(channels, 1, name="predict_image", **get_output_initializers())

    def call(self, fine: Tensor, coarse: Tensor, excluded: Tensor = None) -> Tensors:
        maps = ops.cast(self.predict_maps(fine), "float32")
        if excluded is not None:
            maps = ops.where(excluded[..., None], ops.minimum(maps, EXCLUDED_LOGIT), maps)
        batch, height, width, channels = ops.shape(coarse)
        cells = ops.reshape(ops.average_pool(maps, 4, 4), (batch, height * width, 2))
        features = ops.reshape(ops.cast(coarse, "float32"), (batch, height * width, channels))

        ranked = ops.top_k(ops.swapaxes(cells, 1, 2), max(PEAK_SIZES))[0]
        peaks = ops.concatenate([ops.mean(ranked[..., :size], axis=-1) for size in PEAK_SIZES], -1)
        attention = ops.softmax(ops.stop_gradient(cells[..., :1]), axis=1)
        attended = ops.sum(attention * features, axis=1)
        summary = ops.concatenate([peaks / 4, attended, attended - ops.mean(features, axis=1)], -1)
        correction = ops.cast(self.classify(self.hidden(summary)), "float32")[:, 0]
        logit = ops.mean(ranked[:, 0, :4], axis=-1) + correction
        return {"mask_logits": maps[..., 0], "boundary_logits": maps[..., 1], "image_logit": logit}


def compute_dense_loss(outputs: Tensors, masks: Tensor, ignored: Tensor) -> Tensor:
    """Compute the mask and boundary loss (B,), for padded `masks` and `ignored` (B, H, W, 1)."""
    window = MASK_STRIDE + 2  # Wider than a cell, so that a boundary on the cell grid counts too.
    boundaries = losses.find_boundaries(masks, window, MASK_STRIDE)
    errors = losses.compute_cross_entropy(boundaries, outputs["boundary_logits"])
    errors *= losses.find_valid_cells(ignored, window, MASK_STRIDE)
    mask_loss = losses.compute_mask_loss(outputs["mask_logits"], masks, ignored, MASK_STRIDE)
    return mask_loss + BOUNDARY_WEIGHT * ops.mean(errors, axis=(1, 2))
