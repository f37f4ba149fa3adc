"""`detect` on ZIP archives, Office documents and emails."""

import base64
import io
import json
import struct
import subprocess
import sys
import threading
import zipfile
from email.message import EmailMessage
from pathlib import Path

import numpy as np
import pytest

from tests.cli.helpers import FakePredictor, both_formats, encode_pages, read_rows
from tests.support import encode_test_image
from tfedge.imaging.containers import members
from tfedge.imaging.containers.entries import read_picture


def create_pixels(score_percent):
    return np.full((8, 8, 3), score_percent, np.uint8)


def encode_image(score_percent, file_format="PNG"):
    return encode_test_image(create_pixels(score_percent), file_format)


def encode_zip(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def create_email(attachments):
    message = EmailMessage()
    message["Received"], message["From"] = "by example.com", "a@example.com"
    message.set_content("See the attachments.")
    for name, content in attachments.items():
        options = {"maintype": "application", "subtype": "octet-stream"}
        message.add_attachment(content, filename=name, **options if type(content) is bytes else {})
    return message


def patch_directory_entry(archive, offset, value):
    """Overwrite a 32-bit field in the last entry of the central directory."""
    struct.pack_into("<I", content := bytearray(archive), archive.rindex(b"PK\1\2") + offset, value)
    return bytes(content)


@pytest.fixture(name="detect_content")
def create_detect_content(detect):
    """Return a function that gives each row of a file as (member, score or error)."""

    def detect_content(content, expected_status=0):
        Path("file").write_bytes(content)
        detect("file", "--json", expected_status=expected_status)
        rows = map(json.loads, detect.output.splitlines())
        return [(row.get("member"), row.get("error") or row["score"]) for row in rows]

    return detect_content


@both_formats
def test_nested_members_get_rows_maps_and_cards_and_resume(detect, results_name):
    markup = {"[Content_Types].xml": b"<Types/>", "_rels/.rels": b""}
    document = encode_zip(markup | {"word/media/image1.png": encode_image(60)})
    forwarded = create_email({"schäden.docx": document})
    files = {
        "images/": b"",
        "../escape.jpg": encode_image(10, "JPEG"),
        "mail.eml": create_email(
            {"no-extension": encode_image(20), "fw.eml": forwarded}
        ).as_bytes(),
        "scan.tif": encode_pages("TIFF", create_pixels(30), create_pixels(70)),
        "empty.xlsx": encode_zip(markup),
        "notes.xml": b"<a/>",
        "__MACOSX/._scan.tif": b"\0\5\x16\7",
        "._copy.png": encode_image(20),
    }
    Path("claims").mkdir()
    Path("claims/a.zip").write_bytes(content := encode_zip(files))
    arguments = "claims", "--out", results_name, "--masks", "m", "--report", "r.html"
    for predicted_count in (6, 0):
        assert detect(*arguments) == predicted_count
        page = Path("r.html").read_text()
        assert "a.zip/mail.eml/fw.eml/schäden.docx/word/media/image1.png" in page
        assert "a.zip/notes.xml" in page and "moved or changed" not in page
    rows = read_rows(results_name)
    assert [(row["member"], row["error"] or float(row["score"])) for row in rows] == [
        ("../escape.jpg", 0.1),
        ("mail.eml/no-extension", 0.2),
        ("mail.eml/fw.eml/schäden.docx/word/media/image1.png", 0.6),
        ("scan.tif", 0.3),
        ("scan.tif", 0.7),
        ("empty.xlsx", "it contains no images"),
        ("notes.xml", "not an image, a PDF or a supported container"),
        ("__MACOSX/._scan.tif", "hidden"),
        ("._copy.png", 0.2),
    ]
    assert [row["same_as"] for row in rows if row["same_as"]] == [
        "claims/a.zip/mail.eml/no-extension"
    ]
    images = [read_picture(content, int(row["picture"])) for row in rows if not row["error"]]
    assert [image.pixels[0, 0, 0] for image in images] == [10, 20, 60, 30, 70, 20]
    assert {Path(row["mask"]) for row in rows if row["mask"]} == set(Path("m").iterdir())
    assert len(list(Path("m").iterdir())) == 6 and not list(Path("..").rglob("escape.jpg"))


@pytest.mark.parametrize(
    ("prefix", "newline"), [(b"", b"\r\n"), (b"\xef\xbb\xbf", b"\n"), (b"From a Mon\n", b"\n")]
)
def test_email_includes_inline_images_and_encoded_messages(detect_content, prefix, newline):
    message = create_email({})
    data_url = f"data:image/png;base64,{base64.b64encode(encode_image(10)).decode()}"
    message.add_alternative(f'<img src="{data_url}">', subtype="html")
    message.get_payload(1).add_related(encode_image(20), "image", "png")
    inner = create_email({"a.png": encode_image(30)}).as_bytes()
    message.add_attachment(inner, "application", "placeholder", filename="fw.eml")
    content = message.as_bytes().replace(b"application/placeholder", b"message/rfc822")
    assert detect_content(prefix + content.replace(b"\n", newline)) == [
        ("part-5.html/image-1.png", 0.1),
        ("part-6.png", 0.2),
        ("fw.eml/a.png", 0.3),
    ]


@pytest.mark.parametrize(
    "parameter", ['="=?iso-8859-1?Q?=E4_1.png?="', "*=utf-8''%C3%A4%201.png", '="ä\n 1.png"']
)
def test_attachment_name_is_decoded(detect_content, parameter):
    content = create_email({"NAME": encode_image(10)}).as_bytes()
    assert detect_content(content.replace(b'="NAME"', parameter.encode())) == [("ä 1.png", 0.1)]


def test_unreadable_members_fail_alone(detect_content):
    archive = deep_archive = encode_zip({"a.png": encode_image(10)}, zipfile.ZIP_STORED)
    for _ in range(members.MAX_DEPTH - 1):
        deep_archive = encode_zip({"z.zip": deep_archive})
    files = {
        "ZIP archive is damaged": archive[:-30],
        "member is damaged": archive.replace(b"IDAT", b"IDAX"),
        "member is encrypted": patch_directory_entry(archive, 8, 1),
        "method 12 is unsupported": encode_zip({"a.png": b"x"}, zipfile.ZIP_BZIP2),
        "128 MB for a member": patch_directory_entry(archive, 24, 129 * 10**6),
        "5 nested containers": deep_archive,
        "Office file that is encrypted": b"\xd0\xcf\x11\xe0" + bytes(99),
    }
    named_files = {f"{index}.docx": content for index, content in enumerate(files.values())}
    *errors, last = detect_content(encode_zip(named_files | {"ok.png": encode_image(40)}), 1)
    assert last == ("ok.png", 0.4)
    for expected, (_, error) in zip(files, errors, strict=True):
        assert expected in error


def test_container_is_examined_again_only_if_a_failed_member_can_be_read(detect, monkeypatch):
    files = {"a.png": encode_image(10), "b.bmp": encode_image(20, "BMP")}
    Path("a.zip").write_bytes(encode_zip(files))
    with monkeypatch.context() as patch:
        patch.setattr("tfedge.imaging.formats.FORMATS", ["PNG"])
        for predicted_count in (1, 0):
            assert detect("a.zip", "--out", "r.jsonl", expected_status=1) == predicted_count
            assert "a.zip/b.bmp: not an image" in detect.errors
    assert detect("a.zip", "--out", "r.jsonl") == 2
    assert [row["score"] for row in read_rows("r.jsonl")] == [0.1, 0.2]


def test_member_after_the_image_limit_gets_an_error(detect_content, monkeypatch):
    monkeypatch.setattr("tfedge.imaging.containers.entries.MAX_ENTRIES", 1)
    rows = detect_content(encode_zip({"a.png": encode_image(10), "b.png": encode_image(20)}), 1)
    assert rows == [("a.png", 0.1), ("b.png", "after the limit of 1 images in one file")]


def test_containers_over_a_limit_are_refused_under_a_memory_limit(tmp_path):
    archive = encode_zip({"a.png": encode_image(10)})
    recursive_archive = encode_zip({"a.txt": b""})
    for _ in range(4):
        recursive_archive = encode_zip({f"{index}.zip": recursive_archive for index in range(16)})
    part = b"Content-Type: multipart/mixed; boundary=%d\n\n--%d\n"
    files = {
        "a.zip": (encode_zip(dict.fromkeys(map(str, range(2001)), b"")), "2000 members"),
        "b.zip": (recursive_archive, "2000 members"),
        "c.zip": (
            patch_directory_entry(archive, 24, 3 * 10**9),
            "size is over the limit of 2000 MB",
        ),
        "d.zip": (patch_directory_entry(encode_zip({"a.zip": archive}), 24, 10**9), "256 MB"),
        "e.zip": (patch_directory_entry(encode_zip({"a.png": bytes(10**7)}), 24, 99), "damaged"),
        "f.eml": (part % (0, 0) + b"\nx\n--0\n" * 3000, "2000 members"),
        "g.eml": (b"".join(part % (depth, depth) for depth in range(500)), "20 levels"),
        "h.eml": (b"From: a\n" + b"\n" * 10**6, "1000000 lines"),
        "i.eml": (b"Content-Type: text/plain" + b";" * 10**5, "2048 bytes"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    script = """
import resource, sys, tfedge.jobs.detection_job
from tfedge.cli.main import main
max_bytes = int(open("/proc/self/statm").read().split()[0]) * 4096 + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
assert main(["detect", "--json", sys.argv[1]]) == 1 and "tensorflow" not in sys.modules
"""
    lines = subprocess.check_output([sys.executable, "-c", script, tmp_path]).splitlines()
    for line, (_, expected) in zip(lines, files.values(), strict=True):
        assert expected in json.loads(line)["error"]


def test_images_of_one_file_are_predicted_concurrently(detect_content, monkeypatch):
    barrier, predict_image = threading.Barrier(2, timeout=30), FakePredictor.predict_image

    def predict_in_pairs(predictor, image):
        if image.pixels[0, 0, 0]:  # The first image loads the model, and runs alone.
            barrier.wait()
        return predict_image(predictor, image)

    monkeypatch.setattr(FakePredictor, "predict_image", predict_in_pairs)
    monkeypatch.setattr(FakePredictor, "concurrency", 2)
    content = encode_zip({f"{index}.png": encode_image(index) for index in range(5)})
    assert detect_content(content) == [(f"{index}.png", index / 100) for index in range(5)]
