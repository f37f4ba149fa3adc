"""The R-CNN with a feature pyramid, self-matching and a pixel head: `default` and `tiny`."""

from typing import Any

import keras
from keras import ops

from tfedge.imaging.sizing import MIN_SIDE_LENGTH
from tfedge.layers.core import MASK_STRIDE, crop_padding
from tfedge.models.branch import BranchInputs, Evidence, FusionContext, create_branch
from tfedge.models.config import DenseConfig
from tfedge.models.fusion.layer import Fusion
from tfedge.models.fusion.mask_gain import TARGET_PEAK, MaskGain
from tfedge.models.generated import head as generated
from tfedge.models.generated.probe import GeneratedProbe
from tfedge.models.losses import combine_dense_losses
from tfedge.models.network import rescale_pixels
from tfedge.models.predictions import BatchPredictions
from tfedge.models.rcnn.base import RCNN
from tfedge.models.rcnn.dense_head import DenseHead, compute_dense_loss
from tfedge.models.rcnn.pyramid import Pyramid
from tfedge.models.rcnn.refinement import refine_mask_logits
from tfedge.models.rcnn.roi_head import BilinearHead
from tfedge.models.rcnn.rpn import STRIDE, RegionProposalHead
from tfedge.models.rcnn.streams import TOKENS, FeatureMaps
from tfedge.models.regions import Regions, rank_regions
from tfedge.ops.boxes import get_box_scale
from tfedge.ops.masks import score_mask_fit
from tfedge.ops.nms import apply_nms
from tfedge.ops.tensor import Tensor, Tensors, pad_to_multiple, upsample_maps

PYRAMID_STRIDES = (4, 8, 16)
BOX_LOSS_WEIGHT = 0.25
DETAILED_IMAGES = "detailed_images"  # The key of the refinement's input, beside the evidence.


