"""The images that a PDF's pages draw."""

import io
import zlib

import numpy as np
import pikepdf
import pytest
from pikepdf import Dictionary, Name
from PIL import Image, ImageChops

from tests.support import create_test_image, encode_test_image
from tfedge.errors import ImageError
from tfedge.imaging import pages
from tfedge.imaging.pages import read_pages
from tfedge.imaging.reading import read_image

SCAN = encode_test_image(create_test_image(), "JPEG")
LOGO = encode_test_image(create_test_image(16, 16, seed=1), "JPEG")
DRAW_SCAN = b"q 128 0 0 96 0 0 cm /Scan Do Q "


@pytest.fixture(name="document")
def create_document():
    return pikepdf.new()


def add_image(document, content, size=(128, 96), **entries):
    defaults = {"Filter": Name.DCTDecode, "ColorSpace": Name.DeviceRGB, "BitsPerComponent": 8}
    return document.make_stream(
        content, Subtype=Name.Image, Width=size[0], Height=size[1], **defaults | entries
    )


def add_page(document, content, **images):
    page = document.add_blank_page(page_size=(300, 300))
    images = {
        "Scan": add_image(document, SCAN),
        "Logo": add_image(document, LOGO, (16, 16)),
    } | images
    page.Contents = document.make_stream(content)
    page.Resources = Dictionary(XObject=Dictionary(**images))
    return page


def add_content_stream(document, page, content, **entries):
    resources = Dictionary(XObject=page.Resources.XObject)
    return document.make_stream(content, BBox=[0, 0, 128, 96], Resources=resources, **entries)


def serialize_document(document, **options):
    document.save(output := io.BytesIO(), **options)
    return output.getvalue()


def read_jpegs(file):
    return [(page.number, page.read().encoded_file) for page in read_pages(file)]


def read_pixels(document):
    return [page.read().pixels for page in read_pages(serialize_document(document))]


def test_pages_list_only_the_images_that_they_draw_once_each(document, caplog):
    add_page(document, b"/Logo Do 1 0 0 1 50 50 cm /Logo Do")
    add_page(document, b"")
    add_page(document, DRAW_SCAN)
    assert read_jpegs(serialize_document(document)) == [(1, LOGO), (3, SCAN)]
    assert not caplog.text


@pytest.mark.parametrize("subtype", ["/Stamp", "/Widget"])
@pytest.mark.parametrize(("flags", "expected"), [(4, [LOGO, SCAN]), (2, [LOGO])], ids=["on", "off"])
def test_visible_annotations_are_read(document, subtype, flags, expected):
    page = add_page(document, b"/Logo Do")
    appearance = Dictionary(N=add_content_stream(document, page, DRAW_SCAN, Subtype=Name.Form))
    page.Annots = [Dictionary(Subtype=Name(subtype), F=flags, Rect=[9, 9, 99, 99], AP=appearance)]
    assert read_jpegs(serialize_document(document)) == [(1, file) for file in expected]


def test_tiling_pattern_jpeg_is_read_as_stored_on_the_page_that_uses_it(document):
    first_page = add_page(document, b"/Logo Do")
    page = add_page(document, b"/Pattern cs /Tile scn 0 0 200 200 re f")
    entries = {"PatternType": 1, "PaintType": 1, "TilingType": 1, "XStep": 128, "YStep": 96}
    page.Resources.Pattern = Dictionary(
        Tile=add_content_stream(document, page, DRAW_SCAN, **entries)
    )
    first_page.Resources = page.Resources
    assert read_jpegs(serialize_document(document)) == [(1, LOGO), (2, SCAN)]


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("matrix", [b"1 0 0 1 0 0", b"0.37 0 0 0.41 30.3 41.7", b"0 1 -1 0 200 20"])
@pytest.mark.parametrize("patch", [b"16 0 0 16 32 48 cm /Logo Do", b"1 g 32 48 16 16 re f"])
def test_patch_is_composited_on_the_unresampled_scan(document, rotation, matrix, patch):
    page = add_page(document, matrix + b" cm " + DRAW_SCAN + patch)
    page.Rotate, page.MediaBox = rotation, [-10, -20, 300, 400]
    stored, composite, *_ = read_pixels(document)
    expected = read_image(LOGO).pixels if b"Logo" in patch else np.full((16, 16, 3), 255)
    # The renderer may stretch the patch by a pixel.
    assert np.abs(composite[32:48, 32:48] - expected.astype(int)).mean() < 20
    composite[31:49, 31:49] = stored[31:49, 31:49]
    np.testing.assert_array_equal(composite, read_image(SCAN).pixels)


@pytest.mark.parametrize("has_decode_array", [False, True])
def test_cmyk_polarity_follows_the_decode_array(document, has_decode_array):
    cyan = Image.new("CMYK", (128, 96), (255, 0, 0, 0))
    # Pillow inverts CMYK samples when it writes a JPEG.
    file = encode_test_image(cyan if has_decode_array else ImageChops.invert(cyan), "JPEG")
    entries = {"Decode": [1, 0] * 4} if has_decode_array else {}
    scan = add_image(document, file, ColorSpace=Name.DeviceCMYK, **entries)
    add_page(document, DRAW_SCAN, Scan=scan)
    red, green, blue = read_pixels(document)[0][0, 0]
    assert red < 30 and green > 150 and blue > 220


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf", b"Content-Type: application/pdf\r\n\r\n"])
def test_aes_with_empty_password_opens_after_any_prefix(document, prefix):
    add_page(document, DRAW_SCAN)
    file = serialize_document(document, encryption=pikepdf.Encryption(owner="owner", user=""))
    assert read_jpegs(prefix + file) == [(1, SCAN)]


def test_lossless_scan_over_25_megapixels_opens(document):
    content = zlib.compress(b"\x10\x20\x30" * 5100**2, 1)
    scan = add_image(document, content, (5100, 5100), Filter=Name.FlateDecode)
    add_page(document, DRAW_SCAN, Scan=scan)
    [pixels] = read_pixels(document)
    assert pixels.shape == (5100, 5100, 3) and pixels[-1, -1].tolist() == [16, 32, 48]


def test_errors_name_their_cause(document, monkeypatch):
    add_page(document, b"")
    with pytest.raises(ImageError, match="has no images"):
        read_pixels(document)
    with pytest.raises(ImageError, match="password"):
        read_pages(serialize_document(document, encryption=pikepdf.Encryption(user="secret")))
    add_page(document, DRAW_SCAN + b"/Logo Do", Scan=add_image(document, SCAN, (16000, 16000)))
    with pytest.raises(ImageError, match="limit of 250 megapixels"):
        read_pixels(document)
    monkeypatch.setattr(pages, "MAX_PAGES", 1)
    with pytest.raises(ImageError, match="count is over the limit of 1"):
        read_pixels(document)
