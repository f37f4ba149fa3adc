"""The base class of the models that predict an image-level label."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tfedge.imaging.sizing import Sizing
from tfedge.models.branch import Branch, BranchInputs, Evidence
from tfedge.models.network import Network, rescale_pixels
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import Regions
from tfedge.ops.boxes import get_box_scale, get_image_box
from tfedge.ops.tensor import Tensor, Tensors


@keras.saving.register_keras_serializable("tfedge")
class Detector(Network):
    """A model that classifies images. A call returns at least `image_logit` and `score`, (B,)."""

    branches: Sequence[Branch] = ()

    def __init__(self, config: Any, loss_names: tuple[str, ...], **options: Any) -> None:
        super().__init__(config, loss_names, **options)
        # The image logit at which the score is 0.5.
        self.operating_point = self.add_weight(
            (), "zeros", dtype="float32", trainable=False, autocast=False, name="operating_point"
        )

    @property
    def input_sizing(self) -> Sizing:
        """How inference resizes the `images` of `detect_batch`."""
        return self.config.sizing

    def extract_evidence(self, inputs: BranchInputs) -> dict[str, Evidence]:
        """Run each branch, and return its evidence by evidence type."""
        return {branch.evidence_type: branch.extract(inputs) for branch in self.branches}

    def decode(self, outputs: Tensors, height: Tensor, width: Tensor) -> BatchPredictions:
        """Convert a call's `outputs`, for images of `height` x `width`, to predictions."""
        raise NotImplementedError

    def decode_mask(self, outputs: Tensors, height: Tensor, width: Tensor) -> Tensor:
        return self.decode(outputs, height, width).mask

    def detect_batch(self, images: Tensor, evidence: dict[str, Evidence]) -> BatchPredictions:
        """Predict from upright `images` (B, H, W, 3) and the result of `extract_evidence`."""
        return self.decode(self(images), *ops.shape(images)[1:3])

    def compute_predictions(self, images: Tensor) -> Tensors:
        """Compute what `predict` returns. Every branch reads `images` at the given size.

        Returns:
            score, image_logit (B,): The score, and its logit before calibration.
            <evidence type>_logit (B,): That logit for each type that the model fuses.
            mask, source_mask (B, H, W): Probabilities of tampered pixels, and of copies' sources.
            boxes (B, R, 4): x0, y0, x1, y1 in pixels, in descending order of score.
            box_scores (B, R): 0 marks padding.
            evidence (B, R): int32 indices into `EVIDENCE_TYPES`.
            copy_of (B, R, 4): The source of a copy in pixels, or zeros.
            With `config.generated`, also the outputs of `add_redactions` and `GeneratedFusion`.
        """
        size, pixels = ops.shape(images)[1:3], rescale_pixels(images)
        inputs = BranchInputs(pixels, get_image_box(*size), size, lambda _: pixels)
        predictions = self.detect_batch(images, self.extract_evidence(inputs))
        return predictions.map_boxes(lambda boxes: boxes * get_box_scale(*size)).to_dict()

    def compute_score(self, logits: Tensor) -> Tensor:
        """Convert uncalibrated logits to scores, for which 0.5 is the threshold."""
        return ops.sigmoid(logits - self.operating_point)

    def create_predictions(self, logit: Tensor, regions: Regions, mask: Tensor) -> BatchPredictions:
        """Assemble the predictions of one evidence type, from its image-level `logit` (B,)."""
        score, source_mask = self.compute_score(logit), ops.zeros_like(mask)
        return BatchPredictions(score, {"image": logit}, regions, mask, source_mask, {}, {})
