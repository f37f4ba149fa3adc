"""`tfedge calibrate`, the scoring of examples, and the fit of the mask gain."""

from argparse import Namespace

import numpy as np
import pytest
from scipy.special import logit

import tfedge
from tests.support import create_noise_patch_example, create_test_image, save_test_image
from tfedge.api import get_model_id
from tfedge.cli.calibration_inputs import list_inputs
from tfedge.data.synthesis import generate_authentic_views
from tfedge.inference.calibration import score_examples
from tfedge.inference.mask_fitting import fit_mask_gain
from tfedge.inference.operating_point import compute_calibration
from tfedge.jobs.results_file import ResultsFile
from tfedge.layers.core import get_named_weights
from tfedge.models.serialization import copy_model, save_model


def find_changed_weights(original_model, model):
    before, after = get_named_weights(original_model), get_named_weights(model)
    return [name for name in before if (before[name].numpy() != after[name].numpy()).any()]


def test_calibrate_changes_only_the_operating_point(
    cli, detector, tiny_model, tiny_model_path, tmp_path
):
    paths = [
        save_test_image(tmp_path / f"in/{seed}.png", create_test_image(64, 64, seed))
        for seed in range(50)
    ]
    arguments = (
        "calibrate",
        tmp_path / "in",
        "--model",
        tiny_model_path,
        "--out",
        tmp_path / "new.keras",
    )
    status, _, errors = cli(*arguments, "--false-alarms", 0.01)
    assert status == 1 and "at least 230" in errors and not (tmp_path / "new.keras").exists()

    status, output, _ = cli(*arguments, "--false-alarms", 0.2)
    assert status == 0
    calibrated = tfedge.load(tmp_path / "new.keras")
    results = zip(paths, calibrated.detect_many(paths), strict=True)
    false_positives = [path for path, result in results if result.tampered]
    assert len(false_positives) == 5 and all(f" {path}\n" in output for path in false_positives)
    for pixels in (create_test_image(64, 64), create_noise_patch_example(1).pixels):
        np.testing.assert_array_equal(
            calibrated.detect(pixels).raw_heatmap, detector.detect(pixels).raw_heatmap
        )
    calibrated_model = tfedge.load_model(tmp_path / "new.keras")
    assert find_changed_weights(tiny_model, calibrated_model) == ["operating_point"]
    assert "must be a new file" in cli(*arguments)[2]

    scores_path, output_path = tmp_path / "scores.csv", tmp_path / "from_scores.keras"
    assert cli("detect", tmp_path / "in", "--model", tiny_model_path, "--out", scores_path)[0] == 0
    options = "--model", tiny_model_path, "--false-alarms", 0.2, "--out", output_path
    assert "5 of 50 distinct" in cli("calibrate", scores_path, *options)[1]
    assert tfedge.load_model(output_path).operating_point.numpy() == pytest.approx(
        calibrated_model.operating_point.numpy(), abs=1e-4
    )


def write_scores(path, model_path, scores, column="score"):
    """Write the rows of `detect --out` for `scores`, which are keyed by file name."""
    model_id = get_model_id(str(model_path))
    ResultsFile(path).rewrite(
        {"path": name, "sha256": name, column: score, "model_id": model_id, "locations": {}}
        for name, score in scores.items()
    )
    return path


def test_outlier_is_reported_with_its_effect_on_recall(cli, tiny_model_path, tmp_path):
    scores = {f"{index}.jpg": (index + 1) / 200 for index in range(45)} | {"blurred.jpg": 0.995}
    scores_path = write_scores(tmp_path / "authentic.jsonl", tiny_model_path, scores)
    forgeries = write_scores(
        tmp_path / "forged.csv", tiny_model_path, {"a": 0.3, "b": 0.92, "c": 0.99}
    )
    output_path = tmp_path / "new.keras"
    arguments = "calibrate", scores_path, "--model", tiny_model_path, "--out", output_path

    status, output, errors = cli(*arguments, "--forgeries", forgeries)
    assert status == 1 and not output_path.exists()
    assert "from 0.00 to 5.29" in errors and "0.995  blurred.jpg" in errors
    assert "Recall on 3 forgeries: 2 (67%) -> 0 (0%)" in output

    status, output, _ = cli(*arguments, "--forgeries", forgeries, "--exclude", "blurred.jpg")
    assert status == 0 and "0.225  44.jpg" in output and "0.00 -> -1.24" in output
    assert "2 (67%) -> 3 (100%)" in output
    output_path.unlink()

    assert "matches no input" in cli(*arguments, "--exclude", "absent.jpg")[2]
    assert "in both" in cli(*arguments, "--forgeries", scores_path)[2]
    assert "has no scores from --model default" in cli(*arguments, "--model", "default")[2]
    assert "0.00 -> 5.29" in cli(*arguments, "--allow-outliers")[1]


