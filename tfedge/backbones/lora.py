"""LoRA adapters on the ViT's QKV projections, and their merging into the kernels."""

from collections.abc import Mapping

import numpy as np

from tfedge.backbones.vit import ViT
from tfedge.errors import ModelError

ADAPTER_NAMES = ("lora_kernel_a", "lora_kernel_b")  # As `Dense.enable_lora` names them.


def add_adapters(vit: ViT, rank: int) -> None:
    """Freeze `vit`, and add trainable adapters that start as a zero update."""
    if not 1 <= rank <= vit.width:
        raise ModelError(f"the LoRA rank must be from 1 to {vit.width}; received {rank}")
    if any(weight.name in ADAPTER_NAMES for weight in vit.weights):
        raise ModelError("the model already has LoRA adapters")
    vit.trainable = True  # A frozen layer would freeze its adapters too.
    for weight in vit.weights:
        weight.trainable = False
    for block in vit.blocks:
        # The default `lora_alpha` scales the update by 1, which `merge_adapters` relies on.
        block.query_key_value.enable_lora(rank)


def merge_adapters(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the weights by name, with each pair of adapters added to its kernel."""
    merged = dict(arrays)
    for name in list(merged):
        if name.endswith(ADAPTER_NAMES[0]):
            prefix = name.removesuffix(ADAPTER_NAMES[0])
            down, up = (np.asarray(merged.pop(prefix + suffix)) for suffix in ADAPTER_NAMES)
            merged[prefix + "kernel"] = np.asarray(merged[prefix + "kernel"]) + down @ up
    return merged
