"""Groups the matches that agree on one affine transform."""

from typing import NamedTuple

import numpy as np
from keras import ops

from tfedge.models.copy_move.arithmetic import promote_to_float64, round_to_float32, round_to_step
from tfedge.models.copy_move.matching import Matches
from tfedge.ops.tensor import Tensor, gather_rows

SEED_COUNT = 128  # Matches whose groups are fitted.
MIN_SIMILARITY = 0.46  # At 0.5, only equal linear parts vote together; this allows 23 degrees.
# Lengths are in pixels of the first level of the keypoint pyramid.
VOTE_RADIUS = 120.0  # The distance beyond which a match's vote decays.
TOLERANCE = 2.5  # The position error allowed next to the match that receives the vote.
RIDGE_AREA = 60.0  # A fit keeps the matches' own angle and scale until they span this area.
# Quantization steps of a hypothesis: of its matched center, in image pixels, and its linear part.
SHIFT_STEP, LINEAR_STEP = 1 / 16, 1 / 1024


class Hypotheses(NamedTuple):
    """Windows with a candidate match: p maps to `matched_centers + linear @ (p - centers)`."""

    centers: Tensor  # (B, K, 2) x, y in pixels
    matched_centers: Tensor  # (B, K, 2)
    linear: Tensor  # (B, K, 2, 2)
    radii: Tensor  # (B, K, 2) half of the window's width and height
    votes: Tensor  # (B, K) the total weight of the supporting matches; 0 marks padding

    def transform_points(self, points: Tensor) -> Tensor:
        """Map `points` (B, K or 1, P, 2) by each transform: (B, K, P, 2)."""
        offsets = ops.einsum("bkij,bkpj->bkpi", self.linear, points - self.centers[:, :, None])
        return offsets + self.matched_centers[:, :, None]

    def recenter(self, centers: Tensor) -> Hypotheses:
        """Move the windows to `centers` (B, K, 2), without changing the transforms."""
        matched_centers = self.transform_points(centers[:, :, None])[:, :, 0]
        return self._replace(centers=centers, matched_centers=matched_centers)

    def quantize(self, min_radius: float) -> Hypotheses:
        """Round the transforms, and the windows to integer pixels and at least `min_radius`.

        The result is float32, in which the coordinates of its samples are exact.
        """
        moved = self.promote().recenter(promote_to_float64(round_to_step(self.centers, 1.0)))
        return Hypotheses(
            round_to_float32(moved.centers),
            round_to_step(moved.matched_centers, SHIFT_STEP),
            round_to_step(self.linear, LINEAR_STEP),
            round_to_step(ops.maximum(self.radii, min_radius), 1.0),
            round_to_float32(self.votes),
        )

    def promote(self) -> Hypotheses:
        """Convert every field to float64."""
        return Hypotheses(*map(promote_to_float64, self))

    def select_best(self, scores: Tensor, count: int) -> Hypotheses:
        """Select the `count` highest positive `scores` (B, K), without duplicate transforms."""
        centers, matched = self.centers[:, None], self.matched_centers[:, None]
        forward_error = _sum_squares(self.transform_points(centers) - matched)
        error = ops.minimum(forward_error, _sum_squares(self.transform_points(matched) - centers))
        is_same = error < 16 + 0.01 * _sum_squares(self.radii)[..., None]
        scores = round_to_float32(scores)
        ranks = scores - 1e-5 * np.arange(scores.shape[1], dtype="float32")  # Breaks ties.
        is_better = (ranks[:, :, None] > ranks[:, None]) & (self.votes[:, :, None] > 0)
        scores, order = ops.top_k(ops.where(ops.any(is_same & is_better, 1), 0.0, scores), count)
        selected = Hypotheses(*(gather_rows(field, order) for field in self))
        return selected._replace(votes=ops.where(scores > 0, selected.votes, 0.0))


