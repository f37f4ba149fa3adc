"""Identifies image formats by extension and by signature, including unsupported formats."""

import re
from contextlib import suppress

from PIL import Image
from PIL.ExifTags import Base

from tfedge.imaging import jpeg
from tfedge.utils.paths import AnyPath

SIGNATURE_BYTES = 64
FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM"]
SUFFIXES = "jpg jpeg jpe jfif mpo png tif tiff webp bmp gif avif heic heif hif jp2 ppm pgm jxl"
EXTENSIONS = frozenset(f".{suffix}" for suffix in SUFFIXES.split())
SUPPORTED_SIGNATURE = (
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|P[1-6]\s+[#\d]|\xff\x4f\xff\x51|"
    rb"....jP  |....ftyp(hei[cxms]|hev[cx]|m[is]f1|avi[fs])"
)
HEIF_SIGNATURE = rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)"
PDF_SIGNATURE = rb"(\xef\xbb\xbf)?\s*%PDF-"
MAX_PDF_HEADER_OFFSET = 1024  # Viewers accept any bytes before the header, up to this many.
CAMERA_RAW_MESSAGE = "a camera raw file, which must be converted first"
# The error message for a file that has this signature and that Pillow fails to open.
ERROR_MESSAGES = {
    rb"II\*\0....CR|FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|FOVb|....ftypcrx ": CAMERA_RAW_MESSAGE,
    rb"II[*+]\0|MM\0[*+]": "a damaged TIFF, or an unsupported variant such as float color",
    rb"\xff\x0a|....JXL ": "a JPEG XL file, which needs tfedge's `jxl` extra, or a damaged one",
    HEIF_SIGNATURE: "a HEIF (HEIC) file, which needs tfedge's `heif` extra, or a damaged one",
    PDF_SIGNATURE: "a PDF, whose images only `detect` reads",
    rb"8BPS": "a Photoshop document; save it as PNG or TIFF",
    rb"v/1\x01|#\?RADIANCE|gimp xcf|qoif": "an EXR, HDR, XCF or QOI image, which is unsupported",
}

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()
    FORMATS.append("HEIF")
with suppress(ImportError):
    from tfedge.imaging.jpeg_xl import register_jpeg_xl_opener

    register_jpeg_xl_opener()
    FORMATS.append("JXL")


def has_image_extension(path: AnyPath) -> bool:
    """Whether the suffix of `path`, in any case, is in `EXTENSIONS`."""
    return path.suffix.lower() in EXTENSIONS


def has_image_signature(header: bytes) -> bool:
    """Whether `header`, a file's first `SIGNATURE_BYTES`, is of any known image format or a PDF."""
    return any(re.match(p, header, re.DOTALL) for p in (SUPPORTED_SIGNATURE, *ERROR_MESSAGES))


def is_pdf(file: bytes) -> bool:
    """Whether `file` has a PDF header that is not merely embedded in an image's metadata."""
    has_header = b"%PDF-" in file[: MAX_PDF_HEADER_OFFSET + len(b"%PDF-")]
    return has_header and (bool(re.match(PDF_SIGNATURE, file)) or not has_image_signature(file))


def describe_unreadable_format(file: bytes) -> str:
    """Return the error message for a `file` that Pillow cannot identify."""
    if jpeg.has_high_bit_depth(file):
        return "a JPEG with over 8 bits per sample, which is unsupported"
    matches = (text for p, text in ERROR_MESSAGES.items() if re.match(p, file, re.DOTALL))
    return next(matches, "not an image, or its header is damaged")


def is_preview(image: Image.Image) -> bool:
    """Whether the current frame of a TIFF is a thumbnail or a mask of another frame."""
    return image.format == "TIFF" and bool(image.getexif().get(Base.NewSubfileType, 0) & 0b101)


def is_camera_raw(file: bytes, image: Image.Image) -> bool:
    """Whether `file` is a TIFF-based raw file, of which Pillow would decode only the preview."""
    if image.format != "TIFF":
        return False
    tags = image.getexif()
    has_raw_tags = Base.DNGVersion in tags or (is_preview(image) and Base.SubIFDs in tags)
    return has_raw_tags or describe_unreadable_format(file) == CAMERA_RAW_MESSAGE
