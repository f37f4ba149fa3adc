"""Resizes images to a model's input size, identically in detection, serving and training."""

from functools import partial

import tensorflow as tf

from tfedge.imaging.sizing import MAX_ASPECT_RATIO, MAX_STRIDE, MIN_SIDE_LENGTH, Sizing
from tfedge.structures import Example


def compute_input_size(height: tf.Tensor, width: tf.Tensor, sizing: Sizing) -> tf.Tensor:
    """Compute the int32 (height, width) to resize to, which is unchanged if it fits `sizing`."""
    size, (max_pixels, short_side) = tf.cast(tf.stack([height, width]), tf.float64), sizing
    if short_side:
        scale = short_side / tf.maximum(tf.reduce_min(size), tf.reduce_max(size) / MAX_ASPECT_RATIO)
        return tf.cast(tf.maximum(tf.round(size * scale), 1), tf.int32)
    # A thin strip costs as much as its padded area.
    strip_scale = max_pixels / MIN_SIDE_LENGTH / tf.reduce_max(size)
    scale = tf.minimum(tf.sqrt(max_pixels / tf.reduce_prod(size)), strip_scale)
    # The image is resampled anyway, so rounding to the stride avoids computing on padding.
    rounded = tf.maximum(tf.round(size * scale / MAX_STRIDE), 1) * MAX_STRIDE
    return tf.cast(tf.where(scale < 1, tf.minimum(rounded, size), size), tf.int32)


def resize_to_input_size(images: tf.Tensor, sizing: Sizing) -> tf.Tensor:
    """Resize uint8 `images` (B, H, W, C) to `compute_input_size`."""
    size = compute_input_size(tf.shape(images)[1], tf.shape(images)[2], sizing)
    return resize_images(images, size, allow_upscaling=bool(sizing.short_side))


def resize_images(images: tf.Tensor, size: tf.Tensor, allow_upscaling: bool = False) -> tf.Tensor:
    """Downscale by area averaging, or upscale bilinearly.

    Args:
        images: uint8 (B, H, W, C).
        size: int32 (h, w).
        allow_upscaling: Whether to include the bilinear branch, for a `size` that can be larger.

    Returns:
        uint8 (B, h, w, C).
    """
    shape = tf.shape(images)

    def resample_images() -> tf.Tensor:
        downscale = partial(tf.raw_ops.ResizeArea, images=images, size=size)
        upscale = partial(tf.image.resize, images, size)
        output = tf.cond(size[0] > shape[1], upscale, downscale) if allow_upscaling else downscale()
        return tf.cast(tf.round(output), tf.uint8)

    return tf.cond(tf.reduce_all(tf.equal(size, shape[1:3])), lambda: images, resample_images)


def resize_example(example: Example, sizing: Sizing) -> Example:
    """Resize `example` to exactly the pixels that the model receives in detection."""
    height, width = example.pixels.shape[:2]
    padded_area = max(height, MIN_SIDE_LENGTH) * max(width, MIN_SIDE_LENGTH)
    if padded_area <= sizing.max_pixels and not sizing.short_side:
        return example  # It already fits, and eager TensorFlow calls cost more than decoding it.
    with tf.device("CPU"):
        resized = resize_to_input_size(tf.constant(example.pixels[None]), sizing)
    return example.with_resized_pixels(resized[0].numpy())
