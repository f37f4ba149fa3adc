"""The vision transformer of SigLIP 2, without its pooling head."""

from collections.abc import Mapping

import numpy as np
from keras import ops

from tfedge.backbones.vit import TransformerBlock, get_torch_weights
from tfedge.layers.core import Layer, build_dense
from tfedge.ops.tensor import Tensor, space_to_depth

INPUT_SIDE_LENGTH = 224
PATCH_SIZE = 16
TOKEN_COUNT = (INPUT_SIDE_LENGTH // PATCH_SIZE) ** 2
# The checkpoint's layers for each layer of `TransformerBlock`.
BLOCK_LAYERS = {
    "attention_norm": ["layer_norm1"],
    "query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_output": ["self_attn.out_proj"],
    "mlp_norm": ["layer_norm2"],
    "expand": ["mlp.fc1"],
    "contract": ["mlp.fc2"],
}


class SigLIP(Layer):
    """Images (B, 224, 224, 3) from -1 to 1 -> the tokens (B, 196, C) after each block.

    Its blocks use the exact GELU, where the checkpoint was trained with the tanh approximation.
    """

    def __init__(self, width: int, depth: int) -> None:
        super().__init__("backbone")
        self.embed = build_dense(3 * PATCH_SIZE**2, width, name="embed")
        self.positions = self.add_weight((TOKEN_COUNT, width), "zeros", name="positions")
        self.blocks = [TransformerBlock(width, f"block_{index}") for index in range(depth)]

    def call(self, images: Tensor) -> list[Tensor]:
        patches = ops.reshape(space_to_depth(images, PATCH_SIZE), (-1, 3 * PATCH_SIZE**2))
        outputs = [ops.reshape(self.embed(patches), (-1, *self.positions.shape)) + self.positions]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        return outputs[1:]

    def assign_published(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Assign a checkpoint with the layout of `google/siglip2-base-patch16-224`."""
        kernel, bias = get_torch_weights(tensors, "vision_model.embeddings.patch_embedding")
        self.embed.set_weights([kernel.swapaxes(0, 1).reshape(-1, len(bias)), bias])
        self.positions.assign(tensors["vision_model.embeddings.position_embedding.weight"])
        for index, block in enumerate(self.blocks):
            prefix = f"vision_model.encoder.layers.{index}."
            for name, layers in BLOCK_LAYERS.items():
                weights = get_torch_weights(tensors, *(prefix + layer for layer in layers))
                getattr(block, name).set_weights(weights)
