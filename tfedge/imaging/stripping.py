"""Removes all metadata from a JPEG or PNG file without re-encoding its pixels."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from tfedge.errors import ImageError
from tfedge.imaging import jpeg
from tfedge.imaging.reading import StoredImage, open_image

DECODER_MARKERS = jpeg.SOF_MARKERS | {jpeg.DHT, jpeg.DAC, jpeg.DQT, jpeg.DRI}
# These two segments select the color transform, so they are replaced by constant ones.
JFIF_CONTENT = b"JFIF\0\x01\x01\0\0\x01\0\x01\0\0"
ADOBE_PREFIX = b"Adobe\0\x64\0\0\0\0"  # Followed by the transform byte.
MAX_SCAN_PADDING_BYTES = 4
PNG_SIGNATURE_BYTES = 8
PNG_CHUNK_OVERHEAD_BYTES = 12
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def strip_metadata(image: StoredImage) -> StoredImage:
    """Return `image` with a `encoded_file` that holds only what is needed to decode its pixels."""
    if image.encoded_file is None:
        return image
    if not image.encoded_file.startswith(jpeg.START_MARKER):
        return replace(image, encoded_file=_strip_png(image.encoded_file))
    content = _trim_last_scan(_strip_jpeg_segments(image.encoded_file), image.pixels)
    return replace(image, encoded_file=content + jpeg.END_MARKER)


def _strip_png(file: bytes) -> bytes:
    """Strip an opaque RGB or grayscale PNG, which needs no palette or transparency chunk."""
    chunks, start = [file[:PNG_SIGNATURE_BYTES]], PNG_SIGNATURE_BYTES
    while (chunk_type := file[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(file[start : start + 4])
        if chunk_type in (b"IHDR", b"IDAT"):
            chunks.append(file[start:end])
        start = end
    return b"".join([*chunks, PNG_END])


def _strip_jpeg_segments(file: bytes) -> bytes:
    """Return the tables and scans of the primary image, with no end marker."""
    file = file[: jpeg.find_end_of_scans(file)]
    segments, start = [file[:2]], 2
    for marker, content, end in jpeg.iterate_segments(file):
        if marker == jpeg.SOS:
            segments.append(file[start:end])
        elif marker in DECODER_MARKERS:
            segments.append(jpeg.encode_segment(marker, content))
        elif marker == jpeg.APP0 and content[:5] == b"JFIF\0" and len(content) >= len(JFIF_CONTENT):
            segments.append(jpeg.encode_segment(marker, JFIF_CONTENT))
        elif marker == jpeg.APP14 and content[:5] == b"Adobe" and len(content) > len(ADOBE_PREFIX):
            segments.append(jpeg.encode_segment(marker, ADOBE_PREFIX + content[11:12]))
        start = end
    return b"".join(segments)


def _trim_last_scan(content: bytes, pixels: np.ndarray) -> bytes:
    """Drop the bytes that the decoder never reads.

    Where a file has no end marker, only decoding separates its last scan from a trailer.
    """

    def is_sufficient(length: int) -> bool:
        endings = jpeg.RANDOM_SCAN_DATA + jpeg.END_MARKER, jpeg.END_MARKER
        return all(_decodes_to(content[:length] + ending, pixels) for ending in endings)

    max_length = len(content) - MAX_SCAN_PADDING_BYTES
    if not is_sufficient(max_length):
        return content
    return content[: bisect_left(range(max_length), True, key=is_sufficient)]


def _decodes_to(file: bytes, pixels: np.ndarray) -> bool:
    try:
        with open_image(file) as image:
            # The end of a scan encodes the last row, so most mismatches need no full copy.
            for top in (image.height - 1, 0):
                rows = image.crop((0, top, image.width, image.height)).convert("RGB")
                if not np.array_equal(np.asarray(rows), pixels[top:]):
                    return False
            return True
    except ImageError:
        return False
