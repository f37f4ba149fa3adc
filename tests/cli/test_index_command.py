"""`tfedge index`, and its index in `detect`."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.reuse.images import create_scene
from tests.support import encode_test_image, save_test_image

SCENE = create_scene(0)


@pytest.fixture(autouse=True)
def create_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_test_image(Path("archive/1/a.jpg"), SCENE)
    save_test_image(Path("archive/1/b.png"), SCENE[:, ::-1])
    save_test_image(Path("archive/2/c.jpg"), create_scene(1))


def test_second_run_adds_only_new_images(cli):
    arguments = "index", "archive", "--index", "archive/index.sqlite"
    status, output, errors = cli(*arguments)
    assert (status, output) == (0, f"archive/1/b.png: similar to {Path.cwd()}/archive/1/a.jpg\n")
    assert "added: 3; similar to an earlier image: 1; indexed earlier: 0" in errors
    with zipfile.ZipFile("archive/3.zip", "w") as container:
        container.writestr("d.png", encode_test_image(create_scene(1)))
    Path("archive/notes.txt").write_text("text")
    Path("archive/truncated.jpg").write_bytes(b"\xff\xd8\xff")
    status, output, errors = cli(*arguments)
    assert (status, output) == (
        1,
        f"archive/3.zip/d.png: similar to {Path.cwd()}/archive/2/c.jpg\n",
    )
    assert "archive/notes.txt: not examined" in errors and "archive/truncated.jpg: " in errors
    assert "indexed earlier: 3; errors: 1; not images: 1. Entries in the index: 4." in errors


def test_detect_links_to_a_deleted_file_outside_its_group(cli):
    assert cli("index", "archive", "--index", "index")[0] == 0
    assert cli("index", "archive", "--index", "index", "--group-by", "1")[:2] == (0, "")
    for path in list(Path("archive").glob("*/*")):
        path.unlink()
    edited = create_scene(1)
    edited[100:140, 60:120] = 0
    save_test_image(Path("archive/1/same_group.jpg"), SCENE[30:])
    save_test_image(Path("archive/1/edited.jpg"), edited)
    options = "--index", "index", "--group-by", "1", "--model", "blk", "--json"
    status, output, _ = cli("detect", "archive", *options)
    edited_row, same_group_row = map(json.loads, output.splitlines()[:2])
    assert status == 0
    assert edited_row["similar_to"] == f"{Path.cwd()}/archive/2/c.jpg"
    assert edited_row["differences"][0]["box"] == pytest.approx([60, 100, 120, 140], abs=4)
    assert same_group_row["similar_to"] is None


def test_index_does_not_import_tensorflow():
    script = """
import sys
from tfedge.cli.main import main
assert main(["index", "archive/2", "--index", "index"]) == 0
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
