"""`detect --out`, and the types of file that an input directory can contain."""

import hashlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import imagecodecs
import pytest
from PIL import Image

from tests.cli.helpers import (
    AUTHENTIC_PIXELS,
    TAMPERED_PIXELS,
    both_formats,
    encode_pages,
    read_rows,
    read_without_times,
)
from tests.support import (
    build_command,
    create_test_image,
    encode_test_image,
    save_test_image,
)
from tfedge.examples import EXAMPLE
from tfedge.utils.files import acquire_lock


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@both_formats
def test_truncated_results_file_resumes_to_the_same_rows(cli, results_name):
    save_test_image(Path('in/=1+1,"é\n.png')), save_test_image(Path("in/b.png"), TAMPERED_PIXELS)
    Path("in/c.tif").write_bytes(encode_pages("TIFF", AUTHENTIC_PIXELS, TAMPERED_PIXELS))
    Path("in/d.jpg").touch()
    arguments = "detect", "in", "--model", "noi1", "--masks", "masks", "--out", results_name
    assert cli(*arguments)[0] == 1
    expected_content = Path(results_name).read_bytes()
    expected_text = read_without_times(results_name)
    sizes = [
        index + offset
        for index, byte in enumerate(expected_content)
        if byte == 10
        for offset in (-1, 0, 1, 40)
    ]
    for size in (0, *sizes):
        Path(results_name).write_bytes(expected_content[:size])
        assert cli(*arguments)[0] == 1 and read_without_times(results_name) == expected_text
    assert len(read_rows(results_name)) == 5 and len(os.listdir("masks")) == 4


def test_killed_job_resumes_to_the_same_rows(cli):
    for seed in (1, 2, 3):
        save_test_image(Path(f"in/{seed}.png"), create_test_image(seed=seed))
    for name, size in (("in/0.png", (300, 200)), ("in/4.png", (240, 160))):
        save_test_image(Path(name), Image.open(EXAMPLE).resize(size))
    # Reading a pipe without a writer blocks, so the job cannot finish before the kill.
    os.mkfifo("pipe.png")
    arguments = "detect", "in", "--model", "noi1", "--index", "index.db", "--out"
    command = build_command("detect", "in/0.png", "pipe.png", *arguments[1:], "rows.csv")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert len(read_rows("rows.csv")) == 1
    assert cli(*arguments, "rows.csv")[0] == cli(*arguments, "expected.csv")[0] == 0
    assert read_without_times("rows.csv") == read_without_times("expected.csv")
    assert [row["similar_to"] for row in read_rows("rows.csv")] == [""] * 4 + ["in/0.png"]


def test_finished_job_writes_its_report_without_loading_the_model(
    cli, tiny_model_path, detector, monkeypatch
):
    monkeypatch.setattr("tfedge.api.load", lambda *_, **__: detector)
    save_test_image(Path("in/a.png"), TAMPERED_PIXELS), save_test_image(Path("in/b.png"))
    arguments = "detect", "in", "--model", tiny_model_path, "--out", "rows.csv"
    assert cli(*arguments)[0] == 0
    script = (
        "import sys; from tfedge.cli.main import main; main(); assert 'keras' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, *arguments, "--report", "a.html"], check=True)
    assert Path("a.html").read_text().count('class="picture"') == 2


def test_resume_depends_on_content_model_and_threshold(cli):
    def run_detect(*options):
        output = cli(
            "detect", "./in", "--model", "noi1", "--masks", "m", "--out", "r.jsonl", *options
        )[1]
        return [line.split(":")[0] for line in output.splitlines()]

    save_test_image(Path("in/a.png"), TAMPERED_PIXELS)
    assert (run_detect(), run_detect()) == (["./in/a.png"], [])
    (
        save_test_image(Path("in/a.png"), AUTHENTIC_PIXELS),
        save_test_image(Path("in/other claim.png"), TAMPERED_PIXELS),
    )
    assert (
        len(run_detect())
        == len(run_detect("--model", "blk"))
        == len(run_detect("--threshold", 0.3))
        == 2
    )
    first, changed, duplicate = read_rows("r.jsonl")[:3]
    assert (
        first["sha256"]
        == duplicate["sha256"]
        == hashlib.sha256(encode_test_image(TAMPERED_PIXELS)).hexdigest()
    )
    assert (changed["same_as"], duplicate["same_as"]) == (None, "./in/a.png")
    assert first["mask"] != changed["mask"] and first["model_id"] == "noi1"


def test_csv_escapes_formulas_and_numbers_in_names_and_metadata(cli):
    exif = Image.Exif()
    exif[305] = "=cmd|' /C calc'!A0"
    for name in ("=HYPERLINK(1).png", "@a.png", "0012", "'quoted.png"):
        Path(name).write_bytes(encode_test_image(create_test_image(), exif=exif))
    arguments = "detect", *sorted(os.listdir()), "--model", "noi1", "--out", "rows.csv"
    cli(*arguments)
    assert all(row[key][0] == "'" for row in read_rows("rows.csv") for key in ("path", "software"))
    assert "done earlier: 4" in cli(*arguments)[2]


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "claim,sum\n1,2"), ("a.jsonl", '{"path": "x"}')]
)
def test_foreign_or_locked_results_file_is_unchanged(cli, name, text):
    Path(name).write_text(text)
    arguments = "detect", save_test_image(Path("a.png")), "--model", "noi1", "--out", name
    assert "not in tfedge's results format" in cli(*arguments)[2] and Path(name).read_text() == text
    with acquire_lock(Path(name)):
        assert "another tfedge is writing" in cli(*arguments)[2]


