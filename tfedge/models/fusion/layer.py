"""Fuses every type of evidence into one score, one list of regions and one mask."""

from collections.abc import Sequence

import keras
from keras import ops

from tfedge.layers.core import Layer
from tfedge.models.branch import Branch, Evidence, FusionContext
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import rank_regions


class Fusion(Layer):
    """Stores the fusion weights of `branches`. Until fitted, they leave each logit unchanged."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        super().__init__("fusion", dtype="float32", autocast=False)
        identity = keras.initializers.Constant([1.0, 0.0])
        for name in (name for branch in branches for name in branch.fusion_weight_names):
            setattr(self, name, self.add_weight((2,), identity, trainable=False, name=name))

    def fuse(
        self,
        predictions: BatchPredictions,
        evidence: Sequence[tuple[Branch, Evidence]],
        context: FusionContext,
    ) -> BatchPredictions:
        """Merge each branch's evidence, in order, into the R-CNN's `predictions`.

        The image logit is the log-sum-exp of the evidence types' logits, so any one of them can
        classify an image as tampered.
        """
        region_count = predictions.regions.scores.shape[1]
        predictions = predictions._replace(logits={"seam": predictions.logits["image"]})
        for branch, values in evidence:
            weights = [getattr(self, name) for name in branch.fusion_weight_names]
            predictions = branch.fuse(predictions, values, context._replace(weights=weights))
        logit = ops.logsumexp(ops.stack(list(predictions.logits.values())), axis=0)
        score = ops.sigmoid(logit - context.operating_point)
        regions = rank_regions(predictions.regions, region_count, score)
        logits = {"image": logit} | predictions.logits
        return predictions._replace(score=score, logits=logits, regions=regions)
