"""Arithmetic that gives the search's discrete choices the same inputs on every CPU.

Summation order varies with the instruction set, the thread count and the batch size. In float32,
that can change a keypoint or a transform, and alignment then amplifies the change a hundredfold.
The search therefore follows three rules:

- Large convolutions and matrix products have fixed-point operands, so their sums are exact.
- Other sums, and transcendental functions, use `FLOAT64`.
- `round_to_float32` precedes each choice that can have ties, and removes the float64 errors.
"""

import keras
import numpy as np
from keras import ops

from tfedge.ops.tensor import Tensor

FLOAT64 = keras.backend.result_type("float64")  # JAX substitutes float32 by default.
INTENSITY_STEP = 2.0**-4  # Intensities from 0 to 255 then have 12 bits,
KERNEL_STEP_COUNT = 3800  # which leaves the taps 12 bits of a float32, less a rounding margin.


def promote_to_float64(values: Tensor) -> Tensor:
    return ops.cast(values, FLOAT64)


def round_to_float32(values: Tensor) -> Tensor:
    return ops.cast(values, "float32")


def round_to_step(values: Tensor, step: float) -> Tensor:
    """Round to float32 multiples of `step`, which is a power of two."""
    return ops.round(round_to_float32(values) * (1 / step)) * step


def quantize_kernels(kernels: np.ndarray) -> np.ndarray:
    """Round zero-sum `kernels` (..., k, k), so that filtering rounded intensities is exact."""
    taps = kernels.reshape(*kernels.shape[:-2], -1)
    gain = np.maximum(taps.clip(min=0).sum(axis=-1, keepdims=True), 1e-3)
    step = 2 ** np.ceil(np.log2(gain / KERNEL_STEP_COUNT))
    # Rounding the cumulative sum keeps the total at zero.
    rounded = np.diff(np.round(np.cumsum(taps, axis=-1) / step), prepend=0) * step
    return rounded.reshape(kernels.shape)
