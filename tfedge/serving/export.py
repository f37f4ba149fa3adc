"""Exports a model as the next version in a TensorFlow Serving model directory."""

import json
import logging
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tfedge.backbones.resnet import fold_batch_norms
from tfedge.data.records.writing import open_record_writer
from tfedge.errors import ModelError
from tfedge.examples import EXAMPLE
from tfedge.imaging.reading import read_image
from tfedge.inference.local import run_all_stages
from tfedge.models.detector import Detector
from tfedge.models.identity import EXPORT_ID_FILE, hash_contents
from tfedge.models.network import Network
from tfedge.models.serialization import copy_model, require_detector
from tfedge.serving.protocol import GRAPH_FILE, MODEL_NAME, parse_outputs
from tfedge.serving.publishing import stage_version
from tfedge.serving.session import open_session
from tfedge.serving.signatures import (
    IMAGE_FEATURE,
    INPUT_SPECS,
    build_signatures,
    validate_max_megapixels,
)
from tfedge.structures import OPTIONAL_TENSOR_FIELDS, TENSOR_FIELDS, Predictions
from tfedge.utils.paths import AnyPath, PathLike, parse_path
from tfedge.utils.runtime import disable_tf32

TOLERANCE = 1e-3  # For scores and normalized boxes. Heatmaps may differ by one uint8 step.
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
STEP_COUNT = 5

logger = logging.getLogger(__name__)


def export_saved_model(
    model: Network,
    base_directory: PathLike,
    max_megapixels: float = 64,
    model_id: str | None = None,
) -> AnyPath:
    """Write a new version atomically, if it agrees with `model` on the example image.

    Args:
        model: A `Detector`.
        base_directory: The directory that contains the numbered versions.
        max_megapixels: The size above which the export rejects an image.
        model_id: The `model_id` output. Defaults to a hash of the config and the weights.

    Returns:
        The new version's directory.
    """
    base_directory, model = parse_path(base_directory), require_detector(model, "exported")
    if (base_directory / GRAPH_FILE).exists():
        raise ModelError(f"{base_directory} is one version; pass the directory of the versions")
    validate_max_megapixels(max_megapixels)
    with stage_version(base_directory) as (directory, destination):
        _log_step(1, "running the model on the example image")
        model = copy_model(model)
        model_id, expected = model_id or _hash_model(model), _predict_example(model)
        _log_step(2, "tracing the graph")
        fold_batch_norms(model)
        # Tracking the model, as `model.export` does, would store every weight twice.
        archive = keras.export.ExportArchive()
        for name, function in build_signatures(model, max_megapixels, model_id).items():
            archive.add_endpoint(name, function, [INPUT_SPECS[name]])
        _log_step(3, "writing the SavedModel")
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            archive.write_out(str(directory), options, verbose=False)
        except tf.errors.OpError as error:
            cause = error.message.rpartition("; ")[2]
            raise ModelError(f"cannot write {destination}: {cause}") from error
        _write_warmup_requests(directory / WARMUP_FILE)
        (directory / EXPORT_ID_FILE).write_text(f"{model_id}\n")
        _log_step(4, "validating the SavedModel")
        _validate_export(directory, expected)
        _log_step(5, f"publishing {destination}")
    return destination


def _log_step(number: int, description: str) -> None:
    logger.info("[%d/%d] %s", number, STEP_COUNT, description)


def _predict_example(model: Detector) -> Predictions:
    """Run eagerly, since for one image that is many times faster than tracing."""
    disable_tf32()
    pixels = tf.constant(read_image(EXAMPLE).pixels)
    return Predictions.from_batch(run_all_stages(model, pixels, tf.constant(1)))


def _hash_model(model: Network) -> str:
    config = json.dumps(model.config.to_dict(), sort_keys=True).encode()
    return hash_contents([config, *(weights.tobytes() for weights in model.get_weights())])


def _create_example_inputs() -> dict[str, np.ndarray | list[bytes]]:
    """Convert the bundled example to each signature's input, as a batch of one."""
    content, record = EXAMPLE.read_bytes(), tf.train.Example()
    record.features.feature[IMAGE_FEATURE].bytes_list.value.append(content)
    pixels, examples = read_image(content).pixels[None], [record.SerializeToString()]
    return {"serving_default": [content], "pixels": pixels, "examples": examples}


def _write_warmup_requests(path: Path) -> None:
    with open_record_writer(path) as write_record:
        for name, batch in _create_example_inputs().items():
            model_spec = {"name": MODEL_NAME, "signature_name": name}
            inputs = {INPUT_SPECS[name].name: tf.make_tensor_proto(batch)}
            request = {"model_spec": model_spec, "inputs": inputs}
            write_record(PredictionLog(predict_log={"request": request}).SerializeToString())


def _validate_export(directory: Path, expected: Predictions) -> None:
    """Run only the default signature: all call the same stages, and each takes long to start."""
    with open_session(directory) as (session, signatures):
        signature = signatures["serving_default"]
        fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
        feeds = {signature.inputs["image_bytes"].name: [EXAMPLE.read_bytes()]}
        outputs = session.run(fetches, feeds)
    actual = parse_outputs({name: values[0] for name, values in outputs.items()})
    for field in (*TENSOR_FIELDS, *OPTIONAL_TENSOR_FIELDS):
        values = getattr(actual, field), getattr(expected, field)
        tolerance = 1 if field.endswith("heatmap") else TOLERANCE
        # NaN compares unequal to itself, so a diverged model fails here too.
        if values[1] is not None and not np.allclose(*values, rtol=0, atol=tolerance):
            raise ModelError(f"nothing was exported: the SavedModel and Keras disagree on {field}")
