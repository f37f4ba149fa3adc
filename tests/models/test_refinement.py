"""The second pass that refines masks at a higher resolution."""

from types import SimpleNamespace

import numpy as np
import pytest

from tfedge.models.rcnn.refinement import LOGIT_MARGIN, refine_mask_logits


class FakeModel:
    """Returns the first channel as logits at stride 4, padded to 16 cells."""

    mask_gain = SimpleNamespace(point=2.0)

    def __init__(self):
        self.input_shapes = []

    def __call__(self, images):
        self.input_shapes.append(tuple(images.shape[:3]))
        logits = np.asarray(images, "float32")[:, ::4, ::4, 0]
        padding = [(0, 0), *((0, 16 - side) for side in logits.shape[1:])]
        return {"mask_logits": np.pad(logits, padding, "edge")}


def refine(image_logits, detailed_size):
    """Refine zero logits of 24x32 images, by detailed images whose right half is their index."""
    model, count = FakeModel(), len(image_logits)
    detailed = np.zeros((count, *detailed_size, 3), np.uint8)
    detailed[:, :, detailed_size[1] // 2 :] = np.arange(count)[:, None, None, None]
    outputs = {"mask_logits": np.zeros((count, 8, 8), "f"), "image_logit": np.float32(image_logits)}
    logits = refine_mask_logits(model, outputs, np.zeros((count, 24, 32, 3), np.uint8), detailed)
    return np.asarray(logits), model.input_shapes


def test_only_high_logits_are_refined_with_aligned_maps():
    low, high = 1.9 - LOGIT_MARGIN, 2.1 - LOGIT_MARGIN
    logits, input_shapes = refine([low, low, high, low, high], (36, 48))
    assert input_shapes == [(2, 36, 48)]
    assert logits[:, 0].tolist() == [[0] * 4 + [right] * 4 for right in (0, 0, 1, 0, 2)]


@pytest.mark.parametrize(("image_logit", "size"), [(-9, (36, 48)), (9, (24, 32))])
def test_low_logit_or_small_image_runs_on_one_pixel(image_logit, size):
    logits, input_shapes = refine([image_logit] * 2, size)
    assert input_shapes == [(1, 1, 1)] and not logits.any()
