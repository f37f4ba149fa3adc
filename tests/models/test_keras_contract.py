"""What a Keras user expects of `compile`, `fit`, `evaluate`, `predict` and `summary`."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import tfedge
from tests.support import create_noise_patch_example, create_small_config
from tfedge.data.pipeline.targets import collate_examples
from tfedge.layers.core import get_named_weights
from tfedge.models.network import Network
from tfedge.models.serialization import copy_model, use_dtype_policy
from tfedge.models.targets import complete_targets

IMAGES, TARGETS = collate_examples([create_noise_patch_example(seed) for seed in range(1000, 1008)])


class LabelLossModel(Network):
    """Has a loss of 1 for an authentic image and 2 for a tampered one."""

    def __init__(self):
        super().__init__(tfedge.preset("tiny"), ("image",))
        self.offset = self.add_weight((), "zeros")

    def call(self, images):
        return {}

    def loss_parts(self, outputs, targets):
        return {"image": 1 + targets["tampered"] + self.offset}


@pytest.fixture(name="label_loss_model")
def compile_label_loss_model():
    model = LabelLossModel()
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    return model


def test_metrics_on_the_score_and_the_mask_can_stop_training(tiny_model, tmp_path):
    model, auc = copy_model(tiny_model), keras.metrics.AUC
    metrics = {"score": [auc(name="auc")], "mask": [auc(name="auc"), "binary_accuracy"]}
    model.compile(keras.optimizers.SGD(0.0), metrics=metrics)
    # Half of the masks are unknown, and must not count.
    has_mask = np.arange(8) < 4
    targets = TARGETS | {
        "has_mask": np.float32(has_mask),
        "mask": TARGETS["mask"] * has_mask[:, None, None],
    }
    stop = keras.callbacks.EarlyStopping("val_score_auc", mode="max", patience=1)
    logs = model.fit(
        IMAGES, targets, epochs=9, validation_data=(IMAGES, targets), callbacks=[stop], verbose=0
    ).history
    actual = model.predict(IMAGES, verbose=0)
    assert logs["val_score_auc"] == [roc_auc_score(TARGETS["tampered"], actual["score"])] * 2
    accuracy = ((actual["mask"] > 0.5) == TARGETS["mask"])[:4].mean()
    assert (
        logs["val_mask_binary_accuracy"][0] == pytest.approx(accuracy)
        and logs["mask_auc"][0] > 0.98
    )
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").has_output_metrics


def test_predict_matches_detect_for_any_pixel_range(tiny_model, detector):
    actual, result = tiny_model.compute_predictions(IMAGES), detector.detect(IMAGES[1])
    assert actual.keys() >= {"score", "image_logit", "boxes", "box_scores", "mask", "copy_of"}
    np.testing.assert_allclose(actual["boxes"][1, 0], result.regions[0].box, atol=0.5)
    np.testing.assert_allclose(actual["mask"][1], result.heatmap, atol=0.003)
    for floats in (IMAGES.astype("float32"), IMAGES / np.float32(255)):
        np.testing.assert_allclose(
            tiny_model(floats)["image_logit"], actual["image_logit"], atol=1e-3
        )


def test_targets_are_completed_from_masks_or_labels():
    for masks in (TARGETS["mask"], TARGETS["mask"][..., None] * 255):
        actual = complete_targets(IMAGES, masks)
        actual["boxes"] = actual["boxes"][:, :8]
        assert not np.any(actual.pop("ignored"))
        keras.tree.map_structure(np.testing.assert_array_equal, actual, TARGETS)
    actual = complete_targets(IMAGES, TARGETS["tampered"][:, None])
    for name in ("has_mask", "has_boxes"):
        np.testing.assert_array_equal(actual[name], 1 - TARGETS["tampered"])
    for invalid in (TARGETS["mask"][:, :9], np.zeros((8, 2)), {"masks": TARGETS["mask"]}, None):
        with pytest.raises(tfedge.DataError, match="must be"):
            complete_targets(IMAGES, invalid)


def test_fit_learns_from_masks_in_float16():
    keras.utils.set_random_seed(0)
    with use_dtype_policy("mixed_float16"):
        model = tfedge.build("tiny")
    model.compile(keras.optimizers.AdamW(2e-3))
    logs = model.fit(IMAGES[:2], TARGETS["mask"][:2], epochs=12, verbose=0).history
    assert logs["loss"][-1] < 0.9 * logs["loss"][0] and logs["roi_loss"][0] > 0
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


def test_fit_learns_from_labels():
    keras.utils.set_random_seed(0)
    model = tfedge.build("tiny")
    model.compile(keras.optimizers.AdamW(2e-3), run_eagerly=True)  # Faster than tracing.
    logs = model.fit(IMAGES[:2], TARGETS["tampered"][:2], epochs=3, verbose=0).history
    assert logs["loss"][-1] < 0.9 * logs["loss"][0] and logs["roi_loss"][0] > 0
    assert not isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


class BatchSequence(keras.utils.PyDataset):
    num_batches = 1

    def __getitem__(self, index):
        return IMAGES[:2], TARGETS["mask"][:2]


@pytest.mark.parametrize(
    "create_inputs",
    [
        lambda: (IMAGES[:2], TARGETS["tampered"][:2]),
        lambda: (IMAGES[:2], {name: values[:2] for name, values in TARGETS.items()}),
        lambda: (tf.data.Dataset.from_tensors((IMAGES[:2], TARGETS["mask"][:2])),),
        lambda: (BatchSequence(),),
        lambda: ((BatchSequence()[index] for index in range(1)),),
    ],
    ids=["labels", "dict", "tf.data", "PyDataset", "generator"],
)
def test_class_weight_scales_the_loss_of_each_image(label_loss_model, create_inputs):
    assert TARGETS["tampered"][:2].tolist() == [0, 1]
    for class_weight, expected in ({0: 0.5, 1: 20}, (0.5 + 2 * 20) / 2), (None, 1.5):
        history = label_loss_model.fit(*create_inputs(), class_weight=class_weight, verbose=0)
        assert history.history["loss"] == pytest.approx([expected])


def test_class_weight_combines_with_sample_weight_and_skips_validation(label_loss_model):
    options = {"class_weight": {1: 10}, "sample_weight": np.float32([3, 2, 1, 1]), "verbose": 0}
    history = label_loss_model.fit(IMAGES[:4], TARGETS["mask"][:4], validation_split=0.5, **options)
    assert (history.history["loss"], history.history["val_loss"]) == ([(3 + 2 * 20) / 2], [2])


@pytest.mark.parametrize("class_weight", [{2: 1}, {"1": 1}, {1: -1}, {1: np.nan}, [1, 2]])
def test_invalid_class_weight_is_rejected(label_loss_model, class_weight):
    with pytest.raises(tfedge.DataError, match="`class_weight` must map"):
        label_loss_model.fit(IMAGES, TARGETS, class_weight=class_weight)


def test_regularizers_are_added_to_the_loss():
    model = tfedge.build(create_small_config("mfcn"))
    before = model.compute_loss(IMAGES, TARGETS, model(IMAGES))
    model.fc7.kernel.regularizer = keras.regularizers.L2(0.5)
    added = model.compute_loss(IMAGES, TARGETS, model(IMAGES)) - before
    assert float(added) == pytest.approx(0.5 * (model.fc7.kernel.numpy() ** 2).sum(), rel=1e-4)


def test_ineffective_losses_and_metrics_are_rejected():
    model = tfedge.build(create_small_config("mfcn"))
    for options in ({"loss": "mse"}, {"loss_weights": [2]}, {"metrics": {"boxes": ["mae"]}}):
        with pytest.raises(tfedge.ModelError):
            model.compile("sgd", **options)


@pytest.mark.parametrize(
    "config", ["tiny", create_small_config("paper"), create_small_config("mfcn")], ids=range(3)
)
def test_summary_shows_built_layers(config, capsys):
    tfedge.build(config).summary(expand_nested=True)
    text = capsys.readouterr().out
    assert "unbuilt" not in text and "Trainable params" in text


def test_renaming_an_attribute_does_not_change_stored_names(tiny_model, tmp_path):
    renamed = copy_model(tiny_model)
    vars(renamed)["proposer"] = vars(renamed).pop("rpn")
    vars(renamed.pyramid)["finest"] = vars(renamed.pyramid).pop("fine")
    renamed.save_weights(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "a.weights.h5") as file:
        assert list(file) == ["vars"] and "pyramid.fine.smooth.kernel" in file["vars"]
    reloaded = tfedge.build("tiny")
    reloaded.load_weights(tmp_path / "a.weights.h5")
    np.testing.assert_equal(reloaded.get_weights(), tiny_model.get_weights())
    assert (
        get_named_weights(reloaded).keys() == get_named_weights(tiny_model).keys()
    )  # No auto-generated names.
