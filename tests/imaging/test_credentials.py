"""Content Credentials, and the other declarations of AI."""

import io
import json
import pickle
import socket
import subprocess
import sys
import zlib
from html import escape

import pikepdf
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import PngInfo

from tests.imaging.helpers import detect_file
from tests.imaging.signing import SOURCE_TYPE_PREFIX, sign_file, write_trust_list
from tests.support import create_test_image, encode_test_image
from tfedge import DataError, Result
from tfedge.examples import EXAMPLE
from tfedge.imaging import jpeg
from tfedge.imaging.metadata import C2PA_SIGNATURE, XMP_EXTENSION_PREFIX
from tfedge.imaging.provenance.fields import ProvenanceOptions

PIXELS = create_test_image()
JPEG, PNG = (encode_test_image(PIXELS, file_format) for file_format in ("JPEG", "PNG"))
VALID = "valid", "Camera Maker", None, None
CHANGED = "invalid", "Camera Maker", None, "the file was changed after it was signed"
AI_SOURCE_TYPE = SOURCE_TYPE_PREFIX + "trainedAlgorithmicMedia"
TC260_LABEL = json.dumps({"Label": "1", "ContentProducer": "0011", "ProduceID": "7"})
PARAMETERS = "a dented car\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: 1"


def replace_scan(signed_file):
    """Replace the pixels of a signed JPEG, and keep its manifest."""
    other, marker = encode_test_image(create_test_image(seed=1), "JPEG"), b"\xff\xda\0\x0c"
    return signed_file[: signed_file.rindex(marker)] + other[other.rindex(marker) :]


def create_pdf(jpeg_file):
    with pikepdf.open(io.BytesIO(encode_test_image(PIXELS, "PDF"))) as document:
        document.pages[0].Resources.XObject.image.write(jpeg_file, filter=pikepdf.Name.DCTDecode)
        document.save(output := io.BytesIO())
    return output.getvalue()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "AVIF", "PDF"])
def test_manifest_is_validated_in_each_format(file_format):
    file = encode_test_image(PIXELS, file_format)
    unsigned = detect_file(file)
    assert (unsigned.content_credentials, unsigned.declares_ai) == (None, False)
    result = detect_file(sign_file(file, file_format.lower(), "trainedAlgorithmicMedia"))
    assert (result.content_credentials, result.declares_ai) == (VALID, True)


@pytest.mark.parametrize("compress", [False, True])
def test_replaced_pixels_are_invalid_and_keep_the_ai_declaration(compress):
    file = sign_file(JPEG, source_type="compositeWithTrainedAlgorithmicMedia", compress=compress)
    assert (b"AlgorithmicMedia" in file) != compress
    results = detect_file(file), detect_file(replace_scan(file))
    assert [result.content_credentials for result in results] == [VALID, CHANGED]
    assert all(result.declares_ai for result in results)


def test_changed_or_damaged_manifest_is_invalid():
    file = sign_file(JPEG, source_type="trainedAlgorithmicMedia")
    changed = detect_file(file.replace(b"trainedAlgorithmicMedia", b"digitalCapture".ljust(23)))
    assert changed.content_credentials.reason == "the manifest was changed after it was signed"
    start = file.index(C2PA_SIGNATURE) + 40
    damaged = detect_file(file[:start] + bytes(200) + file[start + 200 :]).content_credentials
    assert damaged.status == "invalid"
    assert damaged.reason.startswith("the manifest is unreadable")


def test_signer_is_trusted_only_if_valid_and_under_a_listed_root(tmp_path):
    file, path = sign_file(JPEG), tmp_path / "roots.pem"
    listed = ProvenanceOptions(trust_list=write_trust_list(path, "Other", "Root"))
    unlisted = ProvenanceOptions(trust_list=write_trust_list(path, "Other"))
    path.unlink()  # Beam workers receive the certificates, and need not see the file.
    result = detect_file(file, pickle.loads(pickle.dumps(listed)))
    assert result.content_credentials == ("valid", "Camera Maker", True, None)
    assert detect_file(file, unlisted).content_credentials == ("valid", "Camera Maker", False, None)
    assert detect_file(replace_scan(file), listed).content_credentials.trusted is False
    assert listed.trust_list_id != unlisted.trust_list_id
    row = json.loads(json.dumps(result.to_dict()))
    assert Result.from_dict(row).content_credentials == result.content_credentials


def test_unusable_trust_list_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"cannot read the trust list .*roots\.pem"):
        ProvenanceOptions(trust_list=tmp_path / "roots.pem")
    (tmp_path / "roots.pem").write_text("")
    with pytest.raises(DataError, match="must contain PEM certificates"):
        ProvenanceOptions(trust_list=tmp_path / "roots.pem")


def test_invalid_image_is_reported_inside_a_validly_signed_pdf():
    assert detect_file(create_pdf(sign_file(JPEG))).content_credentials == VALID
    file = sign_file(create_pdf(replace_scan(sign_file(JPEG))), "pdf")
    assert detect_file(file).content_credentials == CHANGED


