"""`tfedge evaluate`, with baselines, another tool's masks, and a fake detector."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import tfedge
from tests.cli.helpers import read_rows
from tests.support import (
    create_box_mask,
    create_noise_patch_example,
    create_test_image,
    save_test_image,
    write_test_records,
)
from tfedge.data.layouts import read_index
from tfedge.data.layouts.loading import load_entries
from tfedge.evaluation.degradations import DEGRADATIONS, Degradation
from tfedge.evaluation.evaluator import Evaluator, predict_examples
from tfedge.inference.predictor import Predictor
from tfedge.structures import EVIDENCE_TYPES, Example, Predictions, Result

COPY_BOX, SOURCE_BOX = (16, 8, 56, 40), (72, 48, 112, 80)  # In an image of 128x96.


class FakeCopyMovePredictor(Predictor):
    """Reports `COPY_BOX` as a copy of `SOURCE_BOX` in every image."""

    name = "default"

    def predict_image(self, image):
        return Predictions(
            score=0.9,
            boxes=np.divide([COPY_BOX], (128, 96, 128, 96)),
            box_scores=np.array([0.9]),
            raw_heatmap=create_box_mask(COPY_BOX) * np.uint8(255),
            evidence=np.array([EVIDENCE_TYPES.index("copy")]),
            copy_of=np.divide([SOURCE_BOX], (128, 96, 128, 96)),
            source_heatmap=create_box_mask(SOURCE_BOX) * np.uint8(255),
        )


@pytest.fixture(autouse=True)
def replace_default_model(monkeypatch):
    def load_predictor(name, **options):
        return FakeCopyMovePredictor() if name == "default" else load(name, **options)

    load = tfedge.load
    monkeypatch.setattr("tfedge.api.load", load_predictor)


@pytest.fixture(autouse=True)
def reduce_bootstrap_samples(monkeypatch):
    monkeypatch.setattr("tfedge.evaluation.evaluator.BOOTSTRAP_SAMPLE_COUNT", 2)


@pytest.fixture(name="dataset_directory")
def write_dataset(tmp_path):
    for seed in range(8):
        example = create_noise_patch_example(seed)
        save_test_image(tmp_path / f"in/images/{seed}.png", example.pixels)
        save_test_image(tmp_path / f"in/masks/{seed}.png", example.mask)
    return tmp_path / "in"


def test_detector_and_heatmap_baseline_share_one_table(cli, dataset_directory):
    status, table, _ = cli("evaluate", dataset_directory, "--model", "default", "--model", "noi1")
    rows = {line.split("  ")[0]: line for line in table.splitlines()}
    assert status == 0 and rows["image AUC"].endswith("-") and rows["pixel AUC"].endswith(")")
    assert "recall at 5%" not in table  # Two authentic images cannot resolve that rate.


@pytest.mark.parametrize(
    ("name", "convert_mask"),
    [
        ("{}.png", lambda mask: mask),
        ("{}_pred.png", lambda mask: mask.astype(np.uint8)),
        ("sub/{}.png.tif", lambda mask: mask * np.float32(0.8)),
        ("{}.png", lambda mask: np.kron(mask, np.full((3, 2), 60000, np.uint16))),
        ("{}.png", lambda mask: np.dstack([mask, 0 * mask, 0 * mask, mask]).astype("uint8") * 255),
    ],
)
def test_third_party_masks_are_evaluated(cli, dataset_directory, tmp_path, name, convert_mask):
    for seed in (1, 2, 3, 5, 6, 7):
        mask = convert_mask(create_noise_patch_example(seed).mask)
        save_test_image(tmp_path / "predicted" / name.format(seed), mask)
    _, output, _ = cli("evaluate", dataset_directory, "--masks", tmp_path / "predicted", "--json")
    metrics = json.loads(output)
    assert (metrics["tampered"], metrics["pixel_f1"]) == (6, 1) and "recall" not in metrics


def write_split(directory, layout, split, image_count):
    examples = [create_noise_patch_example(4 * index + 1) for index in range(image_count)]
    if layout == "images":
        for index, example in enumerate(examples):
            save_test_image(directory / split / f"images/{split}{index}.png", example.pixels)
            save_test_image(directory / split / f"masks/{split}{index}.png", example.mask)
        return
    path = directory / (f"{split}.tfrecord" if layout == "records" else f"{split}/0.tfrecord")
    path.parent.mkdir(exist_ok=True)
    write_test_records(path, examples)


@pytest.mark.parametrize("layout", ["images", "records", "nested records"])
def test_default_split_is_held_out(cli, tmp_path, layout):
    def evaluate_split(*options):
        metrics = json.loads(cli("evaluate", tmp_path, "--json", *options)[1])
        return metrics["split"], metrics["tampered"]

    write_split(tmp_path, layout, "train", 3)
    assert evaluate_split() == ("all", 3)
    write_split(tmp_path, layout, "validation", 2)
    assert evaluate_split() == ("validation", 2)
    write_split(tmp_path, layout, "test", 1)
    assert evaluate_split() == ("test", 1)
    assert evaluate_split("--split", "train") == ("train", 3)
    assert evaluate_split("--split", "all") == ("all", 6)
    assert "the test split of" in cli("evaluate", tmp_path)[1].splitlines()[0]


def test_pixel_metrics_use_the_heatmap_of_a_false_negative():
    example, evaluator = create_noise_patch_example(1), Evaluator()
    evaluator.update(example, Result("fake", 64, 64, False, 0.1, (), example.mask * np.uint8(255)))
    metrics = evaluator.compute_metrics()
    assert (metrics["recall"], metrics["pixel_f1"]) == (0, 1)


def test_missing_and_color_masks_are_errors(cli, dataset_directory, tmp_path):
    directory = shutil.copytree(dataset_directory / "masks", tmp_path / "predicted")
    (directory / "3.png").unlink()
    assert "no masks named after" in cli("evaluate", dataset_directory, "--masks", directory)[2]
    save_test_image(directory / "3.png", create_test_image())
    assert "is in color" in cli("evaluate", dataset_directory, "--masks", directory)[2]


def test_saved_masks_of_a_rotated_image_give_the_metrics_of_their_predictor(cli, tmp_path):
    example, masks = create_noise_patch_example(1, 96), ("--masks", tmp_path / "predicted")
    save_test_image(tmp_path / "in/images/a.jpg", example.pixels[:80], orientation=6)
    save_test_image(tmp_path / "in/masks/a.png", np.rot90(example.mask[:80], -1))
    cli("detect", tmp_path / "in/images", "--model", "dct", *masks)
    _, output, _ = cli("evaluate", tmp_path / "in", "--model", "dct", *masks, "--json")
    expected, actual = map(json.loads, output.splitlines())
    assert actual | {"model": ""} == expected | {"model": ""}


def test_dct_receives_the_quantization_tables_in_evaluation(tmp_path):
    example, predictor = create_noise_patch_example(1, 128), tfedge.load("dct")
    path = save_test_image(tmp_path / "images/a.jpg", example.pixels, quality=60)
    save_test_image(tmp_path / "masks/a.png", example.mask)
    [(_, loaded)] = load_entries(read_index(tmp_path).entries)
    [(_, result)] = predict_examples(predictor, [loaded])
    np.testing.assert_array_equal(result.raw_heatmap, predictor.detect(path).raw_heatmap)


def test_degradations_have_their_stated_strength():
    mask = create_box_mask((8, 8, 40, 40), 200, 240)
    uniform = Example.from_mask(np.full((200, 240, 3), 128, np.uint8), mask)

    def degrade_example(family, level, example=uniform):
        return next(Degradation(family, level).apply([example]))

    assert degrade_example("noise variance", 10).pixels.var() == pytest.approx(10, rel=0.03)
    line = cv2.rectangle(np.zeros((9, 9, 3), np.uint8), (4, 0), (4, 8), (255,) * 3)
    row = degrade_example("blur variance", 0.5, Example.create_authentic(line)).pixels[4, 2:7, 0]
    np.testing.assert_allclose(row, 255 * np.array([0, 1, np.e, 1, 0]) / (2 + np.e), atol=1)
    compressed = degrade_example("JPEG quality", 55).to_stored_image()
    assert compressed.encoded_file.startswith(b"\xff\xd8")
    downscaled = degrade_example("scale", 0.5)
    assert downscaled.boxes.tolist() == [[4, 4, 20, 20]] and downscaled.mask.sum() == 16 * 16


def test_robustness_prints_every_degradation_and_plots(cli, dataset_directory, tmp_path):
    plot, models = tmp_path / "plot.png", ("--model", "default", "--model", "noi1")
    arguments = "evaluate", dataset_directory, *models, "--robustness", "--limit", 4
    status, output, _ = cli(*arguments, "--plot", plot)
    assert status == 0 and all(f"\n{degradation} " in output for degradation in DEGRADATIONS)
    assert (np.asarray(Image.open(plot)) == (255, 127, 14)).all(axis=2).sum() > 500  # noi1's line.
    assert "overwrit" in cli(*arguments, "--plot", dataset_directory / "images/0.png")[2]


def test_marks_source_counts_the_source_of_a_copy(cli, tmp_path):
    mask = create_box_mask(COPY_BOX) | create_box_mask(SOURCE_BOX)
    save_test_image(tmp_path / "images/a.png")
    save_test_image(tmp_path / "masks/a.png", mask)
    for options, expected in ([], (2 / 3, 0.5)), (["--marks-source"], (1, 1)):
        metrics = json.loads(cli("evaluate", tmp_path, "--json", *options)[1])
        assert (metrics["pixel_f1"], metrics["box_recall"]) == pytest.approx(expected)


@pytest.fixture(name="scores_directory")
def write_labelled_images(tmp_path, monkeypatch):
    """Two classes with the same file names, as the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in "tampered/a", "tampered/b", "untouched/a", "untouched/b":
        save_test_image(tmp_path / f"in/{name}.png")
    return tmp_path


