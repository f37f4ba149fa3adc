"""`tfedge finetune`, and the fusion refit."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.special import expit

import tfedge
from tests.support import (
    create_noise_patch_example,
    create_test_image,
    save_test_image,
    write_test_records,
)
from tests.training.helpers import create_config, read_arrays, read_history, read_json
from tfedge.inference.local import LocalDetector
from tfedge.models.serialization import save_model
from tfedge.training import refit
from tfedge.training.calibration import RunCalibrator
from tfedge.training.finetune import FineTuning
from tfedge.training.run_directory import RunDirectory
from tfedge.training.sources import DataSources


@pytest.fixture(scope="module", name="model_path")
def save_initial_model(tmp_path_factory):
    keras.utils.set_random_seed(0)
    path = tmp_path_factory.mktemp("initial") / "model.keras"
    config = tfedge.preset("tiny", trace=True, generated=True)
    save_model(tfedge.build(config, pretrained=False), path)
    return path


@pytest.fixture(name="arguments")
def create_arguments(model_path, tmp_path):
    examples = [replace(create_noise_patch_example(seed), source=str(seed)) for seed in range(32)]
    (data := tmp_path / "data").mkdir()
    write_test_records(data / "train.tfrecord", examples[:16])
    write_test_records(data / "validation.tfrecord", examples[16:])
    for seed in range(40):
        pixels = create_test_image(80, 120, seed) // 64 * 64
        save_test_image(tmp_path / f"generated/{seed}.png", pixels)
    return (
        *("finetune", data, "--generated", tmp_path / "generated", "--model", model_path),
        *("--out", tmp_path / "out.keras", "--epochs", 1, "--steps", 8, "--batch-size", 4),
        *("--size", 64, "--validation-size", 8),
    )


def compute_stub_outputs(detector, image):
    """Replace the inference graph by statistics of the pixels, which avoids tracing it."""
    mean, roughness = image.pixels.mean() / 32, abs(np.diff(image.pixels / 8, axis=0)).mean()
    logits = {"seam_logit": [roughness], "trace_logit": [0], "image_logit": [roughness]}
    return logits | {"generated_features": [[-mean, 0, 0]], "generated_logit": [32 * mean]}


def collect_stub_outputs(detector, examples):
    return create_outputs(seam=[0 for _ in examples])


def create_outputs(**logits):
    names = list(map(str, range(len(logits["seam"]))))
    arrays = {name: np.array(values, float) for name, values in logits.items()}
    return refit.BranchOutputs(names, names, arrays, np.zeros((len(names), 3)))


def find_changed_layers(*paths):
    before, after = (read_arrays(tfedge.load_model(path)) for path in paths)
    return {name.split(".")[0] for name in before if (before[name] != after[name]).any()}


def parse_final_metrics(output):
    return {line[:28].strip(): line[42:].strip() for line in output.splitlines()}


@pytest.mark.long_training
def test_finetune_resumes_and_changes_only_branches_and_fusion(
    cli, arguments, model_path, tmp_path, monkeypatch
):
    def interrupt_command(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(FineTuning, "train_generated_branch", interrupt_command)
        patch.setattr("tfedge.training.finetune.refit.collect_outputs", collect_stub_outputs)
        assert cli(*arguments)[0] == 130
    work_directory = tmp_path / "out-finetune"
    assert not (tmp_path / "out.keras").exists()
    status, _, errors = cli(*arguments, "--model", "default")
    assert status == 1 and "model was" in errors

    status, output, errors = cli(*arguments)
    assert status == 0, errors
    assert "Resuming after epoch 1" in errors and len(read_history(work_directory / "trace")) == 1
    metrics = parse_final_metrics(output)
    assert metrics["tampered: false positives"] == metrics["generated: false positives"] == "0 of 4"
    assert float(metrics["generated: AUC"]) > 0.5

    changed = find_changed_layers(model_path, tmp_path / "out.keras")
    assert changed - {"fusion", "operating_point"} == {"trace", "content_head", "generated_fusion"}
    best = read_json(work_directory, "trace/best.json")
    assert best["epoch"] == 1 and best["quality"] >= best["initial_quality"]
    paths = (work_directory / "equalized").glob("**/*.png")
    assert {Image.open(path).size for path in paths} == {(64, 64)}


def test_refit_only_changes_no_branch(cli, arguments, model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalDetector, "compute_outputs", compute_stub_outputs)
    status, output, errors = cli(*arguments, "--refit-only")
    assert status == 0, errors
    changed = find_changed_layers(model_path, tmp_path / "out.keras")
    assert changed == {"generated_fusion", "operating_point"}
    assert not list((tmp_path / "out-finetune").glob("**/*.h5"))
    metrics = parse_final_metrics(output)
    assert metrics["tampered: recall"] == "12 of 12"
    assert metrics["tampered: false positives"] == "0 of 4"
    assert float(metrics["generated: AUC"]) > 0.9


def test_invalid_inputs_fail_before_training(cli, model_path, records, image_directory, tmp_path):
    save_model(tfedge.build("trace", pretrained=False), unfused := model_path.with_name("t.keras"))
    for options, message in (
        (["--false-alarms", 0.01], "at least 230"),
        (["--generated", image_directory], "at least 40"),
        (["--model", unfused], "fuses no trace branch"),
        (["--out", model_path], "must be a new file"),
    ):
        arguments = "finetune", records, "--model", model_path, "--out", tmp_path / "out.keras"
        status, _, errors = cli(*arguments, *options)
        assert status == 1 and message in errors
    assert not list(tmp_path.glob("**/*.keras"))


@pytest.mark.parametrize("positive_rate", [0.5, 1])
def test_logistic_regression_minimizes_the_regularized_loss(positive_rate):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(1, 2, (40, 3)), rng.random(40) < positive_rate
    weights = refit.fit_logistic_regression(features, labels)
    gradient = features.T @ (expit(features @ weights) - labels) + 0.2 * weights
    np.testing.assert_allclose(gradient, 0, atol=1e-4)


def test_branch_without_regions_is_not_shifted():
    outputs = create_outputs(seam=[-1] * 50, trace=[2] * 50, copy=[-30] * 50)
    assert refit.compute_shifts(outputs) == {"trace": -3}


def test_refit_requires_sample_size_and_no_lower_auc(model_path):
    model = tfedge.load_model(model_path)
    for count, seam, trace, expected_shift in ((44, 1, 1, 0), (45, -9, 2.5, 0), (45, 1, 1, -3)):
        authentic = create_outputs(seam=[-1] * count, trace=[2] * count)
        tampered = create_outputs(seam=[seam], trace=[trace])
        refit.refit_tampering_fusion(model, refit.ClassOutputs(tampered, authentic))
        assert model.fusion.trace_weights.numpy().tolist() == [1, expected_shift]


def test_run_never_lowers_generated_point(model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalDetector, "compute_outputs", compute_stub_outputs)
    monkeypatch.setattr("tfedge.training.calibration.fit_mask_gain", lambda *_: None)
    config, directory = create_config(tmp_path, range(4)), RunDirectory(tmp_path / "run")
    directory.save_if_best(model := tfedge.load_model(model_path), 1, 0.5)
    # The second case also shows that the first calibration has no effect on it.
    for initial_point, expected in ((5, 5), (0, 3.001)):
        model.generated_fusion.operating_point.assign(initial_point)
        RunCalibrator(config, DataSources(config)).calibrate_best_model(directory, model)
        calibrated = tfedge.load_model(directory.best_model_path)
        assert calibrated.generated_fusion.operating_point.numpy() == pytest.approx(expected)
