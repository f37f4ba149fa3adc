"""Selection and calibration of a run's best model. Scores are stubbed, so no graph is traced."""

import re
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

import tfedge
from tests.support import REPOSITORY_ROOT, create_small_config
from tests.training.helpers import create_config, read_json
from tfedge.models.serialization import save_model
from tfedge.training.calibration import RunCalibrator
from tfedge.training.callbacks import Checkpointer, Validation
from tfedge.training.run_directory import RunDirectory
from tfedge.training.sources import DataSources


@pytest.fixture(scope="module", name="initial_model_path")
def save_initial_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("initial") / "model.keras"
    save_model(tfedge.build("trace", pretrained=False), path)
    return path


def test_unsupported_rate_fails_before_training(cli, tmp_path):
    config = create_config(tmp_path, range(10))
    status, _, errors = cli("train", tmp_path, "--false-alarms", 0.01, "--out", config.out)
    assert status == 1 and "at least 230" in errors and "there are 10;" in errors
    assert not (tmp_path / "run").exists()


def test_calibration_stores_achieved_rate_and_rejects_outliers(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tfedge.inference.local.LocalDetector.compute_outputs",
        lambda _, image: {"image_logit": [image.pixels.mean() / 10 - 5]},
    )
    config = create_config(tmp_path, [*range(44), 110])
    run_directory = RunDirectory(tmp_path / "run")
    run_directory.save_if_best(model := tfedge.build(create_small_config("paper")), 1, 0.5)
    trained_model = run_directory.best_model_path.read_bytes()

    def calibrate_run(**settings):
        calibrator = RunCalibrator(replace(config, **settings), DataSources(config))
        calibrator.calibrate_best_model(run_directory, model)
        point = tfedge.load_model(run_directory.best_model_path).operating_point.numpy()
        return point, read_json(config.out, "calibration.json")["false_alarms"]

    with pytest.raises(tfedge.TrainingError, match=r"(?s)training is complete.* 110\.png"):
        calibrate_run(false_alarms=0.05)
    assert run_directory.best_model_path.read_bytes() == trained_model

    # The requested rate takes priority over the default sample size.
    monkeypatch.setattr("tfedge.training.calibration.DEFAULT_SAMPLE_SIZE", 10)
    actual = calibrate_run(false_alarms=0.05, allow_outliers=True)
    assert actual == pytest.approx((6.001, 0.0499), abs=1e-4)
    monkeypatch.setattr("tfedge.training.calibration.DEFAULT_SAMPLE_SIZE", 45)
    assert calibrate_run() == pytest.approx((0, 0.0837), abs=1e-4)
    assert read_json(config.out, "calibration.json")["outliers"] == ["110.png"]

    run_directory.save_if_best(model, 2, 0.6)
    assert not (tmp_path / "run/calibration.json").exists()


def run_stub_epochs(config, qualities):
    """Run the checkpoint callbacks. Each epoch stores its quality in the operating point."""
    with tfedge.Run(config) as run:
        model = run.build()
        model.compile(keras.optimizers.SGD())
        first_epoch = run.restore(model)
        restored_point = model.operating_point.numpy()
        callbacks = run.callbacks(model, None)
        validation, checkpointer = (
            item for item in callbacks if isinstance(item, Validation | Checkpointer)
        )
        callback_list = keras.callbacks.CallbackList([validation, checkpointer], model=model)
        callback_list.on_train_begin()
        assert model.operating_point.numpy() == restored_point
        for epoch, quality in enumerate(qualities, first_epoch):
            model.operating_point.assign(quality)
            callback_list.on_epoch_end(epoch, {})
    best_model = tfedge.load_model(Path(config.out, "model.keras"))
    return read_json(config.out, "best.json")["epoch"], best_model.operating_point.numpy()


def test_epoch_worse_than_initial_model_is_not_best(initial_model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Validation,
        "compute_metrics",
        lambda self, epoch=None: {"image_auc": float(self.model.operating_point.numpy())},
    )
    config = create_config(tmp_path, [0], init=str(initial_model_path))
    assert run_stub_epochs(config, []) == (0, 0)
    config = replace(config, learning_rate=1e-5)  # Settings can change until an epoch completes.
    assert run_stub_epochs(config, [-1]) == (0, 0)

    # A run directory in which the initial model was never validated.
    (tmp_path / "run/best.json").write_text('{"epoch": 1, "quality": -1}')
    assert run_stub_epochs(config, [-0.5]) == (0, 0)
    assert run_stub_epochs(config, [1, 0.5]) == (3, 1)


def test_documented_fit_example_preserves_pretrained_vit(monkeypatch):
    section = (REPOSITORY_ROOT / "docs/training.md").read_text().partition("## Your own `fit`")[2]
    monkeypatch.setattr("tfedge.dataset", lambda *_, **__: None)
    for name in ("fit", "save"):
        monkeypatch.setattr(keras.Model, name, lambda *_, **__: None)
    exec(re.search(r"(?s)```python\n(.*?)```", section)[1], namespace := {})
    model = namespace["model"]
    assert model.config.rgb.kind == "vit" and not model.rgb.backbone.trainable_weights
    assert model.trainable_weights and model.optimizer.learning_rate.numpy() <= np.float32(1e-4)