@keras.saving.register_keras_serializable("tfedge")
class DenseRCNN(RCNN):
    """A call runs only the R-CNN; `detect_batch` fuses it with the evidence of the branches.

    A call also returns mask_logits and boundary_logits (B, H/4, W/4) of the padded image, and with
    `config.generated` the outputs of `ContentHead`.
    """

    def __init__(self, config: DenseConfig, **options: Any) -> None:
        super().__init__(config, ("image", "mask", *["content"] * config.generated), **options)
        (fine, _, coarse), (rgb, edge) = config.pyramid_widths, self.streams
        channels = [rgb.channels.get(s, 0) + edge.channels[s] for s in PYRAMID_STRIDES]
        self.pyramid = Pyramid(channels, config.pyramid_widths, config.match_width)
        self.dense_head = DenseHead(fine, coarse)
        self.rpn = RegionProposalHead(coarse, config)
        self.roi_head = BilinearHead((coarse, edge.channels[STRIDE]), config)
        self.mask_gain = MaskGain()
        # The content head and the branches are trained separately, on other data.
        if config.generated:
            self.content_head = generated.ContentHead(rgb.channels[STRIDE])
            self.content_head.trainable = False
        self.branches = [create_branch(name, config) for name in config.evidence_types]
        for branch in self.branches:
            branch.trainable = False
            setattr(self, branch.name, branch)
        if self.branches:
            self.fusion = Fusion(self.branches)
        if config.generated and config.trace:
            self.generated_fusion = generated.GeneratedFusion(bool(config.probe))
        if config.probe:
            self.probe = GeneratedProbe(config.probe)
            self.probe.trainable = False

    def apply_neck(self, streams: list[FeatureMaps], pixels: Tensor) -> tuple[list, Tensors]:
        levels = [[maps[s] for maps in streams if s in maps] for s in PYRAMID_STRIDES]
        fine, coarse = self.pyramid([ops.concatenate(level, -1) for level in levels])
        outputs, excluded = {}, None
        if self.config.generated:
            outputs = self.content_head(pixels, streams[0].get(TOKENS, streams[0][STRIDE]))
            # While both heads train, the dense head must learn annotations as negatives.
            if not self.content_head.trainable:
                excluded = generated.mark_annotated(outputs["annotation_logits"]) > 0
        return [coarse, streams[1][STRIDE]], outputs | self.dense_head(fine, coarse, excluded)

    def loss_parts(self, outputs: Tensors, targets: Tensors) -> Tensors:
        def pad_target(name: str) -> Tensor:
            return pad_to_multiple(targets[name][..., None], STRIDE, MIN_SIDE_LENGTH)

        mask_loss = compute_dense_loss(outputs, pad_target("mask"), pad_target("ignored"))
        parts = combine_dense_losses(outputs["image_logit"], mask_loss, targets)
        if self.config.generated and "content" in targets:
            parts["content"] = generated.compute_content_loss(outputs, pad_target("content"))
        box_losses = super().loss_parts(outputs, targets)
        return parts | {name: BOX_LOSS_WEIGHT * loss for name, loss in box_losses.items()}

    def decode(self, outputs: Tensors, height: Tensor, width: Tensor) -> BatchPredictions:
        """Convert a call's `outputs` to a score, regions and a mask that are consistent.

        The RoI head's boxes are rescored by their fit to the mask, and the best has the image's
        score. The mask is nonempty for any image above `mask_gain.point`, and fades below it.
        """
        logits, image_logit, config = outputs["mask_logits"], outputs["image_logit"], self.config
        raised = logits + ops.relu(TARGET_PEAK - ops.max(logits, axis=(1, 2), keepdims=True))
        fit = score_mask_fit(outputs["boxes"] / MASK_STRIDE, ops.sigmoid(2 * raised))
        # The constant keeps a best box even if none overlaps the mask.
        quality = ops.sqrt(outputs["box_scores"]) * (fit + 1e-4)
        boxes, quality = apply_nms(outputs["boxes"], quality, config.nms_iou, config.max_regions)
        regions = Regions.create("seam", quality, boxes / get_box_scale(height, width))
        regions = rank_regions(regions, config.max_regions, outputs["score"])
        logits = upsample_maps(logits[..., None], MASK_STRIDE)[:, :height, :width, 0]
        return self.create_predictions(image_logit, regions, self.mask_gain(logits, image_logit))

    def extract_evidence(self, inputs: BranchInputs) -> dict[str, Evidence]:
        evidence, max_pixels = super().extract_evidence(inputs), self.config.refinement_pixels
        # `predict` has each image at only one resolution.
        if max_pixels and (detailed := inputs.resize_upright(max_pixels)) is not inputs.pixels:
            evidence[DETAILED_IMAGES] = detailed
        return evidence

    def detect_batch(self, images: Tensor, evidence: dict[str, Evidence]) -> BatchPredictions:
        outputs, size = self(images), ops.shape(images)[1:3]
        if DETAILED_IMAGES in evidence:
            detailed = evidence[DETAILED_IMAGES]
            outputs["mask_logits"] = refine_mask_logits(self, outputs, images, detailed)
        predictions = self.decode(outputs, *size)
        pairs = [(branch, evidence[branch.evidence_type]) for branch in self.branches]
        if self.config.generated:
            logits = crop_padding(outputs["annotation_logits"], *size)
            predictions = generated.add_redactions(predictions, logits)
            annotated = generated.mark_annotated(logits)
            pairs = [(branch, branch.suppress_annotated(raw, annotated)) for branch, raw in pairs]
            if self.config.trace:
                other_logits = [evidence["trace"].decoded_logit[:, None]]
                other_logits += [self.probe(rescale_pixels(images))] if self.config.probe else []
                scores = self.generated_fusion(outputs["generator_logits"], other_logits)
                predictions.extra_outputs.update(scores)
        if not self.branches:
            return predictions
        mask_logits = crop_padding(outputs["mask_logits"], *size)
        context = FusionContext(self.operating_point, self.mask_gain.point, mask_logits)
        return self.fusion.fuse(predictions, pairs, context)
