"""Detects uniform letterbox bars and frames around an image, in the graph."""

import tensorflow as tf

from tfedge.imaging.sizing import MIN_SIDE_LENGTH

SAMPLE_COUNT = 512  # Pixels sampled along each line; up to twice as many after rounding the stride.
# Limits on the intensity difference from the border color.
MAX_OUTER_DIFFERENCE = 3  # For any pixel of the outermost line.
MAX_RINGING_DIFFERENCE = 40  # For any pixel of the other lines, which can have JPEG ringing.
MAX_MEAN_DIFFERENCE = 5  # For the mean of each line.
# A border ends at a straight edge, unlike a night sky or a white backdrop: within `EDGE_DEPTH`
# lines, at least `MIN_EDGE_FRACTION` of the samples differ by more than `MIN_EDGE_DIFFERENCE`.
EDGE_DEPTH, MIN_EDGE_FRACTION, MIN_EDGE_DIFFERENCE = 3, 0.4, 10


def find_content_box(pixels: tf.Tensor) -> tf.Tensor:
    """Find the part of an image inside any uniform borders.

    Args:
        pixels: uint8 (H, W, 3).

    Returns:
        int32 (x0, y0, x1, y1). An axis is not cropped if under `MIN_SIDE_LENGTH` would remain.
    """
    (top, bottom), (left, right) = _find_content_range(pixels, 0), _find_content_range(pixels, 1)
    return tf.stack([left, top, right, bottom])


def _find_content_range(pixels: tf.Tensor, axis: int) -> tuple[tf.Tensor, tf.Tensor]:
    line_count, length = tf.shape(pixels)[axis], tf.shape(pixels)[1 - axis]
    indices = tf.range(0, length, tf.maximum(length // SAMPLE_COUNT, 1))
    lines = tf.gather(pixels, indices, axis=1 - axis)
    start, end = _measure_border(lines, axis, 1), line_count - _measure_border(lines, axis, -1)
    is_large_enough = end - start >= MIN_SIDE_LENGTH
    return tf.where(is_large_enough, start, 0), tf.where(is_large_enough, end, line_count)


def _measure_border(lines: tf.Tensor, axis: int, step: int) -> tf.Tensor:
    """Count the border lines at the start of `axis`, or at its end if `step` is -1."""
    outermost = tf.cast(lines[:, min(step, 0)] if axis else lines[min(step, 0)], tf.float32)
    color = tf.reduce_mean(outermost, axis=0)

    def count_lines() -> tf.Tensor:
        differences = tf.reduce_max(tf.abs(tf.cast(lines, tf.float32) - color), axis=2)
        differences = (tf.transpose(differences) if axis else differences)[::step]
        is_uniform = tf.reduce_max(differences, axis=1) <= MAX_RINGING_DIFFERENCE
        is_uniform &= tf.reduce_mean(differences, axis=1) <= MAX_MEAN_DIFFERENCE
        depth = tf.argmin(tf.cast(is_uniform, tf.int32), output_type=tf.int32)
        is_edge = tf.reduce_max(differences[depth : depth + EDGE_DEPTH], 0) > MIN_EDGE_DIFFERENCE
        return tf.where(tf.reduce_mean(tf.cast(is_edge, tf.float32)) >= MIN_EDGE_FRACTION, depth, 0)

    has_border = tf.reduce_max(tf.abs(outermost - color)) <= MAX_OUTER_DIFFERENCE
    return tf.cond(has_border, count_lines, lambda: 0)
