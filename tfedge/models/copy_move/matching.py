"""Matches similar keypoints, and computes the similarity transform that each match implies."""

from typing import NamedTuple

import numpy as np
from keras import ops

from tfedge.models.copy_move.arithmetic import promote_to_float64, round_to_float32, round_to_step
from tfedge.models.copy_move.keypoints import ORDERS, Keypoints
from tfedge.models.regions import concatenate_fields
from tfedge.ops.tensor import Tensor, gather_rows

MATCH_COUNT = 512  # For each descriptor type: upright, and in the keypoint's own frame.
BLOCK_SIZE = 64  # Only the best match within each block of keypoints is considered.
CHUNK_COUNT = 4  # All pairs together take 64 MB, which the C allocator would remap on each call.
NEIGHBOR_COUNT = 6  # Includes the keypoint itself. The last is the reference of the ratio test.
MIN_SHIFT = 16.0  # In first-level pixels.
ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)
MAX_ORIENTATION_ORDER = 4  # The highest harmonic that contributes to the orientation.
COMPRESSION = 0.3  # Of large harmonics, so that one edge cannot dominate a descriptor.
DESCRIPTOR_STEP = 2.0**-11  # The dot product of two unit vectors then has at most 23 bits.


class Matches(NamedTuple):
    starts: Tensor  # (B, M, 2) x, y in pixels
    ends: Tensor  # (B, M, 2)
    linear: Tensor  # (B, M, 2, 2) maps offsets from the start to offsets from the end
    weights: Tensor  # (B, M) the log distance ratio to the last neighbor; 0 marks padding


def match_keypoints(keypoints: Keypoints) -> Matches:
    """Find the most distinctive matches. Most pairs appear twice, once in each direction.

    Patches are compared both upright and rotated to their own orientation, since most copies are
    not rotated, and noise makes the orientation unreliable in smooth areas.
    """
    real, imaginary = keypoints.real, keypoints.imaginary
    # The orientation is the angle of maximum intensity, summed over rings.
    phases = ORDERS[:, None] * ANGLES
    low = ((ORDERS > 0) & (ORDERS <= MAX_ORIENTATION_ORDER))[:, None]
    profile = ops.matmul(real, low * np.cos(phases)) + ops.matmul(imaginary, low * np.sin(phases))
    indices = ops.argmax(round_to_float32(profile), axis=-1)
    cos, sin = (ops.take(function(phases.T), indices, axis=0) for function in (np.cos, np.sin))
    even, odd = real * cos + imaginary * sin, imaginary * cos - real * sin
    # Normalize the handedness, so that a patch and its flipped copy have the same descriptor.
    sign = 1 - 2 * promote_to_float64(ops.sum(odd, axis=-1) < -1e-9)
    cos, sin = (ops.take(function(ANGLES), indices) for function in (np.cos, np.sin))
    frames = ops.stack([ops.stack([cos, -sign * sin], -1), ops.stack([sin, sign * cos], -1)], -2)
    upright = ops.zeros_like(frames) + np.eye(2, dtype="float32")
    return concatenate_fields(
        _match_descriptors(keypoints, [real, imaginary], upright),
        _match_descriptors(keypoints, [even, odd * sign[..., None]], frames),
    )


def _match_descriptors(keypoints: Keypoints, parts: list[Tensor], frames: Tensor) -> Matches:
    """Match descriptors, given in `parts` (B, N, D), in the orthogonal `frames` (B, N, 2, 2)."""
    points, scales, count = keypoints.points, keypoints.scales, len(keypoints.scales)
    descriptors = ops.concatenate(parts, axis=-1)
    sizes = ops.abs(descriptors) + 1e-6
    descriptors *= ops.exp(-COMPRESSION * ops.log(sizes + 0.2 * ops.mean(sizes, -1, True)))
    descriptors *= ops.rsqrt(ops.sum(ops.square(descriptors), axis=-1, keepdims=True) + 1e-6)
    descriptors = round_to_step(descriptors, DESCRIPTOR_STEP)
    chunks = [_find_neighbors(x, descriptors) for x in ops.split(descriptors, CHUNK_COUNT, axis=1)]
    similarity, neighbors = (ops.concatenate(x, axis=1) for x in zip(*chunks, strict=True))
    distance = 1.02 - promote_to_float64(similarity)
    weights = round_to_float32(ops.log(distance[..., -1:] / distance))
    shifts = (gather_rows(points, neighbors) - points[:, :, None]) / keypoints.unit
    weights = ops.where(ops.sum(ops.square(shifts), -1) > MIN_SHIFT**2, weights, 0.0)
    weights, best = ops.top_k(ops.reshape(weights, (-1, count * NEIGHBOR_COUNT)), MATCH_COUNT)
    first = best // NEIGHBOR_COUNT
    second = gather_rows(ops.reshape(neighbors, (-1, count * NEIGHBOR_COUNT)), best)
    linear = ops.einsum("bmij,bmkj->bmik", gather_rows(frames, second), gather_rows(frames, first))
    linear *= (ops.take(scales, second) / ops.take(scales, first))[..., None, None]
    starts, ends = gather_rows(points, first), gather_rows(points, second)
    return Matches(starts, ends, linear, promote_to_float64(weights))


def _find_neighbors(queries: Tensor, descriptors: Tensor) -> tuple[Tensor, Tensor]:
    """Find similarities and indices (B, Q, NEIGHBOR_COUNT), by blocks: a full `top_k` is slow."""
    query_count, block_count = queries.shape[1], descriptors.shape[1] // BLOCK_SIZE
    similarity = ops.matmul(queries, ops.swapaxes(descriptors, 1, 2))
    similarity = ops.reshape(similarity, (-1, query_count * block_count, BLOCK_SIZE))
    maxima = ops.reshape(ops.max(similarity, -1), (-1, query_count, block_count))
    best, blocks = ops.top_k(maxima, NEIGHBOR_COUNT)
    rows = blocks + block_count * np.arange(query_count, dtype="int32")[:, None]
    return best, blocks * BLOCK_SIZE + ops.argmax(gather_rows(similarity, rows), axis=-1)
