"""EXIF orientation in the graph. It shares its tables with `tfedge.imaging.orientation`."""

import tensorflow as tf
from PIL.ExifTags import Base

from tfedge.imaging import jpeg
from tfedge.imaging.encoding import PNG_EXIF_CHUNK
from tfedge.imaging.orientation import ORIENTATION_TRANSFORMS, invert_orientation

MAX_EXIF_BYTES = 2**16
MAX_IFD_ENTRIES = 128
TIFF_MAGIC, TIFF_LONG_TYPE = 42, 4


def decode_orientation(file: tf.Tensor) -> tf.Tensor:
    """Read the orientation from the first EXIF block of a JPEG or PNG file.

    Args:
        file: A scalar string.

    Returns:
        An int32 scalar from 1 to 8, which is 1 if the tag is absent or damaged.
    """
    is_jpeg = tf.equal(tf.strings.substr(file, 0, 1), b"\xff")
    marker = tf.where(is_jpeg, jpeg.EXIF_PREFIX, PNG_EXIF_CHUNK)
    # Appending the marker gives two parts even for a file without it.
    exif = tf.raw_ops.StringSplitV2(input=[file + marker], sep=marker, maxsplit=1).values[1]
    tiff = tf.io.decode_raw(tf.strings.substr(exif, 0, MAX_EXIF_BYTES), tf.uint8)
    tiff = tf.pad(tf.cast(tiff, tf.int32), [[0, 2]])
    is_little_endian = tf.equal(tiff[0], ord("I"))

    def read_uint16(offset: tf.Tensor) -> tf.Tensor:
        first, second = (tf.gather(tiff, tf.minimum(offset + n, tf.size(tiff) - 1)) for n in (0, 1))
        return tf.where(is_little_endian, first + 256 * second, 256 * first + second)

    ifd_offset = read_uint16(tf.where(is_little_endian, 4, 6))
    entries = ifd_offset + 2 + 12 * tf.range(tf.minimum(read_uint16(ifd_offset), MAX_IFD_ENTRIES))
    # A big-endian 32-bit value has its low half in its last two bytes.
    is_shifted = tf.equal(read_uint16(entries + 2), TIFF_LONG_TYPE) & ~is_little_endian
    values = read_uint16(entries + tf.where(is_shifted, 10, 8))
    is_tiff = tf.equal(read_uint16(tf.constant(2)), TIFF_MAGIC)
    is_valid = tf.equal(read_uint16(entries), Base.Orientation.value) & (values <= 8) & is_tiff
    return tf.maximum(tf.reduce_max(tf.where(is_valid, values, 1)), 1)


def invert_orientation_tensor(orientation: tf.Tensor) -> tf.Tensor:
    """Return the scalar orientation that maps the upright image back to the stored one."""
    return tf.gather(list(map(invert_orientation, ORIENTATION_TRANSFORMS)), orientation - 1)


def orient_map_tensor(maps: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Apply a scalar `orientation` to `maps` (B, H, W, ...)."""
    transform = tf.gather(list(ORIENTATION_TRANSFORMS.values()), orientation - 1)
    trailing_axes = range(3, maps.shape.rank)

    def transform_maps() -> tf.Tensor:
        axes = tf.where(transform[0], [0, 2, 1, *trailing_axes], [0, 1, 2, *trailing_axes])
        flipped_axes = tf.gather([2, 1], tf.where(transform[1:])[:, 0])
        return tf.reverse(tf.transpose(maps, axes), flipped_axes)

    oriented = tf.cond(orientation > 1, transform_maps, lambda: maps)
    return tf.ensure_shape(oriented, (maps.shape[0], None, None, *maps.shape[3:]))


def orient_box_tensor(boxes: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Apply a scalar `orientation` to normalized `boxes` (..., 4)."""
    transform = tf.gather(list(ORIENTATION_TRANSFORMS.values()), orientation - 1)
    boxes = tf.where(transform[0], tf.gather(boxes, [1, 0, 3, 2], axis=-1), boxes)
    return tf.where(tf.tile(transform[1:], [2]), 1 - tf.gather(boxes, [2, 3, 0, 1], axis=-1), boxes)
