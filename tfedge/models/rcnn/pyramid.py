"""The feature pyramid, which merges the streams from coarse to fine."""

from collections.abc import Sequence

from keras import ops

from tfedge.layers.core import Layer, apply_sequentially, build_conv, build_layer_norm
from tfedge.models.rcnn.self_matching import SelfMatching
from tfedge.ops.tensor import Tensor, upsample_maps


class GlobalContrast(Layer):
    """A residual block that compares each cell of (B, h, w, C) with the mean of the image."""

    def __init__(self, channels: int, name: str) -> None:
        super().__init__(name)
        self.project_mean = build_conv(channels, channels, name="project_mean")
        self.steps = [
            build_conv(2 * channels, channels, 3, "relu", name="step_0"),
            build_conv(channels, channels, 3, "relu", name="step_1"),
            build_conv(channels, channels, 3, name="step_2"),
        ]

    def call(self, features: Tensor) -> Tensor:
        mean = ops.mean(ops.cast(features, "float32"), axis=(1, 2), keepdims=True)
        contrast = ops.concatenate([features, features - self.project_mean(mean)], axis=-1)
        return features + apply_sequentially(self.steps, contrast)


class PyramidLevel(Layer):
    """Adds the streams' maps at one stride to any coarser level, then applies a 3x3 convolution."""

    def __init__(self, channels: int, width: int, coarser_width: int | None, name: str) -> None:
        super().__init__(name)
        self.lateral = build_conv(channels, width, name="lateral")
        self.top_down = build_conv(coarser_width, width, name="top_down") if coarser_width else None
        self.smooth = build_conv(width, width, 3, "relu", name="smooth")

    def call(self, streams: Tensor, coarser: Tensor = None) -> Tensor:
        merged = self.lateral(streams)
        if self.top_down is not None:
            merged += upsample_maps(self.top_down(coarser), 2)
        return self.smooth(merged)


class Pyramid(Layer):
    """Stream maps at strides 4, 8 and 16 -> a fine map (stride 4) and a coarse one (stride 16).

    The coarse map includes the self-matching features, so that the region heads detect copy-moves.
    """

    def __init__(self, channels: Sequence[int], widths: Sequence[int], match_width: int) -> None:
        super().__init__("pyramid")
        self.fine = PyramidLevel(channels[0], widths[0], widths[1], "fine")
        self.middle = PyramidLevel(channels[1], widths[1], widths[2], "middle")
        self.coarse = PyramidLevel(channels[2], widths[2], None, "coarse")
        self.context = GlobalContrast(widths[2], "context")
        self.coarse_norm = build_layer_norm(widths[2], "coarse_norm")
        self.matching = SelfMatching(widths[1], match_width)
        self.middle_norm = build_layer_norm(widths[1], "middle_norm")
        self.second_context = GlobalContrast(widths[2], "second_look")
        self.bottom_up = build_conv(widths[1], widths[2], name="bottom_up")
        self.second_norm = build_layer_norm(widths[2], "second_norm")
        self.second_down = build_conv(widths[2], widths[1], name="second_down")

    def call(self, streams: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        coarse = self.coarse_norm(self.context(self.coarse(streams[2])))
        middle = self.middle_norm(self.matching(self.middle(streams[1], coarse)))
        # Distinguishing a copy from its source needs a larger receptive field than stride 8 has.
        coarse += self.bottom_up(ops.average_pool(middle, 2, 2))
        coarse = self.second_norm(self.second_context(coarse))
        middle += upsample_maps(self.second_down(coarse), 2)
        return self.fine(streams[0], middle), coarse
