"""A Pillow plugin that reads JPEG XL through imagecodecs."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageFile
from PIL.ExifTags import Base

from tfedge.imaging.metadata import EXIF_ERRORS
from tfedge.imaging.pixels import scale_to_uint8

CODESTREAM_SIGNATURE, CONTAINER_SIGNATURE = b"\xff\x0a", b"\0\0\0\x0cJXL "
MAX_METADATA_BYTES = 64 * 2**20


class JpegXlImageFile(ImageFile.ImageFile):
    """Decodes the stored pixels, and reports the codestream's orientation as the Exif tag."""

    format = "JXL"

    def _open(self) -> None:
        assert self.fp is not None
        self._file, self._frame_index = self.fp.read(), 0
        self._header = imagecodecs.jpegxl_info(self._file, keeporientation=True)
        self._decoded_index: int | None = None
        self.n_frames = self._header["frames"]
        height, width = self._header["shape"][self.n_frames > 1 :][:2]
        self._size, self._mode = (width, height), "RGB"
        self._boxes = dict(_parse_boxes(self._file))
        self.info["xmp"] = self._boxes.get(b"xml ", b"")
        exif, exif_box = Image.Exif(), self._boxes.get(b"Exif", b"")
        # The specification gives the codestream's orientation precedence over Exif's.
        exif[Base.Orientation] = orientation = int(self._header["orientation"])
        self.info["exif"] = exif.tobytes()
        with suppress(*EXIF_ERRORS):
            exif.load(exif_box[4 + int.from_bytes(exif_box[:4]) :])
            exif[Base.Orientation] = orientation
            self.info["exif"] = exif.tobytes()

    def seek(self, frame: int) -> None:
        self._frame_index = frame

    def tell(self) -> int:
        return self._frame_index

    def load(self) -> Any:
        if self._decoded_index != self._frame_index:
            frame = self._decode_frame()
            frame.load()
            self.im, self._mode, self._decoded_index = frame.im, frame.mode, self._frame_index
        return Image.Image.load(self)

    def _decode_frame(self) -> Image.Image:
        if b"jbrd" in self._boxes:  # A recompressed JPEG: decode the original, bit for bit.
            jpeg_file = imagecodecs.jpegxl_decode_jpeg(self._file)
            return Image.open(io.BytesIO(jpeg_file), formats=["JPEG"])
        samples = imagecodecs.jpegxl_decode(
            self._file, self._frame_index, planar=False, hasalpha=True, keeporientation=True
        )
        is_gray = self._header["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY
        color_count = 1 if is_gray else 3
        parts = samples[..., :color_count], samples[..., color_count : color_count + 1]
        if samples.dtype.kind == "f":
            return Image.fromarray((np.dstack(parts).clip(0, 1) * 255).round().astype(np.uint8))
        return Image.fromarray(np.dstack([scale_to_uint8(part) for part in parts]))


def _parse_boxes(file: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and content of each box of a container, with Exif and XMP decompressed."""
    offset = 0
    while file.startswith(CONTAINER_SIGNATURE) and offset + 8 <= len(file):
        size, box_type = int.from_bytes(file[offset : offset + 4]), file[offset + 4 : offset + 8]
        start = offset + 8
        if size == 1:  # A 64-bit size follows.
            size, start = int.from_bytes(file[start : start + 8]), start + 8
        offset = max(offset + size, start) if size else len(file)
        content = file[start:offset]
        if box_type == b"brob" and content[:4] in (b"Exif", b"xml "):
            box_type = content[:4]
            content = bytes(imagecodecs.brotli_decode(content[4:], out=MAX_METADATA_BYTES))
        yield box_type, content


def register_jpeg_xl_opener() -> None:
    """Make `Image.open` accept the format "JXL"."""
    signatures = CODESTREAM_SIGNATURE, CONTAINER_SIGNATURE
    Image.register_open("JXL", JpegXlImageFile, lambda prefix: prefix.startswith(signatures))
