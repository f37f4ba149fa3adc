"""Runs MFCN, which predicts a heatmap but no image-level label."""

import threading
from itertools import product

import numpy as np
from scipy import ndimage, special

from tfedge.imaging.reading import StoredImage
from tfedge.inference.local import create_resizing_function
from tfedge.inference.predictor import Predictor
from tfedge.models.mfcn import MFCN
from tfedge.ops.backend import IS_TENSORFLOW_BACKEND
from tfedge.structures import Predictions

UNENCLOSED_SCALE = 0.499  # Preserves the ranking of unenclosed pixels, below the threshold of 0.5.


def compute_edge_enhanced_map(mask_logits: np.ndarray, boundary_logits: np.ndarray) -> np.ndarray:
    """Suppress the predicted mask wherever the predicted boundary does not enclose it.

    Args:
        mask_logits: float (H, W).
        boundary_logits: float (H, W).

    Returns:
        The probability map: uint8 (H, W).
    """
    enclosed, (height, width) = np.zeros(mask_logits.shape, bool), mask_logits.shape
    # A region has no boundary along the image border, so each pair of adjacent sides may close it.
    for top, left in product((0, 1), repeat=2):
        padded = np.pad(boundary_logits > 0, ((top, 1 - top), (left, 1 - left)), constant_values=1)
        enclosed |= ndimage.binary_fill_holes(padded)[top : top + height, left : left + width]
    probabilities = special.expit(mask_logits) * np.where(enclosed, 1, UNENCLOSED_SCALE)
    return np.round(255 * probabilities).astype(np.uint8)


class MFCNPredictor(Predictor):
    """Runs `model` in this process. Results carry `name`, by default that of the model's preset."""

    predicts_label = False

    def __init__(self, model: MFCN, name: str | None = None) -> None:
        self.model, self.name, self._lock = model, name or model.config.name, threading.Lock()
        # Other backends only run validation, on examples that need no downscaling.
        self._forward = create_resizing_function(model, model) if IS_TENSORFLOW_BACKEND else model

    def predict_image(self, image: StoredImage) -> Predictions:
        with self._lock:
            outputs = self._forward(image.pixels[None])
        logits = (np.asarray(outputs[name])[0] for name in ("mask_logits", "boundary_logits"))
        return Predictions.from_heatmap(compute_edge_enhanced_map(*logits))
