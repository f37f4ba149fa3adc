"""The head that predicts redactions, overlays and generated pixels, its loss and its decoding."""

from keras import ops

from tfedge.layers import core
from tfedge.layers.core import MASK_STRIDE, build_conv, build_layer_norm, build_output_conv
from tfedge.layers.filters import RESIDUAL_CHANNELS, compute_residuals
from tfedge.models import losses
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import find_regions
from tfedge.ops.boxes import clip_boxes, compute_area, get_box_scale
from tfedge.ops.tensor import Tensor, Tensors, apply_max_filter, apply_mean_filter, depth_to_space
from tfedge.structures import Content

FEATURE_STRIDE = 16
ANNOTATION_WEIGHT = 0.7
MARGIN_WINDOW = 5  # In cells. Evidence on the boundary of an annotation belongs to it.


class ContentHead(core.Layer):
    """Classifies cells from the RGB backbone's features and from its own noise features.

    It shares only the backbone, so fine-tuning the tampering heads does not change it.

    Call args:
        pixels: (B, H, W, 3) float32 from 0 to 255; the sides are multiples of 16.
        features: (B, H / 16, W / 16, C) from the RGB backbone.

    Returns:
        annotation_logits: (B, H / 4, W / 4, 2) float32, of a redaction and of an overlay.
        generator_logits: (B, H / 16, W / 16, 2) float32, of decoded and of fully generated pixels.
    """

    def __init__(self, channels: int) -> None:
        super().__init__("content_head", autocast=False)
        self.stem = build_conv(RESIDUAL_CHANNELS, 32, 3, "relu", strides=2, name="stem")
        self.shallow = [
            build_conv(32, 64, 3, "relu", strides=2, name="shallow_0"),
            build_conv(64, 96, 3, "relu", strides=2, name="shallow_1"),
        ]
        self.shallow_norm = build_layer_norm(96, name="shallow_norm")
        self.deep = build_conv(channels, 160, 1, "relu", name="deep")
        self.merge = build_conv(256, 128, 3, "relu", name="merge")
        self.norm = build_layer_norm(128, name="norm")
        self.predict_generator = build_output_conv(128, 2, -2.0, "predict_generator")
        self.expand = build_conv(128, 16 * 16, name="expand")
        self.outline = build_conv(32 + 16, 24, 3, "relu", name="outline")
        self.predict_annotation = build_output_conv(24, 2, -4.0, "predict_annotation")

    def call(self, pixels: Tensor, features: Tensor) -> Tensors:
        fine = self.stem(compute_residuals(pixels))
        shallow = self.shallow_norm(core.apply_sequentially(self.shallow, fine))
        coarse = self.norm(self.merge(ops.concatenate([shallow, self.deep(features)], axis=-1)))
        fine = self.outline(ops.concatenate([fine, depth_to_space(self.expand(coarse), 4)], -1))
        return {
            "annotation_logits": ops.cast(self.predict_annotation(fine), "float32"),
            "generator_logits": ops.cast(self.predict_generator(coarse), "float32"),
        }


class GeneratedFusion(core.Layer):
    """A logistic regression for "the entire image was generated", with its own operating point.

    Call args:
        generator_logits: The output of `ContentHead`.
        other_logits: Each (B, 1): the trace branch's mean logit of decoded pixels, then the logit
            of any `GeneratedProbe`.

    Returns:
        generated_score: (B,); 0.5 is the threshold.
        generated_logit: (B,), its logit before calibration.
        generated_features: (B, F), the regression's inputs. The last coefficient is the bias.
    """

    def __init__(self, has_probe: bool) -> None:
        super().__init__("generated_fusion", dtype="float32", autocast=False)
        shape = (4 + has_probe,)
        self.coefficients = self.add_weight(shape, "zeros", trainable=False, name="coefficients")
        self.operating_point = self.add_weight((), "zeros", trainable=False, name="operating_point")

    def call(self, generator_logits: Tensor, other_logits: list[Tensor]) -> Tensors:
        features = ops.concatenate([ops.mean(generator_logits, (1, 2)), *other_logits], 1)
        logit = ops.sum(features * self.coefficients[:-1], axis=1) + self.coefficients[-1]
        score = ops.sigmoid(logit - self.operating_point)
        return {"generated_score": score, "generated_logit": logit, "generated_features": features}


def compute_content_loss(outputs: Tensors, flags: Tensor) -> Tensor:
    """Compute the loss (B,) of `ContentHead`'s `outputs`, for padded `Content` (B, H, W, 1)."""
    total = losses.compute_generator_loss(outputs["generator_logits"], flags, FEATURE_STRIDE)
    for index, flag in enumerate((Content.REDACTION, Content.OVERLAY)):
        logits, masks = outputs["annotation_logits"][..., index], losses.has_flag(flags, flag)
        loss = losses.compute_mask_loss(logits, masks, ops.zeros_like(flags), MASK_STRIDE)
        total += ANNOTATION_WEIGHT * loss
    return total


def mark_annotated(logits: Tensor) -> Tensor:
    """Convert `annotation_logits` (B, h, w, 2) to (B, h, w): 1 in and near annotations, else 0."""
    return apply_max_filter(ops.cast(ops.max(logits, axis=-1) > 0, "float32"), MARGIN_WINDOW)


def add_redactions(predictions: BatchPredictions, logits: Tensor) -> BatchPredictions:
    """Add the most probable redactions in the unpadded `annotation_logits` (B, h, w, 2).

    Returns:
        `predictions` with redaction_boxes (B, R, 4) and redaction_scores (B, R), in descending
        order of score and padded with zeros.
    """
    size, count = ops.shape(predictions.mask)[1:], predictions.regions.scores.shape[1]
    boxes, peaks = find_regions(logits[..., 0] > 0, apply_mean_filter(logits[..., 0], 3), count)
    boxes = clip_boxes(boxes * MASK_STRIDE, *size) / get_box_scale(*size)
    scores = ops.where(compute_area(boxes) > 0, ops.sigmoid(peaks), 0.0)
    return predictions._replace(
        extra_boxes=predictions.extra_boxes | {"redaction_boxes": boxes},
        extra_outputs=predictions.extra_outputs | {"redaction_scores": scores},
    )
