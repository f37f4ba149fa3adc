"""A small network that distinguishes a copy from a similar but genuine object."""

from functools import partial

from keras import ops

from tfedge.layers.core import Layer, build_conv, build_dense, get_output_initializers
from tfedge.models.copy_move.features import FEATURE_COUNT, SHARED_CHANNELS, SIDE_CHANNELS
from tfedge.ops.tensor import Tensor, Tensors, upsample_maps

WIDTHS = (16, 32, 48, 64)  # At strides 1, 2, 4 and 8.


class Verifier(Layer):
    """Classifies the maps (N, S, S, C) of `compare_windows` and the features (N, F).

    A call returns logits by name, which `fit` matches to its losses:
        copy (N,): One window was copied from the other.
        mask (N, S, S): The copied cells.
        side (N,): The first window is the copy. Swapping the windows negates it.
    """

    def __init__(self) -> None:
        super().__init__("verifier", dtype="float32")
        fine, half, quarter, coarse = WIDTHS
        conv, dense = partial(build_conv, dtype="float32"), partial(build_dense, dtype="float32")
        self.stem = conv(2 * SIDE_CHANNELS + SHARED_CHANNELS, fine, 3, "relu", name="stem")
        self.down2 = conv(fine, half, 2, "relu", strides=2, name="down2")
        self.context = dense(FEATURE_COUNT, half, name="context")
        self.encode2 = conv(half, half, 3, "relu", name="encode2")
        self.down4 = conv(half, quarter, 2, "relu", strides=2, name="down4")
        self.encode4 = conv(quarter, quarter, 3, "relu", name="encode4")
        self.down8 = conv(quarter, coarse, 2, "relu", strides=2, name="down8")
        self.encode8 = conv(coarse, coarse, 3, "relu", name="encode8")
        self.up8 = conv(coarse, quarter, 3, "relu", name="up8")
        self.up4 = conv(quarter, half, 3, "relu", name="up4")
        self.up2 = conv(half, fine, 3, "relu", name="up2")
        self.mask = conv(fine, 1, 3, name="mask", **get_output_initializers())
        self.boundary = conv(half + fine, half, 3, "relu", name="seam")
        self.side = conv(half, 1, name="side", **get_output_initializers())
        self.summary = dense(2 * coarse + half + FEATURE_COUNT, coarse, "relu", name="summary")
        self.copy = dense(coarse, 1, name="copy", **get_output_initializers())

    def call(self, maps: Tensor, features: Tensor) -> Tensors:
        # The first layers process the pair in both orders; the others process only their sum.
        fine = self.stem(ops.concatenate([maps, swap_sides(maps)], axis=0))
        sides = self.down2(fine)
        half = self.encode2(ops.add(*ops.split(sides, 2)) + self.context(features)[:, None, None])
        quarter = self.encode4(self.down4(half))
        coarse = self.encode8(self.down8(quarter))
        decoded = upsample_maps(self.up4(quarter + upsample_maps(self.up8(coarse), 2)), 2)
        decoded = self.up2(half + decoded)
        mask = self.mask(ops.add(*ops.split(fine, 2)) + upsample_maps(decoded, 2))

        boundaries = self.boundary(ops.concatenate([sides, ops.tile(decoded, (2, 1, 1, 1))], -1))
        side = ops.subtract(*ops.split(ops.sum(self.side(boundaries), axis=(1, 2, 3)), 2))

        weights = ops.stop_gradient(ops.average_pool(ops.sigmoid(mask), 2, 2))
        masked = ops.sum(half * weights, axis=(1, 2)) / (ops.sum(weights, axis=(1, 2)) + 1)
        pooled = [ops.max(coarse, axis=(1, 2)), ops.mean(coarse, axis=(1, 2)), masked, features]
        copy = self.copy(self.summary(ops.concatenate(pooled, axis=-1)))
        return {"copy": copy[:, 0], "mask": mask[..., 0], "side": side / maps.shape[1]}


def swap_sides(maps: Tensor) -> Tensor:
    """Exchange the two windows in the maps of `compare_windows`."""
    first, second, shared = ops.split(maps, [SIDE_CHANNELS, 2 * SIDE_CHANNELS], -1)
    return ops.concatenate([second, first, shared], axis=-1)
