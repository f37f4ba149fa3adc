"""The trace branch as a standalone model: the `trace` preset."""

from typing import Any

import keras
from keras import ops

from tfedge.imaging.sizing import Sizing
from tfedge.models import losses
from tfedge.models.detector import Detector
from tfedge.models.network import rescale_pixels
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import Regions
from tfedge.models.trace.branch import TraceBranch
from tfedge.models.trace.evidence import compute_image_logit, decode_maps
from tfedge.models.trace.quantization import BLOCK_SIZE
from tfedge.models.trace.tiling import count_cells, crop_cells
from tfedge.ops.boxes import get_image_box
from tfedge.ops.tensor import Tensor, Tensors


@keras.saving.register_keras_serializable("tfedge")
class TraceNet(Detector):
    """Takes stored pixels, never downscaled. A call also returns mask_logits (B, H / 8, W / 8)."""

    input_sizing = Sizing(2**20)  # Without an R-CNN, this sets only the size of the masks.

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__(config, ("image", "mask", *["content"] * config.generated), **options)
        self.trace = TraceBranch(config)
        self.branches = [self.trace]

    def call(self, images: Tensor) -> Tensors:
        maps = self.trace(crop_cells(rescale_pixels(images), *count_cells(images)))
        outputs = {"generator_logits": maps[..., 1:]} if self.config.generated else {}
        outputs |= {"mask_logits": maps[..., 0], "image_logit": compute_image_logit(maps[..., 0])}
        return outputs | {"score": self.compute_score(outputs["image_logit"])}

    def loss_parts(self, outputs: Tensors, targets: Tensors) -> Tensors:
        def crop_target(name: str) -> Tensor:
            return crop_cells(targets[name][..., None], *count_cells(targets[name]))

        logits, masks, ignored = outputs["mask_logits"], *map(crop_target, ("mask", "ignored"))
        mask_loss = losses.compute_mask_loss(logits, masks, ignored, BLOCK_SIZE)
        parts = losses.combine_dense_losses(outputs["image_logit"], mask_loss, targets)
        if self.config.generated and "content" in targets:
            logits, flags = outputs["generator_logits"], crop_target("content")
            parts["content"] = losses.compute_generator_loss(logits, flags, BLOCK_SIZE)
        return parts

    def decode(self, outputs: Tensors, height: Tensor, width: Tensor) -> BatchPredictions:
        maps, box = outputs["mask_logits"][..., None], get_image_box(height, width)
        evidence = decode_maps(maps, box, height, width, self.config.max_regions)
        return self.detect_batch(None, {"trace": evidence})

    def detect_batch(self, images: Tensor, evidence: dict[str, Any]) -> BatchPredictions:
        logits, boxes, heatmap, _ = evidence["trace"]
        regions = Regions.create("trace", self.compute_score(logits), boxes)
        # `decode_maps` raised the heatmap to show its peak, however weak that is.
        mask = heatmap * ops.sigmoid(logits[:, 0])[:, None, None]
        return self.create_predictions(logits[:, 0], regions, mask)
