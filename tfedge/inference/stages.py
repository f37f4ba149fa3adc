"""The stages before and after `Detector.detect_batch`, for local detection and for the export.

Both process one image. `detect_batch`, which has nearly all of the arithmetic, takes a batch.
"""

from functools import partial
from typing import NamedTuple

import tensorflow as tf

from tfedge.imaging.sizing import Sizing
from tfedge.models.branch import BranchInputs, Evidence
from tfedge.models.detector import Detector
from tfedge.models.predictions import BatchPredictions, quantize_masks
from tfedge.models.regions import NormalizedBoxes
from tfedge.ops.boxes import compute_area, get_box_scale, get_image_box
from tfedge.ops.tensor import Tensors, resample_maps
from tfedge.preprocessing import orientation as orient
from tfedge.preprocessing.borders import find_content_box
from tfedge.preprocessing.resizing import compute_input_size, resize_to_input_size


class ImageGeometry(NamedTuple):
    """The location of the model's input in the stored image."""

    size: tf.Tensor  # (2,) the stored height and width
    content_box: tf.Tensor  # (4,) x0, y0, x1, y1 in stored pixels, without plain borders
    orientation: tf.Tensor  # () the EXIF orientation


class PreprocessedImage(NamedTuple):
    """The arguments of `Detector.detect_batch` as a batch of one, and their geometry."""

    images: tf.Tensor  # (1, h, w, 3) upright, without borders, at the input size
    evidence: dict[str, Evidence]
    geometry: ImageGeometry


def preprocess(model: Detector, pixels: tf.Tensor, orientation: tf.Tensor) -> PreprocessedImage:
    """Crop, resize and orient stored `pixels` (H, W, 3).

    The branches run here, so that a batch need not keep the stored pixels in memory.
    """
    geometry = ImageGeometry(tf.shape(pixels)[:2], find_content_box(pixels), orientation)
    left, top, right, bottom = tf.unstack(geometry.content_box)
    content = tf.slice(pixels, [top, left, 0], [bottom - top, right - left, 3])[None]
    orient_maps = partial(orient.orient_map_tensor, orientation=orientation)
    inputs = BranchInputs(
        pixels[None],
        geometry.content_box,
        tf.unstack(compute_input_size(bottom - top, right - left, model.input_sizing)),
        lambda max_pixels: orient_maps(resize_to_input_size(content, Sizing(max_pixels))),
        partial(orient.orient_box_tensor, orientation=orientation),
        orient_maps,
    )
    images = orient_maps(resize_to_input_size(content, model.input_sizing))
    return PreprocessedImage(images, model.extract_evidence(inputs), geometry)


def postprocess(model: Detector, predictions: BatchPredictions, geometry: ImageGeometry) -> Tensors:
    """Map one image's `predictions` to its stored frame, borders included.

    Returns:
        The fields of `tfedge.structures.Predictions` and the logits, as a batch of one. Boxes are
        normalized, and heatmaps are uint8.
    """
    inverse = orient.invert_orientation_tensor(geometry.orientation)
    box, size = tf.cast(geometry.content_box, tf.float32), tf.unstack(geometry.size)
    origin, extent = tf.tile(box[:2], [2]), tf.tile(box[2:] - box[:2], [2])
    height, width = tf.unstack(compute_input_size(size[0], size[1], model.input_sizing))

    def restore_boxes(boxes: NormalizedBoxes) -> NormalizedBoxes:
        boxes = (origin + extent * orient.orient_box_tensor(boxes, inverse)) / get_box_scale(*size)
        return tf.where(compute_area(boxes)[..., None] > 0, boxes, 0.0)

    def restore_mask(mask: tf.Tensor) -> tf.Tensor:
        mask = orient.orient_map_tensor(mask, inverse)
        scale = get_box_scale(*tf.unstack(tf.shape(mask)[1:]))
        image_box = (get_image_box(*size) - origin) / extent * scale
        return resample_maps(mask, image_box, height, width, outside=0.0)

    mask, source_mask = restore_mask(predictions.mask), restore_mask(predictions.source_mask)
    predictions = predictions.map_boxes(restore_boxes)._replace(mask=mask, source_mask=source_mask)
    return quantize_masks(predictions.to_dict())
