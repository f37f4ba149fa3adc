"""What exports and clients agree on: version directories, outputs and error messages.

This module must not import TensorFlow, because the REST client uses it.
"""

import io
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from PIL import Image

from tfedge.errors import ImageError, ModelError, ServerError
from tfedge.structures import EMPTY_HEATMAP, EVIDENCE_TYPES, Predictions
from tfedge.utils.paths import AnyPath

MODEL_NAME = "tfedge"
FORMAT_VERSION = 5
GRAPH_FILE = "saved_model.pb"
VARIABLES_INDEX_FILE = "variables/variables.index"  # The last file that an export uploads.
SWAPPED_BOX_AXES = [1, 0, 3, 2]  # Between x0, y0, x1, y1 and an export's ymin, xmin, ymax, xmax.
IMAGE_ERROR_PATTERN = r"\[tfedge: ([^\]]*)\]|((?:Invalid JPEG|Invalid PNG|jpeg::Uncompress)[^\n]*)"
type Outputs = Mapping[str, Any]  # One image's signature outputs, by name.


class ImageStatus(IntEnum):
    """The `status` output. Exports store these values, so new ones are appended."""

    OK = 0
    EMPTY = 1
    UNSUPPORTED_FORMAT = 2
    TOO_LARGE = 3
    DAMAGED = 4
    UNREADABLE = 5  # Only for a path, which only `GraphDetector` takes.


class RetryableError(ServerError):
    """A transient failure: no connection, a timeout, or an overloaded server."""


def list_versions(base_directory: AnyPath) -> list[int]:
    """List the version numbers in a TensorFlow Serving model directory, latest first."""
    names = [path.name for path in base_directory.iterdir()] if base_directory.is_dir() else []
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def find_latest_version(directory: AnyPath) -> AnyPath:
    """Return `directory` if it is a SavedModel, and otherwise its latest complete version."""
    if (directory / GRAPH_FILE).exists():
        return directory
    for path in (directory / str(version) for version in list_versions(directory)):
        if (path / GRAPH_FILE).exists() and (path / VARIABLES_INDEX_FILE).exists():
            return path
    raise ModelError(f"{directory} contains no SavedModel; a trained model is RUN/model.keras")


def parse_image_error(message: str) -> str | None:
    """Extract from a TensorFlow error why the graph rejected an image; None for other errors."""
    match = re.search(IMAGE_ERROR_PATTERN, message)
    return match and (match[1] or match[2])


def parse_outputs(outputs: Outputs) -> Predictions:
    """Convert one image's signature outputs, from any transport and export format version.

    Version 1 has no outputs for evidence types or copy sources, and `model_id` starts at version 4.
    Only a model with the generated branch has `generated_score` and the redaction outputs.

    Raises:
        ImageError: `status`, which starts at version 5, reports that the image is invalid.
    """
    if outputs.get("status", ImageStatus.OK) != ImageStatus.OK:
        raise ImageError(outputs["status_message"].decode())
    # REST prints floats with fewer digits; the cast to float32 restores the graph's values.
    box_scores = np.array(outputs["detection_scores"], np.float32)
    evidence = np.array(outputs.get("detection_evidence", [0] * len(box_scores)))
    if evidence.max() >= len(EVIDENCE_TYPES):
        raise ModelError(f"the export has unknown evidence type {evidence.max()}: upgrade tfedge")
    generated_score, source_png = outputs.get("generated_score"), outputs.get("source_mask_bytes")
    return Predictions(
        score=float(np.float32(outputs["tamper_score"])),
        boxes=_parse_boxes(outputs["detection_boxes"]),
        box_scores=box_scores,
        raw_heatmap=_decode_png(outputs["mask_bytes"]),
        evidence=evidence,
        copy_of=_parse_boxes(outputs.get("detection_copy_of", np.zeros((len(box_scores), 4)))),
        source_heatmap=EMPTY_HEATMAP if source_png is None else _decode_png(source_png),
        model_id=outputs["model_id"].decode() if "model_id" in outputs else None,
        generated_score=None if generated_score is None else float(np.float32(generated_score)),
        redaction_boxes=_parse_boxes(outputs.get("redaction_boxes", [])),
        redaction_scores=np.array(outputs.get("redaction_scores", []), np.float32),
    )


def _parse_boxes(boxes: Any) -> np.ndarray:
    return np.array(boxes, np.float32).reshape(-1, 4)[:, SWAPPED_BOX_AXES]


def _decode_png(content: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))
