"""Fits the fusion weights of the copy-move branch, on images that did not train the verifier."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rebuild_stages.cache import OutputCache
from rebuild_stages.copy_mining import synthesize_view
from tfedge.data.synthesis.copy_move import CopyMove
from tfedge.data.synthesis.pool import PhotoPool
from tfedge.data.synthesis.rng import Rng
from tfedge.errors import TrainingError
from tfedge.imaging.reading import read_image
from tfedge.imaging.sizing import Sizing
from tfedge.inference.local import IMAGE_BATCH_SPEC, create_graph_function
from tfedge.layers.core import crop_padding
from tfedge.models.copy_move.branch import MAX_PIXELS
from tfedge.models.copy_move.evidence import compute_pair_features
from tfedge.models.detector import Detector
from tfedge.models.serialization import configure_branches
from tfedge.ops.boxes import compute_iou
from tfedge.preprocessing.resizing import resize_to_input_size
from tfedge.training.refit import fit_logistic_regression

# The verifier identifies the copied side less accurately on real forgeries than on synthetic ones,
# unlike the R-CNN branch. Its fitted coefficient is therefore multiplied by this.
VERIFIER_SIDE_FACTOR = 0.2
MIN_IOU = 0.3


class LabeledPair(NamedTuple):
    copy_features: np.ndarray  # (2,)
    side_features: np.ndarray  # (2,)
    copy_side: int | None  # The index of the copy in the pair; None for an authentic pair.


def fit_copy_fusion(model: Detector, pool: PhotoPool, cache_directory: Path) -> None:
    """Fit the fusion of `model` in place, on an authentic and a forged view of each image.

    Copy logits are put on the scale of the R-CNN branch: a pair whose probability of being a copy
    is 0.5 scores the operating point. That branch's outputs are cached in `cache_directory`.
    """
    pairs = list(_generate_pairs(model, pool, cache_directory))
    if not pairs:
        raise TrainingError("the verifier accepts no pair in the held-out images; raise --scale")
    copy_features, side_features, sides = map(np.array, zip(*pairs, strict=True))
    is_copy = np.array([pair.copy_side is not None for pair in pairs])
    weights = fit_logistic_regression(copy_features, is_copy)
    weights[-1] += float(model.operating_point.numpy())
    model.fusion.copy_weights.assign(weights)
    weights = np.zeros(2)
    if is_copy.any():
        weights = fit_logistic_regression(side_features[is_copy], sides[is_copy] == 0)
    model.fusion.side_weights.assign(weights * (VERIFIER_SIDE_FACTOR, 1))


def _generate_pairs(
    model: Detector, pool: PhotoPool, cache_directory: Path
) -> Iterator[LabeledPair]:
    """Yield every pair of the authentic views, and the true positives of the forged views."""
    rcnn = configure_branches(model, copy_search=False, trace=False)

    def compute_mask_logits(pixels: tf.Tensor) -> tf.Tensor:
        images = resize_to_input_size(pixels, rcnn.config.sizing)
        return crop_padding(rcnn(images)["mask_logits"], tf.shape(images)[1], tf.shape(images)[2])

    def compute_features(pixels: tf.Tensor, mask_logits: tf.Tensor) -> tuple:
        evidence = model.copy_search(resize_to_input_size(pixels, Sizing(MAX_PIXELS)))
        return *compute_pair_features(mask_logits, evidence), evidence.boxes

    run_rcnn, cache = create_graph_function(compute_mask_logits), OutputCache(cache_directory, rcnn)
    run_pairs = create_graph_function(compute_features, IMAGE_BATCH_SPEC, tf.TensorSpec([None] * 3))
    for index, image in enumerate(image for image in pool.photos if image.is_readable()):
        original = read_image(image.path).pixels
        for copy_count in (0, 1):
            rng = Rng((index, copy_count))
            pixels, copy_moves = synthesize_view(image, original, pool, rng, copy_count)
            compute = partial(run_rcnn, pixels[None])
            mask_logits = cache.load_or_compute("mask", pixels.tobytes(), compute)
            columns = (batch[0].numpy() for batch in run_pairs(pixels[None], mask_logits))
            for copy_features, side_features, boxes in zip(*columns, strict=True):
                side = _find_copy_side(boxes, copy_moves[0]) if copy_moves else None
                if boxes.any() and (side is not None or not copy_moves):
                    yield LabeledPair(copy_features, side_features, side)


def _find_copy_side(boxes: np.ndarray, copy_move: CopyMove) -> int | None:
    """Return the index in `boxes` (2, 4) of the copy, if the other box matches its source."""
    points = np.argwhere(copy_move.mask)[:, ::-1] + 0.5
    coordinates = np.stack([points, copy_move.map_to_source(points)]) / copy_move.mask.shape[::-1]
    true_boxes = np.hstack([coordinates.min(axis=1), coordinates.max(axis=1)]).astype("float32")
    iou = np.asarray(compute_iou(boxes, true_boxes))
    return next((side for side in (0, 1) if min(iou[side, 0], iou[1 - side, 1]) > MIN_IOU), None)
