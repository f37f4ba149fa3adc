"""The losses that several models share. Each is per image, (B,), so that labels can be partial."""

from keras import ops

from tfedge.ops.matching import SampledMatches
from tfedge.ops.tensor import Tensor, Tensors, space_to_depth
from tfedge.structures import Content

MASK_WEIGHT = 2.0
IMAGE_WEIGHT = 0.5


def compute_cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """Compute the binary cross-entropy of each element."""
    return ops.binary_crossentropy(targets, logits, from_logits=True)


def compute_smooth_l1(errors: Tensor, beta: float) -> Tensor:
    """Reduce `errors` (..., 4) to (...): quadratic below `beta`, and linear above it."""
    errors = ops.abs(errors)
    return ops.sum(ops.where(errors < beta, errors**2 / (2 * beta), errors - beta / 2), axis=-1)


def average_samples(values: Tensor, sample: SampledMatches) -> Tensor:
    """Average `values` (B, S) over the valid samples."""
    return ops.sum(values * sample.valid, axis=1) / ops.maximum(ops.sum(sample.valid, axis=1), 1.0)


def find_boundaries(masks: Tensor, window: int, stride: int) -> Tensor:
    """Convert `masks` (B, H, W, 1) to (B, H / stride, W / stride): 1 where a window is mixed."""
    coverage = ops.average_pool(masks, window, stride, padding="same")[..., 0]
    return ops.cast((coverage > 0.01) & (coverage < 0.99), "float32")


def find_valid_cells(ignored: Tensor, window: int, stride: int) -> Tensor:
    """Convert `ignored` (B, H, W, 1) to (B, H / stride, W / stride): 1 where a window has none."""
    return 1 - ops.max_pool(ignored, window, stride, padding="same")[..., 0]


def compute_mask_loss(logits: Tensor, masks: Tensor, ignored: Tensor, stride: int) -> Tensor:
    """Compute cross-entropy plus Dice loss.

    Args:
        logits: (B, h, w).
        masks: (B, h * stride, w * stride, 1), 0 or 1.
        ignored: The same shape; 1 where a pixel has no label.
        stride: Pixels per cell of `logits`.
    """
    valid = 1 - ops.max(space_to_depth(ignored, stride), axis=-1)
    coverage = ops.mean(space_to_depth(masks, stride), axis=-1) * valid
    predicted = ops.sigmoid(logits) * valid
    area = ops.sum(coverage, axis=(1, 2))
    overlap = 2 * ops.sum(predicted * coverage, axis=(1, 2)) + 1
    dice = ops.where(area > 0, 1 - overlap / (ops.sum(predicted, axis=(1, 2)) + area + 1), 0.0)
    return MASK_WEIGHT * ops.mean(valid * compute_cross_entropy(coverage, logits), (1, 2)) + dice


def combine_dense_losses(image_logit: Tensor, mask_loss: Tensor, targets: Tensors) -> Tensors:
    """Return the "image" and "mask" parts of the loss. Images without a mask get no mask loss."""
    image_loss = IMAGE_WEIGHT * compute_cross_entropy(targets["tampered"], image_logit)
    return {"image": image_loss, "mask": targets["has_mask"] * mask_loss}


def compute_generator_loss(logits: Tensor, flags: Tensor, stride: int) -> Tensor:
    """Compute the cross-entropy of `logits` (B, h, w, C): decoded, then optionally synthesized.

    `flags` are `Content` (B, h * stride, w * stride, 1). A reconstruction of an authentic image
    is neither a positive nor a negative for the second channel.
    """
    flags = flags[:, stride // 2 :: stride, stride // 2 :: stride, 0]
    decoded, synthesized = has_flag(flags, Content.DECODED), has_flag(flags, Content.SYNTHESIZED)
    total = compute_cross_entropy(decoded, logits[..., 0])
    if logits.shape[-1] > 1:
        total += (1 - decoded + synthesized) * compute_cross_entropy(synthesized, logits[..., 1])
    return ops.mean(total, axis=(1, 2))


def has_flag(flags: Tensor, flag: int) -> Tensor:
    """Test the bit `flag` of float32 `flags`: 0.0 or 1.0."""
    return ops.mod(ops.floor(flags / flag), 2.0)
