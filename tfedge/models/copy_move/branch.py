"""The layer that runs the copy-move search."""

from typing import Any, NamedTuple

from keras import ops

from tfedge.models.branch import Branch, BranchInputs, is_annotated
from tfedge.models.copy_move import alignment
from tfedge.models.copy_move.arithmetic import round_to_float32
from tfedge.models.copy_move.evidence import CopyMoveEvidence, fuse_copies
from tfedge.models.copy_move.features import WINDOW_CELLS, compare_windows, compute_features
from tfedge.models.copy_move.keypoints import find_keypoints
from tfedge.models.copy_move.matching import match_keypoints
from tfedge.models.copy_move.verifier import Verifier
from tfedge.models.copy_move.voting import Hypotheses, estimate_transforms
from tfedge.ops.tensor import Tensor

MAX_PIXELS = 1_200_000  # Larger images are downscaled to this area.
CANDIDATE_COUNT = 24  # Hypotheses that are tested on the pixels.
PAIR_COUNT = 6  # Hypotheses that are then refined and verified.
REFINEMENT_ROUNDS = 2  # After the first.
VOTE_WEIGHT = 0.05  # Of the log of the votes, added to the agreement to select the pairs.
MASK_SIZE = 96  # The side length of the masks, which span the image.
PADDING_LOGIT = -30.0


class Proposals(NamedTuple):
    hypotheses: Hypotheses
    agreement: Tensor  # (B, K) the maximum local correlation of the two windows
    maps: Tensor  # (B * K, S, S, C), the verifier's first input
    features: Tensor  # (B * K, F), its second


def propose_pairs(pixels: Tensor) -> Proposals:
    """Find and align the `PAIR_COUNT` best window pairs in (B, H, W, 3). This uses no weights."""
    size, gray = _get_size(pixels), alignment.compute_luma(pixels)
    keypoints, bands = find_keypoints(gray), alignment.compute_detail_bands(gray)
    pairs = estimate_transforms(match_keypoints(keypoints), keypoints.unit, CANDIDATE_COUNT)
    pairs, agreement = alignment.refine_hypotheses(bands, size, pairs)
    repetition = round_to_float32(ops.mean(agreement, axis=1, keepdims=True))
    pairs = pairs.select_best(agreement + VOTE_WEIGHT * ops.log(1 + pairs.votes), PAIR_COUNT)
    for _ in range(REFINEMENT_ROUNDS):
        pairs, agreement = alignment.refine_hypotheses(bands, size, pairs)
    pairs = pairs.quantize(WINDOW_CELLS)
    maps = compare_windows(pixels, bands, size, pairs)
    return Proposals(pairs, round_to_float32(agreement), maps, compute_features(pairs, repetition))


class CopyMoveBranch(Branch):
    """Finds regions that were copied within an image.

    A call takes pixels (B, H, W, 3) from 0 to 255, at most `MAX_PIXELS` per image.
    """

    evidence_type = "copy"
    fusion_weight_names = "copy_weights", "side_weights"
    fuse = staticmethod(fuse_copies)

    def __init__(self, config: Any = None) -> None:
        super().__init__("copy_search", dtype="float32", autocast=False)
        self.verifier = Verifier()

    def call(self, pixels: Tensor) -> CopyMoveEvidence:
        size, (pairs, _, maps, features) = _get_size(pixels), propose_pairs(pixels)
        outputs, inverse = self.verifier(maps, features), _invert_matrices(pairs.linear)
        masks = ops.sigmoid(outputs["mask"]) * maps[..., -1]
        is_marked = ops.reshape(masks, (-1, PAIR_COUNT, WINDOW_CELLS**2)) > 0.5
        is_valid = (pairs.votes > 0) & ops.any(is_marked, axis=-1)
        is_border = abs(alignment.create_grid(WINDOW_CELLS)).max(axis=1) > 1 - 2 / WINDOW_CELLS
        return CopyMoveEvidence(
            ops.where(is_valid, ops.reshape(outputs["copy"], (-1, PAIR_COUNT)), PADDING_LOGIT),
            ops.reshape(outputs["side"], (-1, PAIR_COUNT)),
            _compute_boxes(pairs, is_marked, size),
            _paste_masks(pairs, inverse, masks, size),
            ops.stack([pairs.linear, inverse], axis=2) * size / size[:, None],
            ops.any(is_marked & is_border, axis=-1),
        )

    def extract(self, inputs: BranchInputs) -> CopyMoveEvidence:
        return self(inputs.resize_upright(MAX_PIXELS))

    def suppress_annotated(self, evidence: CopyMoveEvidence, annotated: Tensor) -> CopyMoveEvidence:
        """Remove pairs with both regions in annotations, such as a timestamp's repeated digits."""
        is_explained = ops.all(is_annotated(evidence.boxes, annotated), axis=2)
        return evidence._replace(logits=ops.where(is_explained, PADDING_LOGIT, evidence.logits))


def _get_size(pixels: Tensor) -> Tensor:
    _, height, width, _ = ops.shape(pixels)
    return ops.cast(ops.stack([width, height]), "float32")


def _compute_boxes(pairs: Hypotheses, is_marked: Tensor, size: Tensor) -> Tensor:
    """Compute the normalized bounds (B, K, 2, 4) of the marked cells (B, K, S * S)."""
    grid = alignment.create_grid(WINDOW_CELLS)
    points = pairs.centers[:, :, None] + pairs.radii[:, :, None] * grid
    points = ops.swapaxes(ops.stack([points, pairs.transform_points(points)], axis=2), 3, 4)
    penalty = ops.where(is_marked, 0.0, 1e6)[:, :, None, None]
    margin = pairs.radii[:, :, None] / WINDOW_CELLS
    low, high = ops.min(points + penalty, -1) - margin, ops.max(points - penalty, -1) + margin
    boxes = ops.clip(ops.concatenate([low / size, high / size], axis=-1), 0.0, 1.0)
    return ops.where(ops.any(is_marked, axis=-1)[..., None, None], boxes, 0.0)


def _paste_masks(pairs: Hypotheses, inverse: Tensor, masks: Tensor, size: Tensor) -> Tensor:
    """Resample window masks (B * K, S, S) onto the image, at both windows: (B, K, 2, G, G)."""
    points = (alignment.create_grid(MASK_SIZE) + 1) / 2 * size
    matched = ops.einsum("bkij,bkpj->bkpi", inverse, points - pairs.matched_centers[:, :, None])
    offsets = ops.stack([points - pairs.centers[:, :, None], matched], axis=2)
    cells = (offsets / pairs.radii[:, :, None, None] + 1) * (WINDOW_CELLS / 2) + 1
    padded = ops.pad(masks, ((0, 0), (1, 1), (1, 1)))[..., None]
    pasted = alignment.sample_bilinear(padded, ops.reshape(cells, (-1, 2, MASK_SIZE**2, 2)))
    return ops.reshape(pasted, (-1, PAIR_COUNT, 2, MASK_SIZE, MASK_SIZE))


def _invert_matrices(linear: Tensor) -> Tensor:
    """Invert (B, K, 2, 2). The singular matrices of padding give zeros."""
    xx, xy, yx, yy = ops.unstack(ops.reshape(linear, (-1, PAIR_COUNT, 4)), axis=-1)
    determinant = xx * yy - xy * yx
    scale = determinant / (determinant * determinant + 1e-9)
    return ops.reshape(ops.stack([yy, -xy, -yx, xx], -1) * scale[..., None], ops.shape(linear))
