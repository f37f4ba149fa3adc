"""Classical methods that analyze JPEG artifacts: DCT and BLK."""

import io

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import ndimage

from tfedge.imaging.reading import StoredImage

BLOCK_SIZE = 8
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

MAX_COEFFICIENT = 256  # The histogram of DCT coefficients spans plus and minus this value.
MAX_VALLEY_POSITION = 0.4  # As a fraction of the histogram's spectrum.
ZIGZAG = sorted(np.ndindex(BLOCK_SIZE, BLOCK_SIZE), key=lambda uv: (sum(uv), uv[1 - sum(uv) % 2]))
FREQUENCIES = [row * BLOCK_SIZE + column for row, column in ZIGZAG[1:32]]

MAX_GRID_EDGE = 50  # A larger second difference is image content.
RADIUS = 2 * BLOCK_SIZE  # Of BLK's filters.


def compute_dct_map(image: StoredImage) -> np.ndarray:
    """Run DCT (Ye, Sun and Chang 2007): find blocks that do not fit the image's quantization.

    Returns:
        (H // 8, W // 8): the summed distance of each block's coefficients from the multiples of
        the estimated quantization steps.
    """
    coefficients = _compute_coefficients(image)
    errors = np.zeros(coefficients.shape[1:], np.float32)
    for plane in coefficients:
        if step := _estimate_quantization_step(plane):
            errors += np.abs(plane - step * np.round(plane / step))
    return errors


def compute_blk_map(image: StoredImage) -> np.ndarray:
    """Run BLK (Li, Yuan and Yu 2009): find JPEG block edges that are off the image's 8x8 grid.

    Returns:
        (H // 8, W // 8): how much stronger the grid lines are inside each block than at its border.
    """
    luma = compute_studio_luma(image.pixels)
    horizontal_lines = cv2.transpose(_extract_vertical_lines(cv2.transpose(luma)))
    lines = split_blocks(_extract_vertical_lines(luma) + horizontal_lines)
    profiles = np.stack([lines[:, :, 1:-1].sum(axis=2), lines[..., 1:-1].sum(axis=3)])
    return (profiles[..., 1:-1].max(axis=-1) - profiles[..., [0, -1]].min(axis=-1)).sum(axis=0)


def compute_studio_luma(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB (H, W, 3) to float32 luma (H, W) from 16 to 235."""
    luma = np.full(pixels.shape[:2], 16, np.float32)
    for channel, weight in enumerate(LUMA_WEIGHTS * np.float32(219 / 255)):
        luma += pixels[..., channel] * weight
    return luma


def split_blocks(plane: np.ndarray, size: int = BLOCK_SIZE) -> np.ndarray:
    """View `plane` (H, W) as its complete blocks (H // size, W // size, size, size)."""
    return sliding_window_view(plane, (size, size))[::size, ::size]


def _estimate_quantization_step(coefficients: np.ndarray) -> int:
    """Count the interior peaks in the spectrum of the histogram of integer `coefficients`."""
    limit = MAX_COEFFICIENT + 1
    bins = (coefficients.clip(-limit, limit) + limit).astype(np.intp).ravel()
    spectrum = np.abs(np.fft.fft(np.bincount(bins, minlength=2 * limit + 1)[1:-1]))
    is_falling = np.diff(_smooth_signal(spectrum, 3)) < 0
    first_fall = is_falling.argmax()
    valley = first_fall + (~is_falling[first_fall:]).argmax()
    if not is_falling.any() or valley + 1 >= MAX_VALLEY_POSITION * len(spectrum):
        return 0
    curvature = _smooth_signal(np.diff(spectrum[valley : -valley - 1], 2), 5)
    curvature[curvature > curvature.min() / 5] = 0
    # An ideal comb of spacing Q yields Q - 1, as in the toolbox that the paper used.
    return int(((curvature[1:-1] < curvature[:-2]) & (curvature[1:-1] <= curvature[2:])).sum())


def _smooth_signal(values: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(values, sigma, mode="constant", radius=25)


def _compute_coefficients(image: StoredImage) -> np.ndarray:
    """Return the integer block DCT of the luma at `FREQUENCIES`: (31, H // 8, W // 8)."""
    luma, steps = _read_luma_and_steps(image)
    basis = cv2.dct(np.eye(BLOCK_SIZE, dtype=np.float32), flags=cv2.DCT_ROWS).T
    blocks, steps = split_blocks(luma), steps[FREQUENCIES, None]
    # JPEG's level shift by 128 would affect only the DC coefficient, which is unused.
    values = np.kron(basis, basis)[FREQUENCIES] @ blocks.reshape(-1, 64).astype(np.float32).T
    return (np.round(values / steps) * steps).reshape(-1, *blocks.shape[:2])


def _read_luma_and_steps(image: StoredImage) -> tuple[np.ndarray, np.ndarray]:
    """A JPEG's own luma plane (H, W) and quantization steps (64,) recover its coefficients."""
    if image.encoded_file:
        with Image.open(io.BytesIO(image.encoded_file)) as file:
            if tables := getattr(file, "quantization", None):
                file.draft("L", None)
                return np.asarray(file.convert("L")), np.array(tables[min(tables)], "f4").clip(1)
    return image.pixels @ LUMA_WEIGHTS, np.ones(BLOCK_SIZE**2, np.float32)


def _extract_vertical_lines(luma: np.ndarray) -> np.ndarray:
    """Return the strength (H, W) of weak vertical edges with a period of 8 pixels."""
    (height, width), window = luma.shape, 2 * RADIUS + 1
    second_difference = np.array([[-1, 2, -1]], np.float32)
    edges = np.abs(cv2.filter2D(luma, -1, second_difference, borderType=cv2.BORDER_REPLICATE))
    edges[edges > MAX_GRID_EDGE] = 0
    edges = cv2.boxFilter(edges, -1, (1, window), normalize=False, borderType=cv2.BORDER_REFLECT)
    # SciPy's median filter is fast only in one dimension, so flatten the padded rows.
    medians = ndimage.median_filter(_pad_rows(edges).ravel(), window).reshape(height, -1)
    edges = _pad_rows(edges - medians[:, RADIUS:-RADIUS])
    a, b, c, d, e = (edges[:, start : start + width] for start in range(0, window, BLOCK_SIZE))
    # The median of five, faster than `np.median`: it is not the minimum or maximum of four.
    first = np.maximum(np.minimum(a, b), np.minimum(c, d))
    second = np.minimum(np.maximum(a, b), np.maximum(c, d))
    return np.clip(e, np.minimum(first, second), np.maximum(first, second))


def _pad_rows(plane: np.ndarray) -> np.ndarray:
    return cv2.copyMakeBorder(plane, 0, 0, RADIUS, RADIUS, cv2.BORDER_REFLECT)
