import json
import re
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from tests.cli.helpers import AUTHENTIC_PIXELS, TAMPERED_PIXELS, mask_times
from tests.support import create_noise_patch_example, create_test_image, run_tfedge, save_test_image
from tfedge import api


@pytest.fixture(name="detect")
def create_detect(cli, tiny_model_path, detector, monkeypatch):
    """Return a function that runs `detect` with the tiny model, which is loaded once."""
    monkeypatch.setattr("tfedge.api.load", lambda *_, **__: detector)
    return lambda *arguments: cli("detect", "--model", tiny_model_path, *arguments)


@pytest.mark.usefixtures("pretrained_detector")  # The subprocess reads its cached graph.
def test_subprocess_prints_only_json(tmp_path):
    (tmp_path / "truncated.jpg").write_bytes(
        save_test_image(tmp_path / "complete.jpg").read_bytes()[:-300]
    )
    process = run_tfedge(
        "detect", "--json", "--example", "truncated.jpg", "absent.png", cwd=tmp_path
    )
    truncated, absent, example = map(json.loads, process.stdout.splitlines())
    assert (process.returncode, process.stderr) == (1, "")
    assert (
        truncated.keys() == absent.keys() == {"path", "sha256", "error", "examined_at"}
        and "truncated" in truncated["error"]
    )
    assert example.keys() > {"path", "model", "width", "height", "tampered", "score", "regions"}
    assert example["tampered"] and example["regions"][0].keys() == {
        "box",
        "score",
        "evidence",
        "copy_of",
    }


def test_terminal_prints_one_escaped_line_per_image(detect, tmp_path):
    (
        save_test_image(tmp_path / "a\n\x1b[2J.png", TAMPERED_PIXELS),
        save_test_image(tmp_path / "b.png", AUTHENTIC_PIXELS),
    )
    status, output, _ = detect(tmp_path)
    first, second = output.splitlines()
    assert status == 0
    assert re.search(
        r"a\\n\\x1b\[2J.png: tampered, score 0\.\d\d, regions: \[\d+, \d+, \d+, \d+\]", first
    )
    assert "b.png: inconclusive, score" in second
    assert "b.png: tampered" in detect(tmp_path, "--threshold", 1e-9)[1]


def test_empty_directory_is_an_error_and_other_inputs_are_processed(detect, tmp_path):
    (tmp_path / "empty").mkdir()
    status, output, errors = detect(tmp_path / "empty", save_test_image(tmp_path / "a.png"))
    assert status == 1 and "a.png" in output and "no images in this directory" in errors


def test_masks_are_upright_and_have_unique_paths(detect, detector, tmp_path):
    rotated_path = save_test_image(
        tmp_path / "rotated.jpg", create_test_image(70, 100), orientation=6
    )
    for name in ("x/a.png", "x/a.jpg", "y/A.png"):
        save_test_image(tmp_path / name, TAMPERED_PIXELS)
    for _ in range(2):  # The second run replaces the first one's masks and ignores them as inputs.
        assert detect(tmp_path, "--masks", tmp_path / "masks")[0] == 0
        names = {path.name for path in (tmp_path / "masks").iterdir()}
        assert names == {"rotated.png", "x_a.png.png", "x_a.jpg.png", "y_A.png.png"}
    mask = Image.open(tmp_path / "masks/rotated.png")
    assert (mask.mode, mask.size) == ("L", (70, 100))
    np.testing.assert_array_equal(mask, detector.detect(rotated_path).mask_uint8)


def test_outputs_never_overwrite_user_files(detect, cli, tmp_path):
    jpeg, png = save_test_image(tmp_path / "a.jpg"), save_test_image(tmp_path / "a.png")
    original_content = png.read_bytes()
    assert detect(png, "--masks", tmp_path)[0] == detect(jpeg, "--masks", tmp_path)[0] == 1
    assert detect(jpeg, "--report", png)[0] == cli("preview", tmp_path, "--out", png)[0] == 1
    assert png.read_bytes() == original_content
    (tmp_path / "index.html").write_text("<h1>User content</h1>")
    assert "not a tfedge report" in detect(jpeg, "--report", tmp_path / "index.html")[2]
    assert [detect(jpeg, "--report", tmp_path / "new.html")[0] for _ in range(2)] == [0, 0]


def test_mask_of_a_same_named_file_from_another_run_is_not_replaced(detect, tmp_path):
    paths = [
        save_test_image(tmp_path / f"{index}/IMG_0.png", pixels)
        for index, pixels in enumerate((TAMPERED_PIXELS, AUTHENTIC_PIXELS))
    ]
    rows = [json.loads(detect(path, "--json", "--masks", tmp_path / "m")[1]) for path in paths * 2]
    masks = [row["mask"] for row in rows]
    assert masks[0] == masks[2] == str(tmp_path / "m/IMG_0.png") != masks[1] == masks[3]
    assert [np.max(Image.open(mask)) > 127 for mask in masks[:2]] == [True, False]


def test_beam_results_equal_local_results(detect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tfedge.jobs.batch.FILES_PER_TASK", 2)
    for seed in range(5):
        save_test_image(tmp_path / f"in/{seed}.png", create_noise_patch_example(seed).pixels)
    arguments = "in", "--json", "--masks", "masks"
    (status, actual, _), (_, expected, _) = detect(*arguments, "--beam"), detect(*arguments)
    assert status == 0 and mask_times(actual) == mask_times(expected)
    assert len(list((tmp_path / "masks").iterdir())) == 5


def test_preview_and_evaluate_read_directories_and_records(
    cli, tiny_model_path, detector, records, tmp_path, monkeypatch
):
    monkeypatch.setattr("tfedge.api.load", lambda *_, **__: detector)
    for seed in range(8):
        save_test_image(tmp_path / f"in/images/{seed}.png", create_noise_patch_example(seed).pixels)
        save_test_image(tmp_path / f"in/masks/{seed}.png", create_noise_patch_example(seed).mask)
    for data, row_count in ((tmp_path / "in", 2), (records, 4)):
        assert cli("preview", data, "--out", tmp_path / "grid.png")[0] == 0
        grid = np.asarray(Image.open(tmp_path / "grid.png"))
        assert (
            grid.shape == (row_count * 278, 6 * 256, 3)
            and (grid == (255, 214, 0)).all(axis=2).any()
        )
    metrics = json.loads(cli("evaluate", tmp_path / "in", "--model", tiny_model_path, "--json")[1])
    assert (metrics["tampered"], metrics["untouched"]) == (6, 2) and metrics["pixel_f1"] > 0.9
    assert (
        "pixel F1 at 0.5"
        in cli("evaluate", records, "--split", "validation", "--model", tiny_model_path)[1]
    )


def test_beam_tasks_in_one_process_load_the_model_once(cli, image_directory, tmp_path, monkeypatch):
    load = Mock(wraps=api.load)
    monkeypatch.setattr(api, "load", load)
    monkeypatch.setattr("tfedge.jobs.batch.FILES_PER_TASK", 4)
    monkeypatch.chdir(tmp_path)
    assert cli("detect", image_directory, "--model", "noi1", "--beam")[0] == 0
    assert load.call_count == 1
