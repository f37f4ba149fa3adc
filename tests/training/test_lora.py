"""LoRA adapters, on a very small ViT."""

import json
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfedge
from tests.support import create_test_image
from tests.training.helpers import read_arrays
from tfedge.layers.core import get_named_weights
from tfedge.models.config import BackboneConfig
from tfedge.models.serialization import StoredModel, save_model
from tfedge.training.run_directory import RunDirectory

CONFIG = tfedge.preset("tiny", rgb=BackboneConfig("vit", 4, 64))
KERNEL = "rgb.backbone.block_0.query_key_value.kernel"


def test_saved_model_reproduces_adapted_outputs(tmp_path):
    def compute_features(model):
        return model.rgb(create_test_image(64, 64)[None].astype("float32"))[16].numpy()

    model = tfedge.build(CONFIG)
    initial = compute_features(model)
    model.rgb.backbone.trainable = False
    model.enable_lora(2)
    np.testing.assert_allclose(compute_features(model), initial, atol=1e-5)
    adapters = model.rgb.backbone.trainable_weights
    assert len(adapters) == 8
    for weight in adapters:
        weight.assign(np.random.default_rng(0).normal(0, 0.2, weight.shape))
    expected = compute_features(model)
    assert np.abs(expected - initial).max() > 0.1

    model.save(tmp_path / "merged.keras")
    keras.saving.save_model(model, tmp_path / "unmerged.keras")
    for name in ("merged", "unmerged"):
        path = tmp_path / f"{name}.keras"
        for loaded in (tfedge.load_model(path), StoredModel.read(path).build()):
            assert not loaded.has_adapters
            np.testing.assert_allclose(compute_features(loaded), expected, atol=1e-3)
        assert StoredModel.read(path).weights.keys() == get_named_weights(loaded).keys()


def test_run_trains_only_adapters_and_resumes(records, tmp_path):
    save_model(initial := tfedge.build(CONFIG), tmp_path / "initial.keras")
    config = tfedge.TrainConfig(
        str(tmp_path / "run"), (str(records),), init=str(tmp_path / "initial.keras"), lora_rank=2
    )
    config = replace(config, epochs=1, steps=3, batch_size=2, sizes=(64,))
    with tfedge.Run(config) as run:
        model = run.build()
        model.compile(run.optimizer(model))
        run.restore(model)
        with tf.GradientTape() as tape:  # Tracing the complete train step would take much longer.
            loss = tf.reduce_sum(
                model.rgb(create_test_image(64, 64)[None].astype("float32"))[16] ** 3
            )
        weights = model.rgb.backbone.trainable_weights
        model.optimizer.apply(tape.gradient(loss, weights), weights)
        RunDirectory(tmp_path / "run").save_checkpoint(model, 1)
        run.save(model, calibrate=False)
    before, after = (
        read_arrays(initial),
        read_arrays(tfedge.load_model(tmp_path / "run/last.keras")),
    )
    changed = {
        name for name in before if "rgb.backbone" in name and (before[name] != after[name]).any()
    }
    assert changed == {KERNEL.replace("_0", f"_{index}") for index in range(4)}

    with tfedge.Run(replace(config, epochs=2)) as run:
        resumed = run.build()
        resumed.compile(run.optimizer(resumed))
        assert run.restore(resumed) == 1 and resumed.optimizer.iterations.numpy() == 1
    np.testing.assert_equal(read_arrays(resumed), read_arrays(model))

    settings = json.loads((path := tmp_path / "run/config.json").read_text())
    del settings["lora_rank"]
    path.write_text(json.dumps(settings))
    with pytest.raises(tfedge.TrainingError, match="lora_rank was None"), tfedge.Run(config):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [([2], "requires a ViT"), ([0], "at least 1"), ([2, "--freeze-rgb"], "omit --freeze-rgb")],
)
def test_invalid_lora_options_fail(cli, records, tmp_path, options, message):
    arguments = "train", records, "--preset", "tiny", "--out", tmp_path, "--lora-rank"
    status, _, errors = cli(*arguments, *options)
    assert status == 1 and message in errors
