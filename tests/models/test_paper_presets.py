import keras
import numpy as np
import pytest
import tensorflow as tf

import tfedge
from tests.support import (
    assert_same_result,
    create_box_mask,
    create_noise_patch_example,
    create_small_config,
    create_test_image,
)
from tfedge.data.pipeline.targets import collate_examples
from tfedge.evaluation.evaluator import evaluate_predictor
from tfedge.inference.mfcn import compute_edge_enhanced_map
from tfedge.models.config import BackboneConfig
from tfedge.models.serialization import save_model
from tfedge.ops import bilinear
from tfedge.preprocessing.resizing import compute_input_size
from tfedge.serving.export import export_saved_model
from tfedge.training.optimizer import create_optimizer

VALIDATION_EXAMPLES = [create_noise_patch_example(seed) for seed in range(2000, 2040)]


def train_and_load(config, path, steps, optimizer):
    keras.utils.set_random_seed(0)
    model = tfedge.build(config)
    model.compile(create_optimizer(model, 3e-3, steps, optimizer), jit_compile=False)
    batch = collate_examples([create_noise_patch_example(seed) for seed in range(4 * steps)])
    model.fit(*batch, batch_size=4, verbose=0)
    save_model(model, path)
    return tfedge.load(tfedge.load_model(path))


def test_paper_head_learns_to_classify_and_rasterizes_its_boxes(tmp_path):
    # Without `box_fit`, only bilinear pooling can separate tampered from authentic regions.
    config = create_small_config("paper")
    predictor = train_and_load(config, tmp_path / "paper.keras", 150, "muon")
    assert predictor.model.config == config and not config.box_fit
    metrics = evaluate_predictor(predictor, VALIDATION_EXAMPLES)
    assert metrics["image_auc"] > 0.95
    assert metrics["box_ap"] > 0.3
    result = predictor.detect(VALIDATION_EXAMPLES[1].pixels, threshold=1e-9)
    masks = [create_box_mask(region.box, 64, 64) * region.score for region in result.regions]
    assert result.score == pytest.approx(result.regions[0].score)
    assert (abs(result.heatmap - np.max(masks, axis=0)) < 0.01).mean() > 0.99


def test_export_matches_saved_model_at_any_size(tmp_path):
    model = tfedge.build(create_small_config("rgbn", roi_max_pool=True))
    save_model(model, tmp_path / "model.keras")
    local = tfedge.load(tfedge.load_model(tmp_path / "model.keras"))
    exported = tfedge.load(export_saved_model(model, tmp_path))
    assert local.model.config == model.config
    for size in ((64, 64), (40, 50), (300, 90), (1, 1)):
        pixels = create_test_image(*size)
        assert_same_result(exported.detect(pixels), local.detect(pixels))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("faster-rcnn", {}), ("rgbn", {}), ("paper", {"roi_max_pool": True, "filters": ("log",)})],
)
def test_every_weight_has_a_nonzero_gradient(name, settings):
    model = tfedge.build(create_small_config(name, **settings))
    images, targets = collate_examples(VALIDATION_EXAMPLES[:2])
    if model.config.conv5 == "roi":
        model.roi_head.regress.kernel.assign(model.roi_head.regress.kernel + 0.01)
    with tf.GradientTape() as tape:
        loss = model.compute_loss(images, targets, model(images, training=True))
    for gradient in tape.gradient(loss, model.trainable_weights):
        assert 0 < np.abs(tf.convert_to_tensor(gradient)).max() < np.inf


@pytest.mark.parametrize("box_fit", [False, True])
def test_box_head_contributes_to_the_logit_only_with_box_fit(box_fit):
    model = tfedge.build(create_small_config("paper", box_fit=box_fit))
    classifier = model.roi_head.classify
    classifier.set_weights([0 * weight for weight in classifier.get_weights()])
    logits = np.array(model(VALIDATION_EXAMPLES[1].pixels[None])["box_logits"])
    assert logits[logits > -1e3].any() == box_fit


