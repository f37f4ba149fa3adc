"""Parses a record with TensorFlow ops only, to the pixels and label that `schema.Record` gives."""

import tensorflow as tf

from tfedge.data.records import schema
from tfedge.data.records.sample import IGNORED, Sample
from tfedge.imaging.masks import binarize_mask
from tfedge.imaging.reading import MAX_PIXELS
from tfedge.preprocessing.decoding import assert_condition, decode_image

STRING = tf.io.FixedLenFeature((), tf.string, "")
FEATURES = {
    schema.IMAGE: STRING,
    schema.IGNORED_MASK: STRING,
    schema.VERSION: tf.io.FixedLenFeature((), tf.int64, 0),
    schema.TAMPERED: tf.io.FixedLenFeature((), tf.int64, 0),
    schema.IMAGE_CLASS: tf.io.FixedLenSequenceFeature((), tf.int64, True),
    schema.SEMANTIC_MASK: tf.io.FixedLenSequenceFeature((), tf.string, True),
    schema.INSTANCE_MASKS: tf.io.FixedLenSequenceFeature((), tf.string, True),
    **dict.fromkeys(schema.CORNERS, tf.io.FixedLenSequenceFeature((), tf.float32, True)),
}
BUCKET_COUNT = 10


def parse_record(record: tf.Tensor, is_scanned: bool) -> Sample:
    """Decode a serialized record.

    Args:
        record: A string scalar.
        is_scanned: Whether `scanning` has validated the record. If not, the graph asserts that
            it can be parsed exactly.
    """
    features = tf.io.parse_single_example(record, FEATURES)
    boxes = tf.stack([features[key] for key in schema.CORNERS], axis=1)
    file = features[schema.IMAGE] if is_scanned else _assert_parsable(features, boxes)
    image = decode_image(
        file, MAX_PIXELS / 1e6, allow_cmyk=is_scanned, assume_graph_decodable=is_scanned
    )
    semantic_masks, instance_masks = features[schema.SEMANTIC_MASK], features[schema.INSTANCE_MASKS]
    size, has_semantic_mask = tf.shape(image)[:2], tf.size(semantic_masks) > 0

    def assert_size(mask: tf.Tensor) -> tf.Tensor:
        is_equal = tf.reduce_all(tf.equal(tf.shape(mask), size))
        return assert_condition(is_equal, "a record's mask and image differ in size", mask)

    def merge_mask_files() -> tf.Tensor:
        return tf.foldl(
            lambda union, file: tf.maximum(union, assert_size(decode_mask(file))),
            tf.cond(has_semantic_mask, lambda: semantic_masks, lambda: instance_masks),
            tf.zeros((size[0], size[1]), tf.uint8),
        )

    has_mask, has_boxes = has_semantic_mask | (tf.size(instance_masks) > 0), tf.size(boxes) > 0
    mask = tf.cond(
        (features[schema.VERSION] > 0) & has_semantic_mask,
        lambda: assert_size(_decode_png(semantic_masks[0])),  # tfedge writes only 0 and 1.
        lambda: tf.cond(has_mask, merge_mask_files, lambda: tf.zeros(size, tf.uint8)),
    )
    mask.set_shape((None, None))
    tampered = has_boxes | (features[schema.TAMPERED] > 0)
    if not is_scanned:  # Scanning would have derived boxes from the mask.
        tampered |= tf.reduce_any(mask == 1)
    ignored_file = features[schema.IGNORED_MASK]
    merged_mask = tf.cond(
        tf.equal(ignored_file, ""),
        lambda: mask,
        lambda: tf.maximum(mask, IGNORED * tf.minimum(_decode_png(ignored_file), 1)),
    )
    boxes = tf.round(tf.clip_by_value(boxes, 0, 1) * get_box_scale(size) * 100) / 100
    return Sample(image, merged_mask, boxes, tampered, has_mask | ~tampered, has_boxes | ~tampered)


def compute_buckets(records: tf.Tensor) -> tf.Tensor:
    """Hash serialized records by source image to [0, `BUCKET_COUNT`), for the hold-out split."""
    features = tf.io.parse_example(records, {schema.SOURCE: STRING, schema.IMAGE: STRING})
    source = features[schema.SOURCE]
    key = tf.where(tf.equal(source, ""), features[schema.IMAGE], source)
    return tf.strings.to_hash_bucket_fast(key, BUCKET_COUNT)


def get_box_scale(size: tf.Tensor) -> tf.Tensor:
    """Convert (height, width) to float32 (width, height, width, height)."""
    return tf.cast(tf.gather(size, [1, 0, 1, 0]), tf.float32)


def decode_mask(file: tf.Tensor) -> tf.Tensor:
    """Decode a grayscale PNG to uint8 (H, W): 1 where tampered, and `IGNORED` where ignored."""
    tampered, ignored = binarize_mask(tf.cast(_decode_png(file), tf.float32), tf.experimental.numpy)
    return tf.cast(tampered, tf.uint8) + IGNORED * tf.cast(ignored, tf.uint8)


def _decode_png(file: tf.Tensor) -> tf.Tensor:
    return tf.squeeze(tf.io.decode_png(file, channels=1), 2)


def _assert_parsable(features: dict[str, tf.Tensor], boxes: tf.Tensor) -> tf.Tensor:
    """Return the encoded image, with control dependencies on the validity of the record."""
    version, file = features[schema.VERSION], features[schema.IMAGE]
    in_range = tf.reduce_all(tf.abs(boxes - 0.5) <= 0.5 + schema.BOX_TOLERANCE)
    file = assert_condition(in_range, "a record's boxes must be normalized to [0, 1]", file)
    file = assert_condition(version <= schema.FORMAT_VERSION, "a record needs a newer tfedge", file)
    is_known = (version > 0) | (tf.size(boxes) > 0) | (tf.size(features[schema.IMAGE_CLASS]) < 1)
    return assert_condition(is_known, "the classes of a classification record are unknown", file)