def test_paths_are_read_from_a_list_and_an_image_from_a_pipe(cli, monkeypatch):
    save_test_image(Path("a b.png")), save_test_image(Path("é.png"))
    path_list = '\ufeff"a b.png"\r\n\r\né.png \r\n'.encode()
    Path("list.txt").write_bytes(path_list)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path_list)))
    for source in ("list.txt", "-"):
        status, output, _ = cli("detect", "--from-file", source, "--model", "noi1")
        assert status == 0 and output.count("map only") == 2 and "same file as a b.png" in output
    process = subprocess.run(
        build_command("detect", "/dev/stdin", "--model", "noi1"),
        input=encode_test_image(create_test_image()),
    )
    assert process.returncode == 0


def test_each_file_in_a_directory_gets_a_row(cli, monkeypatch):
    save_test_image(Path("in/locked/a.png"))
    raw_exif = Image.Exif()
    raw_exif[50706] = b"\x01\x04\0\0"
    files = {
        "attachment": encode_test_image(create_test_image(), "JPEG"),
        "image.dat": bytes(imagecodecs.jpegxl_encode(create_test_image())),
        "raw.dng": encode_test_image(create_test_image(), "TIFF", exif=raw_exif),
        "layers.psd": b"8BPS" + bytes(40),
        "truncated.pdf": b"%PDF-1.7 and no more",
        "notes.txt": b"BMW, P1 parking",
        ".DS_Store": b"",
    }
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    os.mkfifo("in/pipe.jpg")
    iterdir = Path.iterdir

    def deny_locked_directory(directory):  # File permissions do not apply to root.
        if directory.name == "locked":
            raise PermissionError(13, "Permission denied")
        return iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", deny_locked_directory)
    status, output, errors = cli("detect", "in", "--model", "noi1", "--json")
    errors_by_name = {
        row["path"][3:]: row.get("error", "") for row in map(json.loads, output.splitlines())
    }
    expected_errors = {
        "raw.dng": "camera raw",
        "layers.psd": "Photoshop",
        "truncated.pdf": "damaged",
        "locked": "denied",
        "notes.txt": "not an image",
        "pipe.jpg": "not an image",
        ".DS_Store": "hidden",
    }
    assert errors_by_name.keys() == {"attachment", "image.dat", *expected_errors} and status == 1
    assert all(
        expected_errors[name] in error if name in expected_errors else not error
        for name, error in errors_by_name.items()
    )
    assert errors.endswith("not pictures: 3 (1 hidden, 1 .txt, 1 .jpg).\n")


@pytest.mark.parametrize("file_format", ["TIFF", "PDF", "PNG"])
def test_each_page_gets_a_row(cli, detector, file_format, monkeypatch):
    monkeypatch.setattr("tfedge.api.load", lambda *_, **__: detector)
    Path("claim").write_bytes(encode_pages(file_format, AUTHENTIC_PIXELS, TAMPERED_PIXELS))
    rows = list(map(json.loads, cli("detect", "claim", "--json")[1].splitlines()))
    assert [(row["page"], row["tampered"]) for row in rows] == [(1, False), (2, True)]
    assert (detector.detect("claim").page, detector.detect("claim").tampered) == (2, True)
