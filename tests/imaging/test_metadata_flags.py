"""`metadata_flags`, `gps` and `jpeg_quality`."""

import io
import json
import struct

import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

from tests.imaging.helpers import detect_file
from tests.support import create_test_image, encode_test_image
from tfedge import Result
from tfedge.imaging.provenance.fields import ProvenanceOptions
from tfedge.imaging.provenance.thumbnail import read_exif_thumbnail
from tfedge.imaging.reading import read_image

PIXELS = create_test_image(480, 640)
THUMBNAIL = cv2.resize(PIXELS, (160, 120), interpolation=cv2.INTER_AREA)
THUMBNAIL_FILE = encode_test_image(THUMBNAIL, "JPEG")
CAPTURE_DATE = "2026:03:04 23:30:00"
POSITION_TAGS = {
    GPS.GPSLatitudeRef: "S",
    GPS.GPSLatitude: (33, 51, 36),
    GPS.GPSLongitudeRef: "E",
    GPS.GPSLongitude: (151, 12, 0),
}


def encode_with_thumbnail(pixels, thumbnail_file=THUMBNAIL_FILE, orientation=1):
    """Encode a JPEG whose IFD0, at offset 8, links to an IFD1 at 26, with its file at 56."""
    entries = 513, 4, 1, 56, 514, 4, 1, len(thumbnail_file)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH HHII I", 8, 1, 274, 3, 1, orientation, 26)
    exif += struct.pack("<H HHII HHII I", 2, *entries, 0) + thumbnail_file
    return encode_test_image(np.ascontiguousarray(pixels), "JPEG", exif=exif)


def encode_with_tags(tags, gps_tags=None, modified=None):
    exif = Image.Exif()
    exif.update({IFD.Exif: tags, IFD.GPSInfo: gps_tags or {}, Base.DateTime: modified or ""})
    return encode_test_image(create_test_image(), "JPEG", exif=exif)


def paste_patch(pixels):
    pixels = pixels.copy()
    pixels[200:248, 300:364] += 128  # 1% of the area.
    return pixels


