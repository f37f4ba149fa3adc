"""ResNet with frozen batch normalization, with the layout of torchvision and timm."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from tfedge.layers.core import Layer, apply_sequentially, get_sublayers
from tfedge.ops.tensor import Tensor

# Blocks per stage, by depth. Depth 10, for the `tiny` preset, has no pretrained weights.
BLOCK_COUNTS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
}
MIN_BOTTLENECK_DEPTH = 50
BATCH_NORM_EPSILON = 1e-5


class ConvNorm(Layer):
    """A convolution whose batch normalization is a fixed scale on the kernel, and a bias.

    No statistic depends on the batch, and the pair runs as one fused convolution.
    """

    def __init__(
        self, name: str, inputs: int, outputs: int, size: int, stride: int, scale: float = 1.0
    ) -> None:
        super().__init__(name)
        self.size, self.stride, self.is_folded = size, stride, False
        self.kernel = self.add_weight((size, size, inputs, outputs), "he_uniform", name="kernel")
        initializer = keras.initializers.Constant(scale)
        self.scale = self.add_weight((outputs,), initializer, trainable=False, name="scale")
        self.bias = self.add_weight((outputs,), "zeros", name="bias")

    def call(self, maps: Tensor) -> Tensor:
        kernel = self.kernel if self.is_folded else self.kernel * self.scale
        if self.size == 1 and self.stride > 1:
            # oneDNN's gradient of a strided 1x1 overruns its buffer when there are few channels.
            maps = maps[:, :: self.stride, :: self.stride]
        if self.size == 1 or self.stride == 1:
            return ops.add(ops.conv(maps, kernel, padding="same"), self.bias)
        return ops.add(ops.conv(_pad_sides(maps, self.size // 2), kernel, self.stride), self.bias)

    def assign_published(self, tensors: Mapping[str, np.ndarray], conv: str, norm: str) -> None:
        deviation = np.sqrt(tensors[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
        scale = tensors[f"{norm}.weight"] / deviation
        kernel = tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)
        # The norms of pretrained filters vary widely. At unit norm, one Adam step changes each by
        # the same fraction.
        norms = np.sqrt((kernel**2).sum(axis=(0, 1, 2))) + 1e-12
        self.kernel.assign(kernel / norms)
        self.scale.assign(scale * norms)
        self.bias.assign(tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale)


def _pad_sides(maps: Tensor, amount: int) -> Tensor:
    """Pad both sides as PyTorch does; for a strided window, Keras's "same" pads only the end."""
    return ops.pad(maps, ((0, 0), (amount, amount), (amount, amount), (0, 0)))


class ResidualBlock(Layer):
    """A basic or bottleneck block, depending on the network's `depth`."""

    def __init__(self, inputs: int, width: int, stride: int, depth: int, index: int) -> None:
        super().__init__(f"block_{index}")
        # A small scale on the last convolution keeps a deep, randomly initialized network finite.
        shapes: list[tuple] = [(inputs, width, 3, stride), (width, width, 3, 1, 0.2)]
        if depth >= MIN_BOTTLENECK_DEPTH:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride)]
            shapes.append((width, 4 * width, 1, 1, 0.2))
        self.outputs = shapes[-1][1]
        self.convs = [ConvNorm(f"conv_{index}", *shape) for index, shape in enumerate(shapes)]
        self.shortcut = None
        if stride > 1 or inputs != self.outputs:
            self.shortcut = ConvNorm("shortcut", inputs, self.outputs, 1, stride)

    def call(self, maps: Tensor) -> Tensor:
        update = maps
        for conv in self.convs[:-1]:
            update = ops.relu(conv(update))
        shortcut = maps if self.shortcut is None else self.shortcut(maps)
        return ops.relu(self.convs[-1](update) + shortcut)

    def assign_published(self, tensors: Mapping[str, np.ndarray], name: str) -> None:
        for number, conv in enumerate(self.convs, 1):
            conv.assign_published(tensors, f"{name}.conv{number}", f"{name}.bn{number}")
        if self.shortcut is not None:
            self.shortcut.assign_published(tensors, f"{name}.downsample.0", f"{name}.downsample.1")


class ResNet(Layer):
    """Normalized images (B, H, W, 3) -> one map per stage, keyed by stride: 4, 8, 16, 32."""

    def __init__(self, depth: int, stages: int = 3, width: int = 64) -> None:
        super().__init__("backbone")
        self.stem = ConvNorm("stem", 3, width, 7, 2)
        self.counts = BLOCK_COUNTS[depth][:stages]
        self.channels: dict[int, int] = {}
        blocks, inputs = list[ResidualBlock](), width
        for stage, index in self._get_block_indices():
            stride = 2 if stage and not index else 1
            blocks.append(ResidualBlock(inputs, width << stage, stride, depth, len(blocks)))
            inputs = self.channels[4 << stage] = blocks[-1].outputs
        self.blocks = blocks

    def _get_block_indices(self) -> list[tuple[int, int]]:
        return [(stage, index) for stage, count in enumerate(self.counts) for index in range(count)]

    def call(self, images: Tensor) -> dict[int, Tensor]:
        maps, outputs = ops.max_pool(_pad_sides(ops.relu(self.stem(images)), 1), 3, 2), {}
        for (stage, _), block in zip(self._get_block_indices(), self.blocks, strict=True):
            maps = outputs[4 << stage] = block(maps)
        return outputs

    def freeze_first_stage(self) -> None:
        """Freeze the stem and the stride-4 blocks."""
        for layer in (self.stem, *self.blocks[: self.counts[0]]):
            layer.trainable = False

    def assign_published(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Assign the weights of a timm or torchvision checkpoint."""
        self.stem.assign_published(tensors, "conv1", "bn1")
        for (stage, index), block in zip(self._get_block_indices(), self.blocks, strict=True):
            block.assign_published(tensors, f"layer{stage + 1}.{index}")


class Conv5(Layer):
    """A ResNet's last stage without its stride: (N, h, w, C) -> (N, h, w, 2 * C)."""

    def __init__(self, depth: int, width: int, name: str) -> None:
        super().__init__(name)
        self.outputs = width * (32 if depth >= MIN_BOTTLENECK_DEPTH else 8)
        inputs = enumerate([self.outputs // 2] + [self.outputs] * (BLOCK_COUNTS[depth][3] - 1))
        self.blocks = [ResidualBlock(count, 8 * width, 1, depth, index) for index, count in inputs]

    def call(self, maps: Tensor) -> Tensor:
        return apply_sequentially(self.blocks, maps)

    def assign_published(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Assign the last stage of a timm or torchvision checkpoint."""
        for index, block in enumerate(self.blocks):
            block.assign_published(tensors, f"layer4.{index}")


def fold_batch_norms(layer: keras.layers.Layer) -> None:
    """Multiply each `ConvNorm`'s scale into its kernel, so that an export need not per request.

    `layer` must not be trained or saved afterwards.
    """
    if isinstance(layer, ConvNorm):
        layer.kernel.assign(layer.kernel * layer.scale)
        layer.scale.assign(ops.ones_like(layer.scale))
        layer.is_folded = True
    for child in get_sublayers(layer):
        fold_batch_norms(child)
