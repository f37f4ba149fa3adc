"""In masks of 0, 1 and 255, pixels of 255 count in no loss and no metric."""

import numpy as np
import pytest

import tfedge
from tests.support import create_box_mask, create_small_config, create_test_image, save_test_image
from tfedge.data.layouts import read_index
from tfedge.data.records.convert import convert_dataset
from tfedge.data.records.reading import RecordSet
from tfedge.evaluation.evaluator import evaluate_predictions
from tfedge.models.targets import complete_targets
from tfedge.structures import Result

TAMPERED, IGNORED = create_box_mask((16, 8, 56, 40)), create_box_mask((80, 48, 112, 80))
CLASS_IDS = np.uint8(TAMPERED + 255 * IGNORED)


def test_ignored_pixels_reach_the_targets_and_are_excluded_from_metrics(tmp_path):
    for seed, class_ids in enumerate((CLASS_IDS, np.uint8(255 * IGNORED))):
        save_test_image(tmp_path / f"in/images/{seed}.png", create_test_image(seed=seed))
        save_test_image(tmp_path / f"in/masks/{seed}.png", class_ids)
    convert_dataset(read_index(tmp_path / "in"), tmp_path / "out", (1, 0, 0))
    for _, targets in tfedge.dataset(tmp_path / "out", None, size=None, short_side=48):
        np.testing.assert_array_equal(targets["ignored"][0], IGNORED[::2, ::2])
        np.testing.assert_array_equal(targets["mask"][0], TAMPERED[::2, ::2] * targets["tampered"])
    result = Result("m", 128, 96, True, 1, (), np.uint8(255 * (TAMPERED | IGNORED)))
    examples = RecordSet.open(tmp_path / "out").read_examples()
    metrics = evaluate_predictions((example, result) for example in examples).compute_metrics()
    assert (metrics["tampered"], metrics["untouched"], metrics["pixel_f1"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("config", "stride"), [("tiny", 4), (create_small_config("mfcn"), 1)], ids=["tiny", "mfcn"]
)
def test_loss_is_independent_of_predictions_at_ignored_pixels(config, stride):
    model, images = tfedge.build(config), create_test_image()[None]
    outputs, targets = model(images), complete_targets(images, CLASS_IDS[None])

    def compute_pixel_loss(region):
        perturbed = {
            name: outputs[name] + 5.0 * np.float32(region[::stride, ::stride])
            for name in ("mask_logits", "boundary_logits")
        }
        parts = model.loss_parts(outputs | perturbed, targets)
        return float(parts["mask"][0] + parts.get("boundary", [0])[0])

    assert compute_pixel_loss(IGNORED) == pytest.approx(compute_pixel_loss(0 * TAMPERED))
    assert compute_pixel_loss(create_box_mask((80, 0, 112, 32))) > compute_pixel_loss(IGNORED) + 0.1
