"""The predictions that a detector, its branches and the inference stages exchange."""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from tfedge.models.regions import NormalizedBoxes, Regions
from tfedge.ops.tensor import Tensor, Tensors


class BatchPredictions(NamedTuple):
    """A detector's float32 predictions for a batch of images."""

    score: Tensor  # (B,); 0.5 is the threshold
    # (B,) each, before calibration: "image", and in a fused model each evidence type.
    logits: Tensors
    regions: Regions  # In descending order of score.
    mask: Tensor  # (B, H, W) each pixel's probability of being tampered
    source_mask: Tensor  # (B, H, W) the same for the sources of copies
    # Outputs that do not concern tampering, by their key in `predict`.
    extra_boxes: dict[str, NormalizedBoxes]
    extra_outputs: Tensors

    def map_boxes(self, function: Callable[[Tensor], Tensor]) -> BatchPredictions:
        """Apply `function` to every tensor of boxes."""
        boxes, copy_of = function(self.regions.boxes), function(self.regions.copy_of)
        return self._replace(
            regions=self.regions._replace(boxes=boxes, copy_of=copy_of),
            extra_boxes={name: function(extra) for name, extra in self.extra_boxes.items()},
        )

    def to_dict(self) -> Tensors:
        """Flatten to the keys that `Detector.compute_predictions` documents."""
        outputs = {"score": self.score, "mask": self.mask, "source_mask": self.source_mask}
        outputs |= {f"{name}_logit": logit for name, logit in self.logits.items()}
        outputs |= zip(("box_scores", "boxes", "copy_of", "evidence"), self.regions, strict=True)
        return outputs | self.extra_boxes | self.extra_outputs


def quantize_masks(outputs: Tensors) -> Tensors:
    """Replace the masks in `BatchPredictions.to_dict` with the uint8 heatmaps of `Predictions`."""
    outputs = dict(outputs)
    for key, field in (("mask", "raw_heatmap"), ("source_mask", "source_heatmap")):
        outputs[field] = ops.cast(ops.round(255 * outputs.pop(key)), "uint8")
    return outputs
