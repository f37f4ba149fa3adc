"""Decodes an image in the graph, and reports a fault as a status instead of failing the batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from tfedge.imaging import jpeg
from tfedge.preprocessing import decoding
from tfedge.preprocessing.orientation import decode_orientation
from tfedge.serving.protocol import ImageStatus


class DecodedImage(NamedTuple):
    pixels: tf.Tensor  # uint8 (H, W, 3) as stored, or one black pixel unless `status` is OK
    orientation: tf.Tensor  # () the EXIF orientation
    status: tf.Tensor  # () an `ImageStatus`

    @classmethod
    def create(cls, pixels: tf.Tensor, orientation: tf.Tensor) -> DecodedImage:
        return cls(pixels, orientation, tf.constant(ImageStatus.OK.value))

    @classmethod
    def create_invalid(cls, status: ImageStatus) -> DecodedImage:
        return cls(tf.zeros((1, 1, 3), tf.uint8), tf.constant(1), tf.constant(status.value))


def list_status_messages(max_megapixels: float) -> list[str]:
    """List the `status_message` of each `ImageStatus`, by its value."""
    messages = {
        ImageStatus.OK: "",
        ImageStatus.EMPTY: "the image is empty",
        ImageStatus.UNSUPPORTED_FORMAT: "the image is not a JPEG, PNG or still WebP file",
        ImageStatus.TOO_LARGE: f"the image is over the limit of {max_megapixels:g} megapixels",
        ImageStatus.DAMAGED: "the image is damaged or truncated",
        ImageStatus.UNREADABLE: "the file is missing or unreadable",
    }
    return [messages[status] for status in ImageStatus]


def try_decode_image(file: tf.Tensor, max_megapixels: float) -> DecodedImage:
    """Decode the scalar string `file`. No content makes this fail."""
    decode_file = partial(_decode_file, max_megapixels=max_megapixels)
    return _call_with_fallback(decode_file, file, DecodedImage.create_invalid(ImageStatus.DAMAGED))


def try_read_image(path: tf.Tensor, max_megapixels: float) -> DecodedImage:
    """Behave as `try_decode_image` for the file at the scalar string `path`."""
    file, is_read = _call_with_fallback(
        lambda path: (tf.io.read_file(path), True), path, ("", False)
    )
    image = try_decode_image(file, max_megapixels)
    return image._replace(status=tf.where(is_read, image.status, ImageStatus.UNREADABLE.value))


def _call_with_fallback(function: Callable, argument: tf.Tensor, fallback: Any) -> Any:
    """Return `function(argument)`, or `fallback` if an op in it fails.

    `Dataset.ignore_errors` is the only way in which a graph can catch an error.
    """
    function = tf.autograph.experimental.do_not_convert(function)
    results = tf.data.Dataset.from_tensors(argument).map(function).ignore_errors()
    return results.concatenate(tf.data.Dataset.from_tensors(fallback)).take(1).get_single_element()


def _decode_file(file: tf.Tensor, max_megapixels: float) -> DecodedImage:
    is_jpeg = decoding.has_bytes_at(file, 0, jpeg.START_MARKER)
    is_png = decoding.has_bytes_at(file, 0, decoding.PNG_SIGNATURE)
    is_webp = decoding.is_still_webp(file)
    size = tf.case(
        [
            (is_jpeg, lambda: tf.io.extract_jpeg_shape(file)[:2]),
            (is_png, lambda: decoding.read_png_size(file)),
            (is_webp, lambda: decoding.read_webp_size(file)),
        ],
        lambda: tf.zeros(2, tf.int32),
    )
    is_too_large = tf.reduce_prod(tf.cast(size, tf.float64)) > max_megapixels * 1e6

    def decode_webp() -> DecodedImage:
        pixels = decoding.decode_webp(file)
        return DecodedImage.create(pixels, decoding.decode_webp_orientation(file))

    def decode_jpeg_or_png() -> DecodedImage:
        pixels = decoding.decode_image(file, max_megapixels)
        return DecodedImage.create(pixels, decode_orientation(file))

    return tf.case(
        [
            (tf.equal(file, ""), partial(DecodedImage.create_invalid, ImageStatus.EMPTY)),
            (is_too_large, partial(DecodedImage.create_invalid, ImageStatus.TOO_LARGE)),
            (is_webp, decode_webp),
            (is_jpeg | is_png, decode_jpeg_or_png),
        ],
        partial(DecodedImage.create_invalid, ImageStatus.UNSUPPORTED_FORMAT),
    )
