"""The two-stream Faster R-CNN that is the base of `PaperRCNN` and `DenseRCNN`."""

from typing import Any

import keras
from keras import ops

from tfedge.models.config import RCNNConfig
from tfedge.models.detector import Detector
from tfedge.models.network import Backbone, pad_pixels
from tfedge.models.rcnn.roi_head import roi_loss
from tfedge.models.rcnn.rpn import STRIDE, rpn_loss
from tfedge.models.rcnn.streams import FeatureMaps, ResNetStream, ViTStream
from tfedge.ops.boxes import clip_boxes, compute_area, decode_boxes, encode_boxes, expand_boxes
from tfedge.ops.matching import Matches, SampledMatches, match_boxes, sample_matches
from tfedge.ops.nms import apply_nms
from tfedge.ops.tensor import Tensor, Tensors, gather_rows, padded_top_k

PADDING_LOGIT = -1e4


class RCNN(Detector):
    """Subclasses create `rpn` and `roi_head`, and implement `decode`.

    A call returns, with boxes in pixels:
        image_logit, score (B,): From `apply_neck` if it has an image logit, else the best box's.
        boxes (B, R, 4), box_logits and box_scores (B, R): The RoI head's, before NMS.
        For the losses: rpn_logits (B, A), rpn_offsets and anchors (B, A, 4), proposals, roi_maps.
    """

    def __init__(self, config: RCNNConfig, loss_names: tuple[str, ...], **options: Any) -> None:
        super().__init__(config, (*loss_names, "rpn", "roi"), **options)
        is_vit = config.rgb.kind == "vit"
        self.rgb = ViTStream(config.rgb) if is_vit else ResNetStream(config.rgb, "rgb")
        self.edge = config.edge and ResNetStream(config.edge, "edge", config.filters)
        self.streams: list[Any] = [stream for stream in (self.rgb, self.edge) if stream is not None]
        self.sampler = keras.random.SeedGenerator()

    def get_backbones(self) -> list[Backbone]:
        pairs = zip((self.config.rgb, self.config.edge), self.streams, strict=False)
        return [Backbone(config, [stream.backbone]) for config, stream in pairs]

    def apply_neck(self, streams: list[FeatureMaps], pixels: Tensor) -> tuple[list, Tensors]:
        """Return the stride-16 maps for the RoI head, the RPN's first, and any further outputs."""
        return [maps[STRIDE] for maps in streams], {}

    def call(self, images: Tensor, training: bool = False) -> Tensors:
        size, pixels = ops.shape(images)[1:3], pad_pixels(images, STRIDE)
        maps, outputs = self.apply_neck([stream(pixels) for stream in self.streams], pixels)
        anchors, rpn_logits, rpn_offsets = self.rpn(maps[0])
        proposals = self._generate_proposals(anchors, rpn_logits, rpn_offsets, size, training)
        roi_maps = self.roi_head.prepare_maps(maps)
        logits, offsets = self.roi_head(roi_maps, proposals)
        boxes = expand_boxes(decode_boxes(offsets, proposals), 1, -self.config.box_margin)
        boxes = clip_boxes(boxes, *size)
        logits = ops.where(compute_area(proposals) * compute_area(boxes) > 0, logits, PADDING_LOGIT)
        image_logit = outputs.get("image_logit", ops.max(logits, axis=1))
        return outputs | {
            "image_logit": image_logit,
            "score": self.compute_score(image_logit),
            "boxes": boxes,
            "box_logits": logits,
            "box_scores": ops.sigmoid(logits),
            "anchors": ops.broadcast_to(anchors, ops.shape(rpn_offsets)),
            "rpn_logits": rpn_logits,
            "rpn_offsets": rpn_offsets,
            "proposals": proposals,
            "roi_maps": roi_maps,
        }

    def _generate_proposals(
        self, anchors: Tensor, logits: Tensor, offsets: Tensor, size: tuple, training: bool
    ) -> Tensor:
        """Decode the best anchors and apply NMS: (B, R, 4), padded with zeros."""
        default_counts = self.config.rpn_candidates, self.config.proposals
        pre_nms, post_nms = (training and self.config.training_proposals) or default_counts
        scores, best = padded_top_k(ops.sigmoid(logits), pre_nms, 0.0)
        boxes = decode_boxes(gather_rows(offsets, best), ops.take(anchors, best, axis=0))
        boxes = clip_boxes(boxes, *size)
        scores = ops.where(compute_area(boxes) > 0, scores, 0.0)
        return apply_nms(boxes, scores, self.config.rpn_nms_iou, post_nms)[0]

    def loss_parts(self, outputs: Tensors, targets: Tensors) -> Tensors:
        """Compute the paper's equation 2."""
        expanded = expand_boxes(targets["boxes"], 1, self.config.box_margin)
        boxes = ops.where(compute_area(targets["boxes"])[..., None] > 0, expanded, 0.0)
        rpn, roi = self._compute_rpn_loss(outputs, boxes), self._compute_roi_loss(outputs, boxes)
        return {"rpn": targets["has_boxes"] * rpn, "roi": targets["has_boxes"] * roi}

    def _compute_rpn_loss(self, outputs: Tensors, ground_truth: Tensor) -> Tensor:
        matches = match_boxes(outputs["anchors"][:1], ground_truth, 0.7, 0.3)
        sample = self._sample_matches(matches, self.config.rpn_samples, 0.5)
        keys = "rpn_logits", "rpn_offsets", "anchors"
        logits, offsets, anchors = (gather_rows(outputs[key], sample.indices) for key in keys)
        errors = offsets - encode_boxes(gather_rows(matches.boxes, sample.indices), anchors)
        position_count = ops.shape(matches.positive)[1] // self.rpn.shape_count
        return rpn_loss(logits, errors, sample, position_count)

    def _compute_roi_loss(self, outputs: Tensors, ground_truth: Tensor) -> Tensor:
        # The ground truth is appended to the proposals, so that the first step has positives.
        candidates = ops.concatenate([outputs["proposals"], ground_truth], axis=1)
        matches = match_boxes(candidates, ground_truth, 0.5, 0.5)
        matches = matches._replace(negative=matches.negative & (compute_area(candidates) > 0))
        sample = self._sample_matches(matches, self.config.roi_samples, 0.25)
        regions = gather_rows(candidates, sample.indices)
        logits, offsets = self.roi_head(outputs["roi_maps"], regions)
        errors = offsets - encode_boxes(gather_rows(matches.boxes, sample.indices), regions)
        return roi_loss(logits, errors * sample.positive[..., None], sample)

    def _sample_matches(self, matches: Matches, count: int, fraction: float) -> SampledMatches:
        shape = ops.shape(matches.positive)
        noise = keras.random.uniform(shape, dtype="float32", seed=self.sampler)
        return sample_matches(matches, count, fraction, noise)
