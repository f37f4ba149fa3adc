"""Large PNG metadata, JPEG XL, HEIF and samples of more than 8 bits."""

import subprocess
import sys

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tests.support import create_test_image, encode_test_image
from tfedge.errors import ImageError
from tfedge.imaging.encoding import encode_for_upload, transcode_for_graph
from tfedge.imaging.pages import read_pages
from tfedge.imaging.reading import read_image
from tfedge.preprocessing.decoding import decode_image


def test_png_metadata_over_1_mb_opens_up_to_the_limit(monkeypatch):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    files = (
        encode_test_image(create_test_image(), pnginfo=text),
        encode_test_image(create_test_image(), icc_profile=bytes(2**21)),
    )
    for file in files:
        np.testing.assert_array_equal(read_image(file).pixels, create_test_image())
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**20)
    with pytest.raises(ImageError, match="metadata is over the limit"):
        read_image(files[0])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jxl"])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize("channels", [[0], [0, 1, 2]], ids=["gray", "color"])
def test_16_bit_files_are_scaled_by_their_significant_bits(suffix, bit_depth, channels):
    samples = create_test_image()[..., channels].astype(np.uint16) << (bit_depth - 8)
    if suffix == ".jxl":
        file = bytes(imagecodecs.jpegxl_encode(samples.squeeze(), effort=1))
    else:
        file = cv2.imencode(suffix, samples[..., ::-1])[1].tobytes()
    expected = np.broadcast_to(create_test_image()[..., channels], (96, 128, 3))
    image = read_image(file)
    np.testing.assert_array_equal(image.pixels, expected)
    for encoded in (transcode_for_graph(file), encode_for_upload(image)):
        np.testing.assert_array_equal(decode_image(encoded, 64), expected)


@pytest.mark.parametrize("is_recompressed_jpeg", [True, False])
def test_jpeg_xl_orientation_in_codestream_and_exif_is_applied_once(is_recompressed_jpeg):
    exif = Image.Exif()
    exif.update({272: "Camera", 274: 6})
    jpeg_file = encode_test_image(create_test_image(), "JPEG", exif=exif)
    file = bytes(imagecodecs.jpegxl_encode_jpeg(jpeg_file))
    assert imagecodecs.jpegxl_info(file, keeporientation=True)["orientation"] == 6
    image = read_image(file if is_recompressed_jpeg else file.replace(b"jbrd", b"free"))
    assert (image.orientation, image.metadata.camera) == (6, "Camera")
    difference = np.abs(image.pixels.astype(int) - read_image(jpeg_file).pixels)
    assert difference.mean() <= (0 if is_recompressed_jpeg else 2)


def test_every_jpeg_xl_frame_is_read_and_truncation_is_an_error():
    frames = np.stack([create_test_image(), create_test_image(seed=1)])
    file = bytes(imagecodecs.jpegxl_encode(frames, effort=1))
    np.testing.assert_array_equal([page.read().pixels for page in read_pages(file)], frames)
    with pytest.raises(ImageError, match="damaged"):
        read_image(file[:2000])


def test_missing_decoders_name_their_extra():
    script = """
import sys
sys.modules["pillow_heif"] = sys.modules["imagecodecs"] = None
from tfedge import ImageError
from tfedge.imaging.reading import read_image
for source in (b"\\0\\0\\0\\x18ftypheic" + bytes(64), b"\\xff\\x0a" + bytes(64)):
    try:
        read_image(source)
    except ImageError as error:
        print(error)
"""
    command = [sys.executable, "-c", script]
    heif_error, jxl_error = subprocess.check_output(command, text=True).splitlines()
    assert "`heif` extra" in heif_error and "`jxl` extra" in jxl_error
