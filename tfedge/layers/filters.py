"""Fixed filters: the paper's edge filters (section 3.1), RGB-N's SRM, and noise residuals."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from tfedge.layers.core import Layer
from tfedge.ops.tensor import Tensor, depth_to_space, space_to_depth

LOG_SIGMA = 0.8  # The paper gives none; at 0.8 the kernel's ring still fits in 5x5.
RESPONSE_SCALE = 1 / 16  # Scales responses to 0-255 pixels to the variance that ResNets expect.
TO_YCC = np.array([(0.299, -0.169, 0.5), (0.587, -0.331, -0.419), (0.114, 0.5, -0.081)], "float32")
RESIDUAL_CHANNELS = 24  # Six filters, at the four pixels of a 2x2 block.
RESIDUAL_EDGE_GAINS = (0.5, 0.2, 0.2)  # Edges are much stronger than noise.


def edge_kernels() -> np.ndarray:
    """Create LoG, Prewitt x and Prewitt y, (5, 5, 3). Each sums to 0, its positive weights to 1."""
    y, x = np.mgrid[-2:3, -2:3]
    squared_radius = (x**2 + y**2) / LOG_SIGMA**2
    log = (squared_radius - 2) * np.exp(-squared_radius / 2)
    inner = (abs(x) <= 1) & (abs(y) <= 1)
    # Equation 4 defines Px as the next row minus the previous one.
    kernels = np.stack([log - log.mean(), y * inner, x * inner], axis=-1)
    return kernels / kernels.clip(min=0).sum(axis=(0, 1))


def create_srm_kernels() -> np.ndarray:
    """Create RGB-N's three kernels of the steganalysis rich model, (5, 5, 3)."""
    corner = np.pad([[-1, 2, -2], [2, -6, 8], [-2, 8, -12]], (0, 2), "reflect")
    second_order = np.array([0, 1, -2, 1, 0])
    square, row = -np.outer(second_order, second_order), np.outer([0, 0, 1, 0, 0], second_order)
    return np.stack([corner / 12, square / 4, row / 2], axis=-1)


def create_gaussian_kernel(sigma: float, radius: int) -> np.ndarray:
    """Create a square kernel of side 2 * `radius` + 1 that sums to 1."""
    profile = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.outer(profile, profile) / profile.sum() ** 2


def shift_kernels(kernels: np.ndarray, block: int) -> np.ndarray:
    """Pad `kernels` (..., k, k) to each offset in a block: (block**2, ..., k + block - 1, ...)."""
    leading = [(0, 0)] * (kernels.ndim - 2)
    paddings = [((y, block - 1 - y), (x, block - 1 - x)) for y, x in np.ndindex(block, block)]
    return np.stack([np.pad(kernels, [*leading, *padding]) for padding in paddings])


def apply_blockwise_conv(
    pixels: Tensor, kernel: np.ndarray, block: int, by_filter: bool = False
) -> Tensor:
    """Convolve without padding, with the responses of a block of pixels in each output cell.

    With more channels at fewer positions, this is several times faster on a CPU than `ops.conv`.

    Args:
        pixels: (B, H, W, C).
        kernel: (k, k, C, K).
        block: The block's side length, which must divide H, W and k - 1.
        by_filter: Whether a cell's channels are grouped by filter instead of by pixel.

    Returns:
        (B, h, w, block * block * K).
    """
    span, channels = (len(kernel) - 1) // block + 1, kernel.shape[2]
    phases = shift_kernels(kernel.transpose(2, 3, 0, 1), block).transpose(3, 4, 1, 0, 2)
    phases = phases.swapaxes(3, 4) if by_filter else phases
    blocks = phases.reshape(span, block, span, block, channels, -1).swapaxes(1, 2)
    blocks = blocks.reshape(span, span, block**2 * channels, -1)
    return ops.conv(space_to_depth(pixels, block), ops.convert_to_tensor(blocks, "float32"))


def compute_residuals(pixels: Tensor) -> Tensor:
    """Apply the edge filters to the luma, and a high-pass filter to each YCC channel.

    Args:
        pixels: (B, H, W, 3) float32 from 0 to 255.

    Returns:
        (B, H / 2, W / 2, RESIDUAL_CHANNELS), with large responses compressed.
    """
    high_pass = np.pad(np.full((3, 3), -1 / 9), 1)
    high_pass[2, 2] += 1
    edges = (edge_kernels() * RESIDUAL_EDGE_GAINS)[:, :, None] * TO_YCC[:, :1]
    kernel = np.concatenate([edges, high_pass[..., None, None] * TO_YCC * (1, 2, 2)], axis=-1)
    responses = apply_blockwise_conv(pixels, kernel, 2)
    compressed = responses * ops.rsqrt(ops.abs(responses) + 0.3)
    return ops.pad(compressed, ((0, 0), (1, 1), (1, 1), (0, 0)))


class FixedFilter(Layer):
    """A 5x5x3 convolution from 0-255 pixels (B, H, W, 3), with even sides, to (B, H, W, 3).

    `names` is ("srm",) or a subset of "log", "px" and "py"; an omitted edge kernel gives zeros.
    The kernel is a constant instead of a weight, so that it cannot be trained.
    """

    def __init__(self, names: Sequence[str] = ("log", "px", "py")) -> None:
        # Responses are small differences of large values, which half precision loses.
        super().__init__("filter", dtype="float32")
        is_selected = [name in names for name in ("log", "px", "py")]
        per_color = create_srm_kernels() if "srm" in names else edge_kernels() * is_selected / 3
        self.kernel = np.repeat(per_color[:, :, None] * RESPONSE_SCALE, 3, 2).astype("float32")

    def call(self, pixels: Tensor) -> Tensor:
        padded = ops.pad(pixels, ((0, 0), (2, 2), (2, 2), (0, 0)), mode="reflect")
        return depth_to_space(apply_blockwise_conv(padded, self.kernel, 2), 2)
