"""Reads images as stored: 8-bit RGB, never rotated or resampled."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import simplejpeg
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tfedge.errors import ImageError
from tfedge.imaging import formats, jpeg
from tfedge.imaging.metadata import EXIF_ERRORS, Headers, Metadata, parse_metadata, read_headers
from tfedge.imaging.pixels import (
    allocate_pixels,
    convert_to_rgb,
    quantize_floats,
    rescale_low_depth,
)
from tfedge.utils.files import find_files
from tfedge.utils.paths import AnyPath, BucketPath, PathLike, parse_path, read_within_limit

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2 * 10**9
MAX_PNG_METADATA_BYTES = 256 * 10**6  # Decompressed.
OUT_OF_MEMORY_MESSAGE = "there is not enough memory for an image this large"
# Decoding takes over twice an image's memory, so larger images are decoded sequentially.
MAX_CONCURRENT_DECODE_PIXELS = 32_000_000
_large_image_lock = threading.RLock()

# malloc returns blocks of this size to the system, whereas smaller ones stay in per-thread arenas.
Image.core.set_block_size(64 * 2**20)
# Editors write XMP and ICC chunks far larger than Pillow's default limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_PNG_METADATA_BYTES
# Pillow's default limit is below current phone resolutions. `open_image` enforces `MAX_PIXELS`.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@dataclass(frozen=True)
class StoredImage:
    """A decoded image, before its EXIF orientation is applied."""

    pixels: np.ndarray  # uint8 (H, W, 3)
    orientation: int = 1  # The EXIF tag, 1 to 8; see `tfedge.imaging.orientation`.
    # The file's content, if TensorFlow decodes it to exactly `pixels`.
    encoded_file: bytes | None = field(default=None, repr=False)
    metadata: Metadata = Metadata()  # noqa: RUF009  It is immutable.
    headers: Headers = field(default_factory=Headers, repr=False)


type ImageSource = PathLike | bytes | ArrayLike | Image.Image | StoredImage


def read_image(source: ImageSource, verify: bool = True) -> StoredImage:
    """Read one image. Of several pages this returns the first, and `read_pages` returns all.

    Args:
        source: A path, a file's bytes, a Pillow image, or an array or tensor shaped (H, W) or
            (H, W, 1, 3 or 4).
        verify: Whether to validate a PNG's checksums first, which detects truncation much faster
            than decoding does.

    Raises:
        ImageError: `source` is unreadable, damaged or over a size limit.
    """
    if isinstance(source, StoredImage):
        return source
    if not isinstance(source, str | os.PathLike | BucketPath | bytes | Image.Image):
        array = np.asarray(source)
        is_file = array.ndim == 0 and isinstance(array.item(), bytes)  # From `tf.io.read_file`.
        return read_image(array.item()) if is_file else _read_array(array)
    if isinstance(source, Image.Image):
        with open_image(source):
            return decode_frame(b"", source)
    file = read_file(source)
    if file.startswith(jpeg.START_MARKER) and (stored := _decode_intact_jpeg(file)):
        return stored
    with open_image(file) as image:
        if verify and image.format == "PNG":
            image.verify()
    with open_image(repaired := jpeg.ensure_end_marker(file)) as image:
        if file.startswith(jpeg.START_MARKER) and jpeg.is_truncated(repaired, image):
            raise ImageError("damaged or truncated (the scan data ends before the last pixel)")
        return decode_frame(repaired, image, original_file=file)


def _decode_intact_jpeg(file: bytes) -> StoredImage | None:
    """Decode to Pillow's pixels in half its time and memory. Return None for CMYK or any damage."""
    with _translate_errors(), _open_header(file) as image:
        validate_image_size(*image.size)
        is_progressive = image.info.get("progressive")
        # libjpeg does not warn about missing scans.
        if image.mode == "CMYK" or (is_progressive and jpeg.find_end_of_scans(file) is None):
            return None
        # Only a progressive file needs more memory than its pixels, for its coefficients.
        with _select_decoding_lock(image) if is_progressive else nullcontext():
            pixels = allocate_pixels(*image.size)
            try:
                simplejpeg.decode_jpeg(file, "RGB", buffer=pixels, strict=True)
            except ValueError:
                return None
        headers = read_headers(file, image)
        orientation = get_orientation_tag(image)
        return StoredImage(pixels, orientation, file, parse_metadata(headers), headers)


def _select_decoding_lock(image: Image.Image) -> AbstractContextManager:
    is_large = image.width * image.height > MAX_CONCURRENT_DECODE_PIXELS
    return _large_image_lock if is_large else nullcontext()


