"""The three signatures of an export, which differ only in their input format."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tfedge.errors import ModelError
from tfedge.inference.local import IMAGE_BATCH_SPEC
from tfedge.inference.stages import ImageGeometry
from tfedge.models.detector import Detector
from tfedge.ops.tensor import Tensors
from tfedge.preprocessing.decoding import assert_condition, assert_image_size
from tfedge.serving.batched_graph import BatchedGraph, trace_function
from tfedge.serving.image_status import list_status_messages, try_decode_image, try_read_image
from tfedge.serving.protocol import FORMAT_VERSION, SWAPPED_BOX_AXES, ImageStatus
from tfedge.structures import DEFAULT_THRESHOLD, EVIDENCE_TYPES

MAX_REQUEST_SIZE = 64  # Images.
INVALID_SCORE = -1.0  # Not NaN, which strict JSON parsers reject.
IMAGE_FEATURE = "image/encoded"
INPUT_SPECS = {
    "serving_default": tf.TensorSpec((None,), tf.string, "image_bytes"),
    "pixels": IMAGE_BATCH_SPEC,
    "examples": tf.TensorSpec((None,), tf.string, "examples"),
}


class DetectionGraph:
    """Computes the outputs that docs/serving.md lists, for batches of any size.

    Args:
        model: The detector to run.
        max_megapixels: The size above which an image is invalid.
        model_id: The `model_id` output.
    """

    def __init__(self, model: Detector, max_megapixels: float, model_id: str) -> None:
        self._max_megapixels, self._model_id = max_megapixels, model_id
        self._graph = BatchedGraph(model, partial(_encode_outputs, model))

    def detect_pixels(self, pixels: tf.Tensor) -> Tensors:
        """Detect on upright uint8 `pixels` (B, H, W, 3)."""
        pixels = assert_image_size(tf.shape(pixels)[1:3], self._max_megapixels, pixels)
        orientation, status = tf.constant(1), tf.constant(ImageStatus.OK.value)
        return self._detect(pixels, lambda image: (image, orientation, status))

    def detect_files(self, files: tf.Tensor) -> Tensors:
        """Detect on the contents of `files` (B,)."""
        return self._detect(files, partial(try_decode_image, max_megapixels=self._max_megapixels))

    def detect_paths(self, paths: tf.Tensor) -> Tensors:
        """Detect on the files at `paths` (B,). No signature does, as it would expose the disk."""
        return self._detect(paths, partial(try_read_image, max_megapixels=self._max_megapixels))

    def _detect(self, batch: tf.Tensor, read_image: Callable) -> Tensors:
        count = tf.shape(batch)[0]
        outputs = self._graph(count, lambda index: read_image(batch[index]))
        is_valid = tf.equal(outputs["status"], ImageStatus.OK.value)
        for name in outputs:
            if name.endswith("_score"):
                outputs[name] = tf.where(is_valid, outputs[name], INVALID_SCORE)
        messages = list_status_messages(self._max_megapixels)
        return outputs | {
            "status_message": tf.gather(messages, outputs["status"]),
            "model_id": tf.fill([count], self._model_id),
            "format_version": tf.fill([count], FORMAT_VERSION),
        }


def validate_max_megapixels(max_megapixels: float) -> None:
    """Raise `ModelError` unless the limit admits the example image, which validates an export."""
    if not max_megapixels >= 1:
        raise ModelError(f"max_megapixels must be at least 1; received {max_megapixels}")


def build_signatures(model: Detector, max_megapixels: float, model_id: str) -> dict[str, Callable]:
    """Build a function for each of `INPUT_SPECS`."""
    graph = DetectionGraph(model, max_megapixels, model_id)
    detect_files = trace_function(graph.detect_files, INPUT_SPECS["serving_default"])

    def serve_pixels(pixels: tf.Tensor) -> Tensors:
        return graph.detect_pixels(_assert_request_size(pixels))

    def serve_files(image_bytes: tf.Tensor) -> Tensors:
        outputs = detect_files(_assert_request_size(image_bytes))
        # A caller that sends one image and ignores `status` must not take it for a negative.
        has_valid_image = tf.reduce_any(tf.equal(outputs["status"], ImageStatus.OK.value))
        # The assertion is stateful, so it runs whichever outputs the request selects.
        assert_condition(has_valid_image, outputs["status_message"][0], has_valid_image)
        return outputs

    def serve_examples(examples: tf.Tensor) -> Tensors:
        features = {IMAGE_FEATURE: tf.io.FixedLenFeature((), tf.string, default_value="")}
        return serve_files(tf.io.parse_example(examples, features)[IMAGE_FEATURE])

    return {"serving_default": serve_files, "pixels": serve_pixels, "examples": serve_examples}


def _assert_request_size(batch: tf.Tensor) -> tf.Tensor:
    count, message = tf.shape(batch)[0], f"a request must contain 1 to {MAX_REQUEST_SIZE} images"
    return assert_condition((count > 0) & (count <= MAX_REQUEST_SIZE), message, batch)


def _encode_outputs(model: Detector, batch: Tensors, geometry: ImageGeometry) -> Tensors:
    """Convert the `Predictions` fields of a batch of one image to that image's outputs."""
    fields = {name: values[0] for name, values in batch.items()}
    box_count = model.config.max_regions

    def encode_boxes(name: str) -> tf.Tensor:
        return tf.gather(tf.ensure_shape(fields[name], (box_count, 4)), SWAPPED_BOX_AXES, axis=1)

    scores = tf.ensure_shape(fields["box_scores"], (box_count,))
    classes = tf.cast(scores >= DEFAULT_THRESHOLD, tf.int32)
    outputs = {
        "detection_boxes": encode_boxes("boxes"),
        "detection_scores": scores,
        "detection_classes": classes,
        "detection_evidence": tf.ensure_shape(fields["evidence"], (box_count,)),
        "detection_copy_of": encode_boxes("copy_of"),
        "num_detections": tf.reduce_sum(classes),
        "tamper_score": fields["score"],
        "tampered": fields["score"] >= DEFAULT_THRESHOLD,
        "image_size": geometry.size,
        "orientation": geometry.orientation,
        "mask_bytes": tf.io.encode_png(fields["raw_heatmap"][..., None], compression=1),
        "source_mask_bytes": tf.io.encode_png(fields["source_heatmap"][..., None], compression=1),
    }
    for evidence_type in EVIDENCE_TYPES:
        if (logit := fields.get(f"{evidence_type}_logit")) is not None:
            outputs[f"{evidence_type}_score"] = model.compute_score(logit)
    if "redaction_scores" in fields:
        scores = tf.ensure_shape(fields["redaction_scores"], (box_count,))
        outputs["redaction_boxes"] = encode_boxes("redaction_boxes")
        outputs["redaction_scores"] = scores
        outputs["num_redactions"] = tf.reduce_sum(tf.cast(scores >= DEFAULT_THRESHOLD, tf.int32))
    if "generated_score" in fields:
        outputs["generated_score"] = fields["generated_score"]
        outputs["generated"] = fields["generated_score"] >= DEFAULT_THRESHOLD
    return outputs
