"""The `large` model, with a small fake checkpoint instead of the download."""

from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

import tfedge
from rebuild_stages.probe import fit_classifier
from tests.support import create_test_image
from tfedge import api
from tfedge.layers.core import get_named_weights
from tfedge.models import large
from tfedge.models.config import BackboneConfig
from tfedge.models.generated.probe import GeneratedProbe
from tfedge.models.identity import PROBE_WEIGHTS_PATH, read_checksums
from tfedge.models.serialization import StoredModel, configure_branches, save_model

WIDTH, DEPTH = 64, 4
SMALL_BACKBONE = BackboneConfig("siglip", DEPTH, WIDTH)


def create_checkpoint():
    """A checkpoint in SigLIP's layout, whose blocks are the identity."""
    rng, shapes = np.random.default_rng(0), {}
    for index in range(DEPTH):
        layers = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
        layers |= {"mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
        for name, shape in (layers | {"layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,)}).items():
            prefix = f"encoder.layers.{index}.{name}"
            shapes |= {f"{prefix}.weight": shape, f"{prefix}.bias": shape[:1]}
    tensors = {name: np.zeros(shape) for name, shape in shapes.items()}
    tensors["embeddings.patch_embedding.weight"] = rng.normal(0, 0.1, (WIDTH, 3, 16, 16))
    tensors["embeddings.patch_embedding.bias"] = rng.normal(size=WIDTH)
    tensors["embeddings.position_embedding.weight"] = rng.normal(size=(196, WIDTH))
    return {f"vision_model.{name}": np.float32(values) for name, values in tensors.items()}


def test_features_come_from_the_central_square():
    probe, tensors = GeneratedProbe(SMALL_BACKBONE), create_checkpoint()
    probe.backbone.assign_published(tensors)
    image = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    square = cv2.resize(np.float32(image[:, 50:350]), (224, 224), interpolation=cv2.INTER_AREA)
    kernel, bias, positions = list(tensors.values())[-3:]
    patches = (square / 127.5 - 1).reshape(14, 16, 14, 16, 3)
    tokens = np.einsum("rysxc,ocyx->rso", patches, kernel).reshape(196, -1) + bias + positions
    expected = np.mean(tokens / np.sqrt(np.mean(tokens**2, axis=1, keepdims=True)), axis=0)
    actual = probe.extract_features(image[None])[0]
    np.testing.assert_allclose(actual, np.tile(expected, 4), atol=1e-4)


def test_fitted_classifier_separates_unstandardized_features():
    probe, rng = GeneratedProbe(SMALL_BACKBONE), np.random.default_rng(0)
    negatives, positives = (rng.normal(mean, 0.01, (40, 4 * WIDTH)) for mean in (5, 5.01))
    fit_classifier(probe, negatives, positives)
    assert np.max(probe.classify(negatives)) < 0 < np.min(probe.classify(positives))


@pytest.fixture(name="checkpoint_path")
def use_small_models(tmp_path, monkeypatch):
    default_path, probe_path = tmp_path / "default.keras", tmp_path / "large.npz"
    save_model(tfedge.build(tfedge.preset("tiny", trace=True, generated=True), False), default_path)
    arrays = {"probe.classify.bias": [3.0], "generated_fusion.coefficients": [0, 0, 0, 2.0, 1]}
    np.savez(probe_path, **arrays, **{"probe.classify.kernel": np.zeros((4 * WIDTH, 1))})
    for module in (api, large):
        monkeypatch.setattr(module, "PRETRAINED_MODEL_PATH", default_path)
        monkeypatch.setattr(module, "PROBE_WEIGHTS_PATH", probe_path)
    path = tmp_path / "siglip.safetensors"
    monkeypatch.setattr(large, "PROBE_BACKBONE", replace(SMALL_BACKBONE, weights=str(path)))
    monkeypatch.setenv("TFEDGE_CACHE", str(tmp_path / "cache"))
    return path


def test_large_is_assembled_once_and_scores_with_its_probe(checkpoint_path):
    with pytest.raises(tfedge.ModelError, match=r"siglip\.safetensors"):
        tfedge.load_model("large")
    save_file(create_checkpoint(), checkpoint_path)
    (cache_directory := checkpoint_path.parent / "cache").mkdir(exist_ok=True)
    stale_path, other_path = (
        cache_directory / f"large-{name}.keras" for name in ("0" * 16, "mine")
    )
    stale_path.touch()
    other_path.touch()
    model_id = api.get_model_id("large")
    assert not stale_path.exists() and other_path.exists()
    checkpoint_path.unlink()
    model, default = tfedge.load_model("large"), tfedge.load_model()
    assert api.get_model_id("large") == model_id != api.get_model_id("default")
    actual, expected = (m.compute_predictions(create_test_image()[None]) for m in (model, default))
    assert float(actual["generated_logit"][0]) == 7
    np.testing.assert_allclose(actual["score"], expected["score"], atol=0.01)


def test_checksums_change_with_the_content(tmp_path):
    for name, value in (("a", 1), ("b", 1), ("c", 2)):
        np.savez(tmp_path / name, weight=value)
    first, same, other = (read_checksums(tmp_path / f"{name}.npz") for name in "abc")
    assert first == same != other


@pytest.mark.parametrize("field", ["generated", "trace"])
def test_probe_without_its_fusion_is_rejected(field):
    config = tfedge.preset("tiny", trace=True, generated=True, probe=SMALL_BACKBONE)
    with pytest.raises(tfedge.ModelError, match=f"probe requires .*{field}=False"):
        replace(config, **{field: False})


def test_stored_probe_without_its_fusion_is_dropped():
    model = tfedge.build("tiny", False)
    config = model.config.to_dict() | {"probe": asdict(SMALL_BACKBONE)}
    weights = {name: weight.numpy() for name, weight in get_named_weights(model).items()}
    stored_model = StoredModel("old.keras", config, weights | {"probe.classify.bias": np.zeros(1)})
    assert stored_model.build().config == model.config


def test_removing_the_trace_branch_removes_the_probe():
    config = tfedge.preset("tiny", trace=True, generated=True, probe=SMALL_BACKBONE)
    assert configure_branches(tfedge.build(config, False), trace=False).config.probe is None


def test_pretrained_probe_weights_fit_the_pretrained_model(pretrained_model):
    with np.load(PROBE_WEIGHTS_PATH) as arrays:
        shapes = {name: values.shape for name, values in arrays.items()}
    coefficients = get_named_weights(pretrained_model)["generated_fusion.coefficients"]
    assert shapes == {
        "probe.classify.kernel": (4 * large.PROBE_BACKBONE.width, 1),
        "probe.classify.bias": (1,),
        "generated_fusion.coefficients": (coefficients.shape[0] + 1,),
        "generated_fusion.operating_point": (),
    }
