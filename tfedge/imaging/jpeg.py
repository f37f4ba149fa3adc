"""Parses JPEG segments, and detects truncation, which the end marker does not indicate."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageChops
from PIL.JpegImagePlugin import JpegImageFile

START_MARKER, END_MARKER = b"\xff\xd8\xff", b"\xff\xd9"
EXIF_PREFIX = b"Exif\0\0"
MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # Other pairs can occur inside a scan.
DHT, DAC, SOS, DQT, DRI, APP0, APP1, APP14 = 0xC4, 0xCC, 0xDA, 0xDB, 0xDD, 0xE0, 0xE1, 0xEE
SOF_MARKERS = set(range(0xC0, 0xD0)) - {DHT, 0xC8, DAC}
PROGRESSIVE_SOF_MARKERS = (0xC2, 0xCA)
RANDOM_SCAN_DATA = np.random.RandomState(0).bytes(512).replace(b"\xff", b"\x55")
FILL_INTENSITY = 128  # The gray that libjpeg outputs for blocks without data.


def iterate_segments(file: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield each segment's marker, content and end offset, up to the first end marker.

    A scan's end offset is after its entropy-coded data. A file that is not a JPEG yields nothing.
    """
    match = MARKER_PATTERN.search(file, 2) if file.startswith(START_MARKER) else None
    while match and match[0] != END_MARKER:
        start = match.end()
        end = start + max(2, int.from_bytes(file[start : start + 2]))
        marker, match = match[0][1], MARKER_PATTERN.search(file, end)
        yield marker, file[start + 2 : end], match.start() if match else len(file)


def encode_segment(marker: int, content: bytes) -> bytes:
    """Prefix `content` with its marker and length."""
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def find_end_of_scans(file: bytes) -> int | None:
    """Return the end offset of the last scan, or None if a DCT coefficient has no final scan."""
    missing, is_progressive = set[tuple[int, int]](), False
    for marker, content, end in iterate_segments(file):
        if marker in SOF_MARKERS:
            missing = {(component, index) for component in content[6::3] for index in range(64)}
            is_progressive = marker in PROGRESSIVE_SOF_MARKERS
        elif marker == SOS and len(content) > 5:
            first, last, approximation = content[-3:] if is_progressive else (0, 63, 0)
            if not approximation & 15:  # The scan includes the least significant bit.
                missing -= {(c, index) for c in content[1:-3:2] for index in range(first, last + 1)}
            if not missing:
                return end
    return None


def ensure_end_marker(file: bytes) -> bytes:
    """Add the end marker to a JPEG that has all its scans. Other files are returned unchanged."""
    end = find_end_of_scans(file)  # The last two bytes could be the end marker of a trailer.
    return file if end is None or file.startswith(END_MARKER, end) else file[:end] + END_MARKER


def has_high_bit_depth(file: bytes) -> bool:
    """Whether `file` is a JPEG with more than 8 bits per sample."""
    headers = (content for marker, content, _ in iterate_segments(file) if marker in SOF_MARKERS)
    return next(headers, b"")[:1] > b"\x08"


def is_truncated(file: bytes, image: Image.Image) -> bool:
    """Whether the decoder ran out of data while it decoded `file` to `image`."""
    last_pixel = np.asarray(image.getpixel((image.width - 1, image.height - 1)))
    if not image.info.get("progressive") and abs(last_pixel - FILL_INTENSITY).max() > 1:
        return False
    if (end := find_end_of_scans(file)) is None:
        return True
    # Appended scan data changes the decoded pixels only if the original data was incomplete.
    with Image.open(io.BytesIO(file[:end] + RANDOM_SCAN_DATA + END_MARKER)) as extended:
        return ImageChops.difference(extended, image).getbbox(alpha_only=False) is not None


def estimate_quality(luminance_table: Sequence[int]) -> int:
    """Return the libjpeg quality, 1 to 100, whose luminance table is nearest to the given one.

    Args:
        luminance_table: 64 quantization steps in row-major order.
    """
    log_ratios = np.log(_compute_standard_tables() / np.maximum(luminance_table, 1))
    return int(np.square(log_ratios).sum(axis=1).argmin()) + 1


@cache
def _compute_standard_tables() -> np.ndarray:
    """Scale the table of JPEG's Annex K as libjpeg does: (100, 64), for qualities 1 to 100."""
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=50)  # A scale of 100%.
    qualities = np.arange(1, 101)[:, None]
    percentages = np.where(qualities < 50, 5000 // qualities, 200 - 2 * qualities)
    table = JpegImageFile(io.BytesIO(file.getvalue())).quantization[0]
    return ((percentages * table + 50) // 100).clip(1, 255)