def decode_frame(file: bytes, image: Image.Image, original_file: bytes = b"") -> StoredImage:
    """Decode the current frame of `image`.

    Args:
        file: The content from which `open_image` opened `image`, or empty.
        image: Positioned at the frame to decode.
        original_file: The content that a signature covers, if `file` is a repaired copy.
    """
    validate_image_size(*image.size)
    rescaled = rescale_low_depth(file, image)
    pixels = convert_to_rgb(rescaled or image)
    is_supported = image.format in ("JPEG", "MPO", "PNG") and image.mode in ("RGB", "L")
    is_converted = image.has_transparency_data or image.tell() or rescaled
    encoded_file = file if file and is_supported and not is_converted else None
    orientation, headers = load_orientation(image), read_headers(original_file or file, image)
    return StoredImage(pixels, orientation, encoded_file, parse_metadata(headers), headers)


def read_file(source: PathLike | bytes) -> bytes:
    """Return a file's content. Callers read it only once, since it may be a pipe or in a bucket."""
    if isinstance(source, bytes):
        return source
    with _translate_errors():
        if (content := read_within_limit(parse_path(source), MAX_FILE_BYTES)) is None:
            raise ImageError(f"the file is over the limit of {MAX_FILE_BYTES // 10**9} GB")
        return content


def load_orientation(image: Image.Image) -> int:
    """Load `image`, and return the orientation that remains to be applied to its pixels."""
    image.load()  # Pillow rotates a TIFF as it loads it, and then deletes the tag.
    return get_orientation_tag(image)


def get_orientation_tag(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it is absent or invalid."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except EXIF_ERRORS:
        return 1  # Viewers display an image whose EXIF is damaged.
    return int(orientation) if orientation in range(1, 9) else 1


@contextmanager
def open_image(source: PathLike | bytes | Image.Image) -> Iterator[Image.Image]:
    """Open an image's header. Errors, including those inside the block, become `ImageError`."""
    with _translate_errors():
        if isinstance(source, Image.Image):
            validate_image_size(*source.size)
            yield source
            return
        if not (file := read_file(source)):
            raise ImageError("the file is empty")
        with _open_header(file) as image:
            if formats.is_camera_raw(file, image):
                raise ImageError(formats.CAMERA_RAW_MESSAGE)
            validate_image_size(*image.size)
            with _select_decoding_lock(image):
                yield image


def _open_header(file: bytes, retry_without_exif: bool = True) -> Image.Image:
    try:
        return Image.open(io.BytesIO(file), formats=formats.FORMATS)
    except UnidentifiedImageError as error:
        contents = (content for _, content, _ in jpeg.iterate_segments(file))
        exif = next((content for content in contents if content.startswith(jpeg.EXIF_PREFIX)), None)
        if not exif or not retry_without_exif:
            raise ImageError(formats.describe_unreadable_format(file)) from error
    # Some cameras' resolution tags make Pillow reject a JPEG, so it is opened without its EXIF.
    image = _open_header(file.replace(exif, bytes(len(exif)), 1), retry_without_exif=False)
    image.info["exif"] = exif
    return image


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ImageError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except MemoryError as error:
        raise ImageError(OUT_OF_MEMORY_MESSAGE) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError) as error:
        if "MAX_TEXT_" in str(error):  # Pillow reports both of its limits as a `ValueError`.
            limit = MAX_PNG_METADATA_BYTES // 10**6
            raise ImageError(f"its metadata is over the limit of {limit} MB") from error
        cause = getattr(error, "strerror", None) or f"damaged or truncated ({str(error).strip()})"
        raise ImageError(cause) from error


def find_images(directory: AnyPath) -> list[AnyPath]:
    """List the files under `directory` that have an image extension, recursively and sorted."""
    return [path for path in find_files(directory) if formats.has_image_extension(path)]


def validate_image_size(width: int, height: int) -> None:
    """Raise `ImageError` unless the image has between 1 and `MAX_PIXELS` pixels."""
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if not width * height:
        raise ImageError("the image has no pixels")


def _read_array(array: np.ndarray) -> StoredImage:
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    is_float = array.dtype.kind == "f"
    has_valid_shape = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,))
    if not has_valid_shape or not (is_float or array.dtype == np.uint8):
        raise ImageError(
            "an array must be uint8 or float, and shaped (height, width) or "
            f"(height, width, 1, 3 or 4); received {array.dtype} {array.shape}"
        )
    validate_image_size(pixels.shape[1], pixels.shape[0])
    pixels = quantize_floats(pixels) if is_float else pixels
    is_rgb = pixels.shape[2:] == (3,)
    return StoredImage(pixels if is_rgb else convert_to_rgb(Image.fromarray(pixels)))
