"""Reads EXIF, XMP and PNG text. Anyone can edit them, so they never affect a score."""

import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image
from PIL.ExifTags import IFD, Base

from tfedge.imaging import jpeg
from tfedge.imaging.ai_labels import has_ai_label

EXIF_TAGS = Base.Make, Base.Model, Base.DateTimeOriginal, Base.DateTime, Base.Software
EXIF_ERRORS = SyntaxError, struct.error, ValueError, TypeError, OSError, IndexError, KeyError
MAX_TEXT_LENGTH = 100
C2PA_SIGNATURE = b"jumdc2pa"  # The start of a manifest store's description box.
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
XMP_EXTENSION_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
XMP_EXTENSION_HEADER_BYTES = len(XMP_EXTENSION_PREFIX) + 40  # A digest, a length and an offset.

type Tags = Mapping[int, Any]


class Metadata(NamedTuple):
    """Unverified statements in an image file."""

    declares_ai: bool = False
    camera: str | None = None
    date: str | None = None
    software: str | None = None


@dataclass(frozen=True)
class Headers:
    """The parts of a file that `tfedge.imaging.provenance` examines."""

    file_format: str | None = None  # Pillow's name, or None for an array.
    jpeg_quality: int | None = None
    exif: Tags = field(default_factory=dict)  # IFD0 and the Exif IFD.
    gps: Tags = field(default_factory=dict)
    thumbnail: bytes = b""  # A JPEG file.
    texts: Mapping[str, bytes] = field(default_factory=dict)  # See `_read_texts`.
    signed_files: tuple[bytes, ...] = ()  # Those with a C2PA manifest: the image's, then its PDF.


def read_headers(file: bytes, image: Image.Image) -> Headers:
    """Read the headers of `image`, opened from `file` (or empty). A PNG must be loaded first."""
    exif = _read_ifd(image, None) | _read_ifd(image, IFD.Exif)
    tables = getattr(image, "quantization", None)
    segments = getattr(image, "applist", None)  # A JPEG's scans need not be searched.
    blocks = [file] if segments is None else (data for name, data in segments if name == "APP11")
    is_signed = bool(file) and any(C2PA_SIGNATURE in block for block in blocks)
    return Headers(
        image.format,
        jpeg.estimate_quality(tables[min(tables)]) if tables else None,
        exif,
        _read_ifd(image, IFD.GPSInfo),
        _read_thumbnail(image),
        _read_texts(file, image, exif),
        (file,) if is_signed else (),
    )


def parse_metadata(headers: Headers) -> Metadata:
    """Summarize `headers`. `declares_ai` excludes manifests, which are read on validation."""
    make, model, created, modified, software = (decode_text(headers.exif.get(t)) for t in EXIF_TAGS)
    camera = model if model.lower().startswith(make.lower().split(" ")[0]) else f"{make} {model}"
    date = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", created or modified)
    declares_ai = any(has_ai_label(key, text) for key, text in headers.texts.items())
    return Metadata(declares_ai, *(text.strip() or None for text in (camera, date, software)))


def decode_text(value: object) -> str:
    """Convert an EXIF value of any type to at most `MAX_TEXT_LENGTH` characters."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
    return text.partition("\0")[0].strip()[:MAX_TEXT_LENGTH]


def _read_ifd(image: Image.Image, ifd: IFD | None) -> dict[int, Any]:
    with suppress(*EXIF_ERRORS):
        if ifd is None:
            return {tag: image.getexif().get(tag) for tag in EXIF_TAGS}
        return dict(image.getexif().get_ifd(ifd))
    return {}


def _read_thumbnail(image: Image.Image) -> bytes:
    if not isinstance(exif := image.info.get("exif"), bytes):
        return b""
    tags = _read_ifd(image, IFD.IFD1)
    offset, length = tags.get(Base.JpegIFOffset), tags.get(Base.JpegIFByteCount)
    if not isinstance(offset, int) or not isinstance(length, int):
        return b""
    return exif.removeprefix(jpeg.EXIF_PREFIX)[offset : offset + length]


def _read_texts(file: bytes, image: Image.Image, exif: Tags) -> dict[str, bytes]:
    """Return "xmp", EXIF's "UserComment", and the text chunks of a PNG by their keywords."""
    texts = {str(key): _encode_text(v) for key, v in image.info.items() if isinstance(v, str)}
    # Without its zero bytes, ASCII text in UTF-16 of either byte order is searchable.
    comment = _encode_text(exif.get(Base.UserComment)).replace(b"\0", b"")
    return texts | {"xmp": _read_xmp(file, image), "UserComment": comment}


def _encode_text(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value or "").encode(errors="replace")


def _read_xmp(file: bytes, image: Image.Image) -> bytes:
    if segments := getattr(image, "applist", None):  # Pillow keeps only a JPEG's last packet.
        xmp = b"".join(data for _, data in segments if data.startswith(XMP_PREFIX))
        parts = (data for _, data in segments if data.startswith(XMP_EXTENSION_PREFIX))
        return xmp + b"".join(part[XMP_EXTENSION_HEADER_BYTES:] for part in parts)
    if image.format in ("GIF", "JPEG2000") and (start := file.find(b"<x:xmpmeta")) >= 0:
        return file[start : file.find(b"</x:xmpmeta>", start)]  # Pillow ignores their XMP.
    return _encode_text(image.info.get("xmp"))