SCORES = """image,score
tampered/a.png,0.9
tampered/b.png,0.3
untouched/a.png,0.4
untouched/b.png,0.1
"""


def evaluate_scores(cli, text, *options):
    Path("scores.csv").write_text(text)
    status, output, errors = cli("evaluate", "in", "--scores", "scores.csv", "--json", *options)
    return errors if status else json.loads(output)


@pytest.mark.parametrize(
    "text",
    [
        SCORES,
        "\ufeffRun 7\n\n" + SCORES.replace(",", ";").replace("0.", "0,").replace("/", "\\"),
        SCORES.replace("image,score", "File name,Probability").replace(".png", ""),
        SCORES.replace("0.9", "90%").replace("\nt", "\n/mnt/other/t") + "unused.png,error\n",
    ],
)
def test_third_party_scores_are_evaluated(cli, scores_directory, text):
    metrics = evaluate_scores(cli, text)
    assert (metrics["image_auc"], metrics["recall"], metrics["false_alarms"]) == (0.75, 0.5, 0)
    assert "pixel_f1" not in metrics and "box_ap" not in metrics


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("b.png", "c.png", "has no score for"),
        ("untouched/b.png,0.1\n", "", "line 3, could be the score of"),
        ("untouched/a", "tampered/a", "lines 2 and 4, could both be"),
        ("0.3", "", "line 3: the score must be a finite number"),
        ("0.3", "0,3", "line 3, has more cells than the header"),
        ("0.3", "-3", "outside [0, 1]"),
        ("score", "result", "no header row"),
    ],
)
def test_missing_ambiguous_and_invalid_scores_are_errors(cli, scores_directory, old, new, expected):
    assert expected in evaluate_scores(cli, SCORES.replace(old, new))