def estimate_transforms(matches: Matches, unit: Tensor, count: int) -> Hypotheses:
    """Estimate the `count` transforms with the most votes. `unit` is `Keypoints.unit`."""
    flat = ops.reshape(matches.linear, (-1, matches.weights.shape[1], 4))
    norms, products = _sum_squares(flat), ops.einsum("bmd,bnd->bmn", flat, flat)
    is_similar = products > MIN_SIMILARITY * (norms[:, :, None] + norms[:, None])
    vote_weights = ops.where(is_similar, matches.weights[:, None], 0.0)
    support = vote_weights * _score_inliers(matches, matches, unit, 0.2)
    # Only the strongest match of a group is a seed, so that one large copy cannot take all seeds.
    votes = round_to_float32(ops.sum(support, axis=-1) * (1 + 0.01 * matches.weights))
    competing_votes = ops.max(ops.where(support > 0, votes[:, None], 0.0), axis=-1)
    _, seeds = ops.top_k(ops.where(votes >= competing_votes, votes, 0.0), SEED_COUNT)
    hypotheses = _fit_transforms(matches, gather_rows(support, seeds), unit)
    support = gather_rows(vote_weights, seeds) * _score_inliers(matches, hypotheses, unit, 0.03)
    hypotheses = _fit_transforms(matches, support, unit)
    return hypotheses.select_best(hypotheses.votes, count)


def _score_inliers(matches: Matches, transforms: tuple, unit: Tensor, slope: float) -> Tensor:
    """Score how well each of K `transforms` predicts each match: (B, K, M), from 0 to 1.

    `transforms` is `Matches` or `Hypotheses`. The tolerance grows by `slope` with distance.
    """
    starts, ends, linear, *_ = transforms
    starts, ends, identity = starts[..., None], ends[..., None], ops.zeros_like(linear) + np.eye(2)
    points = ops.concatenate([matches.starts, unit + 0 * matches.weights[..., None]], -1) / unit
    distance = _compute_squared_norms(ops.concatenate([identity, -starts / unit], -1), points)
    shifts = (ends - ops.matmul(linear, starts)) / unit
    error = _compute_squared_norms(
        ops.concatenate([linear, shifts, -identity], -1),
        ops.concatenate([points, matches.ends / unit], -1),
    )
    closeness = ops.relu(1 - error / (TOLERANCE**2 + slope**2 * distance))
    return closeness * ops.clip(2 - distance * VOTE_RADIUS**-2, 0.0, 1.0)


def _compute_squared_norms(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Compute |matrix @ vector|² for `matrices` (B, K, 2, D) and `vectors` (B, M, D): (B, K, M).

    As a quadratic form, this is one matrix product, with no other tensor of the result's size.
    """
    grams = ops.matmul(ops.swapaxes(matrices, 2, 3), matrices)
    outer_products = vectors[..., None] * vectors[:, :, None]
    return ops.einsum("bkij,bmij->bkm", grams, outer_products)


def _fit_transforms(matches: Matches, support: Tensor, unit: Tensor) -> Hypotheses:
    """Fit affine transforms to the matches by ridge regression, weighted by `support` (B, K, M)."""
    votes = ops.sum(support, axis=-1)
    weights = support / (votes[..., None] + 1e-9)
    centers, matched = ops.matmul(weights, matches.starts), ops.matmul(weights, matches.ends)
    offsets = matches.starts[:, None] - centers[:, :, None]
    weighted = ops.swapaxes(offsets * weights[..., None], 2, 3)
    ridge = RIDGE_AREA * unit * unit
    covariance = ops.matmul(weighted, offsets) + ridge * np.eye(2, dtype="float32")
    prior = ops.einsum("bkm,bmij->bkji", weights, matches.linear)
    cross_covariance = ops.einsum("bkim,bmj->bkij", weighted, matches.ends) + ridge * prior
    linear = ops.swapaxes(ops.solve(covariance, cross_covariance), 2, 3)
    radii = 2.5 * ops.sqrt(ops.stack([covariance[..., 0, 0], covariance[..., 1, 1]], axis=-1))
    return Hypotheses(centers, matched, linear, radii, votes)


def _sum_squares(vectors: Tensor, axis: int = -1) -> Tensor:
    return ops.sum(ops.square(vectors), axis=axis)
