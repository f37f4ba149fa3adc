"""The R-CNN's two streams, which convert pixels to feature maps keyed by stride."""

from keras import ops

from tfedge.backbones.resnet import ResNet
from tfedge.backbones.vit import PATCH_SIZE, ViT
from tfedge.layers.core import Layer, build_conv, build_layer_norm
from tfedge.layers.filters import FixedFilter
from tfedge.models.config import BackboneConfig
from tfedge.models.network import normalize_pixels
from tfedge.ops.tensor import Tensor, depth_to_space, normalize_rms

TOKENS = "tokens"
type FeatureMaps = dict[int | str, Tensor]  # By stride. A ViT's also has `TOKENS`.


class ResNetStream(Layer):
    """Float32 pixels (B, H, W, 3) from 0 to 255 -> maps at strides 4, 8 and 16."""

    def __init__(self, config: BackboneConfig, name: str, filters: tuple[str, ...] = ()) -> None:
        super().__init__(name, autocast=False)
        self.filter = FixedFilter(filters) if filters else normalize_pixels
        self.backbone = ResNet(config.depth, width=config.width)
        self.channels = dict(self.backbone.channels)

    def call(self, pixels: Tensor) -> FeatureMaps:
        return self.backbone(self.filter(pixels))


class ViTStream(Layer):
    """Float32 pixels (B, H, W, 3) from 0 to 255 -> maps at strides 8 and 16.

    `TOKENS` is the stride-16 map without this stream's own trainable normalization.
    """

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__("rgb", autocast=False)
        taps = (config.depth // 4, config.depth * 7 // 12)
        self.backbone = ViT(config.width, config.depth, taps)
        self.tap_norms = [build_layer_norm(config.width, f"tap_norm_{index}") for index in range(3)]
        # An early token still encodes the content of each quadrant of its patch.
        self.quadrants = build_conv(config.width, config.width, name="quarters")
        self.channels = {8: config.width // 4, 16: 3 * config.width}

    def call(self, pixels: Tensor) -> FeatureMaps:
        batch, height, width, _ = ops.shape(pixels)
        rows, columns = height // 16, width // 16
        # Downscaling by 14/16 aligns the tokens with the edge stream's stride-16 grid.
        pixels = ops.image.resize(pixels, (rows * PATCH_SIZE, columns * PATCH_SIZE))
        shape = batch, rows, columns, self.backbone.width
        taps = [ops.reshape(tap[:, 1:], shape) for tap in self.backbone(normalize_pixels(pixels))]
        maps = [norm(tap) for norm, tap in zip(self.tap_norms, taps, strict=True)]
        tokens = list(map(normalize_rms, taps))
        fine = depth_to_space(self.quadrants(maps[0]), 2)
        return {8: fine, 16: ops.concatenate(maps, -1), TOKENS: ops.concatenate(tokens, -1)}
