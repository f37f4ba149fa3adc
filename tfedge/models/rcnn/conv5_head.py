"""The paper's second stage, and RGB-N's: conv5, RoI resize, bilinear pooling, a linear classifier.

`stages` has the last ResNet stage of one or two streams. Two fuse into `roi_width`² entries.
"""

from collections.abc import Callable, Sequence
from functools import partial

from keras import ops

from tfedge.layers.core import Layer, build_dense, get_output_initializers
from tfedge.models.config import PaperConfig
from tfedge.models.rcnn import roi_head
from tfedge.models.rcnn.roi_head import RoIHead, apply_per_stream, flatten_crops
from tfedge.ops import bilinear
from tfedge.ops.tensor import Tensor

# With an exact square root, the slope at zero amplifies noise and the second stream diverges.
ROOT_SOFTENING = 0.5


class RegionConv5Head(RoIHead):
    """RGB-N's layout: conv5 on every region, a tensor sketch, and a linear box regressor."""

    def __init__(self, stages: Sequence[Layer], config: PaperConfig) -> None:
        super().__init__(max_pool=config.roi_max_pool)
        self.stages, self.width, channels = list(stages), config.roi_width, stages[0].outputs
        self.regress = build_dense(channels, 4, kernel_initializer="zeros", name="regress")
        inputs = self.width**2 if config.edge else channels
        self.classify = build_dense(inputs, 1, name="classify", **get_output_initializers())

    def predict(self, crops: list[Tensor]) -> tuple[Tensor, Tensor]:
        crops = apply_per_stream(self.stages, crops)
        sketch = partial(bilinear.compute_tensor_sketch, width=self.width**2)
        logits = self.classify(_pool_streams(crops, sketch, self.width))
        return logits, self.regress(ops.mean(flatten_crops(crops[0]), axis=1))


class SharedConv5Head(RoIHead):
    """conv5 once per stream, projected to `roi_width` channels for an exact outer product.

    The class logit comes from bilinear pooling alone, unless `box_fit` adds the box head's logit.
    """

    def __init__(self, stages: Sequence[Layer], config: PaperConfig) -> None:
        super().__init__(config.roi_context, config.roi_max_pool)
        self.stages, self.width, self.box_fit = list(stages), config.roi_width, config.box_fit
        # With a bias of 1, the product contains each stream's own features from the first step.
        channels = [stage.outputs for stage in stages]
        self.projections = roi_head.build_projections(channels, self.width, "ones")
        self.box_head = roi_head.BoxHead(self.width, config.roi_hidden)
        inputs = self.width ** len(stages)
        self.classify = build_dense(inputs, 1, name="classify", **get_output_initializers())

    def prepare_maps(self, maps: Sequence[Tensor]) -> list[Tensor]:
        maps = apply_per_stream(self.stages, maps)
        # A projection commutes with the resize, which is cheaper after it, but not with a maximum.
        return maps if self.max_pool else apply_per_stream(self.projections, maps)

    def predict(self, crops: list[Tensor]) -> tuple[Tensor, Tensor]:
        crops = apply_per_stream(self.projections, crops) if self.max_pool else crops
        fit, offsets = self.box_head(crops[0])
        pooled = _pool_streams(crops, bilinear.compute_mean_outer_product, self.width)
        return self.classify(pooled) + (fit if self.box_fit else 0.0), offsets


def _pool_streams(crops: list[Tensor], pool: Callable[..., Tensor], width: int) -> Tensor:
    """Reduce each stream's crops (N, 7, 7, C) to one vector per region."""
    if len(crops) == 1:
        return ops.mean(flatten_crops(crops[0]), axis=1)
    pooled = pool(*map(flatten_crops, crops))
    pooled *= ops.rsqrt(ops.mean(pooled * pooled, axis=1, keepdims=True) + 1e-12)
    # At unit length the entries are small, and the classifier converges slowly.
    return bilinear.normalize_signed_sqrt(pooled, ROOT_SOFTENING) * width**0.5
