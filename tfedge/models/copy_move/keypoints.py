"""Multi-scale keypoints, distributed over smooth and textured areas, and their descriptors."""

from functools import cache
from typing import NamedTuple

import numpy as np
from keras import ops

from tfedge.layers.filters import apply_blockwise_conv, create_gaussian_kernel, shift_kernels
from tfedge.models.copy_move.arithmetic import (
    INTENSITY_STEP,
    promote_to_float64,
    quantize_kernels,
    round_to_float32,
    round_to_step,
)
from tfedge.ops.tensor import Tensor, apply_max_filter, apply_mean_filter, gather_rows, padded_top_k

BASE_PIXELS = 400_000  # The area of the pyramid's first level,
MAX_ZOOM = 2.0  # unless that would upscale the image by more than this.
LEVEL_STEP = 2 ** (1 / 3)
COUNTS = (1600, 1024, 640, 384, 256, 128, 64)  # Keypoints per level, proportional to its area.
SIGMA = 1.2  # Of the Hessian, in a level's pixels.
CENTER_OFFSET = (0.03, 0.017)  # So that two pixels of a symmetric blob do not tie for its peak.
CELL = 4  # A keypoint is the peak of 3 x 3 cells of this side length.
RADIUS = 8  # Of the patch that describes a keypoint.
RINGS = ((0.0, 0), (1.7, 2), (3.4, 4), (5.1, 5), (6.8, 6))  # Radius, and highest harmonic.
ORDERS = np.array([m for m in range(7) for _, top in RINGS if m <= top][1:], "float64")
SLOPE = 1.25  # The harmonics are uncorrelated if amplitude falls with this power of frequency.
CONTRAST_EXPONENT = 0.8  # At 1, a peak in a smooth area would equal one in a textured area.
MIN_PEAK = 0.04  # In intensity levels. Lower peaks are mostly rounding errors in flat areas.


class Keypoints(NamedTuple):
    points: Tensor  # (B, N, 2) x, y in image pixels
    scales: np.ndarray  # (N,) relative to the first level
    real: Tensor  # (B, N, D) the patch's circular harmonics, whose orders are `ORDERS`;
    imaginary: Tensor  # (B, N, D) all are zero for padding
    unit: Tensor  # () the side length of a first-level pixel, in image pixels


def find_keypoints(gray: Tensor) -> Keypoints:
    """Find the `sum(COUNTS)` blobs and saddles of highest local contrast in `gray` (B, H, W, 1)."""
    sides = ops.shape(gray)[1:3]
    # Static sizes stay Python numbers, since JAX cannot resize to a traced size.
    xp = np if all(isinstance(side, int) for side in sides) else ops
    size = np.array(sides, "float64") if xp is np else promote_to_float64(ops.stack(sides))
    zoom = xp.minimum(xp.sqrt(BASE_PIXELS / xp.prod(size)), MAX_ZOOM)
    scales = LEVEL_STEP ** np.arange(len(COUNTS))
    sizes = xp.maximum(xp.round(size * zoom / scales[:, None]), 2 * RADIUS + 2 * CELL)
    integer_sizes = sizes.astype(int).tolist() if xp is np else ops.cast(sizes, "int32")
    level, peaks = gray, []
    for index, count in enumerate(COUNTS):
        level = ops.image.resize(level, (integer_sizes[index][0], integer_sizes[index][1]))
        level = round_to_step(level, INTENSITY_STEP)
        peaks.append(_find_peaks(level, count))
    strength, rows, columns, patches = (ops.concatenate(x, 1) for x in zip(*peaks, strict=True))

    hessians, harmonics = (
        promote_to_float64(ops.matmul(patches, bank)) for bank in _create_filter_banks()
    )
    left, right, up, down, center = ops.unstack(_compute_response(hessians), axis=-1)
    dx, dy = _interpolate_peak(left, center, right), _interpolate_peak(up, center, down)
    value, slope_x, slope_y = ops.split(harmonics, 3, -1)
    harmonics = value + dx[..., None] * slope_x + dy[..., None] * slope_y
    real, imaginary = ops.split(ops.where(strength[..., None] > 0, harmonics, 0.0), 2, -1)
    points = ops.stack([promote_to_float64(columns) + dx, promote_to_float64(rows) + dy], -1)
    strides = ops.take((size / sizes)[:, ::-1], np.repeat(np.arange(len(COUNTS)), COUNTS), axis=0)
    points = (points + (RADIUS + 0.5)) * strides
    return Keypoints(points, np.repeat(scales, COUNTS), real, imaginary, 1 / zoom)


