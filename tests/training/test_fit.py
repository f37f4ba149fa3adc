"""Training in the test process. test_processes.py has the tests that require their own."""

import os
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from scipy.special import expit

import tfedge
from tests.support import create_test_image
from tests.training.helpers import read_arrays, read_history, read_json
from tfedge.data.records.reading import RecordSet
from tfedge.examples import EXAMPLE
from tfedge.inference.local import LocalDetector
from tfedge.training.callbacks import StopOnNaN
from tfedge.training.optimizer import WarmHoldDecay
from tfedge.training.run_directory import RunDirectory


def test_schedule_warms_up_holds_and_decays_to_zero():
    rates = [float(WarmHoldDecay(2, 2000)(step)) for step in (49, 500, 1400, 2000)]
    assert rates == pytest.approx([1, 2, 1, 0])


def test_keras_fit_saves_the_best_and_last_models(records, untrained_model_path, tmp_path):
    model, image, scores = tfedge.load_model(untrained_model_path), create_test_image(64, 64), []

    def record_score(*_):
        scores.append(expit(model(image[None])["image_logit"].numpy()[0]))

    model.compile(keras.optimizers.AdamW(2e-3))
    callbacks = [
        # Selects the highest loss, so that the best epoch is not the last.
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True, mode="max"),
        keras.callbacks.EarlyStopping(patience=5),
        keras.callbacks.LambdaCallback(on_epoch_end=record_score),
    ]
    training, validation = (tfedge.dataset(records, s, size=64) for s in ("train", "validation"))
    history = model.fit(
        training, validation_data=validation, epochs=4, callbacks=callbacks, verbose=0
    ).history
    model.save(tmp_path / "last.keras")
    assert history["loss"][-1] < history["loss"][0] and np.isfinite(history["val_loss"]).all()

    expected = [scores[np.argmax(history["val_loss"])], scores[-1]]
    assert abs(expected[0] - expected[1]) > 1e-3
    paths = tmp_path / "best.keras", tmp_path / "last.keras"
    actual = [tfedge.load(path).detect(image).score for path in paths]
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.long_training
def test_fine_tuning_in_bfloat16_adds_pretrained_branches_and_calibrates(
    records, untrained_model_path, pretrained_model, tmp_path, monkeypatch
):
    detectors = []

    def create_detector(model):
        detectors.append(LocalDetector(model))
        return detectors[-1]

    monkeypatch.setattr("tfedge.training.calibration.LocalDetector", create_detector)
    config = tfedge.TrainConfig(
        str(tmp_path),
        (str(records),),
        init=str(untrained_model_path),
        copy_search=True,
        trace=True,
        validation_size=4,
        epochs=1,
        steps=3,
        sizes=(64,),
        batch_size=2,
        optimizer="sgd",
        precision="mixed_bfloat16",
    )
    saved = read_arrays(tfedge.load_model(tfedge.train(config, verbose=0)))
    [detector] = detectors  # Has the saved weights, and is already traced.
    np.testing.assert_equal(saved, read_arrays(detector.model))

    examples = RecordSet.open(records, "validation").read_examples()
    results = [detector.detect(example.pixels) for example in examples if not example.tampered]
    assert results and not any(result.tampered for result in results)
    calibration, best = (read_json(tmp_path, name) for name in ("calibration.json", "best.json"))
    assert calibration["false_alarms"] == pytest.approx(1 - 0.1 ** (1 / calibration["image_count"]))
    assert best["quality"] >= best["initial_quality"] > 0
    # Only a model with the generated branch has the trace branch's decoder output.
    expected = {
        name: values
        for name, values in read_arrays(pretrained_model).items()
        if name.startswith(("copy_search.", "trace.", "fusion.")) and "_decoder." not in name
    }
    assert {name.split(".")[0] for name in expected} == {"copy_search", "trace", "fusion"}
    np.testing.assert_equal({name: saved[name] for name in expected}, expected)
    assert any(region.copy_of for region in detector.detect(EXAMPLE, 1e-9).regions)


def test_trace_preset_trains_on_mixed_sources_and_nan_preserves_the_checkpoint(
    cli, records, image_directory, pretrained_model, tmp_path, monkeypatch
):
    saved_files = {}

    def corrupt_weights(callback, epoch, logs=None):
        if epoch == 1:
            names = "model.keras", "epoch-0001.weights.h5"
            saved_files.update({name: (tmp_path / name).read_bytes() for name in names})
            for weight in callback.model.trainable_weights:
                weight.assign(np.full(weight.shape, np.nan))

    monkeypatch.setattr(StopOnNaN, "on_epoch_begin", corrupt_weights)
    arguments = "train", records, "--photos", image_directory, "--mix", "untouched=1,removal=1"
    arguments += "--preset", "trace", "--size", 64, "--batch-size", 4, "--steps", 6
    arguments += "--validation-size", 8, "--optimizer", "adamw", "--out", tmp_path
    status, _, errors = cli(*arguments, "--epochs", 2)
    assert status == 1 and "the loss became nan" in errors
    assert saved_files == {name: (tmp_path / name).read_bytes() for name in saved_files}
    assert not (tmp_path / "epoch-0002.weights.h5").exists()

    assert cli(*arguments, "--epochs", 1)[0] == 0
    models = tfedge.load_model(tmp_path / "last.keras"), pretrained_model
    trained, initial = (model.trace.predict.kernel.numpy() for model in models)
    assert 0 < abs(trained - initial).max() < 0.05
    assert read_json(tmp_path, "best.json")["initial_quality"] > 0
    assert {"val_pixel_f1", "val_image_auc"} <= read_history(tmp_path)[-1].keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "records or photos is required"),
        (["."], "no TFRecords"),
        (["a", "--weights", 1, 2], "weights must have length 1"),
        (["a", "--weights", 0], "weights must be positive"),
        (["a", "--size", 32], "sizes must be at least 64; received (32,)"),
        (["a", "--learning-rate", "nan"], "learning_rate must be positive"),
        (["a", "--preset", "paper", "--batch-size", 2], "batch_size must be 1"),
        (["a", "--init", "default", "--depth", 18], "omit {'depth': 18}"),
    ],
)
def test_invalid_settings_fail_before_any_write(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli("train", *arguments, "--out", tmp_path / "run")[2]
    assert not os.listdir(tmp_path)


def test_paper_preset_defaults_to_the_papers_schedule():
    config = tfedge.TrainConfig("run", ("records",), preset="paper")
    assert (config.epochs * config.steps, config.batch_size, config.sizes) == (120_000, 1, ())
    assert (config.optimizer, config.plain) == ("sgd", True)


def test_checkpoint_is_not_started_on_a_full_disk(untrained_model_path, tmp_path, monkeypatch):
    directory, model = RunDirectory(tmp_path), tfedge.load_model(untrained_model_path)
    model.compile(keras.optimizers.AdamW())
    model.optimizer.build(model.trainable_variables)
    directory.save_checkpoint(model, 1)
    usage = SimpleNamespace(free=directory.get_checkpoint_path(1).stat().st_size - 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(tfedge.TrainingError, match="no space"):
        directory.save_checkpoint(model, 2)
    assert list(tmp_path.iterdir()) == [directory.get_checkpoint_path(1)]


def test_concurrent_run_in_one_directory_fails(cli, records, tmp_path):
    with tfedge.Run(tfedge.TrainConfig(str(tmp_path), (str(records),))):
        status, _, errors = cli("train", records, "--preset", "tiny", "--out", tmp_path)
    assert status == 1 and "another tfedge" in errors
