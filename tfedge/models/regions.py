"""Padded batches of scored regions: extraction from maps, concatenation and ranking."""

from typing import NamedTuple

from keras import ops

from tfedge import structures
from tfedge.ops.boxes import compute_area
from tfedge.ops.masks import reduce_components
from tfedge.ops.tensor import Tensor, create_range, gather_rows, max_size, padded_top_k

MIN_RELATIVE_SCORE = 0.5  # Regions below this fraction of the highest score are dropped.
SWEEP_COUNT = 3  # Along rows and columns. A region with more bends is split.
PADDING_LOGIT = -(2.0**14)
MAX_GRID_SIZE = 256  # In cells. A map with this side length or more is labelled in blocks.
UNMARKED = -(2.0**30)  # Below any score or negated coordinate.

# (..., 4): x0, y0, x1, y1 from 0 to 1. Padding has no area.
type NormalizedBoxes = Tensor


class Regions(NamedTuple):
    """A fixed number of tampered regions per image."""

    scores: Tensor  # (B, R) from 0 to 1; 0 marks padding
    boxes: NormalizedBoxes  # (B, R, 4)
    copy_of: NormalizedBoxes  # (B, R, 4) the source of a copy; zeros for other regions
    evidence: Tensor  # (B, R) int32 indices into `EVIDENCE_TYPES`

    @classmethod
    def create(cls, evidence_type: str, scores: Tensor, boxes: NormalizedBoxes) -> Regions:
        """Create regions of one evidence type, without sources. Empty boxes become padding."""
        scores = ops.where(compute_area(boxes) > 0, scores, 0.0)
        evidence = ops.cast(scores > 0, "int32") * structures.EVIDENCE_TYPES.index(evidence_type)
        return cls(scores, boxes, ops.zeros_like(boxes), evidence)

    def suppress(self, is_suppressed: Tensor) -> Regions:
        """Convert the regions where bool `is_suppressed` (B, R) is set to padding."""
        return self._replace(scores=ops.where(is_suppressed, 0.0, self.scores))


def find_regions(is_marked: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find the `count` connected components of `is_marked` (B, h, w) with the highest `scores`.

    Returns:
        Their boxes (B, count, 4) in cells, padded with zeros, and their maximum scores (B, count).
    """
    (_, rows, columns), zeros = ops.shape(scores), ops.zeros_like(scores)
    x, y = create_range(columns) + zeros, create_range(rows)[:, None] + zeros
    # Each block of cells becomes one cell with their bounds, so the boxes keep their precision.
    block = 1 + max_size(rows, columns) // MAX_GRID_SIZE
    channels = (
        ops.where(is_marked, channel, UNMARKED) for channel in (-x, -y, x + 1, y + 1, scores)
    )
    values = ops.stack([_max_pool_blocks(channel, block) for channel in channels], axis=-1)
    maxima, is_root = reduce_components(values[..., 2] > 0, values, SWEEP_COUNT)
    peaks = ops.where(is_root, maxima[..., 4], PADDING_LOGIT)
    peaks, best = padded_top_k(peaks, count, PADDING_LOGIT)
    boxes = ops.abs(gather_rows(maxima, best)[..., :4])
    return ops.where(peaks[..., None] > PADDING_LOGIT, boxes, 0.0), peaks


def _max_pool_blocks(maps: Tensor, block: Tensor) -> Tensor:
    """Max-pool `maps` (B, h, w) by a `block` that can be dynamic, unlike a pooling op's window."""
    for _ in range(2):
        batch, height, width = ops.shape(maps)
        padded = ops.pad(maps, ((0, 0), (0, -height % block), (0, 0)), constant_values=UNMARKED)
        maps = ops.swapaxes(ops.max(ops.reshape(padded, (batch, -1, block, width)), axis=2), 1, 2)
    return maps


def concatenate_fields[Fields: tuple](*parts: Fields) -> Fields:
    """Concatenate named tuples of tensors (B, N, ...) along axis 1, field by field."""
    return type(parts[0])(*(ops.concatenate(field, axis=1) for field in zip(*parts, strict=True)))


def rank_regions(regions: Regions, count: int, image_score: Tensor) -> Regions:
    """Select the `count` best regions, and rescale so that the first has `image_score` (B,).

    An image thus has a region exactly when it is classified as tampered, at any threshold.
    """
    scores, order = ops.top_k(regions.scores, count)
    relative = scores / ops.maximum(scores[:, :1], 1e-30)
    is_kept = relative >= MIN_RELATIVE_SCORE
    boxes, copy_of, evidence = (gather_rows(field, order) for field in regions[1:])
    boxes, copy_of = (ops.where(is_kept[..., None], field, 0.0) for field in (boxes, copy_of))
    scores = ops.where(is_kept, relative * image_score[:, None], 0.0)
    return Regions(scores, boxes, copy_of, ops.where(is_kept, evidence, 0))
