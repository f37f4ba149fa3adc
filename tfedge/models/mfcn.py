"""MFCN (Salloum, Ren and Kuo 2018): an FCN-8s with a region output and a boundary output."""

from typing import Any

import keras
from keras import ops

from tfedge.backbones.vgg import VGG
from tfedge.layers.core import build_conv
from tfedge.models import losses
from tfedge.models.network import Backbone, Network, normalize_pixels, pad_pixels
from tfedge.ops.tensor import Tensor, Tensors, upsample_maps

STRIDES = (32, 16, 8)
BOUNDARY_WIDTH = 7  # In pixels; a stride-8 map cannot represent a thinner line.
POSITIVE_WEIGHTS = {"mask": 3.0, "boundary": 8.0}  # Of the rare class, in each cross-entropy.


@keras.saving.register_keras_serializable("tfedge")
class MFCN(Network):
    """Images (B, H, W, 3) -> mask_logits and boundary_logits, each (B, H, W)."""

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__(config, tuple(POSITIVE_WEIGHTS), **options)
        self.backbone = VGG(config.rgb.width)
        channels, hidden = self.backbone.channels, config.hidden_width
        self.fc6 = build_conv(channels[32], hidden, 3, "relu", name="fc6")
        self.fc7 = build_conv(hidden, hidden, 1, "relu", name="fc7")
        # One channel per output: the two share all earlier layers.
        self.predictors = [
            build_conv(inputs, 2, kernel_initializer="zeros", name=f"predict_{stride}")
            for stride, inputs in zip(STRIDES, (hidden, channels[16], channels[8]), strict=True)
        ]

    def get_backbones(self) -> list[Backbone]:
        return [Backbone(self.config.rgb, [self.backbone])]

    def call(self, images: Tensor) -> Tensors:
        _, height, width, _ = ops.shape(images)
        maps = self.backbone(normalize_pixels(pad_pixels(images, STRIDES[0])))
        maps[32] = self.fc7(self.fc6(maps[32]))
        logits: Tensor = 0.0
        for predict, stride, factor in zip(self.predictors, STRIDES, (2, 2, 8), strict=True):
            logits = upsample_maps(logits + ops.cast(predict(maps[stride]), "float32"), factor)
        mask_logits, boundary_logits = ops.unstack(logits[:, :height, :width], axis=-1)
        return {"mask_logits": mask_logits, "boundary_logits": boundary_logits}

    def loss_parts(self, outputs: Tensors, targets: Tensors) -> Tensors:
        mask, parts = targets["mask"], {}
        boundary = losses.find_boundaries(mask[..., None], BOUNDARY_WIDTH, 1)
        for name, labels, window in (("mask", mask, 1), ("boundary", boundary, BOUNDARY_WIDTH)):
            weights = 1 + (POSITIVE_WEIGHTS[name] - 1) * labels
            weights *= losses.find_valid_cells(targets["ignored"][..., None], window, 1)
            errors = weights * losses.compute_cross_entropy(labels, outputs[f"{name}_logits"])
            parts[name] = targets["has_mask"] * ops.mean(errors, axis=(1, 2))
        return parts

    def decode_mask(self, outputs: Tensors, height: Tensor, width: Tensor) -> Tensor:
        return ops.sigmoid(outputs["mask_logits"])
