"""Selects the distribution strategy of a run, and logs its devices."""

import logging
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import keras

from tfedge.errors import TrainingError

PCI_DEVICES = Path("/sys/bus/pci/devices")
log = logging.getLogger(__name__)


def create_strategy(name: str) -> tuple[Any, int]:
    """Create a `tf.distribute` strategy. A multi-worker strategy must precede every tensor.

    Args:
        name: One of `STRATEGIES`.

    Returns:
        The strategy, or None for "none", and this process's worker index, which is 0 for the chief.
    """
    if name == "none":
        return None, 0
    import tensorflow as tf

    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices]), 0
    if "TF_CONFIG" not in os.environ:
        raise TrainingError("strategy 'multi-worker' requires the environment variable TF_CONFIG")
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    resolver = strategy.cluster_resolver
    follows_chief = resolver.task_type != "chief" and "chief" in resolver.cluster_spec().jobs
    return strategy, resolver.task_id + follows_chief


def log_devices() -> None:
    """Log the training devices, and warn of an NVIDIA GPU that the backend cannot use."""
    backend, devices = keras.backend.backend(), keras.distribution.list_devices()
    log.info("Training with %s on %s.", backend, ", ".join(devices))
    if not any(device.startswith(("gpu", "cuda")) for device in devices) and _has_nvidia_gpu():
        log.warning(
            f"{backend} cannot use this machine's NVIDIA GPU. Check the driver (nvidia-smi) and "
            "CUDA_VISIBLE_DEVICES, and install the CUDA libraries: tfedge's `gpu` extra has "
            "TensorFlow's, for Linux and WSL2."
        )


def _has_nvidia_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    if program and subprocess.run([program, "-L"], capture_output=True).stdout.startswith(b"GPU"):
        return True
    # The PCI bus also lists a GPU without a driver: vendor 10DE, base class 03 (display).
    aliases = (path.read_text() for path in PCI_DEVICES.glob("*/modalias"))
    return any(alias.startswith("pci:v000010DE") and "bc03" in alias for alias in aliases)