def test_remote_manifest_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        file = sign_file(PNG, "png", remote_url=f"http://127.0.0.1:{server.getsockname()[1]}/m")
        assert detect_file(file + C2PA_SIGNATURE).content_credentials is None
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_signature_bytes_outside_a_manifest_are_ignored():
    for file_format in ("PNG", "BMP"):
        file = encode_test_image(PIXELS, file_format) + C2PA_SIGNATURE
        assert detect_file(file).content_credentials is None


def test_unsigned_file_does_not_import_c2pa():
    script = f"""
import sys
from tfedge.imaging.reading import read_image
from tfedge.structures import Predictions, Result
Result.from_predictions("", Predictions(), read_image({str(EXAMPLE)!r}), 0.5)
assert not {{"c2pa", "cryptography"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ({}, False),
        ({"source_type": "algorithmicMedia"}, False),
        ({"description": "Not trainedAlgorithmicMedia"}, False),
        ({"description": "Generated with AI"}, True),
    ],
)
def test_ai_declaration_in_an_action(action, expected):
    assert detect_file(sign_file(JPEG, **action)).declares_ai == expected


@pytest.mark.parametrize(
    ("xmp", "expected"),
    [
        (f'<d e:DigitalSourceType="{AI_SOURCE_TYPE}"/>', True),
        (f"<e:DigitalSourceType>{AI_SOURCE_TYPE}</e:DigitalSourceType>", True),
        (f"<e:DigitalSourceType>\n <rdf:Bag>\n <rdf:li>{AI_SOURCE_TYPE}</rdf:li>", True),
        (f'<d e:DigitalSourceType="{SOURCE_TYPE_PREFIX}digitalCapture"/>', False),
        (f'<d e:DigitalSourceType="{SOURCE_TYPE_PREFIX}algorithmicMedia"/>', False),
        ('<d e:AISystemUsed="DALL-E"/>', True),
        ("<e:AISystemUsed>DALL-E</e:AISystemUsed>", True),
        ('<d e:AISystemUsed="" e:City="Oslo"/>', False),
        ("<e:AISystemUsed> </e:AISystemUsed>\n<rdf:Description/>", False),
        (f"<TC260:AIGC>{TC260_LABEL}</TC260:AIGC>", True),
        (f'<d TC260:AIGC="{escape(TC260_LABEL)}"/>', True),
        ('<d xmp:Label="1" dc:title="AIGC conference"/>', False),
    ],
)
def test_ai_declaration_in_xmp(xmp, expected):
    (info := PngInfo()).add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    files = [encode_test_image(PIXELS, name, xmp=xmp.encode()) for name in ("JPEG", "WEBP")]
    parts = (XMP_EXTENSION_PREFIX + bytes(40) + part.encode() for part in (xmp[:12], xmp[12:]))
    files.append(JPEG[:2] + b"".join(jpeg.encode_segment(jpeg.APP1, p) for p in parts) + JPEG[2:])
    with pikepdf.open(io.BytesIO(create_pdf(JPEG))) as document:
        document.Root.Metadata = document.make_stream(xmp.encode())
        document.save(pdf := io.BytesIO(), fix_metadata_version=False)
    files += encode_test_image(PIXELS, pnginfo=info), pdf.getvalue()
    assert [detect_file(file).declares_ai for file in files] == [expected] * len(files)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("parameters", PARAMETERS, True),
        ("parameters", '{"sui_image_params": {"prompt": "a car"}}', True),
        ("parameters", "exposure=3 gain=2", False),
        ("prompt", '{"3": {"class_type": "KSampler"}}', True),
        ("prompt", '{"3": {"class_type": "ImageScale"}}', False),
        ("AIGC", TC260_LABEL, True),
        ("AIGC", TC260_LABEL.replace('"1"', '"0"'), False),
    ],
)
def test_ai_declaration_in_png_text(key, text, expected):
    (info := PngInfo()).add_text(key, text)
    assert detect_file(encode_test_image(PIXELS, pnginfo=info)).declares_ai == expected


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        (b"UNICODE\0" + PARAMETERS.encode("utf-16-be"), True),
        (b'ASCII\0\0\0{"AIGC": %b}' % TC260_LABEL.encode(), True),
        (b"ASCII\0\0\0Steps: 20, to the front door", False),
    ],
)
def test_ai_declaration_in_exif_comment(comment, expected):
    (exif := Image.Exif())[IFD.Exif] = {Base.UserComment: comment}
    assert detect_file(encode_test_image(PIXELS, "JPEG", exif=exif)).declares_ai == expected


def test_ai_declaration_in_pdf_info_and_compressed_xmp():
    xmp = zlib.compress(b'<d e:AISystemUsed="DALL-E"/>')
    for key in ("/AIGC", "/Metadata"):
        with pikepdf.open(io.BytesIO(create_pdf(JPEG))) as document:
            if key == "/AIGC":
                document.docinfo[key] = TC260_LABEL
            else:
                document.Root[key] = document.make_stream(xmp, Filter=pikepdf.Name.FlateDecode)
            document.save(
                pdf := io.BytesIO(),
                fix_metadata_version=False,
                compress_streams=False,
                stream_decode_level=pikepdf.StreamDecodeLevel.none,
            )
        assert b"DALL-E" not in pdf.getvalue()
        assert detect_file(pdf.getvalue()).declares_ai