def _find_peaks(level: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the peaks' strengths, and the top rows, left columns and pixels of their patches."""
    (batch, height, width, _), kernel = ops.shape(level), _create_hessian_kernels()
    margin = RADIUS - kernel.shape[-1] // 2
    inner_size = ((side - 2 * margin) // CELL * CELL for side in (height, width))
    inner = ops.slice(level, (0, margin, margin, 0), (batch, *inner_size, 1))
    kernel = kernel.transpose(1, 2, 0)[:, :, None]
    response = _compute_response(apply_blockwise_conv(inner, kernel, CELL, by_filter=True))
    peaks = ops.sqrt(promote_to_float64(ops.max(response, axis=-1)))
    local_mean = apply_mean_filter(peaks, 5) + 0.01
    is_maximum = peaks >= ops.maximum(apply_max_filter(peaks, 3), MIN_PEAK)
    strength = round_to_float32(ops.where(is_maximum, peaks / local_mean**CONTRAST_EXPONENT, 0.0))
    strength, cells = padded_top_k(ops.reshape(strength, (batch, -1)), count, 0.0)
    offsets = ops.argmax(gather_rows(ops.reshape(response, (batch, -1, CELL**2)), cells), axis=-1)
    pitch = ops.shape(response)[2]
    rows, columns = cells // pitch * CELL + offsets // CELL, cells % pitch * CELL + offsets % CELL
    y, x = np.indices((2 * RADIUS + 1,) * 2, "int32").reshape(2, -1)
    indices = (rows * width + columns)[..., None] + (width * ops.array(y) + x)
    return strength, rows, columns, gather_rows(ops.reshape(level, (batch, -1)), indices)


def _compute_response(hessians: Tensor) -> Tensor:
    """Compute the absolute determinants (..., C) from concatenated xx, yy and xy (..., 3 * C)."""
    xx, yy, xy = ops.split(hessians, 3, -1)
    return ops.abs(xx * yy - xy * xy)


def _interpolate_peak(before: Tensor, peak: Tensor, after: Tensor) -> Tensor:
    """Compute the offset of the vertex of a parabola through three samples."""
    return ops.clip((after - before) / (2 * ops.abs(2 * peak - before - after) + 1e-9), -0.5, 0.5)


def _create_hessian_kernels() -> np.ndarray:
    """Create the kernels (3, k, k) of the second derivatives xx, yy and xy."""
    y, x = np.mgrid[-4:5, -4:5]
    tilt = np.exp((CENTER_OFFSET[0] * x + CENTER_OFFSET[1] * y) / SIGMA**2)
    window = create_gaussian_kernel(SIGMA, 4) * tilt
    window /= window.sum()
    x, y = x - (window * x).sum(), y - (window * y).sum()
    variance_x, variance_y = (window * x * x).sum(), (window * y * y).sum()
    kernels = np.stack([x * x - variance_x, y * y - variance_y, x * y]) / variance_x
    return quantize_kernels(window * kernels)


@cache
def _create_filter_banks() -> list[np.ndarray]:
    """Create matrices from a patch to the Hessians near its center, and to harmonics and slopes."""
    hessians = shift_kernels(_create_hessian_kernels(), 3)[[3, 5, 1, 7, 4]].swapaxes(0, 1)
    hessians = np.pad(hessians, [(0, 0)] * 2 + [(RADIUS - hessians.shape[-1] // 2,) * 2] * 2)
    offsets = [(-0.5, 0), (0.5, 0), (0, -0.5), (0, 0.5), (0, 0)]
    left, right, up, down, center = (_create_harmonic_kernels(*offset) for offset in offsets)
    harmonics = np.stack([center, right - left, down - up])
    banks = hessians, quantize_kernels(np.stack([harmonics.real, harmonics.imag], axis=1))
    return [bank.reshape(-1, (2 * RADIUS + 1) ** 2).T.astype("float32") for bank in banks]


def _create_harmonic_kernels(dx: float, dy: float) -> np.ndarray:
    """Create whitened complex kernels (D, k, k) around the center offset by `dx` and `dy`.

    Rotating a patch only shifts the phases of its harmonics, and flipping conjugates them.
    """
    y, x = np.mgrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1]
    z = (x - dx) + 1j * (y - dy)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(64)] * 2)).ravel()
    kernels = []
    for order in np.unique(ORDERS):
        rings = np.stack([np.exp(-((abs(z) - r) ** 2) / 1.3) for r, top in RINGS if order <= top])
        rings = rings * (z / np.maximum(abs(z), 1)) ** order
        if order == 0:
            rings = np.diff(rings / rings.sum(axis=(1, 2), keepdims=True), axis=0)
        rings -= rings.mean(axis=(1, 2), keepdims=True)
        spectra = np.fft.fft2(rings, (64, 64)).reshape(len(rings), -1) / (frequency + 0.01) ** SLOPE
        values, vectors = np.linalg.eigh((spectra @ spectra.conj().T).real)
        kernels.append(np.tensordot(vectors / np.sqrt(values) @ vectors.T, rings, 1))
    return np.concatenate(kernels) * 64
