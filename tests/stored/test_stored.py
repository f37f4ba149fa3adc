"""Files of every format version, which are never regenerated and must remain readable."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

import tfedge
from tfedge.data.records.reading import RecordSet
from tfedge.examples import EXAMPLE
from tfedge.imaging.reading import read_image
from tfedge.jobs.results_file import ResultsFile
from tfedge.models.migrations import upgrade_run
from tfedge.paper.scale import SCALES
from tfedge.paper.study import Study
from tfedge.training.optimizer import create_optimizer
from tfedge.training.run_directory import RunDirectory

V1, V2, V3, V4, V5, V6 = (Path(__file__).parent / f"v{version}" for version in range(1, 7))
# Versions 3 and 4 were recorded before the copy-move search used integer windows and fixed point.
TOLERANCES = {"image_logit": 0.3, "boxes": 2.5, "copy_of": 2.5}


@pytest.fixture(scope="module", name="examples")
def read_v1_examples():
    return list(RecordSet.open(V1 / "records").read_examples())


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def assert_v1_logits(model, examples):
    actual = model(np.stack([example.pixels for example in examples]))["image_logit"]
    np.testing.assert_allclose(actual, read_expected(V1)["image_logits"], rtol=0, atol=1e-3)


def predict_example_crop(model):
    return model.compute_predictions(read_image(EXAMPLE).pixels[None, 200:, 300:])


def restore_checkpoint(model, run_directory, *optimizer_name):
    """Load the latest checkpoint into `model`, and return its optimizer's step count."""
    model.compile(create_optimizer(model, 1e-3, 10, *optimizer_name))
    model.optimizer.build(model.trainable_variables)
    model.load_weights(run_directory.get_checkpoint_path(run_directory.count_completed_epochs()))
    return int(model.optimizer.iterations)


def test_v1_records(examples):
    actual = [
        [example.manipulation_type, int(example.mask.sum()), example.boxes.tolist()]
        for example in examples
    ]
    assert actual == read_expected(V1)["labels"]


def test_v1_model(examples):
    assert_v1_logits(tfedge.load_model(V1 / "run/model.keras"), examples)


def test_v1_model_loads_with_keras(examples):
    from tfedge import Detector

    model = keras.saving.load_model(V1 / "run/model.keras")
    assert isinstance(model, Detector)
    assert_v1_logits(model, examples)


def test_v1_run_directory(examples, tmp_path):
    run = RunDirectory(shutil.copytree(V1 / "run", tmp_path / "run"))
    resumed = run.register_settings(
        tfedge.TrainConfig("run", ("records",), preset="tiny", steps=5, batch_size=4, sizes=(64,))
    )
    assert (resumed.max_pixels, resumed.trace) == (448**2, False)
    other_run = RunDirectory(shutil.copytree(V1 / "run", tmp_path / "other"))
    with pytest.raises(tfedge.TrainingError, match="optimizer was 'muon'"):
        other_run.register_settings(tfedge.TrainConfig("run", ("records",), optimizer="sgd"))
    model = tfedge.build("tiny")
    assert restore_checkpoint(model, run) == 5
    assert_v1_logits(model, examples)


@pytest.mark.parametrize("name", ["paper", "rgbn", "mfcn"])
def test_v2_models(examples, name):
    images = np.stack([example.pixels for example in examples[:3]])
    outputs = tfedge.load_model(V2 / f"{name}.keras")(images)
    actual = outputs["mask_logits"][:, 20, 20] if name == "mfcn" else outputs["image_logit"]
    np.testing.assert_allclose(actual, read_expected(V2)[name], rtol=0, atol=1e-4)


def test_v2_run_directory(tmp_path):
    run = RunDirectory(shutil.copytree(V2 / "run", tmp_path / "run"))
    config = tfedge.TrainConfig(
        "run", ("../v1/records",), preset="paper", steps=3, validation_size=2
    )
    expected = replace(config, box_fit=True, copy_search=False, trace=False)
    for _ in range(2):  # Before and after the migration of its config.json.
        assert run.register_settings(config) == expected
    assert restore_checkpoint(tfedge.load_model(V2 / "paper.keras"), run, "sgd") == 3


def test_v1_study_resumes_with_the_box_fit_head(image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(image_directory)  # The path that study.json records.
    monkeypatch.setattr(Study, "train_model", lambda self, name, samples, **settings: settings)
    directory = shutil.copytree(V2 / "study", tmp_path / "study")
    for _ in range(2):
        study = Study(directory, "photos", SCALES["reduced"])
        assert study.pretrain_model("log")["box_fit"] and study.pretrain_model("rgbn")["box_fit"]
    new_study = Study(tmp_path / "new", "photos", SCALES["reduced"])
    assert not new_study.pretrain_model("log").get("box_fit")


def test_v3_model_and_run_directory():
    model = tfedge.load_model(V3 / "run/model.keras")
    mask_gain = [float(weight.numpy()) for weight in model.mask_gain.weights]
    assert mask_gain == pytest.approx([model.operating_point.numpy(), 1.8, 4.75])
    actual = predict_example_crop(model)
    for name, expected in read_expected(V3).items():
        np.testing.assert_allclose(actual[name][0], expected, atol=TOLERANCES.get(name, 1e-2))
    assert restore_checkpoint(model, RunDirectory(V3 / "run"), "sgd") == 2


def test_v4_model_and_settings():
    actual = predict_example_crop(tfedge.load_model(V4 / "model.keras"))
    actual["mask"] = np.mean(actual["mask"], axis=(1, 2))
    for name, expected in read_expected(V4).items():
        np.testing.assert_allclose(actual[name][0], expected, atol=TOLERANCES.get(name, 1e-2))
    settings = upgrade_run(json.loads((V4 / "run/config.json").read_text()))
    del settings["format_version"]
    assert tfedge.TrainConfig(**settings).mix == {"untouched": 1, "healing": 2}


@pytest.mark.parametrize(("directory", "refinement_pixels"), [(V5, None), (V6, 512**2)])
def test_v5_and_v6_models(directory, refinement_pixels):
    model = tfedge.load_model(directory / "model.keras")
    assert model.config.refinement_pixels == refinement_pixels
    actual = predict_example_crop(model)
    for name, expected in read_expected(directory).items():
        np.testing.assert_allclose(actual[name][0], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_v1_results_file(name):
    [[result_row], [error_row]] = ResultsFile(V3 / name).read_rows_by_file()
    assert (result_row["path"], result_row["regions"][0]["evidence"]) == ("=a.jpg", "copy")
    assert (error_row["error"], error_row["score"]) == ("the file is empty", None)
