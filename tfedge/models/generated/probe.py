"""A linear probe for generated images, on a frozen SigLIP 2."""

from keras import ops

from tfedge.backbones.siglip import INPUT_SIDE_LENGTH, SigLIP
from tfedge.layers.core import Layer, build_dense
from tfedge.models.config import BackboneConfig
from tfedge.ops.tensor import Tensor, create_range, normalize_rms

TAP_COUNT = 4  # Blocks at equal intervals, from shallow to deep.


class GeneratedProbe(Layer):
    """Images (B, H, W, 3) from 0 to 255 -> logits (B, 1) that each was generated."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__("probe", autocast=False)
        self.backbone = SigLIP(config.width, config.depth)
        self.classify = build_dense(TAP_COUNT * config.width, 1, name="classify", dtype="float32")

    def call(self, images: Tensor) -> Tensor:
        return self.classify(self.extract_features(images))

    def extract_features(self, images: Tensor) -> Tensor:
        """Average each tap's normalized tokens over the central square: (B, TAP_COUNT * C)."""
        _, height, width, _ = ops.shape(images)
        rows, columns = _compute_area_weights(height, width), _compute_area_weights(width, height)
        pixels = ops.einsum("yh,bhwc->bywc", rows, ops.cast(images, "float32"))
        tokens = self.backbone(ops.einsum("xw,bywc->byxc", columns, pixels) / 127.5 - 1)
        stride = len(tokens) // TAP_COUNT
        taps = ops.cast(ops.stack(tokens[stride - 1 :: stride], axis=1), "float32")
        return ops.reshape(ops.mean(normalize_rms(taps), axis=2), (-1, TAP_COUNT * taps.shape[-1]))


def _compute_area_weights(length: Tensor, other_length: Tensor) -> Tensor:
    """Compute (224, length): the area resampling of one axis of the central square."""
    side = ops.cast(ops.minimum(length, other_length), "float32")
    step, pixels = side / INPUT_SIDE_LENGTH, create_range(length)
    offset = (ops.cast(length, "float32") - side) / 2
    starts = offset + create_range(INPUT_SIDE_LENGTH)[:, None] * step
    return ops.relu(ops.minimum(starts + step, pixels + 1) - ops.maximum(starts, pixels)) / step
