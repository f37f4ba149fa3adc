"""Fits a model's `MaskGain` on held-out examples."""

from collections.abc import Iterable

import cv2
import numpy as np

from tfedge.inference.local import create_resizing_function
from tfedge.layers.core import MASK_STRIDE
from tfedge.models.fusion.mask_gain import compute_mask_gain
from tfedge.models.network import Network
from tfedge.structures import Example

LIFTS, FADES = np.mgrid[0:3.1:0.25, 1:8.1:0.5].astype("float32").reshape(2, -1)  # The search grid.
MIN_TAMPERED_COUNT = 20  # With fewer tampered masks, a fit is worse than the initial values.


def fit_mask_gain(model: Network, examples: Iterable[Example]) -> None:
    """Set `model.mask_gain.point` to the operating point, then grid-search `lift` and `fade`.

    The objective is the pixel F1 of tampered examples, minus the false positive rate of the pixels
    of authentic ones.

    Args:
        model: The model to modify.
        examples: Examples at the model's input size. Those without a mask are ignored.
    """
    model.mask_gain.point.assign(model.operating_point)
    pairs = [(example.pixels, example.mask) for example in examples if example.mask is not None]
    if sum(mask.any() for _, mask in pairs) < MIN_TAMPERED_COUNT:
        return
    predict, scores = create_resizing_function(model, model), np.zeros(len(LIFTS))
    for pixels, mask in pairs:
        outputs = predict(pixels[None])
        height, width = (-(-side // MASK_STRIDE) for side in mask.shape)
        logits = np.asarray(outputs["mask_logits"])[0, :height, :width]
        ground_truth = cv2.resize(mask * np.uint8(1), (width, height)) > 0
        image_logit = outputs["image_logit"][0] - model.operating_point
        gains = np.asarray(compute_mask_gain(image_logit, logits.max(), LIFTS, FADES))
        scores += [_score_mask(logits > -gain, ground_truth) for gain in gains]
    model.mask_gain.lift.assign(LIFTS[scores.argmax()])
    model.mask_gain.fade.assign(FADES[scores.argmax()])


def _score_mask(predicted: np.ndarray, ground_truth: np.ndarray) -> float:
    if not ground_truth.any():
        return -predicted.mean()
    return 2 * (predicted & ground_truth).sum() / (predicted.sum() + ground_truth.sum())
