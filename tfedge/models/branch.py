"""The interface of a branch: a layer that contributes one type of evidence to a detector.

To add one, subclass `Branch` in a package of its own, and append it to
`tfedge.structures.BRANCH_REGISTRY`. A `DenseConfig` enables it through `extra_branches`.
"""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from keras import ops

from tfedge.layers.core import Layer
from tfedge.models.config import validate_choice
from tfedge.models.predictions import BatchPredictions
from tfedge.models.regions import NormalizedBoxes
from tfedge.ops.boxes import compute_area, get_box_scale
from tfedge.ops.tensor import Tensor, create_range
from tfedge.structures import BRANCH_REGISTRY

MASK_MARGIN = 0.7  # This far below the mask's point, one branch can still change the label.
MASK_STEEPNESS = 4.0
MIN_COVERAGE = 0.6  # The fraction of a region that annotations must cover to explain it.

type Evidence = Any  # A branch's own named tuple of tensors, each with the batch axis first.


class BranchInputs(NamedTuple):
    """The views of an image from which a branch selects its input.

    The three functions convert from the stored frame to the upright one. In `predict`, which
    neither resizes nor rotates, they return the pixels or their argument unchanged.
    """

    pixels: Tensor  # (B, H, W, 3) from 0 to 255, as stored
    content_box: Tensor  # (4,) x0, y0, x1, y1 in stored pixels, without plain borders
    map_size: Sequence[Tensor]  # The height and width of the R-CNN's input, before rotation.
    # A maximum pixel count -> the content, upright and downscaled to that count.
    resize_upright: Callable[[int], Tensor]
    orient_boxes: Callable[[NormalizedBoxes], NormalizedBoxes] = ops.convert_to_tensor
    orient_maps: Callable[[Tensor], Tensor] = ops.convert_to_tensor


class FusionContext(NamedTuple):
    """What a branch may use to merge its evidence, besides the predictions so far."""

    # The logit at which the score is 0.5. It decides which regions merge, and must affect neither
    # logits nor masks.
    operating_point: Tensor
    mask_point: Tensor  # The logit from which evidence appears in the mask.
    mask_logits: Tensor  # (B, H / 4, W / 4), the R-CNN's, without padding
    weights: Sequence[Tensor] = ()  # The variables that `Branch.fusion_weight_names` lists.


class Branch(Layer):
    """A source of evidence beside the R-CNN. Its constructor takes the model's config.

    The layer's `name` prefixes its stored weights, and is its attribute on the model.
    """

    evidence_type: ClassVar[str]  # Its key in `BRANCH_REGISTRY`.
    # Pairs of coefficients that `Fusion` stores for it, initially (1, 0). The first must be
    # "<evidence_type>_weights", the slope and bias of its logit, which fine-tuning refits.
    fusion_weight_names: ClassVar[tuple[str, ...]]

    def extract(self, inputs: BranchInputs) -> Evidence:
        """Compute the evidence, with boxes and maps relative to the upright content."""
        raise NotImplementedError

    def suppress_annotated(self, evidence: Evidence, annotated: Tensor) -> Evidence:
        """Remove evidence that redactions and overlays explain: 1 in `annotated` (B, h, w)."""
        return evidence

    def fuse(
        self, predictions: BatchPredictions, evidence: Evidence, context: FusionContext
    ) -> BatchPredictions:
        """Merge `evidence` into the predictions of the R-CNN and of earlier branches.

        Args:
            predictions: The predictions so far. `logits` has one entry per evidence type.
            evidence: The result of `extract`.
            context: The thresholds, and this branch's fusion weights.

        Returns:
            `predictions` with this branch's entry in `logits`, its regions appended in any order,
            and the masks updated. `Fusion` then ranks the regions and computes the score.
        """
        raise NotImplementedError


def create_branch(evidence_type: str, config: Any) -> Branch:
    """Import and construct the branch that is registered for `evidence_type`."""
    validate_choice("the evidence type", evidence_type, tuple(BRANCH_REGISTRY))
    return resolve_name(BRANCH_REGISTRY[evidence_type])(config)


def compute_mask_opacity(margins: Tensor) -> Tensor:
    """Compute the factor on a branch's mask from its logit minus the mask's point."""
    return ops.sigmoid(MASK_STEEPNESS * (margins + MASK_MARGIN))


def is_annotated(boxes: NormalizedBoxes, annotated: Tensor) -> Tensor:
    """Test whether `annotated` (B, h, w) covers each of `boxes` (B, ..., 4): bool (B, ...)."""
    batch, rows, columns = ops.shape(annotated)
    cells = ops.reshape(boxes, (batch, -1, 4, 1)) * get_box_scale(rows, columns)[:, None]
    overlaps = []
    for axis, length in enumerate((columns, rows)):
        starts = create_range(length)
        ends = ops.minimum(cells[:, :, axis + 2], starts + 1)
        overlaps.append(ops.relu(ends - ops.maximum(cells[:, :, axis], starts)))
    covered_area = ops.sum(ops.matmul(overlaps[1], annotated) * overlaps[0], axis=-1)
    coverage = covered_area / (compute_area(cells[..., 0]) + 1e-6)
    return ops.reshape(coverage, (batch, *boxes.shape[1:-1])) > MIN_COVERAGE