def test_threshold_applies_to_metrics_rows_and_curves(cli, scores_directory):
    metrics = evaluate_scores(
        cli, SCORES, "--threshold", 0.3, "--out", "rows.csv", "--curves", "c.png"
    )
    assert (metrics["threshold"], metrics["recall"], metrics["false_alarm_rate"]) == (0.3, 1, 0.5)
    rows = [(row["label"], row["score"], row["predicted"]) for row in read_rows("rows.csv")]
    assert rows == [
        ("tampered", "0.9", "true"),
        ("tampered", "0.3", "true"),
        ("untouched", "0.4", "true"),
        ("untouched", "0.1", "false"),
    ]
    is_curve = (np.asarray(Image.open("c.png")) == (31, 119, 180)).all(axis=2)
    assert min(half.sum() for half in np.hsplit(is_curve, 2)) > 400
    assert evaluate_scores(cli, Path("rows.csv").read_text())["image_auc"] == 0.75
    assert "would overwrite the input" in evaluate_scores(cli, SCORES, "--out", "scores.csv")
    Path("other.csv").write_text("image,label\n")
    assert "would be overwritten" in evaluate_scores(cli, SCORES, "--out", "other.csv")


def test_model_and_other_tool_have_separate_thresholds(cli, dataset_directory, tmp_path):
    scores = tmp_path / "logits.csv"
    scores.write_text("path,score\n" + "".join(f"{seed},{seed - 4}\n" for seed in range(8)))
    arguments = "evaluate", dataset_directory, "--model", "default", "--scores", scores, "--json"
    options = "--threshold", 0.95, "--scores-threshold", 0, "--out", tmp_path / "rows.jsonl"
    model, tool = map(json.loads, cli(*arguments, *options)[1].splitlines())
    assert (model["detected"], model["box_recall"], tool["detected"]) == (0, 0, 3)
    rows = [row for row in read_rows(str(tmp_path / "rows.jsonl")) if row["pixel_auc"] is not None]
    assert np.mean([row["pixel_auc"] for row in rows]) == pytest.approx(model["pixel_auc"])
    assert "(0, 1]" in cli(*arguments, "--threshold", 50)[2]
