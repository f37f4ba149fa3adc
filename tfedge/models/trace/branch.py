"""The thin network that classifies a tile's noise residuals and block DCT."""

from typing import Any

from keras import ops

from tfedge.layers import core
from tfedge.layers.core import build_conv, build_layer_norm, build_output_conv
from tfedge.layers.filters import RESIDUAL_CHANNELS, compute_residuals
from tfedge.models.branch import Branch, BranchInputs, is_annotated
from tfedge.models.regions import PADDING_LOGIT
from tfedge.models.trace.evidence import TraceEvidence, decode_maps, fuse_traces
from tfedge.models.trace.quantization import DCT_CHANNELS, compute_dct_features
from tfedge.models.trace.tiling import apply_tiled
from tfedge.ops.tensor import Tensor, gather_rows, upsample_maps

DECODER_WEIGHT_COUNT = 4  # The last weights of a branch with `config.generated`.


class LocalContrast(core.Layer):
    """A residual block that compares each cell of (B, h, w, C) with the mean of a `window`.

    A window is used instead of the tile, so that training crops and large images behave alike.
    """

    def __init__(self, channels: int, window: int, name: str) -> None:
        super().__init__(name)
        self.window = window
        self.norm = build_layer_norm(channels, name="norm")
        self.compare = build_conv(2 * channels, channels, 1, "relu", name="compare")
        self.spread = build_conv(channels, channels, 3, name="spread")

    def call(self, features: Tensor) -> Tensor:
        normalized = mean = self.norm(features)
        for _ in range(2):
            # Pooling with each row as one cell is twice as fast on a CPU.
            batch, height, width, channels = shape = ops.shape(mean)
            rows = ops.reshape(mean, (batch, height, 1, width * channels))
            mean = ops.reshape(ops.average_pool(rows, (self.window, 1), 1, "same"), shape)
            mean = ops.swapaxes(mean, 1, 2)
        contrast = ops.concatenate([normalized, normalized - mean], axis=-1)
        return features + self.spread(self.compare(contrast))


class TraceBranch(Branch):
    """Stored pixels (B, H, W, 3) from 0 to 255 -> float32 logits (B, H / 8, W / 8, 1 or 2).

    The sides must be multiples of 8, and the origin must be on the file's JPEG grid. The first
    channel predicts tampering. With `config.generated`, the second predicts generative decoding.
    """

    evidence_type = "trace"
    fusion_weight_names = ("trace_weights",)
    fuse = staticmethod(fuse_traces)

    def __init__(self, config: Any) -> None:
        super().__init__("trace", autocast=False)
        self.config = config
        self.stem = [
            build_conv(RESIDUAL_CHANNELS, 24, 2, "relu", name="stem_0"),
            build_conv(24, 48, 3, "relu", strides=2, name="stem_1"),
            build_conv(48, 64, 3, "relu", strides=2, name="stem_2"),
        ]
        self.read_blocks = build_conv(DCT_CHANNELS, 64, 1, "relu", name="read_blocks")
        self.merge = build_conv(128, 64, 1, name="merge")
        self.fine = LocalContrast(64, 25, "fine")
        self.to_middle = build_conv(64, 96, 2, "relu", strides=2, name="to_middle")
        self.middle = LocalContrast(96, 17, "middle")
        self.to_coarse = build_conv(96, 112, 2, "relu", strides=2, name="to_coarse")
        self.coarse = [LocalContrast(112, 11, f"coarse_{index}") for index in range(2)]
        self.from_coarse = build_conv(112, 96, 1, name="from_coarse")
        self.refine_middle = LocalContrast(96, 17, "second_look")
        self.from_middle = build_conv(96, 64, 1, name="from_middle")
        self.norm = build_layer_norm(64, name="norm")
        self.outline = build_conv(64, 24, 3, "relu", name="outline")
        self.predict = build_output_conv(24, 1, -2.0, "predict")
        if config.generated:
            self.read_decoder = build_conv(64, 24, 1, "relu", name="read_decoder")
            self.predict_decoder = build_output_conv(24, 1, -2.0, "predict_decoder")

    def set_weights(self, weights: list) -> None:
        """Assign `weights`. Those of the `trace` preset leave the decoder head unchanged."""
        kept = self.get_weights()[-DECODER_WEIGHT_COUNT:] * self.config.generated
        super().set_weights([*weights, *kept] if len(weights) < len(self.weights) else weights)

    def call(self, pixels: Tensor) -> Tensor:
        pixels = ops.cast(pixels, "float32")
        noise = core.apply_sequentially(self.stem, compute_residuals(pixels))
        blocks = self.read_blocks(compute_dct_features(pixels))
        fine = self.fine(self.merge(ops.concatenate([noise, blocks], axis=-1)))
        middle = self.middle(self.to_middle(fine))
        coarse = core.apply_sequentially(self.coarse, self.to_coarse(middle))
        middle = self.refine_middle(_add_upsampled(middle, self.from_coarse(coarse)))
        fine = self.norm(_add_upsampled(fine, self.from_middle(middle)))
        maps = [self.predict(self.outline(fine))]
        if self.config.generated:
            maps.append(self.predict_decoder(self.read_decoder(fine)))
        return ops.cast(ops.concatenate(maps, axis=-1), "float32")

    def extract(self, inputs: BranchInputs) -> TraceEvidence:
        (height, width), maps = inputs.map_size, apply_tiled(self, inputs.pixels)
        evidence = decode_maps(maps, inputs.content_box, height, width, self.config.max_regions)
        boxes, heatmap = inputs.orient_boxes(evidence.boxes), inputs.orient_maps(evidence.heatmap)
        return evidence._replace(boxes=boxes, heatmap=heatmap)

    def suppress_annotated(self, evidence: TraceEvidence, annotated: Tensor) -> TraceEvidence:
        is_explained = is_annotated(evidence.boxes, annotated)
        logits = ops.where(is_explained, PADDING_LOGIT, evidence.logits)
        logits, order = ops.top_k(logits, logits.shape[1])
        boxes = gather_rows(ops.where(is_explained[..., None], 0.0, evidence.boxes), order)
        annotated = ops.image.resize(annotated[..., None], ops.shape(evidence.heatmap)[1:])[..., 0]
        heatmap = evidence.heatmap * (1 - annotated)
        return evidence._replace(logits=logits, boxes=boxes, heatmap=heatmap)


def _add_upsampled(maps: Tensor, coarser: Tensor) -> Tensor:
    _, height, width, _ = ops.shape(maps)
    return maps + upsample_maps(coarser, 2)[:, :height, :width]
