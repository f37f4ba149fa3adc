"""Resizes, crops and augments one sample, with TensorFlow ops only.

Randomness comes from `uniforms`, a vector in [0, 1), so that a sample is a function of its seed.
"""

from collections.abc import Callable

import tensorflow as tf

from tfedge.data.records.parsing import get_box_scale
from tfedge.data.records.sample import IGNORED, Sample
from tfedge.preprocessing.resizing import resize_images

TARGETED_CROP_PROBABILITY = 0.85  # For a tampered image with a mask; other crops are uniform.
MIN_BOX_SIDE_LENGTH = 2
BLUR_RADIUS = 4


def apply_if[T](condition: tf.Tensor, transform: Callable[[], T], default: T) -> T:
    """Return `transform()` if `condition` holds at run time, and otherwise `default`."""
    return tf.cond(condition, transform, lambda: default)


def get_size(sample: Sample) -> tf.Tensor:
    """Return (height, width) as int32."""
    return tf.shape(sample.image)[:2]


def resize_sample(sample: Sample, size: tf.Tensor, allow_upscaling: bool = False) -> Sample:
    """Resize `sample` to `size`, (height, width), with the interpolation that inference uses."""

    def resize_class(value: int) -> tf.Tensor:
        plane = tf.cast(sample.mask == value, tf.uint8)[None, ..., None]
        return value * (resize_images(plane * 255, size, allow_upscaling)[0, ..., 0] // 128)

    def resize_fields() -> Sample:
        tampered, has_ignored = resize_class(1), tf.reduce_max(sample.mask) == IGNORED
        mask = apply_if(has_ignored, lambda: tf.maximum(tampered, resize_class(IGNORED)), tampered)
        boxes = sample.boxes * get_box_scale(size) / get_box_scale(get_size(sample))
        image = resize_images(sample.image[None], size, allow_upscaling)[0]
        return sample._replace(image=image, mask=mask, boxes=boxes)

    return apply_if(tf.reduce_any(size != get_size(sample)), resize_fields, sample)


def downscale_label_only(sample: Sample, side: tf.Tensor, is_selected: tf.Tensor) -> Sample:
    """Downscale a tampered image with no mask or boxes to fit `side`; a crop could miss the region.

    An authentic image is downscaled too if `is_selected`. Selecting the same fraction of them
    prevents the model from learning that downscaling indicates tampering.
    """
    size = tf.cast(get_size(sample), tf.float32)
    is_selected = tf.where(sample.tampered, ~sample.has_mask & ~sample.has_boxes, is_selected)
    scale = tf.where(is_selected, tf.minimum(tf.cast(side, tf.float32) / tf.reduce_max(size), 1), 1)
    return resize_sample(sample, tf.cast(tf.maximum(tf.round(size * scale), 1), tf.int32))


def crop_sample(sample: Sample, side: tf.Tensor, uniforms: tf.Tensor, alignment: int) -> Sample:
    """Crop to at most `side` x `side`, usually at a tampered region.

    The crop's origin is a multiple of `alignment`. It uses the first 5 `uniforms`.
    """

    def crop_fields() -> Sample:
        origin = _sample_origin(sample, tf.cast(side, tf.float32), uniforms)
        origin = origin if alignment == 1 else origin // alignment * alignment
        start, size = tf.cast(origin[::-1], tf.int32), tf.minimum(get_size(sample), side)
        mask = tf.slice(sample.mask, start, size)
        # Slicing a 2D view copies entire rows, rather than one pixel at a time.
        rows = tf.reshape(sample.image, get_size(sample) * [1, 3])
        image = tf.reshape(tf.slice(rows, start * [1, 3], size * [1, 3]), (size[0], size[1], 3))
        boxes = tf.clip_by_value(sample.boxes - tf.tile(origin, [2]), 0, get_box_scale(size))
        has_region = sample.has_mask & sample.tampered
        boxes = apply_if(has_region, lambda: _tighten_boxes(boxes, mask == 1), boxes)
        boxes = boxes[tf.reduce_min(boxes[:, 2:] - boxes[:, :2], axis=1) >= MIN_BOX_SIDE_LENGTH]
        tampered = apply_if(has_region, lambda: tf.reduce_any(mask == 1), sample.tampered)
        return sample._replace(image=image, mask=mask, boxes=boxes, tampered=tampered)

    return apply_if(tf.reduce_max(get_size(sample)) > side, crop_fields, sample)


def _sample_origin(sample: Sample, side: tf.Tensor, uniforms: tf.Tensor) -> tf.Tensor:
    """Return the (x, y) of a crop's top left corner."""
    max_origin = tf.maximum(get_box_scale(get_size(sample))[:2] - side, 0)
    count = tf.shape(sample.boxes)[0]

    def sample_near_box() -> tf.Tensor:
        box = sample.boxes[tf.cast(uniforms[3] * tf.cast(count, tf.float32), tf.int32) % count]
        start, end = box[:2], box[2:]
        # Include the entire box if it fits, and otherwise one side, for the boundary artifacts.
        containing = end - side + uniforms[:2] * (side - (end - start))
        straddling = tf.where(uniforms[4] < 0.5, start, end) - side / 2
        return tf.where(end - start <= side, containing, straddling)

    is_targeted = (count > 0) & (~sample.has_mask | (uniforms[2] < TARGETED_CROP_PROBABILITY))
    origin = apply_if(is_targeted, sample_near_box, uniforms[:2] * (max_origin + 1))
    return tf.floor(tf.clip_by_value(origin, 0, max_origin))


def _tighten_boxes(boxes: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Fit boxes (G, 4) to the part of `mask` inside them; an empty one gets a negative size."""
    mask = tf.cast(mask, tf.float32)
    y, x = (tf.range(tf.shape(mask)[axis], dtype=tf.float32) for axis in (0, 1))
    x0, y0, x1, y1 = tf.split(boxes, 4, axis=1)
    rows = tf.cast((y + 1 > y0) & (y < y1), tf.float32)  # (G, H)
    columns = tf.cast((x + 1 > x0) & (x < x1), tf.float32)  # (G, W)
    axes = (x, columns * (rows @ mask) > 0), (y, rows * tf.matmul(columns, mask, False, True) > 0)
    starts = [tf.reduce_min(tf.where(occupied, index, 1e6), axis=1) for index, occupied in axes]
    ends = [tf.reduce_max(tf.where(occupied, index + 1, 0), axis=1) for index, occupied in axes]
    return tf.stack(starts + ends, axis=1)


def flip_sample(sample: Sample) -> Sample:
    """Flip `sample` horizontally."""
    width = get_box_scale(get_size(sample)) * [1, 0, 1, 0]
    boxes = width + tf.gather(sample.boxes, [2, 1, 0, 3], axis=1) * [-1, 1, -1, 1]
    image, mask = tf.reverse(sample.image, [1]), tf.reverse(sample.mask, [1])
    return sample._replace(image=image, mask=mask, boxes=boxes)


def pad_sample(sample: Sample, side: tf.Tensor) -> Sample:
    """Pad `sample` to `side` x `side` by edge replication, as the detector does."""

    def pad_fields() -> Sample:
        padding = side - get_size(sample)
        mask = tf.pad(sample.mask, [[0, padding[0]], [0, padding[1]]])
        return sample._replace(image=_replicate_edges(sample.image, 0, padding), mask=mask)

    return apply_if(tf.reduce_min(get_size(sample)) < side, pad_fields, sample)


def degrade_image(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Randomly blur, add noise to and compress uint8 (H, W, 3), as the paper's Figure 6 does."""
    uniforms = tf.random.stateless_uniform((7,), [seed, 1])

    def apply_blur() -> tf.Tensor:
        offsets = tf.range(-BLUR_RADIUS, BLUR_RADIUS + 1, dtype=tf.float32)
        sigma = 0.5 + 0.75 * uniforms[1]
        kernel = tf.nn.softmax(-0.5 * (offsets / sigma) ** 2)[:, None] * tf.ones(3)
        values = tf.cast(_replicate_edges(image, BLUR_RADIUS, [BLUR_RADIUS] * 2), tf.float32)[None]
        for shape in ((-1, 1, 3, 1), (1, -1, 3, 1)):
            values = tf.nn.depthwise_conv2d(values, tf.reshape(kernel, shape), [1] * 4, "VALID")
        return tf.saturate_cast(values[0] + 0.5, tf.uint8)

    def add_noise() -> tf.Tensor:
        noise = tf.random.stateless_normal(tf.shape(image), [seed, 2]) * (1 + 3 * uniforms[3])
        noise = tf.where(uniforms[4] < 0.5, noise, noise[..., :1])  # Half of it is monochrome.
        return tf.saturate_cast(tf.cast(image, tf.float32) + noise + 0.5, tf.uint8)

    def compress_jpeg() -> tf.Tensor:
        quality = tf.cast(55 + 41 * uniforms[6], tf.int32)
        return tf.image.adjust_jpeg_quality(image, quality, dct_method="INTEGER_ACCURATE")

    image = apply_if(uniforms[0] < 0.2, apply_blur, image)
    image = apply_if(uniforms[2] < 0.2, add_noise, image)
    return apply_if(uniforms[5] < 0.4, compress_jpeg, image)


def _replicate_edges(image: tf.Tensor, before: int, after: tf.Tensor) -> tf.Tensor:
    for axis in (1, 0):
        size = tf.shape(image)[axis]
        indices = tf.clip_by_value(tf.range(-before, size + after[axis]), 0, size - 1)
        image = tf.gather(image, indices, axis=axis)
    return image
