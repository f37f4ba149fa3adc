"""The inputs on which a negative result is inconclusive."""

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base

from tests.imaging.helpers import detect_file
from tests.support import create_test_image, encode_test_image
from tfedge import Result
from tfedge.examples import EXAMPLE

PIXELS = create_test_image(480, 640)
LARGE_PIXELS = create_test_image(720, 1280)
SCREEN = np.pad(PIXELS, ((400, 400), (0, 0), (0, 0)), constant_values=255)
SCREENSHOT_XMP = b"<exif:UserComment>Screenshot</exif:UserComment>"


def encode_jpeg(pixels, quality=95, tags=(), **options):
    (exif := Image.Exif()).update(tags)
    return encode_test_image(pixels, "JPEG", quality=quality, exif=exif, **options)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        pytest.param(EXAMPLE, None, id="example"),
        pytest.param(PIXELS, None, id="array"),
        pytest.param(encode_test_image(PIXELS), None, id="PNG"),
        pytest.param(encode_jpeg(LARGE_PIXELS), None, id="JPEG 95"),
        pytest.param(
            encode_jpeg(LARGE_PIXELS, 75, {Base.Model: "X"}), None, id="camera at JPEG 75"
        ),
        pytest.param(encode_jpeg(SCREEN), None, id="scan with white margins"),
        pytest.param(encode_jpeg(PIXELS, 75), None, id="small at JPEG 75"),
        pytest.param(encode_jpeg(LARGE_PIXELS, 75), "recompressed", id="messenger"),
        pytest.param(
            encode_jpeg(PIXELS, 30, {Base.Model: "X"}), "heavily_compressed", id="JPEG 30"
        ),
        pytest.param(PIXELS[:120, :160], "too_small", id="thumbnail"),
        pytest.param(PIXELS // 64, "blank", id="dark"),
        pytest.param(encode_test_image(SCREEN), "screenshot", id="flat PNG"),
        pytest.param(encode_jpeg(PIXELS, xmp=SCREENSHOT_XMP), "screenshot", id="XMP"),
        pytest.param(
            encode_jpeg(PIXELS, tags={IFD.Exif: {Base.UserComment: b"ASCII\0\0\0Screenshot"}}),
            "screenshot",
            id="EXIF",
        ),
    ],
)
def test_reason_depends_on_the_input(source, expected):
    assert detect_file(source).inconclusive == expected


@pytest.mark.parametrize(
    ("score", "tampered", "label"),
    [(0.1, False, "inconclusive"), (0.9, True, "tampered"), (None, None, "map only, no verdict")],
)
def test_only_a_negative_is_labeled_inconclusive(score, tampered, label):
    result = Result.from_dict(detect_file(encode_jpeg(PIXELS, 30), score=score).to_dict())
    assert (result.tampered, result.inconclusive) == (tampered, "heavily_compressed")
    assert result.label_scores == {label: score}


def test_negative_on_a_good_input_is_conclusive():
    assert detect_file(PIXELS).label_scores == {"no tampering found": 0.1}
