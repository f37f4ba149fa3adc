"""The second stage, which classifies each proposal and refines its box, and its loss."""

from collections.abc import Sequence

from keras import ops

from tfedge.layers.core import Layer, build_conv, build_dense, get_output_initializers
from tfedge.models import losses
from tfedge.models.config import RCNNConfig
from tfedge.models.rcnn.rpn import STRIDE
from tfedge.ops.bilinear import bilinear_pool
from tfedge.ops.boxes import expand_boxes
from tfedge.ops.matching import SampledMatches
from tfedge.ops.roi import resize_rois
from tfedge.ops.tensor import Tensor

ROI_SIZE = 7
OFFSET_DEVIATIONS = (0.1, 0.1, 0.2, 0.2)  # The units in which offsets are predicted.


class RoIHead(Layer):
    """Crops regions, enlarged by the factor `context`, from each stream's map for `predict`.

    With `max_pool` they are resized to 14x14 and pooled; otherwise directly to 7x7.
    """

    def __init__(self, context: float = 1.0, max_pool: bool = False) -> None:
        # Without autocast the boxes stay float32 under mixed precision.
        super().__init__("roi_head", autocast=False)
        self.context, self.max_pool = context, max_pool

    def prepare_maps(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Convert each stream's stride-16 map, once per image, to the map that is cropped."""
        return list(maps)

    def predict(self, crops: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Convert each stream's crops (N, 7, 7, C) to logits (N, 1) and offsets (N, 4)."""
        raise NotImplementedError

    def call(self, maps: list[Tensor], regions: Tensor) -> tuple[Tensor, Tensor]:
        """Prepared maps and pixel boxes (B, R, 4) -> float32 logits (B, R), offsets (B, R, 4)."""
        windows, crops = expand_boxes(regions, self.context), []
        size = ROI_SIZE * (2 if self.max_pool else 1)
        for features in maps:
            crop = resize_rois(features, windows, STRIDE, size)
            crop = ops.reshape(crop, (-1, size, size, features.shape[3]))
            crops.append(ops.max_pool(crop, 2, 2) if self.max_pool else crop)
        logits, offsets = self.predict(crops)
        logits = ops.reshape(ops.cast(logits, "float32"), ops.shape(regions)[:2])
        offsets = ops.reshape(ops.cast(offsets, "float32"), ops.shape(regions))
        return logits, offsets * ops.array(OFFSET_DEVIATIONS, "float32")


class BoxHead(Layer):
    """One hidden layer on crops (N, 7, 7, C) -> a logit of box fit (N, 1), and offsets (N, 4).

    Unlike pooling, it keeps the spatial layout, so it can distinguish tight boxes from loose ones.
    """

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__("box_head")
        self.layout = build_dense(ROI_SIZE**2 * channels, hidden, "relu", name="layout")
        self.regress = build_dense(hidden, 5, name="regress", **get_output_initializers())

    def call(self, crops: Tensor) -> list[Tensor]:
        flat = ops.reshape(crops, (-1, ROI_SIZE**2 * crops.shape[-1]))
        return ops.split(self.regress(self.layout(flat)), [1], axis=-1)


class BilinearHead(RoIHead):
    """Classifies a region from both streams, and refines its box from the first.

    Each stream is projected to `roi_width` channels once, on the shared map, which keeps the exact
    outer product small.
    """

    def __init__(self, channels: Sequence[int], config: RCNNConfig) -> None:
        super().__init__(config.roi_context)
        self.width = width = config.roi_width
        self.projections = build_projections(channels, width)
        self.classify = build_dense(width**2, 1, name="classify", **get_output_initializers())
        self.box_head = BoxHead(width, config.roi_hidden)

    def prepare_maps(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return apply_per_stream(self.projections, maps)

    def predict(self, crops: list[Tensor]) -> tuple[Tensor, Tensor]:
        fit, offsets = self.box_head(crops[0])
        # The pooled vector has unit length; the factor gives its entries unit variance instead.
        return self.classify(bilinear_pool(*map(flatten_crops, crops)) * self.width) + fit, offsets


def build_projections(channels: Sequence[int], width: int, bias: str = "zeros") -> list[Layer]:
    """Build a 1x1 convolution per stream, from its `channels` to `width`."""
    return [
        build_conv(inputs, width, bias_initializer=bias, name=f"projection_{index}")
        for index, inputs in enumerate(channels)
    ]


def apply_per_stream(layers: Sequence[Layer], maps: Sequence[Tensor]) -> list[Tensor]:
    """Apply each of `layers` to the corresponding one of `maps`."""
    return [layer(features) for layer, features in zip(layers, maps, strict=True)]


def flatten_crops(crops: Tensor) -> Tensor:
    """Reshape (N, 7, 7, C) to (N, 49, C)."""
    return ops.reshape(crops, (-1, ROI_SIZE**2, crops.shape[-1]))


def roi_loss(logits: Tensor, errors: Tensor, sample: SampledMatches) -> Tensor:
    """Compute L_tamper + L_bbox of equation 2, from `logits` (B, S) and offset `errors`."""
    regression = losses.compute_smooth_l1(errors / ops.array(OFFSET_DEVIATIONS, "float32"), 1.0)
    classification = losses.compute_cross_entropy(sample.positive, logits)
    return losses.average_samples(classification + regression * sample.positive, sample)
