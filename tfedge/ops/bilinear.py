"""Bilinear pooling, which fuses the two streams' features of a region."""

import numpy as np
from keras import ops

from tfedge.ops.backend import map_rows
from tfedge.ops.tensor import Tensor

EPSILON = 1e-4  # Bounds the gradients of the square root and of the norm at zero.


def bilinear_pool(first: Tensor, second: Tensor) -> Tensor:
    """Compute the normalized mean outer product: (N, P, C), (N, P, D) -> float32 (N, C * D)."""
    return normalize_signed_sqrt(compute_mean_outer_product(first, second))


def compute_mean_outer_product(first: Tensor, second: Tensor) -> Tensor:
    """Average over P positions: (N, P, C), (N, P, D) -> float32 (N, C * D)."""
    outer = ops.cast(ops.matmul(ops.swapaxes(first, 1, 2), second), "float32") / first.shape[1]
    return ops.reshape(outer, (-1, first.shape[2] * second.shape[2]))


def compute_tensor_sketch(first: Tensor, second: Tensor, width: int) -> Tensor:
    """Compute a count sketch of `compute_mean_outer_product` without materializing the product.

    Args:
        first: (N, P, C).
        second: (N, P, D).
        width: The number of hash buckets.

    Returns:
        float32 (N, width).
    """
    first_buckets, first_signs = generate_sketch_hashes(first.shape[2], width, seed=0)
    second_buckets, second_signs = generate_sketch_hashes(second.shape[2], width, seed=1)
    buckets = np.hstack([first_buckets, second_buckets + width])
    signs = np.hstack([first_signs, second_signs], dtype="float32")

    def sketch_region(region: Tensor) -> Tensor:
        counts = ops.segment_sum(ops.transpose(region * signs), buckets, 2 * width)
        # One FFT for both streams: on two CPU cores, XLA deadlocks when two run concurrently.
        spectra = ops.rfft(ops.swapaxes(ops.reshape(counts, (2, width, -1)), 1, 2))
        # The complex product (a + bi)(c + di).
        (a, c), (b, d) = (ops.unstack(part, 2) for part in spectra)
        return ops.irfft((ops.mean(a * c - b * d, 0), ops.mean(a * d + b * c, 0)), width)

    # Sketching all regions in one batch would take gigabytes.
    return map_rows(sketch_region, ops.cast(ops.concatenate([first, second], axis=-1), "float32"))


def generate_sketch_hashes(channels: int, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's bucket in [0, width) and its sign, both (channels,).

    Saved models depend on these values. NumPy guarantees that `RandomState` streams never change.
    """
    rng = np.random.RandomState(seed)
    return rng.randint(width, size=channels, dtype="int32"), rng.choice([-1.0, 1.0], channels)


def normalize_signed_sqrt(features: Tensor, epsilon: float = EPSILON) -> Tensor:
    """Apply the signed square root, then L2-normalize each row.

    Args:
        features: (N, D).
        epsilon: Below this magnitude, the square root is approximately linear.

    Returns:
        (N, D).
    """
    roots = features * ops.rsqrt(ops.abs(features) + epsilon)
    return roots * ops.rsqrt(ops.sum(roots * roots, axis=1, keepdims=True) + EPSILON)
