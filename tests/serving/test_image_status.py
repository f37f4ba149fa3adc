"""The graph's decoding of valid and invalid files."""

import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.support import create_test_image, encode_test_image
from tfedge.imaging.reading import read_image
from tfedge.serving.image_status import try_decode_image
from tfedge.serving.protocol import ImageStatus

RGB = create_test_image()
RGBA = np.dstack([RGB, RGB[..., 0]])
PNG, JPEG, WEBP = (encode_test_image(RGB, name) for name in ("PNG", "JPEG", "WEBP"))
JPEG_SIZE_OFFSET = JPEG.index(b"\xff\xc0") + 5
WEBP_OPTIONS = {"lossy": {}, "lossless": {"lossless": True}, "extended": {"orientation": 6}}
ANIMATION_OPTIONS = {"save_all": True, "append_images": [Image.fromarray(255 - RGB)]}
INVALID_FILES = {
    ImageStatus.EMPTY: [b""],
    ImageStatus.UNSUPPORTED_FORMAT: [
        b"x",
        b"RIFF\0\0\0\0WAVE",
        encode_test_image(RGB, "GIF"),
        encode_test_image(RGB, "WEBP", **ANIMATION_OPTIONS),
    ],
    ImageStatus.TOO_LARGE: [
        PNG[:16] + struct.pack(">II", 40000, 40000) + PNG[24:],
        JPEG[:JPEG_SIZE_OFFSET] + b"\xea\x60" * 2 + JPEG[JPEG_SIZE_OFFSET + 4 :],
    ],
    ImageStatus.DAMAGED: [
        *(file[:end] for file in (PNG, JPEG, WEBP) for end in (20, len(file) // 2, -30)),
        PNG[:200] + bytes(50) + PNG[250:],
        PNG[:16] + bytes(8) + PNG[24:],
    ],
}


@pytest.fixture(scope="module", name="decode_file")
def trace_decoder():
    """The limit equals the size of `RGB`."""
    specs = [tf.TensorSpec((), tf.string)]
    max_megapixels = (RGB[..., 0].size + 0.5) / 1e6
    return tf.function(lambda file: try_decode_image(file, max_megapixels), specs, autograph=False)


@pytest.mark.parametrize("expected", INVALID_FILES, ids=lambda status: status.name)
def test_invalid_file_has_a_status(decode_file, expected):
    statuses = [int(decode_file(file).status) for file in INVALID_FILES[expected]]
    assert statuses == [expected] * len(statuses)


@pytest.mark.parametrize("pixels", [RGB, RGBA], ids=["rgb", "rgba"])
@pytest.mark.parametrize("options", WEBP_OPTIONS.values(), ids=WEBP_OPTIONS)
def test_webp_is_decoded_as_by_pillow_up_to_the_limit(decode_file, pixels, options):
    file = encode_test_image(pixels, "WEBP", **options)
    actual, expected = decode_file(file), read_image(file)
    np.testing.assert_array_equal(actual.pixels, expected.pixels)
    assert (actual.status, actual.orientation) == (ImageStatus.OK, options.get("orientation", 1))
    for padding in [(0, 1), (0, 0), (0, 0)], [(0, 0), (0, 1), (0, 0)]:
        oversized = encode_test_image(np.pad(pixels, padding), "WEBP", **options)
        assert decode_file(oversized).status == ImageStatus.TOO_LARGE


def test_webp_orientation_comes_only_from_the_exif_chunk(decode_file):
    file = encode_test_image(RGB, "WEBP", orientation=6, icc_profile=b"EXIF in an odd profile.")
    content, exif = file.rsplit(b"EXIF", 1)
    prefixed = content + b"EXIF" + (len(exif) + 2).to_bytes(4, "little") + b"Exif\0\0" + exif[4:]
    assert [int(decode_file(webp).orientation) for webp in (file, prefixed)] == [6, 6]
