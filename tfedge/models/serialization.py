"""Saves, reads and copies models. The stored form is a standard `.keras` file."""

import errno
import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import h5py
import keras
import numpy as np

from tfedge.backbones.lora import merge_adapters
from tfedge.backbones.pretrained import load_pretrained_weights
from tfedge.errors import ModelError
from tfedge.layers.core import get_named_weights
from tfedge.models import mfcn  # noqa: F401  Importing a model registers it with Keras.
from tfedge.models.config import deserialize_config
from tfedge.models.detector import Detector
from tfedge.models.identity import PRETRAINED_MODEL_PATH
from tfedge.models.migrations import MODEL_VERSION, WEIGHTS_VERSION
from tfedge.models.network import Network
from tfedge.models.rcnn import dense, paper  # noqa: F401
from tfedge.models.trace.model import TraceNet
from tfedge.utils.files import open_local_copy, write_atomically
from tfedge.utils.paths import AnyPath


@contextmanager
def use_dtype_policy(name: str) -> Iterator[None]:
    """Set the Keras dtype policy of the models that are created in this context."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def copy_model[AnyNetwork: Network](model: AnyNetwork, policy: str = "float32") -> AnyNetwork:
    """Copy `model` under the dtype `policy`, without optimizer, adapters or strategy."""
    with use_dtype_policy(policy):
        return cast(AnyNetwork, model.create_merged_copy())


def save_model(model: Network, path: AnyPath, half: bool = False) -> None:
    """Write `model` atomically, without its optimizer. `half` stores float16 weights."""
    with write_atomically(path) as temporary_path:
        copy_model(model, "float16" if half else "float32").save(temporary_path)


def read_model(path: AnyPath) -> Network:
    """Read a `.keras` file of any format version, without executing any code in it."""
    with _extract_archive(path) as (config, weights_path):
        model = Network.from_config(config)
        model.load_weights(weights_path)
    return model


class StoredModel(NamedTuple):
    """The contents of a model file, before any layer is built."""

    path: AnyPath
    config: dict[str, Any]
    weights: dict[str, np.ndarray]  # Float32, keyed as by `get_named_weights`.

    @classmethod
    def read(cls, path: AnyPath) -> StoredModel | None:
        """Read `path`. Return None if its weights need migration, which `read_model` does."""
        with _extract_archive(path) as (config, weights_path):
            if config["format_version"] < WEIGHTS_VERSION:
                return None
            with h5py.File(weights_path) as store:
                names = store["vars"].keys() - {"format_version"}
                arrays = merge_adapters({name: store["vars"][name] for name in names})
                return cls(path, config, {name: _align_array(arrays[name][()]) for name in arrays})

    def build(self) -> Network:
        """Create the model and assign its weights."""
        with _convert_read_errors(self.path):
            model = Network.from_config(self.config)
            model.load_own_variables(self.weights | {"format_version": np.array(MODEL_VERSION)})
        return model


def _align_array(values: np.ndarray) -> np.ndarray:
    """Convert to float32 in the backend's own memory, which it can then use without a copy."""
    return np.asarray(keras.ops.cast(keras.ops.convert_to_tensor(values), "float32"))


@contextmanager
def _extract_archive(path: AnyPath) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield a model's config, and the path of a temporary file with its weights."""
    with (
        _convert_read_errors(path),
        open_local_copy(path) as file,
        zipfile.ZipFile(file) as archive,
        tempfile.TemporaryDirectory() as directory,
    ):
        config = json.loads(archive.read("config.json"))["config"]
        deserialize_config(config)  # Report a newer format first: it may lack the weights file.
        # Inside the archive, each of HDF5's many backward seeks would reread it from the start.
        yield config, archive.extract("model.weights.h5", directory)


@contextmanager
def _convert_read_errors(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError, OSError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise ModelError(f"no space in {tempfile.gettempdir()} to unpack {path}") from error
        raise ModelError(f"{path} is not a tfedge .keras model, or is damaged: {error}") from error


def require_detector(model: Network, action: str) -> Detector:
    """Return `model` if it is a `Detector`; otherwise report that it cannot be `action`."""
    if not isinstance(model, Detector):
        raise ModelError(f"{model.config.name} predicts only a map, so it cannot be {action}")
    return model


def initialize_pretrained(model: Network) -> None:
    """Load the backbones that the config names, and the pretrained branches with their fusion."""
    for config, layers in model.get_backbones():
        if config.weights:
            load_pretrained_weights(config.weights, *layers)
    if branches := getattr(model, "branches", ()):
        weights = get_named_weights(read_model(PRETRAINED_MODEL_PATH))
        prefixes = "fusion.", *(f"{branch.name}." for branch in branches)
        assign_weights(model, weights, tuple(name for name in weights if name.startswith(prefixes)))


def configure_branches(
    model: Network, copy_search: bool | None = None, trace: bool | None = None
) -> Network:
    """Add or remove branches. True adds the pretrained one, False removes it, None keeps it.

    Returns:
        A modified copy, or `model` itself if nothing changes.
    """
    if isinstance(model, TraceNet) and trace is not False:
        trace = None
    changes: dict[str, Any] = {
        name: is_enabled
        for name, is_enabled in (("copy_search", copy_search), ("trace", trace))
        if is_enabled not in (None, getattr(model.config, name, False))
    }
    if not changes:
        return model
    if not isinstance(model, dense.DenseRCNN):
        raise ModelError(f"{model.config.name} does not support {' or '.join(changes)}")
    if trace is False:
        changes["probe"] = None  # It contributes only to a score that needs the trace branch.
    copy = model.from_config(replace(model.config, **changes).to_dict())
    weights = get_named_weights(read_model(PRETRAINED_MODEL_PATH)) if any(changes.values()) else {}
    assign_weights(copy, weights | get_named_weights(model))
    return copy


def assign_weights(model: Network, weights: dict, prefixes: tuple[str, ...] = ("",)) -> None:
    """Assign the `get_named_weights` of another model, to the names with one of `prefixes`."""
    for name, weight in get_named_weights(model).items():
        if name.startswith(prefixes):
            weight.assign(weights[name].numpy())