def test_generated_has_its_own_operating_point_and_outlier_guard(cli, tmp_path):
    model = tfedge.build(tfedge.preset("tiny", trace=True, generated=True), pretrained=False)
    model.generated_fusion.operating_point.assign(1.0)
    save_model(model, model_path := tmp_path / "model.keras")
    scores = {f"{index}.jpg": (index + 1) / 200 for index in range(45)} | {"render.png": 0.995}
    authentic = write_scores(tmp_path / "authentic.csv", model_path, scores, "generated_score")
    generated = write_scores(tmp_path / "other.jsonl", model_path, {"a": 0.3}, "generated_score")
    output_path = tmp_path / "new.keras"
    arguments = "calibrate", authentic, "--generated", "--model", model_path, "--out", output_path

    status, _, errors = cli(*arguments)
    assert status == 1 and not output_path.exists()
    assert "generated images below it would be missed" in errors and "0.995  render.png" in errors

    status, output, _ = cli(*arguments, "--exclude", "render.png", "--forgeries", generated)
    assert status == 0 and "1.00 -> -0.24" in output
    assert "Recall on 1 generated images: 0 (0%) -> 1 (100%)" in output
    changed = find_changed_weights(model, tfedge.load_model(output_path))
    assert changed == ["generated_fusion.operating_point"]


def test_generated_requires_a_model_with_that_branch(cli, tiny_model_path, tmp_path):
    scores_path = write_scores(tmp_path / "a.csv", tiny_model_path, {"a": 0.1, "b": 0.2})
    options = "--model", tiny_model_path, "--false-alarms", 0.7, "--out", tmp_path / "new.keras"
    status, _, errors = cli("calibrate", scores_path, "--generated", *options)
    assert status == 1 and f"{tiny_model_path} has no generated branch" in errors


def test_duplicate_files_count_once(cli, tiny_model_path, tmp_path):
    for index in range(50):
        save_test_image(tmp_path / f"{index}.png")
    options = "--model", tiny_model_path, "--out", tmp_path / "new.keras"
    assert "there are 1;" in cli("calibrate", tmp_path, *options)[2]


def test_views_of_an_image_count_once_at_their_highest_score(detector, image_directory):
    pool = tfedge.PhotoPool.from_folder(image_directory)
    views = list(generate_authentic_views(tfedge.PhotoPool(pool.photos[:2]), 12))
    calibration = compute_calibration(score_examples(detector, views), 0, 0.7)
    assert (len(calibration.images), calibration.false_positive_count) == (2, 0)
    max_score = max(detector.detect(view.pixels).score for view in views)
    assert calibration.operating_point == pytest.approx(logit(max_score), abs=0.01)


def test_mask_gain_compensates_for_a_bias_in_the_mask_logits(tiny_model):
    model = copy_model(tiny_model)
    bias = model.dense_head.predict_maps.bias
    bias.assign(bias - np.float32([2.5, 0]))
    model.operating_point.assign(-3.0)
    examples = [create_noise_patch_example(seed) for seed in range(3000, 3032)]
    fit_mask_gain(model, examples[:8])
    assert (model.mask_gain.point.numpy(), model.mask_gain.lift.numpy()) == (-3, 0)  # Too few.
    fit_mask_gain(model, examples)
    assert model.mask_gain.lift.numpy() == pytest.approx(2.5, abs=0.8)


def test_rate_per_group_counts_each_group_at_its_highest_score(cli, tiny_model_path, tmp_path):
    # Claim n has the scores 0.01 to 0.04, and one of (n + 10) / 100.
    scores = {
        f"claim{claim}/{index}.jpg": (index or claim + 10) / 100
        for claim in range(20)
        for index in range(5)
    }
    scores_path = write_scores(tmp_path / "rows.csv", tiny_model_path, scores)
    arguments = "calibrate", scores_path, "--model", tiny_model_path, "--out", tmp_path / "a.keras"
    assert (
        "45 distinct authentic groups, and there are 20"
        in cli(*arguments, "--group-by", r"claim\d+")[2]
    )
    assert "listed without a group" in cli(*arguments, "--group-by", 1)[2]
    _, output, _ = cli(*arguments, "--group-by", r"claim\d+", "--false-alarms", 0.2)
    assert "1 of 20 distinct groups" in output and "name):\n  0.280  claim18/0.jpg" in output


@pytest.mark.parametrize(("generated", "positive"), [(False, "a.png"), (True, "b.png")])
def test_manifest_moves_the_positives_of_the_calibrated_label(tmp_path, generated, positive):
    names = {save_test_image(tmp_path / f"in/{stem}.png").name for stem in "abcd"}
    (manifest := tmp_path / "review.csv").write_text(
        "image,label,decision,finding,review_version\n"
        "a.png,tampered,confirmed,tampered,1\n"
        "b.png,,confirmed,generated,1\n"
        "c.png,untouched,dismissed,tampered,1\n"
    )
    paths = {"authentic": [tmp_path / "in", manifest], "forgeries": [], "exclude": []}
    authentic, positives = list_inputs(Namespace(**paths, generated=generated, group_by=None))
    assert sorted(file.path.name for file in authentic) == sorted(names - {positive})
    assert [entry.image.name for entry in positives] == [positive]
