"""Detects and localizes image manipulation.

result = tfedge.load().detect("image.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfedge.errors import DataError, ImageError, ModelError, ServerError, TfedgeError, TrainingError
from tfedge.utils.runtime import configure_onednn, configure_thread_pools

if TYPE_CHECKING:
    from tfedge.api import build, load, load_model
    from tfedge.cli.train import train_command
    from tfedge.data.pipeline.batches import dataset
    from tfedge.data.pipeline.on_the_fly import ForgeryBatches
    from tfedge.data.synthesis import PhotoPool
    from tfedge.graph_detector import GraphDetector
    from tfedge.imaging.provenance.fields import ProvenanceOptions
    from tfedge.models.detector import Detector
    from tfedge.models.presets import preset
    from tfedge.structures import Redaction, Region, Result
    from tfedge.training.config import TrainConfig
    from tfedge.training.run import Run, train

__version__ = "0.7.0"
__all__ = [
    "DataError",
    "Detector",
    "ForgeryBatches",
    "GraphDetector",
    "ImageError",
    "ModelError",
    "PhotoPool",
    "ProvenanceOptions",
    "Redaction",
    "Region",
    "Result",
    "Run",
    "ServerError",
    "TfedgeError",
    "TrainConfig",
    "TrainingError",
    "build",
    "dataset",
    "load",
    "load_model",
    "preset",
    "train",
    "train_command",
]

# Imported on first use: TensorFlow takes seconds to import, and `--help` and REST clients
# do not need it.
_LAZY_EXPORTS = {
    "Detector": "models.serialization",  # This module registers every model with Keras.
    "ForgeryBatches": "data.pipeline.on_the_fly",
    "GraphDetector": "graph_detector",
    "PhotoPool": "data.synthesis",
    "ProvenanceOptions": "imaging.provenance.fields",
    "Redaction": "structures",
    "Region": "structures",
    "Result": "structures",
    "Run": "training.run",
    "TrainConfig": "training.config",
    "build": "api",
    "dataset": "data.pipeline.batches",
    "load": "api",
    "load_model": "api",
    "preset": "models.presets",
    "train": "training.run",
    "train_command": "cli.train",
}

configure_onednn()
configure_thread_pools()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'tfedge' has no attribute {name!r}")
    return getattr(import_module(f"tfedge.{_LAZY_EXPORTS[name]}"), name)
