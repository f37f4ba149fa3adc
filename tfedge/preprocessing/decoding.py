"""Decodes JPEG, PNG and WebP in the graph, to the same pixels as Pillow."""

import tensorflow as tf

from tfedge.imaging import jpeg
from tfedge.imaging.encoding import PNG_EXIF_CHUNK
from tfedge.preprocessing.orientation import decode_orientation

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
PNG_RGB_COLOR_TYPE = b"\x02"
HEADER_BYTES = 30  # Up to the end of the size in a PNG or WebP file.
WEBP_ANIMATION_FLAG = 2
WEBP_MAX_CHUNKS = 64  # A still image has about five.


def assert_condition(condition: tf.Tensor, message: str | tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Return `value` with a control dependency that fails with `message` unless `condition`."""
    assertion = tf.raw_ops.Assert(condition=condition, data=["tfedge: " + message])
    with tf.control_dependencies([assertion]):
        return tf.identity(value)


def assert_image_size(size: tf.Tensor, max_megapixels: float, value: tf.Tensor) -> tf.Tensor:
    """Return `value`, asserting that the product of `size` is positive and within the limit."""
    pixel_count = tf.reduce_prod(tf.cast(size, tf.float64))
    value = assert_condition(pixel_count > 0, "the request has no pixels", value)
    message = f"the image is over the limit of {max_megapixels:g} megapixels"
    return assert_condition(pixel_count <= max_megapixels * 1e6, message, value)


def decode_image(
    file: tf.Tensor,
    max_megapixels: float,
    allow_cmyk: bool = True,
    assume_graph_decodable: bool = False,
) -> tf.Tensor:
    """Decode a JPEG or PNG file, with transparency composited over white.

    Args:
        file: A scalar string.
        max_megapixels: Compared with the size in the header, before any allocation.
        allow_cmyk: Whether to accept a CMYK JPEG. Unlike Pillow, this ignores its ICC profile.
        assume_graph_decodable: Whether `file` is known to satisfy `is_graph_decodable`, in which
            case an RGB PNG is decoded without an alpha channel.

    Returns:
        uint8 (H, W, 3), as stored.
    """
    file = assert_condition(tf.strings.length(file) > 0, "the image is empty", file)
    is_png = has_bytes_at(file, 0, PNG_SIGNATURE) & (tf.strings.length(file) > 24)
    is_supported = is_png | has_bytes_at(file, 0, jpeg.START_MARKER)
    file = assert_condition(is_supported, "the image is not a JPEG or PNG file", file)

    def decode_png() -> tf.Tensor:
        validated = assert_image_size(read_png_size(file), max_megapixels, file)
        if not assume_graph_decodable:
            return _decode_png_over_white(validated)
        return tf.cond(
            has_bytes_at(file, 25, PNG_RGB_COLOR_TYPE),
            lambda: tf.io.decode_png(validated, channels=3),
            lambda: _decode_png_over_white(validated),
        )

    def decode_jpeg() -> tf.Tensor:
        shape = tf.io.extract_jpeg_shape(file)
        validated = assert_image_size(shape[:2], max_megapixels, file)
        if not allow_cmyk:
            message = "a CMYK JPEG needs `tfedge convert`"
            validated = assert_condition(shape[2] < 4, message, validated)
        # The error of the default inverse DCT exceeds some manipulation traces.
        return tf.io.decode_jpeg(validated, channels=3, dct_method="INTEGER_ACCURATE")

    return tf.ensure_shape(tf.cond(is_png, decode_png, decode_jpeg), (None, None, 3))


def has_bytes_at(file: tf.Tensor, offset: int | tf.Tensor, expected: bytes) -> tf.Tensor:
    """Whether `file`, which must have at least `offset` bytes, continues with `expected`."""
    return tf.equal(tf.strings.substr(file, offset, len(expected)), expected)


def read_png_size(file: tf.Tensor) -> tf.Tensor:
    """Read the width and height from a PNG's header: int32 (2,)."""
    return tf.abs(tf.io.decode_raw(tf.strings.substr(file, 16, 8), tf.int32, little_endian=False))


def is_still_webp(file: tf.Tensor) -> tf.Tensor:
    """Whether `file`, of any length, has the header of a WebP file that is not animated."""
    header = _read_header(file)
    has_animation_flag = _read_integer(header, 20, 1) // WEBP_ANIMATION_FLAG % 2 > 0
    is_animated = has_bytes_at(header, 12, b"VP8X") & has_animation_flag
    return has_bytes_at(header, 0, b"RIFF") & has_bytes_at(header, 8, b"WEBP") & ~is_animated


def read_webp_size(file: tf.Tensor) -> tf.Tensor:
    """Read the width and height from a WebP's header: int32 (2,)."""
    file = _read_header(file)
    lossy = tf.stack([_read_integer(file, offset, 2) for offset in (26, 28)]) % 2**14
    lossless = _read_integer(file, 21, 4) // [1, 2**14] % 2**14 + 1
    extended = tf.stack([_read_integer(file, offset, 3) for offset in (24, 27)]) + 1
    simple = tf.where(has_bytes_at(file, 12, b"VP8L"), lossless, lossy)
    return tf.cast(tf.where(has_bytes_at(file, 12, b"VP8X"), extended, simple), tf.int32)


def decode_webp(file: tf.Tensor) -> tf.Tensor:
    """Decode a still WebP file to uint8 (H, W, 3), with transparency composited over white."""
    pixels = tf.raw_ops.DecodeWebP(contents=file, channels=0)[0]
    has_alpha = tf.shape(pixels)[2] > 3
    pixels = tf.cond(has_alpha, lambda: _composite_over_white(pixels), lambda: pixels)
    return tf.ensure_shape(pixels, (None, None, 3))


def decode_webp_orientation(file: tf.Tensor) -> tf.Tensor:
    """Behave as `decode_orientation` for a WebP file."""
    length = tf.cast(tf.strings.length(file), tf.int64)

    def is_other_chunk(offset: tf.Tensor) -> tf.Tensor:
        return (offset + 8 < length) & ~has_bytes_at(file, tf.cast(offset, tf.int32), b"EXIF")

    def skip_chunk(offset: tf.Tensor) -> list[tf.Tensor]:
        size = _read_integer(file, tf.cast(offset + 4, tf.int32), 4)
        return [tf.minimum(offset + 8 + size + size % 2, length)]

    start = [tf.constant(12, tf.int64)]
    [offset] = tf.while_loop(is_other_chunk, skip_chunk, start, maximum_iterations=WEBP_MAX_CHUNKS)
    exif = tf.strings.substr(file, tf.cast(tf.minimum(offset + 8, length), tf.int32), 2**16)
    # Some encoders keep the prefix of a JPEG's segment. Without it, this is a PNG's chunk.
    prefix_length = tf.where(has_bytes_at(exif, 0, jpeg.EXIF_PREFIX), len(jpeg.EXIF_PREFIX), 0)
    return decode_orientation(PNG_EXIF_CHUNK + tf.strings.substr(exif, prefix_length, -1))


def _read_header(file: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(file, 0, HEADER_BYTES) + bytes(HEADER_BYTES)


def _read_integer(file: tf.Tensor, offset: int | tf.Tensor, byte_count: int) -> tf.Tensor:
    """Read an unsigned little-endian integer as an int64 scalar."""
    padded = tf.strings.substr(file, offset, byte_count) + bytes(8 - byte_count)
    return tf.io.decode_raw(padded, tf.int64)[0]


def _decode_png_over_white(file: tf.Tensor) -> tf.Tensor:
    bit_depth = tf.cast(tf.io.decode_raw(tf.strings.substr(file, 24, 1), tf.uint8)[0], tf.int32)
    rgba = tf.io.decode_png(file, channels=4)
    colors, alpha = rgba[..., :3], rgba[..., 3:]
    # For a file without alpha, TensorFlow fills in 2**bit_depth - 1, which can be under 255.
    default_alpha = tf.cast(tf.minimum(2**bit_depth - 1, 255), tf.uint8)
    is_opaque = tf.equal(tf.reduce_min(alpha), 255) | tf.reduce_all(tf.equal(alpha, default_alpha))
    return tf.cond(is_opaque, lambda: colors, lambda: _composite_over_white(rgba))


def _composite_over_white(rgba: tf.Tensor) -> tf.Tensor:
    inverted = tf.cast(255 - rgba[..., :3], tf.uint16) * tf.cast(rgba[..., 3:], tf.uint16)
    return 255 - tf.cast(tf.truncatediv(inverted + 127, 255), tf.uint8)
