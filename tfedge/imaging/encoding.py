"""Losslessly encodes images as JPEG or PNG, the two formats that the graph decodes."""

import io
import zlib

import numpy as np
from PIL import ExifTags, Image

from tfedge.imaging import jpeg
from tfedge.imaging.pixels import rescale_low_depth
from tfedge.imaging.reading import StoredImage, load_orientation, open_image, read_image

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
PNG_EXIF_CHUNK = b"eXIf"
PNG_HEADER_BYTES = 33


def encode_png(image: np.ndarray | Image.Image, orientation: int = 1) -> bytes:
    """Encode `image` as a PNG, with an EXIF tag unless `orientation` is 1."""
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    exif = None if orientation == 1 else _encode_exif(orientation)
    # Higher levels are several times slower, and barely reduce the size of a photograph.
    image.save(output := io.BytesIO(), "PNG", compress_level=1, exif=exif)
    return output.getvalue()


def encode_for_upload(image: StoredImage) -> bytes:
    """Return a file that an export decodes to exactly the pixels and orientation of `image`."""
    if not (file := image.encoded_file):
        return encode_png(image.pixels, image.orientation)
    # An export reads only the first EXIF block, whereas Pillow also reads XMP and later segments.
    exif = _encode_exif(image.orientation)
    if file.startswith(jpeg.START_MARKER):
        return file[:2] + jpeg.encode_segment(jpeg.APP1, exif) + file[2:]
    chunk = PNG_EXIF_CHUNK + exif.removeprefix(jpeg.EXIF_PREFIX)
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return file[:PNG_HEADER_BYTES] + chunk + file[PNG_HEADER_BYTES:]


def _encode_exif(orientation: int) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def is_graph_decodable(image: Image.Image) -> bool:
    """Whether `preprocessing.decoding` decodes this file to the same pixels as `read_image`."""
    if image.format == "PNG":
        return image.mode == "P" or "transparency" not in image.info
    return image.format in ("JPEG", "MPO") and image.mode != "CMYK"


def transcode_for_graph(file: bytes) -> bytes:
    """Return `file` if it `is_graph_decodable`, and otherwise a PNG of the same pixels."""
    with open_image(file := jpeg.ensure_end_marker(file)) as image:
        if rescaled := rescale_low_depth(file, image):
            return encode_png(rescaled, load_orientation(image))
        if is_graph_decodable(image):
            return file
        stored = read_image(image)
        keeps_mode = image.mode in PNG_MODES and "transparency" not in image.info
        return encode_png(image if keeps_mode else stored.pixels, stored.orientation)
