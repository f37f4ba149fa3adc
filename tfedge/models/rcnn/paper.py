"""The model of Wei et al. 2019, which with other settings is RGB-N or a plain Faster R-CNN."""

from typing import Any

import keras

from tfedge.backbones.resnet import Conv5
from tfedge.models.config import PaperConfig
from tfedge.models.network import Backbone
from tfedge.models.predictions import BatchPredictions
from tfedge.models.rcnn.base import RCNN
from tfedge.models.rcnn.conv5_head import RegionConv5Head, SharedConv5Head
from tfedge.models.rcnn.rpn import STRIDE, RegionProposalHead
from tfedge.models.regions import Regions
from tfedge.ops.boxes import get_box_scale, rasterize_boxes
from tfedge.ops.nms import apply_nms
from tfedge.ops.tensor import Tensor, Tensors


@keras.saving.register_keras_serializable("tfedge")
class PaperRCNN(RCNN):
    """Has no pixel head: the score is the best box's, and the mask is the rasterized boxes."""

    def __init__(self, config: PaperConfig, **options: Any) -> None:
        super().__init__(config, (), **options)
        self.rpn = RegionProposalHead(self.rgb.channels[STRIDE], config)
        resnets = enumerate(filter(None, (config.rgb, config.edge)))
        stages = [Conv5(resnet.depth, resnet.width, f"stage_{index}") for index, resnet in resnets]
        head_class = RegionConv5Head if config.conv5 == "roi" else SharedConv5Head
        self.roi_head = head_class(stages, config)
        if config.rgb.weights:
            self.rgb.backbone.freeze_first_stage()

    def get_backbones(self) -> list[Backbone]:
        pairs = zip(super().get_backbones(), self.roi_head.stages, strict=True)
        return [Backbone(config, [*layers, stage]) for (config, layers), stage in pairs]

    def decode(self, outputs: Tensors, height: Tensor, width: Tensor) -> BatchPredictions:
        boxes, scores = outputs["boxes"], self.compute_score(outputs["box_logits"])
        boxes, scores = apply_nms(boxes, scores, self.config.nms_iou, self.config.max_regions)
        regions = Regions.create("seam", scores, boxes / get_box_scale(height, width))
        mask = rasterize_boxes(boxes, scores, height, width)
        return self.create_predictions(outputs["image_logit"], regions, mask)
