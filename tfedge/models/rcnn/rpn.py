"""The region proposal network and its loss."""

from keras import ops

from tfedge.layers.core import Layer, build_conv, build_output_conv
from tfedge.models import losses
from tfedge.models.config import RCNNConfig
from tfedge.ops.boxes import generate_anchors
from tfedge.ops.matching import SampledMatches
from tfedge.ops.tensor import Tensor

STRIDE = 16
REGRESSION_WEIGHT = 10.0  # The paper's lambda.


class RegionProposalHead(Layer):
    """A stride-16 map (B, h, w, C) -> float32 anchors (A, 4), logits (B, A), offsets (B, A, 4)."""

    def __init__(self, channels: int, config: RCNNConfig) -> None:
        super().__init__("rpn")
        self.sizes, self.ratios = config.anchor_sizes, config.anchor_ratios
        self.shape_count = len(self.sizes) * len(self.ratios)
        self.hidden = build_conv(channels, config.rpn_width, 3, "relu", name="hidden")
        self.predict = build_output_conv(config.rpn_width, 5 * self.shape_count, 0.0, "predict")

    def call(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, height, width, _ = ops.shape(features)
        outputs = ops.cast(self.predict(self.hidden(features)), "float32")
        outputs = ops.reshape(outputs, (batch, -1, 5))
        anchors = generate_anchors(height, width, STRIDE, self.sizes, self.ratios)
        return anchors, outputs[..., 0], outputs[..., 1:]


def rpn_loss(logits: Tensor, errors: Tensor, sample: SampledMatches, positions: Tensor) -> Tensor:
    """Compute the paper's equation 1, (B,).

    Args:
        logits: (B, S), of the sampled anchors. N_cls is their number.
        errors: (B, S, 4), their predicted minus target offsets.
        sample: Their labels.
        positions: N_reg, the number of anchor positions.
    """
    regression = ops.sum(losses.compute_smooth_l1(errors, 1 / 9) * sample.positive, axis=1)
    regression = REGRESSION_WEIGHT * regression / ops.cast(positions, "float32")
    classification = losses.compute_cross_entropy(sample.positive, logits)
    return losses.average_samples(classification, sample) + regression
