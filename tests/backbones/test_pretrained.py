import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from tests.support import SHARED_DIRECTORY, requires_shared_data
from tfedge.backbones.pretrained import load_pretrained_weights
from tfedge.backbones.resnet import ResNet, fold_batch_norms
from tfedge.backbones.vit import ViT
from tfedge.errors import ModelError
from tfedge.models.config import BackboneConfig


@pytest.fixture(scope="module")
def reference():
    return np.load(SHARED_DIRECTORY / "reference/backbones.npz")


def download_weights(name):
    try:
        return hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@requires_shared_data
@pytest.mark.parametrize("depth", [18, 50])
def test_resnets_match_pytorch_before_and_after_folding(reference, depth):
    download_weights(name := f"timm/resnet{depth}.a1_in1k")
    resnet = ResNet(depth, stages=4)
    load_pretrained_weights(name, resnet)
    for _ in range(2):
        actual = resnet(reference["resnet_input"])[32]
        np.testing.assert_allclose(actual, reference[f"resnet{depth}_layer4"], atol=1e-3)
        fold_batch_norms(resnet)


@requires_shared_data
def test_dinov2_from_a_local_file_matches_pytorch(reference):
    vit = ViT()
    load_pretrained_weights(download_weights("facebook/dinov2-small"), vit)
    for actual, name in zip(
        vit(reference["vit_input"]), ("block3", "block7", "final"), strict=True
    ):
        np.testing.assert_allclose(actual, reference[f"vit_{name}"], atol=1e-3)


def test_mismatched_or_missing_weights_are_reported(tmp_path):
    save_file({"other": np.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(ModelError, match="does not match this backbone"):
        load_pretrained_weights(tmp_path / "other.safetensors", ResNet(10))
    with pytest.raises(ModelError, match=r"absent\.safetensors"):
        load_pretrained_weights(tmp_path / "absent.safetensors", ResNet(10))


def test_failed_download_raises_a_short_message(tmp_path, monkeypatch):
    def fail_download(*_):
        raise RuntimeError("peer closed connection\n" * 50)

    monkeypatch.setattr("tfedge.backbones.pretrained.hf_hub_download", fail_download)
    with pytest.raises(ModelError, match=r"^cannot download timm/x .{20,120}$"):
        load_pretrained_weights("timm/x", ResNet(10))
    (tmp_path / "truncated.safetensors").write_bytes(b"\x40" + bytes(20))
    with pytest.raises(ModelError, match="damaged or truncated"):
        load_pretrained_weights(tmp_path / "truncated.safetensors", ResNet(10))


def test_unknown_backbone_is_rejected():
    for arguments, cause in (
        (("convnext", 18), "kind must be one of"),
        (("resnet", 20), "depth .* received 20"),
    ):
        with pytest.raises(ModelError, match=cause):
            BackboneConfig(*arguments, 64)