@pytest.mark.long_training
def test_rgbn_trains_with_sgd_under_xla():
    model = tfedge.build(create_small_config("rgbn"))
    model.compile(create_optimizer(model, 1e-2, 90, "sgd"), jit_compile=True)
    images, targets = collate_examples(VALIDATION_EXAMPLES[1:3])
    losses = model.fit(images, targets, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]


def test_preset_has_the_papers_settings():
    config, run = tfedge.preset("paper"), tfedge.TrainConfig("out", photos="x", preset="paper")
    assert (config.rgb.depth, config.edge.depth, config.nms_iou) == (101, 101, 0.5)
    assert [size / 16 for size in config.anchor_sizes] == [8, 16, 32, 64]
    assert (run.epochs * run.steps, run.batch_size) == (120_000, 1)
    schedule = create_optimizer(None, run.peak_rate, 120_000, run.optimizer)._learning_rate
    assert [float(schedule(step)) for step in (39_999, 40_001)] == pytest.approx([1e-3, 1e-4])
    for size, expected in (((300, 400), [600, 800]), ((4000, 1000), [1000, 250])):
        assert compute_input_size(*size, config.sizing).numpy().tolist() == expected


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("absent", {}, "preset must be one of .*'absent'"),
        ("default", {"depth": 18}, "no setting depth"),
        ("faster-rcnn", {"filters": ("log",)}, "no setting filters"),
        ("mfcn", {"nms_iou": 0.4}, "no setting nms_iou"),
        ("tiny", {"roi_max_pool": True}, "no setting roi_max_pool"),
        ("rgbn", {"box_fit": True}, "box_fit requires conv5='shared'"),
        ("paper", {"rgb": BackboneConfig("vit", 4, 64)}, "rgb.kind .*resnet.*received 'vit'"),
        ("tiny", {"rgb": BackboneConfig("vgg", 16, 8)}, "received 'vgg'"),
        ("paper", {"filters": ("srm", "log")}, "srm alone"),
        ("paper", {"filters": ()}, "srm alone"),
        ("paper", {"depth": 20}, "depth must be"),
    ],
)
def test_invalid_or_ineffective_settings_are_rejected(name, settings, message):
    with pytest.raises(tfedge.ModelError, match=message):
        tfedge.preset(name, **settings)


def test_tensor_sketch_is_the_hashed_outer_product():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 5, 12)).astype("float32")
    (a, a_signs), (b, b_signs) = (bilinear.generate_sketch_hashes(12, 16, seed) for seed in (0, 1))
    product = np.array(bilinear.compute_mean_outer_product(first, second))[0]
    signed = np.outer(a_signs, b_signs).ravel() * product
    expected = np.bincount((a[:, None] + b).ravel() % 16, signed, 16)
    actual = bilinear.compute_tensor_sketch(first, second, 16)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_mfcn_learns_a_map_and_predicts_no_label(tmp_path):
    predictor = train_and_load(create_small_config("mfcn"), tmp_path / "mfcn.keras", 200, "adamw")
    metrics = evaluate_predictor(predictor, VALIDATION_EXAMPLES)
    assert metrics["pixel_f1"] > 0.7  # Marking every pixel scores 0.3.
    assert predictor.detect(create_test_image(1, 1)).tampered is None
    with pytest.raises(tfedge.ModelError, match="cannot be exported"):
        export_saved_model(predictor.model, tmp_path)


def test_mfcn_keeps_only_regions_that_a_boundary_encloses():
    enclosed = create_box_mask((50, 30, 70, 50)) | create_box_mask((0, 70, 30, 96))
    interior = create_box_mask((52, 32, 68, 48)) | create_box_mask((0, 72, 28, 96))
    masks = enclosed | create_box_mask((90, 9, 99, 20)), enclosed & ~interior
    heatmap = compute_edge_enhanced_map(*(np.where(mask, 9.0, -9.0) for mask in masks))
    np.testing.assert_array_equal(heatmap > 127, enclosed)
