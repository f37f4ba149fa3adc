"""A new type of evidence needs only its `Branch` and one registry entry."""

from typing import NamedTuple

import numpy as np
import pytest
from keras import ops

import tfedge
from tests.support import create_test_image, encode_test_image
from tfedge import structures
from tfedge.layers.core import get_named_weights
from tfedge.models.branch import Branch
from tfedge.models.regions import Regions, concatenate_fields
from tfedge.models.serialization import read_model, save_model

STORED_BOX = (0.0, 0.0, 0.25, 0.5)
IMAGE = create_test_image(64, 80)


class FakeEvidence(NamedTuple):
    logits: object
    boxes: object


class FakeBranch(Branch):
    """Reports `STORED_BOX` of the stored pixels, with a constant logit."""

    evidence_type = "fake"
    fusion_weight_names = ("fake_weights",)

    def __init__(self, config):
        super().__init__("fake_branch")
        self.logit = self.add_weight((), "ones", name="logit")

    def extract(self, inputs):
        ones = ops.ones((ops.shape(inputs.pixels)[0], 1))
        return FakeEvidence(ones * self.logit, inputs.orient_boxes(ones[..., None] * STORED_BOX))

    def fuse(self, predictions, evidence, context):
        (weights,) = context.weights
        logits = evidence.logits * weights[0] + weights[1]
        scores = ops.sigmoid(logits - context.operating_point)
        regions = Regions.create("fake", scores, evidence.boxes)
        return predictions._replace(
            logits=predictions.logits | {"fake": logits[:, 0]},
            regions=concatenate_fields(predictions.regions, regions),
        )


def test_registered_branch_is_saved_fused_and_reported(monkeypatch, tmp_path):
    monkeypatch.setattr("tests.support.FakeBranch", FakeBranch, raising=False)
    monkeypatch.setitem(structures.BRANCH_REGISTRY, "fake", "tests.support:FakeBranch")
    # `EVIDENCE_TYPES` is derived from the registry on import.
    monkeypatch.setattr(structures, "EVIDENCE_TYPES", ("seam", *structures.BRANCH_REGISTRY))
    model = tfedge.build(tfedge.preset("tiny", extra_branches=("fake",)), pretrained=False)
    model.fake_branch.logit.assign(4.0)
    model.fusion.fake_weights.assign([2.0, 1.0])
    save_model(model, tmp_path / "model.keras")
    model = read_model(tmp_path / "model.keras")
    assert not get_named_weights(model)["fake_branch.logit"].trainable

    outputs = model.compute_predictions(IMAGE[None])
    assert float(outputs["fake_logit"][0]) == 9
    expected_logit = np.logaddexp(outputs["seam_logit"], 9)
    np.testing.assert_allclose(outputs["image_logit"], expected_logit, atol=1e-5)
    np.testing.assert_allclose(outputs["boxes"][0, 0], (0, 0, 20, 32))

    result = tfedge.load(model).detect(encode_test_image(IMAGE, orientation=3))
    assert result.tampered
    assert (result.regions[0].evidence, result.regions[0].box) == ("fake", (60, 32, 80, 64))


def test_unregistered_branch_is_rejected():
    with pytest.raises(tfedge.ModelError, match=r"evidence type must be one of .*'absent'"):
        tfedge.build(tfedge.preset("tiny", extra_branches=("absent",)))


def test_config_without_extra_branches_has_no_new_stored_field():
    assert "extra_branches" not in tfedge.preset("default").to_dict()
