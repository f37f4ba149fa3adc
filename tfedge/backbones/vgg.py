"""The convolutions of VGG-16, with the layout of torchvision and timm."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from keras import ops

from tfedge.layers.core import Layer, build_conv
from tfedge.ops.tensor import Tensor

CONV_STAGES = (0, 0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4)  # The stage of each convolution.
WIDTH_FACTORS = (1, 2, 4, 8, 8)  # Of each stage, relative to the first.


class VGG(Layer):
    """Normalized images (B, H, W, 3) -> each stage's pooled map, keyed by stride: 2 to 32."""

    def __init__(self, width: int) -> None:
        super().__init__("backbone")
        self.channels = {2 << stage: width * factor for stage, factor in enumerate(WIDTH_FACTORS)}
        shapes = enumerate(pairwise([3, *(self.channels[2 << stage] for stage in CONV_STAGES)]))
        self.convs = [build_conv(*shape, 3, "relu", name=f"conv_{i}") for i, shape in shapes]

    def call(self, maps: Tensor) -> dict[int, Tensor]:
        outputs = {}
        for index, stage in enumerate(CONV_STAGES):
            maps = self.convs[index](maps)
            if stage not in CONV_STAGES[index + 1 :]:
                maps = outputs[2 << stage] = ops.max_pool(maps, 2, 2)
        return outputs

    def assign_published(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Assign a checkpoint, which numbers convolutions, activations and pools in sequence."""
        for index, stage in enumerate(CONV_STAGES):
            name = f"features.{2 * index + stage}"
            kernel = tensors[f"{name}.weight"].transpose(2, 3, 1, 0)
            self.convs[index].set_weights([kernel, tensors[f"{name}.bias"]])
