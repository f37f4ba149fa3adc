"""Classical methods that analyze sensor traces: NOI1 (noise) and CFA1 (demosaicing)."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage, special

from tfedge.baselines.jpeg import BLOCK_SIZE, compute_studio_luma, split_blocks
from tfedge.imaging.reading import StoredImage

NORMAL_MEDIAN = 0.6745  # The median magnitude of a standard normal variable.
# The high-pass filter of the db8 wavelet, last tap first.
# fmt: off
DB8_HIGH_PASS = np.array([
    -0.0001174768, -0.0006754494, -0.0003917404, 0.0048703530, 0.0087460940, -0.0139810279,
    -0.0440882539, 0.0173693010, 0.1287474266, -0.0004724846, -0.2840155430, 0.0158291053,
    0.5853546837, -0.6756307363, 0.3128715909, -0.0544158422,
], np.float32)
# fmt: on

TEXTURE_BLOCK_SIZE = 16
MIN_TEXTURE_STD = 5
MIN_VARIANCE = 1e-10
MAX_LOG_RATIO = 700.0  # Replaces the logarithm of an infinite ratio.
MAX_EM_ITERATIONS = 500
EM_TOLERANCE = 1e-3
GREEN_KERNEL = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], np.float32) / 4
# By offset from a sampled red or blue pixel: interpolation along the row, column or diagonals.
RED_BLUE_KERNELS = {
    (0, 1): np.array([[0.5, 0, 0.5]], np.float32),
    (1, 0): np.array([[0.5], [0], [0.5]], np.float32),
    (1, 1): np.outer([0.5, 0, 0.5], [0.5, 0, 0.5]).astype(np.float32),
}


def compute_noi1_map(image: StoredImage) -> np.ndarray:
    """Run NOI1 (Mahdian and Saic 2009): estimate noise from the finest diagonal wavelet band.

    Returns:
        The noise's standard deviation in each 16x16 cell. High or low values can be tampered.
    """
    band, padding = np.round(compute_studio_luma(image.pixels)), len(DB8_HIGH_PASS) - 1
    band = cv2.copyMakeBorder(band, padding - 1, padding, padding - 1, padding, cv2.BORDER_REFLECT)
    band = cv2.filter2D(band, -1, DB8_HIGH_PASS[:, None], anchor=(0, 0))[:-padding:2]
    band = cv2.filter2D(band, -1, DB8_HIGH_PASS[None], anchor=(0, 0))[:, :-padding:2]
    blocks, middle = split_blocks(np.abs(band)), BLOCK_SIZE**2 // 2
    magnitudes = np.sort(blocks.reshape(*blocks.shape[:2], -1))  # Much faster than `np.median`.
    return (magnitudes[..., middle - 1] + magnitudes[..., middle]) / (2 * NORMAL_MEDIAN)


def compute_cfa1_map(image: StoredImage) -> np.ndarray:
    """Run CFA1 (Ferrara et al. 2012): find blocks without the camera's demosaicing trace.

    Returns:
        (H // 8, W // 8): the probability that sampled and interpolated greens are alike.
    """
    planes = cv2.split(image.pixels)
    errors = _compute_residual(planes[1], GREEN_KERNEL)
    signs = _create_checkerboard(BLOCK_SIZE) * (1 if _is_green_on_diagonal(planes, errors) else -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_variances = split_blocks(np.log(_compute_local_variance(errors)))
        log_ratios = np.einsum("ijkl,kl->ij", log_variances, signs).astype(float)
    # A block with a flat area on both lattices has the ratio 0/0, which counts as no trace.
    log_ratios = np.nan_to_num(log_ratios, nan=0, posinf=MAX_LOG_RATIO, neginf=-MAX_LOG_RATIO)
    finite = log_ratios[abs(log_ratios) < MAX_LOG_RATIO]
    mixture = _fit_mixture(finite if finite.size else np.zeros(1))
    return special.expit(ndimage.median_filter(_compute_null_log_odds(log_ratios, *mixture), 5))


def _create_checkerboard(size: int) -> np.ndarray:
    """Return (size, size) with 1 on the main diagonal's lattice and -1 on the other."""
    return 1 - 2 * (np.indices((size, size)).sum(axis=0) % 2).astype(np.float32)


def _compute_residual(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return cv2.filter2D(plane, cv2.CV_32F, kernel, borderType=cv2.BORDER_REPLICATE) - plane


def _is_green_on_diagonal(planes: Sequence[np.ndarray], green_errors: np.ndarray) -> bool:
    """Decide by the Bayer layout with the lowest bilinear demosaicing error in textured blocks."""
    stds = [split_blocks(plane, TEXTURE_BLOCK_SIZE).std((2, 3), np.float32) for plane in planes]
    is_textured = np.minimum.reduce(stds) > MIN_TEXTURE_STD

    def sum_by_phase(errors: np.ndarray) -> np.ndarray:
        """Sum the squared errors at each position of the Bayer cell: (2, 2)."""
        blocks = split_blocks(errors, TEXTURE_BLOCK_SIZE)[is_textured]
        squares = np.einsum("nij,nij->ij", blocks, blocks)
        return squares.reshape(TEXTURE_BLOCK_SIZE // 2, 2, -1, 2).sum(axis=(0, 2))

    # Indexed by the position of red. Blue is opposite, and green is interpolated at both.
    green_costs = sum_by_phase(green_errors)
    costs = (green_costs + np.flip(green_costs)) / 2
    for offset, kernel in RED_BLUE_KERNELS.items():
        red, blue = (sum_by_phase(_compute_residual(plane, kernel)) for plane in planes[::2])
        costs += np.roll(red + np.flip(blue), offset, (0, 1)) / len(RED_BLUE_KERNELS)
    return int(costs.argmin()) in (1, 2)


def _compute_local_variance(errors: np.ndarray) -> np.ndarray:
    """Compute the variance over each pixel's own lattice, in a 7x7 Gaussian window."""
    gaussian = np.exp(-(np.linspace(-2, 2, 7, dtype=np.float32) ** 2) / 2)
    window = np.outer(gaussian, gaussian) * (_create_checkerboard(7) > 0)
    window /= window.sum()
    return np.abs(cv2.filter2D(errors**2, -1, window) - cv2.filter2D(errors, -1, window) ** 2)


def _compute_null_log_odds(
    values: np.ndarray, mean: float, variance: float, null_variance: float
) -> np.ndarray:
    """Return the log-likelihood ratio of N(0, `null_variance`) to N(`mean`, `variance`)."""
    distances = (values - mean) ** 2 / variance - values**2 / null_variance
    return (np.log(variance / null_variance) + distances) / 2


def _fit_mixture(values: np.ndarray) -> tuple[float, float, float]:
    """Fit N(mean, variance) and N(0, null_variance) by EM, and return those three parameters."""
    null_prior, mean, variance = 0.5, values.mean(), values.var() + MIN_VARIANCE
    null_variance = variance / 10
    for _ in range(MAX_EM_ITERATIONS):
        log_odds = _compute_null_log_odds(values, mean, variance, null_variance)
        posterior = special.expit(log_odds + special.logit(null_prior)).clip(1e-12, 1 - 1e-12)
        previous_prior, null_prior = null_prior, posterior.mean()
        mean = np.average(values, weights=1 - posterior)
        variance = np.average((values - mean) ** 2, weights=1 - posterior) + MIN_VARIANCE
        null_variance = np.average(values**2, weights=posterior) + MIN_VARIANCE
        if abs(null_prior - previous_prior) < EM_TOLERANCE:
            break
    return mean, variance, null_variance
