"""Reads a record file once before training, to collect metadata and to detect errors early."""

import atexit
import logging
import re
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfedge.data.layouts.masks import read_mask
from tfedge.data.records import schema
from tfedge.data.records.parsing import compute_buckets, decode_mask
from tfedge.data.records.sample import IGNORED
from tfedge.data.records.schema import Record, serialize_example
from tfedge.errors import DataError, ImageError
from tfedge.imaging.encoding import is_graph_decodable, transcode_for_graph
from tfedge.imaging.jpeg import ensure_end_marker
from tfedge.imaging.reading import get_orientation_tag, open_image
from tfedge.utils.paths import AnyPath, read_header
from tfedge.utils.text import escape_unprintable


class RecordMetadata(NamedTuple):
    """What the input pipeline and the hold-out split must know about a record in advance."""

    digest: bytes  # Of the encoded image.
    bucket: int  # From `compute_buckets`.
    tampered: bool
    box_count: int
    has_ignored: bool


def scan_file(file: AnyPath) -> tuple[list[RecordMetadata], AnyPath]:
    """Validate a record file, and convert it if `parse_record` cannot read it exactly.

    Returns:
        The metadata of its records, and `file` or its converted copy.

    Raises:
        DataError: The file is corrupt. The message names it.
    """
    try:
        records = tf.data.TFRecordDataset(str(file), detect_compression(file))
        metadata, is_parsable = scan_records(records)
        if is_parsable:
            return metadata, file
        converted_file = _write_converted_copy(records, file)
        converted, _ = scan_records(tf.data.TFRecordDataset(str(converted_file)))
    except (tf.errors.OpError, DataError) as error:
        cause = re.sub(r"(?s)\{\{.*?\}\}|(\[Op:|===).*", "", getattr(error, "message", str(error)))
        raise DataError(f"cannot read {file}: {cause.strip()}") from error
    # Conversion can add or remove boxes, but duplicates are identified by the original images.
    pairs = zip(converted, metadata, strict=True)
    return [new._replace(digest=old.digest) for new, old in pairs], converted_file


def scan_records(records: tf.data.Dataset) -> tuple[list[RecordMetadata], bool]:
    """Return the metadata of `records`, and whether `parse_record` reads all of them exactly."""
    metadata, is_parsable = [], True
    for batch in records.batch(32):
        parsed = list(map(Record, batch.numpy()))
        is_parsable = is_parsable and all(map(_is_graph_parsable, parsed))
        for record, bucket in zip(parsed, compute_buckets(batch).numpy().tolist(), strict=True):
            digest, box_count = record.compute_digest(), len(record.is_tampered_box)
            tampered = bool(box_count or record.get_integer(schema.TAMPERED))
            has_ignored = _has_ignored_pixels(record)
            metadata.append(RecordMetadata(digest, bucket, tampered, box_count, has_ignored))
    return metadata, is_parsable


def detect_compression(file: AnyPath) -> str:
    """Return "GZIP" or "" by the file's content, since TensorFlow's writers add no suffix."""
    with suppress(zlib.error):
        zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(header := read_header(file, 512))
        return "GZIP" if len(header) > 1 else ""
    return ""


def _has_ignored_pixels(record: Record) -> bool:
    with suppress(DataError, ImageError):  # Reported when the record is converted.
        if not record.version and any(read_mask(file)[1] is not None for file in record.mask_files):
            return True
    return bool(record.get_bytes(schema.IGNORED_MASK))


def _is_graph_parsable(record: Record) -> bool:
    with suppress(DataError, ImageError), open_image(record.file) as image:
        if record.version or not is_graph_decodable(image):
            return record.version == schema.FORMAT_VERSION and is_graph_decodable(image)
        has_float_masks = bool(record.features[schema.INSTANCE_MASKS].float_list.value)
        is_truncated = image.format != "PNG" and ensure_end_marker(record.file) != record.file
        if has_float_masks or is_truncated or not record.is_tampered_box.all():
            return False
        if not len(record.parse_boxes()):
            return not record.mask_files and schema.IMAGE_CLASS not in record.features
        for file in record.mask_files:
            mask, ignored = read_mask(file)
            expected = mask if ignored is None else mask + IGNORED * ignored
            is_equal = file.startswith(b"\x89PNG") and np.array_equal(expected, decode_mask(file))
            if not is_equal or mask.shape != image.size[::-1]:
                return False
        return get_orientation_tag(image) == 1
    return False


def _write_converted_copy(records: tf.data.Dataset, file: AnyPath) -> Path:
    """Re-encode `records` in tfedge's format, in a file that is deleted when Python exits."""
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    converted_file = Path(directory.name, file.name)
    with tf.io.TFRecordWriter(str(converted_file)) as writer:
        for record in map(Record, records.as_numpy_iterator()):
            example = record.decode_example()
            converted = Record(serialize_example(example, transcode_for_graph(record.file), "", 0))
            bucket_key = record.get_bytes(schema.SOURCE) or record.file  # Preserves its bucket.
            converted.features[schema.SOURCE].bytes_list.value[0] = bucket_key
            writer.write(converted.message.SerializeToString())
    message = "%s has images or masks that TensorFlow decodes differently; using a converted copy."
    logging.getLogger(__name__).info(message, escape_unprintable(file))
    return converted_file
