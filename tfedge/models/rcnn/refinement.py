"""Refines the R-CNN's masks with a second pass at a higher resolution."""

from typing import Any

from keras import ops

from tfedge.ops.boxes import get_box_scale, get_image_box
from tfedge.ops.tensor import Tensor, Tensors, resample_maps

# An image is refined if its logit is at most this far below `mask_gain.point`.
LOGIT_MARGIN = 4.0
DETAILED_WEIGHT = 0.5


def refine_mask_logits(
    model: Any, outputs: Tensors, images: Tensor, detailed_images: Tensor
) -> Tensor:
    """Average the mask logits of both resolutions, for the images with a high logit.

    Scores do not change, and calibration does not affect which images are refined.

    Args:
        model: A `DenseRCNN`.
        outputs: The result of calling it on `images`.
        images: (B, H, W, 3).
        detailed_images: The same images. Unless they are larger, nothing is refined.

    Returns:
        The replacement for `outputs["mask_logits"]`, in its shape.
    """
    logits, (_, rows, columns) = outputs["mask_logits"], ops.shape(outputs["mask_logits"])
    is_selected = outputs["image_logit"] >= model.mask_gain.point - LOGIT_MARGIN
    is_selected &= ops.size(detailed_images) > ops.size(images)

    # Grappler takes ten times as long on a graph with the R-CNN inside a conditional. If no image
    # is selected, the pass therefore runs on one pixel of the first, and has no weight.
    has_any, (batch, height, width, _) = ops.any(is_selected), ops.shape(detailed_images)
    is_included = is_selected | (~has_any & ops.equal(ops.arange(batch, dtype="int32"), 0))
    indices = ops.cast(ops.nonzero(is_included)[0], "int32")
    height, width = (ops.where(has_any, side, 1) for side in (height, width))
    # A GPU cannot gather uint8.
    inputs = ops.take(ops.cast(detailed_images[:, :height, :width], "float32"), indices, axis=0)
    inputs = ops.cast(inputs, detailed_images.dtype)
    # The two maps have different padding, so align them by their images' extents.
    scale = get_box_scale(height, width) / get_box_scale(*ops.shape(images)[1:3])
    box = get_image_box(rows, columns) * scale
    detailed = resample_maps(model(inputs)["mask_logits"], box, rows, columns)
    source_rows = ops.maximum(ops.cumsum(ops.cast(is_included, "int32"), axis=0) - 1, 0)
    weights = DETAILED_WEIGHT * ops.cast(is_selected, "float32")[:, None, None]
    return logits + weights * (ops.take(detailed, source_rows, axis=0) - logits)
