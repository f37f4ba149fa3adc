"""In-graph border detection and orientation, compared with NumPy and Pillow."""

import io
import struct
from dataclasses import replace

import cv2
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from tests.support import create_test_image, encode_test_image
from tfedge.imaging.encoding import encode_for_upload
from tfedge.imaging.orientation import apply_orientation, orient_boxes
from tfedge.imaging.reading import read_image
from tfedge.preprocessing.borders import find_content_box
from tfedge.preprocessing.orientation import (
    decode_orientation,
    invert_orientation_tensor,
    orient_box_tensor,
    orient_map_tensor,
)


def create_jpeg_with_exif(byte_order, *entries):
    """Encode a JPEG whose EXIF has these (tag, type, count, value) entries."""
    rows = [struct.pack(f"{byte_order}HHI{'H2x' if row[1] == 3 else 'I'}", *row) for row in entries]
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(
        f"{byte_order}HIH", 42, 8, len(rows)
    )
    return encode_test_image(
        create_test_image(), "JPEG", exif=b"Exif\0\0" + header + b"".join(rows) + bytes(4)
    )


@pytest.mark.parametrize("color", ["black", "white", "navy"])
@pytest.mark.parametrize("border", [(0, 21, 0, 30), (40, 0, 13, 0), (9, 9, 9, 9)])
@pytest.mark.parametrize(("file_format", "tolerance"), [("PNG", 0), ("JPEG", 8)])
def test_uniform_borders_are_detected(color, border, file_format, tolerance):
    bordered = ImageOps.expand(Image.fromarray(create_test_image(200, 300)), border, color)
    box = find_content_box(
        read_image(encode_test_image(bordered, file_format, quality=92, subsampling=0)).pixels
    ).numpy()
    expected = np.array([0, 0, 300, 200]) + border[:2] * 2
    np.testing.assert_allclose(box, expected, atol=tolerance)


def test_backdrop_blank_image_and_thin_strip_are_not_cropped():
    backdrop, strip = np.zeros((2, 200, 300, 3), np.uint8)
    cv2.circle(backdrop, (130, 110), 50, (200, 200, 200), -1)
    strip[90:120] = create_test_image(30, 300)
    for pixels in (backdrop, strip, np.zeros_like(strip), create_test_image(200, 300)):
        assert find_content_box(pixels).numpy().tolist() == [0, 0, 300, 200]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_graph_orientation_matches_numpy_and_pillow(orientation):
    files = [
        encode_test_image(create_test_image(), file_format, orientation)
        for file_format in ("JPEG", "PNG")
    ]
    files += [
        create_jpeg_with_exif(order, (256, 3, 1, 7), (274, value_type, 1, orientation))
        for order in "<>"
        for value_type in (3, 4)
    ]
    for file in files:
        assert decode_orientation(tf.constant(file)) == read_image(file).orientation == orientation
    pixels, boxes = create_test_image(6, 8), np.float32([[0.1, 0.2, 0.4, 0.9]])
    tag = tf.constant(orientation)
    oriented = orient_map_tensor(tf.constant(pixels[None]), tag)
    expected = ImageOps.exif_transpose(
        Image.open(io.BytesIO(encode_test_image(pixels, orientation=orientation)))
    )
    np.testing.assert_array_equal(oriented[0], expected)
    np.testing.assert_array_equal(apply_orientation(pixels, orientation), expected)
    np.testing.assert_array_equal(
        orient_map_tensor(oriented, invert_orientation_tensor(tag))[0], pixels
    )
    np.testing.assert_allclose(orient_box_tensor(boxes, tag), orient_boxes(boxes, orientation))


def test_missing_or_damaged_exif_decodes_to_orientation_1():
    truncated = create_jpeg_with_exif("<", (274, 3, 1, 6)).replace(b"II*\0\x08", b"II*\0\xf0")
    files_without_exif = [
        encode_test_image(create_test_image(), file_format) for file_format in ("JPEG", "PNG")
    ]
    for file in (
        *files_without_exif,
        truncated,
        create_jpeg_with_exif(">", (274, 3, 1, 77)),
        b"\xffExif\0\0",
        b"",
    ):
        assert decode_orientation(tf.constant(file)) == 1


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_upload_overrides_the_orientation_in_the_file(file_format):
    image = replace(
        read_image(encode_test_image(create_test_image(), file_format, 3)), orientation=8
    )
    assert decode_orientation(tf.constant(encode_for_upload(image))) == 8
    np.testing.assert_array_equal(read_image(encode_for_upload(image)).pixels, image.pixels)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_invalid_resolution_tag_preserves_pixels_and_orientation():
    file = create_jpeg_with_exif("<", (274, 3, 1, 6), (282, 5, 0, 8), (296, 3, 1, 2))
    image = read_image(file)
    assert (image.pixels.shape, image.orientation) == ((96, 128, 3), 6)