@pytest.mark.parametrize(
    ("pixels", "is_flagged"),
    [
        pytest.param(PIXELS, False, id="unchanged"),
        pytest.param(PIXELS[::2, ::2], False, id="resized"),
        pytest.param(np.rot90(PIXELS), False, id="rotated"),
        pytest.param(PIXELS // 2 + 100, False, id="brightened"),
        pytest.param(PIXELS[..., 1], False, id="grayscale"),
        pytest.param(PIXELS[8:, 10:], False, id="camera margin"),
        pytest.param(create_test_image(480, 640, seed=1), True, id="another scene"),
        pytest.param(PIXELS[:, ::-1], True, id="flipped"),
        pytest.param(PIXELS[60:-60], True, id="cropped to 16:9"),
        pytest.param(PIXELS[90:, 120:], True, id="cropped to 4:3"),
        pytest.param(paste_patch(PIXELS), True, id="local change"),
    ],
)
def test_thumbnail_mismatch(pixels, is_flagged):
    result = detect_file(encode_with_thumbnail(pixels))
    assert result.metadata_flags == ("thumbnail_mismatch",) * is_flagged


def test_letterboxed_cropped_blank_and_damaged_thumbnails_are_not_flagged():
    letterboxed = np.pad(THUMBNAIL[15:-15], ((15, 15), (0, 0), (0, 0)))
    files = [encode_test_image(t, "JPEG") for t in (letterboxed, THUMBNAIL[15:-15, 20:-20])]
    files += encode_test_image(0 * THUMBNAIL, "JPEG"), THUMBNAIL_FILE[:700], b"not an image"
    for file in files:
        assert detect_file(encode_with_thumbnail(PIXELS[60:-60], file)).metadata_flags == ()


@pytest.mark.parametrize("size", [(1, 1), (1, 4000), (4000, 1), (130, 640)])
def test_extreme_sizes_are_compared_without_an_error(size):
    pixels = create_test_image(*size, seed=1)
    expected = ("thumbnail_mismatch",) * (min(size) > 1)
    assert detect_file(encode_with_thumbnail(pixels)).metadata_flags == expected
    thumbnail_file = encode_test_image(pixels, "JPEG")
    assert detect_file(encode_with_thumbnail(PIXELS, thumbnail_file)).metadata_flags == expected


def test_letterboxed_content_narrower_than_its_border_is_a_mismatch():
    thumbnail = np.pad(np.full((32, 8, 3), 255, np.uint8), ((0, 0), (76, 76), (0, 0)))
    file = encode_with_thumbnail(create_test_image(640, 130), encode_test_image(thumbnail))
    assert detect_file(file).metadata_flags == ("thumbnail_mismatch",)


def test_thumbnail_is_returned_upright():
    actual = read_exif_thumbnail(read_image(encode_with_thumbnail(PIXELS, orientation=6)))
    np.testing.assert_array_equal(actual, np.rot90(Image.open(io.BytesIO(THUMBNAIL_FILE)), -1))
    assert read_exif_thumbnail(read_image(PIXELS)) is None


@pytest.mark.parametrize(
    ("size", "is_flagged"),
    [((128, 96), False), ((3000, 4000), False), ((0, 0), False), ((4000, 2250), True)],
)
def test_dimension_mismatch(size, is_flagged):
    file = encode_with_tags({Base.ExifImageWidth: size[0], Base.ExifImageHeight: size[1]})
    assert detect_file(file).metadata_flags == ("dimension_mismatch",) * is_flagged


@pytest.mark.parametrize(
    ("modified", "digitized", "gps_date", "is_flagged"),
    [
        (CAPTURE_DATE, CAPTURE_DATE, "2026:03:05", False),
        ("2026:09:01 00:00:00", "", "", False),
        ("2026:03:04 11:30:00", "2002:12:08 12:00:00", "1970:01:01", False),
        ("0000:00:00 00:00:00", "    :  :     :  :  ", "x", False),
        ("2026:03:01 23:30:00", CAPTURE_DATE, "", True),
        (CAPTURE_DATE, "2025:03:04 23:30:00", "", True),
        (CAPTURE_DATE, CAPTURE_DATE, "2026:03:06", True),
    ],
)
def test_date_mismatch(modified, digitized, gps_date, is_flagged):
    tags = {Base.DateTimeOriginal: CAPTURE_DATE, Base.DateTimeDigitized: digitized}
    file = encode_with_tags(tags, {GPS.GPSDateStamp: gps_date}, modified)
    assert detect_file(file).metadata_flags == ("date_mismatch",) * is_flagged


def test_position_is_output_only_on_request():
    file = encode_with_tags({}, POSITION_TAGS)
    assert detect_file(file).to_dict()["gps"] is None
    row = json.loads(json.dumps(detect_file(file, ProvenanceOptions(gps=True)).to_dict()))
    assert row["gps"] == {"latitude": -33.86, "longitude": 151.2}
    assert Result.from_dict(row).gps == (-33.86, 151.2)


@pytest.mark.parametrize(
    "tags",
    [
        {GPS.GPSLatitude: (IFDRational(0, 0),) * 3},
        {GPS.GPSLatitude: (91, 0, 0)},
        {GPS.GPSLatitudeRef: ""},
        {GPS.GPSLatitude: (0, 0, 0), GPS.GPSLongitude: (0, 0, 0)},
    ],
)
def test_invalid_position_is_omitted(tags):
    file = encode_with_tags({}, POSITION_TAGS | tags)
    assert detect_file(file, ProvenanceOptions(gps=True)).gps is None


@pytest.mark.parametrize("quality", [5, 30, 50, 75, 92, 100])
def test_jpeg_quality_is_exact_for_libjpeg_tables(quality):
    assert detect_file(encode_test_image(PIXELS, "JPEG", quality=quality)).jpeg_quality == quality


def test_other_formats_have_no_jpeg_quality():
    assert detect_file(encode_test_image(PIXELS)).jpeg_quality is None
