"""What the client sends: pixels and orientation, and nothing else."""

import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.support import (
    SHARED_DIRECTORY,
    create_test_image,
    encode_test_image,
    requires_shared_data,
)
from tfedge.imaging import jpeg
from tfedge.imaging.encoding import encode_for_upload
from tfedge.imaging.reading import find_images, read_image
from tfedge.imaging.stripping import strip_metadata
from tfedge.preprocessing.decoding import decode_image
from tfedge.preprocessing.orientation import decode_orientation

SECRET = b"private"


def create_exif():
    exif = Image.Exif()
    exif[274], exif[315] = 6, SECRET.decode()
    exif.get_ifd(0x8825)[18] = SECRET.decode()  # GPS
    return exif


def create_upload(file):
    """Return the upload, after asserting that it keeps pixels and orientation but not `SECRET`."""
    image = read_image(file)
    upload = encode_for_upload(strip_metadata(image))
    assert SECRET in file and SECRET[:5] not in upload
    np.testing.assert_array_equal(decode_image(tf.constant(upload), 64), image.pixels)
    assert decode_orientation(tf.constant(upload)) == image.orientation == 6
    return upload


def encode_segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"keep_rgb": True}, {"restart_marker_blocks": 2}]
)
@pytest.mark.parametrize(
    "pixels", [create_test_image(), create_test_image()[..., 0]], ids=["rgb", "gray"]
)
def test_jpeg_loses_its_metadata_and_keeps_its_scans(pixels, options):
    metadata = {"exif": create_exif(), "xmp": SECRET, "comment": SECRET, "icc_profile": SECRET}
    file = encode_test_image(pixels, "JPEG", **metadata, **options)
    thumbnail = encode_test_image(create_test_image(8, 8), "JPEG", comment=SECRET)
    segments = [encode_segment(marker, SECRET + thumbnail) for marker in range(0xE0, 0xF0)]
    segments += [encode_segment(0xED, b"Photoshop 3.0\0" + SECRET)]
    last_scan = file.rindex(b"\xff\xda")
    upload = create_upload(
        b"".join([file[:last_scan], *segments, SECRET, file[last_scan:], SECRET, thumbnail])
    )
    assert upload.endswith(file[last_scan:])


def test_jfif_thumbnail_is_removed():
    file = encode_test_image(create_test_image(), "JPEG", exif=create_exif())
    jfif = encode_segment(0xE0, file[6:18] + b"\x07\x01" + SECRET * 3)
    assert create_upload(file[:2] + jfif + file[20:]).startswith(jpeg.START_MARKER)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("ending", [b"", jpeg.END_MARKER], ids=len)
def test_trailer_directly_after_the_scan_is_removed(progressive, ending):
    file = encode_test_image(
        create_test_image(), "JPEG", exif=create_exif(), progressive=progressive
    )
    assert create_upload(file[:-2] + SECRET * 20 + ending).startswith(jpeg.START_MARKER)


def test_png_loses_its_ancillary_chunks_and_trailer():
    file = encode_test_image(create_test_image(), exif=create_exif())
    contents = b"tEXtComment\0" + SECRET, b"prVt" + SECRET
    chunks = b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in contents)
    upload = create_upload(file[:33] + chunks + file[33:-12] + chunks + file[-12:] + SECRET)
    assert upload.endswith(file[file.index(b"IDAT") :])


@pytest.mark.parametrize(("mode", "file_format"), [("RGB", "WEBP"), ("CMYK", "JPEG"), ("P", "PNG")])
def test_other_files_are_sent_as_png_without_metadata(mode, file_format):
    file = encode_test_image(
        Image.fromarray(create_test_image()).convert(mode), file_format, exif=create_exif()
    )
    assert create_upload(file).startswith(b"\x89PNG")


@requires_shared_data
def test_stripped_files_decode_to_the_same_pixels_as_in_pillow():
    images = map(read_image, find_images(SHARED_DIRECTORY / "data/formats"))
    decodable_images = [image for image in images if image.encoded_file]
    assert len(decodable_images) > 15
    for image in decodable_images:
        actual = decode_image(strip_metadata(image).encoded_file, 64)
        np.testing.assert_array_equal(actual, image.pixels)
