"""Shifts a mask's logits according to its image's logit, independently of calibration."""

import keras
from keras import ops

from tfedge.layers.core import Layer
from tfedge.ops.tensor import Tensor

TARGET_PEAK = 3.0  # A weak mask is raised until its peak is the image's logit, or at most this.


class MaskGain(Layer):
    """Mask logits (B, h, w) and image logits (B,) -> probabilities (B, h, w).

    `point` is the image logit that masks use as the threshold. Their logits gain `lift`, and the
    gain falls from `fade` below `point`. `fit_mask_gain` fits all three.
    """

    def __init__(self) -> None:
        super().__init__("mask_gain", dtype="float32", autocast=False)
        self.point, self.lift, self.fade = (
            self.add_weight((), keras.initializers.Constant(value), trainable=False, name=name)
            for name, value in (("point", 0.0), ("lift", 0.0), ("fade", 4.0))
        )

    def call(self, logits: Tensor, image_logit: Tensor) -> Tensor:
        peaks = ops.max(logits, axis=(1, 2))
        gain = compute_mask_gain(image_logit - self.point, peaks, self.lift, self.fade)
        return ops.sigmoid(logits + gain[:, None, None])


def compute_mask_gain(margins: Tensor, peaks: Tensor, lift: Tensor, fade: Tensor) -> Tensor:
    """Compute the shift (B,) of each mask's logits.

    Args:
        margins: (B,), each image's logit minus `MaskGain.point`.
        peaks: (B,), the maximum logit of each mask.
        lift: See `MaskGain`.
        fade: See `MaskGain`.
    """
    return ops.maximum(ops.minimum(margins + fade, lift), ops.minimum(margins, TARGET_PEAK) - peaks)
