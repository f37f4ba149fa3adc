"""The DINOv2 vision transformer, for images of any size."""

from collections.abc import Mapping, Sequence

import numpy as np
from keras import ops

from tfedge.layers.core import Layer, build_dense, build_layer_norm
from tfedge.ops.tensor import Tensor, create_range, space_to_depth

PATCH_SIZE = 14
PATCH_VALUES = 3 * PATCH_SIZE**2
GRID_SIZE = 37  # Of the pretrained position embeddings.
HEAD_WIDTH = 64


class TransformerBlock(Layer):
    """Attention, then an MLP, on tokens (B, N, C).

    The residual stream is float32 under any policy, so that rounding errors do not accumulate.
    """

    def __init__(self, width: int, name: str) -> None:
        super().__init__(name, autocast=False)
        self.attention_norm = build_layer_norm(width, rank=2, name="attention_norm")
        self.query_key_value = build_dense(width, 3 * width, name="query_key_value")
        self.attention_output = build_dense(width, width, name="attention_output")
        self.attention_scale = self._add_scale(width, "attention_scale")
        self.mlp_norm = build_layer_norm(width, rank=2, name="mlp_norm")
        self.expand = build_dense(width, 4 * width, name="expand")
        self.contract = build_dense(4 * width, width, name="contract")
        self.mlp_scale = self._add_scale(width, "mlp_scale")

    def _add_scale(self, width: int, name: str) -> Tensor:
        return self.add_weight((width,), "ones", autocast=False, name=name)

    def call(self, tokens: Tensor) -> Tensor:
        batch, count, width = ops.shape(tokens)
        # On rank-2 rows, each product fuses with its bias.
        rows = ops.cast(ops.reshape(tokens, (-1, width)), "float32")
        parts = self.query_key_value(self.attention_norm(rows))
        attended = _apply_attention(ops.reshape(parts, (batch, count, 3 * width)))
        update = self.attention_output(ops.reshape(attended, (-1, width)))
        rows += ops.multiply(update, self.attention_scale)
        hidden = _apply_gelu(self.expand(self.mlp_norm(rows)))
        rows += ops.multiply(self.contract(hidden), self.mlp_scale)
        return ops.reshape(rows, (batch, count, width))

    def assign_published(self, tensors: Mapping[str, np.ndarray], name: str) -> None:
        def get_weights(*parts: str) -> list[np.ndarray]:
            return get_torch_weights(tensors, *(f"{name}.{part}" for part in parts))

        self.attention_norm.set_weights(get_weights("norm1"))
        projections = (f"attention.attention.{part}" for part in ("query", "key", "value"))
        self.query_key_value.set_weights(get_weights(*projections))
        self.attention_output.set_weights(get_weights("attention.output.dense"))
        self.attention_scale.assign(tensors[f"{name}.layer_scale1.lambda1"])
        self.mlp_norm.set_weights(get_weights("norm2"))
        self.expand.set_weights(get_weights("mlp.fc1"))
        self.contract.set_weights(get_weights("mlp.fc2"))
        self.mlp_scale.assign(tensors[f"{name}.layer_scale2.lambda1"])


