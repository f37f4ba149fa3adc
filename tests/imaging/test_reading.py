"""Reading images: color modes, invalid input, truncation and metadata."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import (
    SHARED_DIRECTORY,
    create_noise_patch_example,
    create_png_with_header_size,
    create_test_image,
    encode_test_image,
    requires_shared_data,
    save_test_image,
)
from tfedge.errors import ImageError
from tfedge.imaging import jpeg, reading
from tfedge.imaging.encoding import transcode_for_graph
from tfedge.imaging.orientation import apply_orientation
from tfedge.imaging.pages import read_pages
from tfedge.imaging.reading import find_images, read_image
from tfedge.preprocessing.decoding import decode_image


def test_16_bit_transparent_and_cmyk_files_convert_to_rgb():
    assert (
        read_image(encode_test_image(np.full((4, 4), 128 * 257, np.uint16))).pixels[0, 0].tolist()
        == [128] * 3
    )
    assert read_image(encode_test_image(np.zeros((4, 4, 4), np.uint8))).pixels.min() == 255
    cyan = encode_test_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")
    np.testing.assert_allclose(read_image(cyan).pixels[0, 0], [0, 255, 255], atol=2)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
def test_orientation_is_applied_exactly_once(file_format):
    file = encode_test_image(create_test_image(), file_format, orientation=6, lossless=True)
    for image in (read_image(file), read_image(transcode_for_graph(file))):
        np.testing.assert_array_equal(
            apply_orientation(image.pixels, image.orientation), np.rot90(create_test_image(), -1)
        )


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1", "LAB"])
def test_banded_conversion_matches_pillow(monkeypatch, mode):
    monkeypatch.setattr("tfedge.imaging.pixels.BAND_PIXELS", 1000)
    file = encode_test_image(Image.fromarray(create_test_image(150, 91)).convert(mode), "TIFF")
    np.testing.assert_array_equal(
        read_image(file).pixels, Image.open(io.BytesIO(file)).convert("RGB")
    )


def test_damaged_exif_is_ignored():
    image = read_image(encode_test_image(create_test_image(), exif=b"Exif\0\0not a TIFF header"))
    np.testing.assert_array_equal(image.pixels, create_test_image())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"plain text", "not an image"),
        (encode_test_image(create_test_image(), "JPEG")[:-400], "truncated"),
        (encode_test_image(create_test_image())[:-4000], "truncated"),
        (create_png_with_header_size(20000, 15000), "limit of 250"),
        (create_png_with_header_size(90000, 90000), "limit of 250"),
        ("no such file.jpg", "No such file"),
        (np.zeros((8, 8, 3), int), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), "must be uint8"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (np.full((8, 8, 3), np.nan), "floats must be in"),
        (np.linspace(-2.1, 2.6, 192).reshape(8, 8, 3), "floats must be in"),
    ],
    ids=range(12),
)
def test_invalid_input_error_names_its_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        read_image(source)


def test_find_images_skips_other_files_and_link_cycles(tmp_path):
    expected = [
        save_test_image(tmp_path / "A b.JPG"),
        save_test_image(tmp_path / "деревня/写真.png"),
    ]
    for other_name in ("Thumbs.db", "._A b.JPG", "notes.txt"):
        (tmp_path / other_name).write_bytes(b"x")
    (tmp_path / "деревня/up").symlink_to(tmp_path)
    assert find_images(tmp_path) == expected


@requires_shared_data
def test_every_supported_format_transcodes_losslessly():
    paths = find_images(SHARED_DIRECTORY / "data/formats")
    assert len(paths) > 60
    for path in paths:
        image, stored = read_image(path), transcode_for_graph(path.read_bytes())
        assert Image.open(io.BytesIO(stored)).format in ("JPEG", "MPO", "PNG")
        np.testing.assert_array_equal(read_image(stored).pixels, image.pixels, str(path))
        np.testing.assert_array_equal(
            decode_image(stored, 64, assume_graph_decodable=True), image.pixels, str(path)
        )
        assert read_image(stored).orientation == image.orientation


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("has_gray_corner", [False, True])
def test_jpeg_truncation_is_detected_regardless_of_end_marker(options, has_gray_corner):
    pixels = create_noise_patch_example(1, 128).pixels
    pixels[-32:, -32:] = 128 if has_gray_corner else 30
    file = encode_test_image(pixels, "JPEG", quality=90, **options)
    for complete in (
        file + b"trailer",
        file[:-2],
        file[:-2] + encode_test_image(create_test_image(), "JPEG"),
        file[:-2] + np.random.default_rng(0).bytes(3000),
    ):
        np.testing.assert_array_equal(read_image(complete).pixels, read_image(file).pixels)
        np.testing.assert_array_equal(
            decode_image(transcode_for_graph(complete), 64), read_image(file).pixels
        )
    for fraction, ending in product((0.3, 0.6, 0.9), (b"", b"\xff\xd9")):
        with pytest.raises(ImageError, match="truncated"):
            read_image(file[: int(fraction * len(file))] + ending)


def test_12_bit_jpeg_and_float_tiff_errors_name_the_format():
    file = bytearray(encode_test_image(create_test_image(), "JPEG"))
    file[file.index(b"\xff\xc0") + 4] = 12
    floats = cv2.imencode(
        ".tif", create_test_image() / np.float32(255), [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    )[1]
    for source, cause in ((file, "over 8 bits"), (floats, "float color")):
        with pytest.raises(ImageError, match=cause):
            read_image(bytes(source))


def test_jpeg_in_pdf_is_read_as_stored():
    file = encode_test_image(create_test_image(), "PDF")
    [page] = read_pages(file)
    assert page.read().encoded_file in file


def test_camera_date_and_software_are_read_from_exif():
    exif = Image.Exif()
    exif.update({271: "Apple", 272: "iPhone 15", 305: "Photoshop\0", 306: "2026:03:04 05:06:07"})
    metadata = read_image(encode_test_image(create_test_image(), "JPEG", exif=exif)).metadata
    assert metadata == (False, "Apple iPhone 15", "2026-03-04 05:06:07", "Photoshop")


@pytest.mark.parametrize(
    "options", [{"subsampling": index} for index in range(3)] + [{"keep_rgb": True}]
)
@pytest.mark.parametrize("progressive", [False, True])
def test_intact_jpeg_is_decoded_to_pillows_pixels_without_pillow(monkeypatch, options, progressive):
    pixels = create_noise_patch_example(1, 77).pixels
    files = [
        encode_test_image(pixels, "JPEG", progressive=progressive, **options),
        encode_test_image(pixels[..., 0], "JPEG", progressive=progressive),
    ]
    monkeypatch.delattr(reading, "decode_frame")
    for file in files:
        expected = Image.open(io.BytesIO(file)).convert("RGB")
        np.testing.assert_array_equal(read_image(file).pixels, expected)


def test_progressive_jpeg_without_its_last_scan_is_rejected():
    file = encode_test_image(create_test_image(), "JPEG", progressive=True)
    with pytest.raises(ImageError, match="truncated"):
        read_image(file[: file.rindex(b"\xff\xda")] + jpeg.END_MARKER)


@pytest.mark.parametrize(
    ("file_format", "progressive", "max_pixels", "expected_concurrency"),
    [("PNG", False, 0, 1), ("PNG", False, 10**6, 2), ("JPEG", True, 0, 1), ("JPEG", False, 0, 2)],
)
def test_only_large_images_that_need_buffers_are_decoded_sequentially(
    monkeypatch, file_format, progressive, max_pixels, expected_concurrency
):
    monkeypatch.setattr(reading, "MAX_CONCURRENT_DECODE_PIXELS", max_pixels)
    barrier, concurrency = threading.Barrier(2), [1]

    def wait_and_allocate(width, height):
        with suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=0.3 if expected_concurrency == 1 else 60)
            concurrency.append(2)
        return np.empty((height, width, 3), np.uint8)

    for module in ("reading", "pixels"):
        monkeypatch.setattr(f"tfedge.imaging.{module}.allocate_pixels", wait_and_allocate)
    file = encode_test_image(create_test_image(), file_format, progressive=progressive)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(read_image, [file] * 2))
    assert max(concurrency) == expected_concurrency
