import json
import zipfile
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfedge
from tests.support import create_noise_patch_example, create_test_image
from tfedge.data.pipeline.targets import collate_examples
from tfedge.evaluation.evaluator import evaluate_predictor
from tfedge.models.config import BackboneConfig
from tfedge.models.presets import PRESETS
from tfedge.models.rcnn.rpn import rpn_loss
from tfedge.models.rcnn.self_matching import SelfMatching
from tfedge.models.serialization import save_model, use_dtype_policy
from tfedge.ops.matching import SampledMatches
from tfedge.structures import Example
from tfedge.training.optimizer import create_optimizer

IMAGES, TARGETS = collate_examples([create_noise_patch_example(seed) for seed in range(1000, 1004)])


def test_tiny_model_learns_to_localize(detector):
    metrics = evaluate_predictor(detector, map(create_noise_patch_example, range(2000, 2040)))
    assert metrics["pixel_f1"] > 0.9
    assert metrics["box_ap"] > 0.9
    assert metrics["image_auc"] > 0.95


def test_roi_head_finds_the_box_without_the_mask(tiny_model):
    outputs = tiny_model(IMAGES)
    for index in (1, 2, 3):
        best = outputs["boxes"][index, np.argmax(outputs["box_scores"][index])]
        np.testing.assert_allclose(best, TARGETS["boxes"][index, 0], atol=5)


@pytest.mark.long_training
def test_train_step_compiles_under_xla_in_mixed_precision():
    with use_dtype_policy("mixed_bfloat16"):
        model = tfedge.build(replace(PRESETS["tiny"], rgb=BackboneConfig("vit", 4, 64)))
    model.compile(create_optimizer(model, 2e-3, 12), jit_compile=True)
    history = model.fit(IMAGES, TARGETS, batch_size=4, epochs=12, verbose=0).history["loss"]
    assert model.jit_compile is True
    assert history[-1] < 0.9 * history[0]


def test_outputs_are_independent_of_the_batch(pretrained_model):
    images = np.stack([create_test_image(100, 150, seed) for seed in range(3)])
    batched, single = pretrained_model(images), pretrained_model(images[1:2])
    for name in ("score", "image_logit", "mask_logits"):
        np.testing.assert_allclose(batched[name][1], single[name][0], atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "expected_losses"),
    [
        ({}, {"image", "mask", "rpn", "roi"}),
        ({"mask": None}, {"image", "rpn", "roi"}),
        ({"mask": None, "boxes": None}, {"image"}),
    ],
)
def test_partial_label_enables_only_its_losses(overrides, expected_losses):
    model = tfedge.build("tiny")
    images, targets = collate_examples([replace(create_noise_patch_example(1), **overrides)])
    model.compute_loss(images, targets, model(images))
    assert {name for name, mean in model.loss_means.items() if mean.result() > 0} == expected_losses


def test_constant_image_without_boxes_has_finite_gradients():
    model = tfedge.build("tiny")
    images, targets = collate_examples([Example.create_authentic(np.zeros((40, 70, 3), np.uint8))])
    with tf.GradientTape() as tape:
        loss = model.compute_loss(images, targets, model(images))
    for gradient in tape.gradient(loss, model.trainable_weights):
        assert np.isfinite(tf.convert_to_tensor(gradient)).all()


def test_rpn_loss_is_equation_1():
    sample = SampledMatches(None, np.float32([[1, 0, 0]]), np.float32([[1, 1, 0]]))
    actual = rpn_loss(np.float32([[0, 0, 9]]), np.ones((1, 3, 4), "f"), sample, 100)
    assert float(actual[0]) == pytest.approx(np.log(2) + 10 / 100 * 4 * (1 - 1 / 18))


def test_reloaded_model_has_the_same_outputs(tiny_model, tmp_path):
    save_model(tiny_model, tmp_path / "first.keras")
    model = tfedge.load_model(tmp_path / "first.keras")
    model.operating_point.assign(1.25)
    model.save(tmp_path / "second.keras")
    reloaded = keras.saving.load_model(tmp_path / "second.keras")
    assert reloaded.config == tiny_model.config
    np.testing.assert_array_equal(
        reloaded(IMAGES)["mask_logits"], tiny_model(IMAGES)["mask_logits"]
    )
    np.testing.assert_array_equal(
        reloaded(IMAGES)["score"], tf.sigmoid(tiny_model(IMAGES)["image_logit"] - 1.25)
    )


def test_model_with_optimizer_loads_through_tfedge_and_keras(tiny_model, tmp_path):
    tiny_model.save(tmp_path / "compiled.keras")
    for load in (tfedge.load_model, keras.saving.load_model):
        np.testing.assert_array_equal(
            load(tmp_path / "compiled.keras")(IMAGES)["score"], tiny_model(IMAGES)["score"]
        )


def test_invalid_model_files_are_rejected_with_their_cause(tiny_model_path, tmp_path):
    (tmp_path / "truncated.keras").write_bytes(tiny_model_path.read_bytes()[:5000])
    with zipfile.ZipFile(tmp_path / "new.keras", "w") as archive:
        archive.writestr("config.json", json.dumps({"config": {"format_version": 99}}))
    for name, cause in (("truncated", "damaged"), ("new", "newer tfedge"), ("absent", "no model")):
        with pytest.raises(tfedge.ModelError, match=cause):
            tfedge.load(tmp_path / f"{name}.keras")
    with pytest.raises(tfedge.ModelError, match="tiny has no pretrained weights"):
        tfedge.load("tiny")


def test_training_changes_the_edge_backbone_but_not_its_filter(tiny_model):
    pixels, untrained = create_test_image()[None].astype("f"), tfedge.build("tiny")
    np.testing.assert_array_equal(tiny_model.edge.filter(pixels), untrained.edge.filter(pixels))
    assert np.array(tiny_model.edge.backbone.stem.bias).any()


def test_self_matching_detects_a_copy_and_its_constant_offset():
    keras.utils.set_random_seed(0)
    layer, captured = SelfMatching(8, 32), []
    original_call = layer.read.call
    layer.read.call = lambda inputs: original_call(captured.append(np.array(inputs)[0]) or inputs)
    features = np.random.default_rng(0).normal(size=(1, 24, 24, 8)).astype("f")
    features[0, 14:22, 13:21] = features[0, 2:10, 2:10]
    layer(features)
    similarity, consistency = captured[-1][..., 0], captured[-1][..., 16]
    assert similarity[17, 17] > 1.99 and similarity[4, 18] < 1
    assert consistency[16:20, 15:19].mean() > 3 * consistency[2:10, 14:22].mean()
