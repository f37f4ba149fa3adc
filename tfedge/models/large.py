"""The `large` model: `default` with a probe whose backbone is downloaded on first use."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfedge.backbones.pretrained import load_pretrained_weights
from tfedge.layers.core import get_named_weights
from tfedge.models import serialization
from tfedge.models.config import BackboneConfig
from tfedge.models.identity import ID_DIGITS, PRETRAINED_MODEL_PATH, PROBE_WEIGHTS_PATH
from tfedge.models.rcnn.dense import DenseRCNN

# The revision is pinned, because the probe's weights depend on the exact features.
PROBE_BACKBONE = BackboneConfig(
    "siglip", 12, 768, "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
)
# The prefixes of the weights in `PROBE_WEIGHTS_PATH`.
PROBE_WEIGHT_PREFIXES = ("probe.classify.", "generated_fusion.")


def add_probe(model: DenseRCNN) -> DenseRCNN:
    """Copy `model` and add the probe. The weights with `PROBE_WEIGHT_PREFIXES` are unfitted."""
    large = DenseRCNN(replace(model.config, name="large", probe=PROBE_BACKBONE))
    load_pretrained_weights(str(PROBE_BACKBONE.weights), large.probe.backbone)
    weights = get_named_weights(model)
    names = tuple(name for name in weights if not name.startswith(PROBE_WEIGHT_PREFIXES))
    serialization.assign_weights(large, weights, names)
    return large


def write_large_model(path: Path) -> None:
    """Assemble `large`, and write it to `path` as an ordinary model file.

    The files that other pretrained weights left in the same directory are deleted.
    """
    logging.getLogger(__name__).warning("Assembling %s; this downloads 1.5 GB once.", path)
    model = add_probe(serialization.read_model(PRETRAINED_MODEL_PATH))
    weights = get_named_weights(model)
    with np.load(PROBE_WEIGHTS_PATH) as arrays:
        for name, values in arrays.items():
            weights[name].assign(values)
    serialization.save_model(model, path, half=True)
    for stale_path in set(path.parent.glob(f"large-{'[0-9a-f]' * ID_DIGITS}.keras")) - {path}:
        stale_path.unlink(missing_ok=True)