class ViT(Layer):
    """Normalized images (B, 14 h, 14 w, 3) -> tokens (B, 1 + h * w, C), class token first.

    Returns the tokens after each block in `taps` (counted from 1), then after the final norm.
    """

    def __init__(self, width: int = 384, depth: int = 12, taps: Sequence[int] = (3, 7)) -> None:
        super().__init__("backbone")
        self.width, self.taps = width, tuple(taps)
        self.embed = build_dense(PATCH_VALUES, width, name="embed")
        self.class_token = self.add_weight((1, 1, width), "zeros", name="class_token")
        shape = GRID_SIZE, GRID_SIZE, width
        self.positions = self.add_weight(shape, "random_normal", name="positions")
        self.blocks = [TransformerBlock(width, f"block_{index}") for index in range(depth)]
        self.final_norm = build_layer_norm(width, rank=3, name="final_norm")

    def call(self, images: Tensor) -> list[Tensor]:
        batch, height, width, _ = ops.shape(images)
        rows, columns = height // PATCH_SIZE, width // PATCH_SIZE
        tokens = self.embed(ops.reshape(space_to_depth(images, PATCH_SIZE), (-1, PATCH_VALUES)))
        tokens = ops.reshape(tokens, (batch, rows * columns, self.width))
        tokens += self._resize_positions(rows, columns)
        class_tokens = ops.zeros_like(tokens[:, :1]) + self.class_token
        tokens = ops.concatenate([class_tokens, tokens], axis=1)
        outputs = []
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if number in self.taps:
                outputs.append(tokens)
        return [*outputs, self.final_norm(tokens)]

    def _resize_positions(self, rows: Tensor, columns: Tensor) -> Tensor:
        grid = ops.cast(self.positions, "float32")
        grid = ops.einsum("ri,ijc->rjc", _compute_bicubic_weights(rows), grid)
        grid = ops.einsum("sj,rjc->rsc", _compute_bicubic_weights(columns), grid)
        return ops.cast(ops.reshape(grid, (rows * columns, self.width)), self.compute_dtype)

    def assign_published(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Assign a checkpoint with the layout of `facebook/dinov2-small`."""
        patch = "embeddings.patch_embeddings.projection"
        kernel = tensors[f"{patch}.weight"].transpose(2, 3, 1, 0).reshape(-1, self.width)
        self.embed.set_weights([kernel, tensors[f"{patch}.bias"]])
        positions = tensors["embeddings.position_embeddings"]
        self.class_token.assign(tensors["embeddings.cls_token"] + positions[:, :1])
        self.positions.assign(positions[0, 1:].reshape(self.positions.shape))
        for index, block in enumerate(self.blocks):
            block.assign_published(tensors, f"encoder.layer.{index}")
        self.final_norm.set_weights(get_torch_weights(tensors, "layernorm"))


def get_torch_weights(tensors: Mapping[str, np.ndarray], *names: str) -> list[np.ndarray]:
    """Return the transposed kernel and the bias of the PyTorch layers `names`, concatenated."""
    kernels, biases = ([tensors[f"{name}.{key}"] for name in names] for key in ("weight", "bias"))
    return [np.concatenate(kernels).T, np.concatenate(biases)]


def _apply_attention(parts: Tensor) -> Tensor:
    """Queries, keys and values (B, N, 3 C) -> (B, N, C). One head's weights fit a CPU's cache."""
    heads = parts.shape[-1] // (3 * HEAD_WIDTH)
    chunks, attended = ops.split(parts, 3 * heads, -1), []
    for query, key, value in (chunks[head::heads] for head in range(heads)):
        weights = ops.softmax(ops.matmul(query * HEAD_WIDTH**-0.5, ops.swapaxes(key, 1, 2)))
        attended.append(ops.matmul(weights, value))
    return ops.concatenate(attended, axis=-1)


def _apply_gelu(values: Tensor) -> Tensor:
    """Apply the exact GELU. TensorFlow's uses erfc, which is twice as slow on a CPU."""
    # Grappler recognizes this order of operations, and fuses it into the preceding product.
    return (ops.erf(values * 0.5**0.5) + 1) * 0.5 * values


def _compute_bicubic_weights(size: Tensor) -> Tensor:
    """Compute (size, 37): PyTorch's bicubic resize (a = -0.75), which no Keras backend offers."""
    scale = GRID_SIZE / ops.cast(size, "float32")
    points = (create_range(size) + 0.5) * scale - 0.5
    taps = np.arange(-2, GRID_SIZE + 2)
    distance = ops.abs(points[:, None] - taps.astype("float32"))
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (distance - 1) * (distance - 2) ** 2
    weights = ops.where(distance <= 1, near, ops.where(distance < 2, far, 0.0))
    # Taps outside the grid are clamped to its edge.
    return ops.matmul(weights, np.eye(GRID_SIZE, dtype="float32")[taps.clip(0, GRID_SIZE - 1)])
