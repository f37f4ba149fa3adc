"""Factories for predictors and Keras models.

Heavy imports are deferred to the functions, so that the REST client never imports TensorFlow.
"""

import os
from typing import TYPE_CHECKING

from tfedge.errors import ModelError
from tfedge.inference.predictor import Predictor
from tfedge.models.config import ModelConfig
from tfedge.models.identity import (
    PRETRAINED_MODEL_PATH,
    PROBE_WEIGHTS_PATH,
    compute_model_id,
    hash_contents,
    read_checksums,
    read_export_id,
)
from tfedge.models.presets import CLASSICAL_METHODS, PRESETS, preset
from tfedge.serving.client.remote import SERVER_URL_SCHEMES, RemotePredictor
from tfedge.serving.protocol import find_latest_version
from tfedge.utils.files import get_cache_directory
from tfedge.utils.paths import AnyPath, BucketPath, PathLike, parse_path

if TYPE_CHECKING:
    from tfedge.models.network import Network

PRETRAINED_NAMES = ("default", "large")
DEFAULT_TIMEOUT = 30.0
DEFAULT_RETRIES = 2


def load(
    model: PathLike | Network = "default",
    *,
    timeout: float = DEFAULT_TIMEOUT,
    retries: int = DEFAULT_RETRIES,
    concurrency: int = 4,
) -> Predictor:
    """Load a predictor, as in `tfedge.load().detect("image.jpg")`.

    Args:
        model: "default" or "large" (pretrained), a `.keras` file, an export's directory, a
            server's URL, a Keras model, or a classical method: "dct", "noi1", "blk" or "cfa1".
        timeout: For a server, the time limit of each attempt, in seconds per image.
        retries: For a server, the number of attempts after the first.
        concurrency: For a server, the maximum number of requests in flight.
    """
    if isinstance(model, str) and model.lower().startswith(SERVER_URL_SCHEMES):
        return RemotePredictor(model, timeout, retries, concurrency)
    if not isinstance(model, str | os.PathLike | BucketPath):
        return create_predictor(model)
    if model in CLASSICAL_METHODS:
        from tfedge.baselines.classical import ClassicalMethod

        return ClassicalMethod(str(model))
    if model not in PRETRAINED_NAMES and parse_path(model).is_dir():
        from tfedge.serving.client.saved_model import SavedModelPredictor

        return SavedModelPredictor(parse_path(model))
    return _load_model_file(model)


def _load_model_file(source: PathLike) -> Predictor:
    """Use the graph cache where it applies: to a `Detector` in the current format, on a CPU."""
    path = _resolve_model_path(source)
    from tfedge.inference.local import is_cpu_only_tensorflow
    from tfedge.models.serialization import StoredModel

    stored_model = StoredModel.read(path) if is_cpu_only_tensorflow() else None
    if stored_model is None or "operating_point" not in stored_model.weights:
        return create_predictor(load_model(source), str(source))
    from tfedge.inference.cached import CachedPredictor

    return CachedPredictor(stored_model, str(source))


def create_predictor(model: Network, name: str | None = None) -> Predictor:
    """Wrap a Keras model in a predictor, whose results carry `name` or else the preset's name."""
    from tfedge.inference.local import LocalDetector
    from tfedge.inference.mfcn import MFCNPredictor
    from tfedge.models.detector import Detector

    return LocalDetector(model, name) if isinstance(model, Detector) else MFCNPredictor(model, name)


def load_model(source: PathLike = "default") -> Network:
    """Load a Keras model from a `.keras` file, or the pretrained "default" or "large"."""
    from tfedge.models.serialization import read_model

    return read_model(_resolve_model_path(source))


def get_model_id(model: str, timeout: float = DEFAULT_TIMEOUT) -> str:
    """Identify the weights of `load(model)` without loading them. A server is queried."""
    if model.lower().startswith(SERVER_URL_SCHEMES):
        return RemotePredictor(model, timeout, DEFAULT_RETRIES, concurrency=1).track_model_id()
    if model in CLASSICAL_METHODS:
        return model
    if model not in PRETRAINED_NAMES and parse_path(model).is_dir():
        return read_export_id(find_latest_version(parse_path(model)))
    return compute_model_id(_resolve_model_path(model))


def _resolve_model_path(source: PathLike) -> AnyPath:
    if source == "large":
        return _cache_large_model()
    path = PRETRAINED_MODEL_PATH if source == "default" else parse_path(source)
    if path.is_file():
        return path
    if source in CLASSICAL_METHODS:
        raise ModelError(f"{source} is a classical method, only for `detect` and `evaluate`")
    if source in PRESETS:
        raise ModelError(f"the preset {source} has no pretrained weights; run `tfedge train`")
    raise ModelError(f"no model at {path}: expected a .keras file, 'default' or 'large'")


def _cache_large_model() -> AnyPath:
    contents = map(read_checksums, (PRETRAINED_MODEL_PATH, PROBE_WEIGHTS_PATH))
    path = get_cache_directory() / f"large-{hash_contents(contents)}.keras"
    if not path.exists():
        from tfedge.models.large import write_large_model

        write_large_model(path)
    return path


def build(config: str | ModelConfig = "default", pretrained: bool = True) -> Network:
    """Build an untrained Keras model.

    Args:
        config: A preset's name, or a config.
        pretrained: Whether to initialize the backbones from the weights that `config` names, and
            the copy-move and trace branches from the pretrained model.
    """
    from tfedge.models.network import Network
    from tfedge.models.serialization import initialize_pretrained

    model = Network.from_config((preset(config) if isinstance(config, str) else config).to_dict())
    if pretrained:
        initialize_pretrained(model)
    return model
