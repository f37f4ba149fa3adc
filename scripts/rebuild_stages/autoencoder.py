"""Stable Diffusion's autoencoder in `keras.ops`, from a checkpoint in the diffusers layout."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from tfedge.ops.tensor import Tensor

STRIDE = 8
LATENT_CHANNELS = 4
LEVEL_COUNT = 4
GROUP_COUNT = 32
# Older checkpoints name the attention projections differently.
ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class Autoencoder(keras.Model):
    """Reconstructs images, and decodes them again from perturbed latents.

    Takes
        images: (B, H, W, 3) uint8.
        noise: (B, H / 8, W / 8, 4), added to the latents, in units of their standard deviation.
        gain: (B, 1, 1, 1), the factor on the latents' local contrast.

    Returns
        The reconstruction and the perturbed reconstruction, both (B, H, W, 3) uint8.
    """

    def __init__(self, tensors: Mapping[str, np.ndarray], dtype: str) -> None:
        super().__init__(dtype=dtype, autocast=False)
        self.parameters = {}
        for name, values in sorted(tensors.items()):
            name = ".".join(ATTENTION_NAMES.get(part, part) for part in name.split("."))
            kernel = values.transpose(2, 3, 1, 0) if values.ndim == 4 else values.T
            self.parameters[name] = self.add_weight(kernel.shape, "zeros", trainable=False)
            self.parameters[name].assign(kernel.astype("float32"))
        self.built = True

    def call(self, inputs: tuple[Tensor, Tensor, Tensor]) -> list[Tensor]:
        images, noise, gain = inputs
        latents = ops.cast(self._encode(ops.cast(images, "float32") / 127.5 - 1), "float32")
        local_mean = ops.average_pool(latents, 3, 1, "same")
        deviation = ops.std(latents, axis=(1, 2, 3), keepdims=True)
        perturbed = local_mean + gain * (latents - local_mean) + deviation * noise
        decoded = self._decode(ops.concatenate([latents, perturbed]))
        return ops.split(ops.cast(ops.clip(decoded * 127.5 + 128, 0, 255), "uint8"), 2)

    def _encode(self, images: Tensor) -> Tensor:
        maps = self._convolve(ops.cast(images, self.compute_dtype), "encoder.conv_in")
        for level in range(LEVEL_COUNT):
            block = f"encoder.down_blocks.{level}"
            for index in range(2):
                maps = self._apply_residual(maps, f"{block}.resnets.{index}")
            if level < LEVEL_COUNT - 1:
                maps = self._convolve(maps, f"{block}.downsamplers.0.conv", stride=2)
        maps = self._apply_middle(maps, "encoder.mid_block")
        maps = ops.silu(self._normalize(maps, "encoder.conv_norm_out"))
        moments = self._convolve(self._convolve(maps, "encoder.conv_out"), "quant_conv")
        return moments[..., :LATENT_CHANNELS]

    def _decode(self, latents: Tensor) -> Tensor:
        maps = self._convolve(ops.cast(latents, self.compute_dtype), "post_quant_conv")
        maps = self._apply_middle(self._convolve(maps, "decoder.conv_in"), "decoder.mid_block")
        for level in range(LEVEL_COUNT):
            block = f"decoder.up_blocks.{level}"
            for index in range(3):
                maps = self._apply_residual(maps, f"{block}.resnets.{index}")
            if level < LEVEL_COUNT - 1:
                upsampled = ops.repeat(ops.repeat(maps, 2, axis=1), 2, axis=2)
                maps = self._convolve(upsampled, f"{block}.upsamplers.0.conv")
        maps = ops.silu(self._normalize(maps, "decoder.conv_norm_out"))
        return ops.cast(self._convolve(maps, "decoder.conv_out"), "float32")

    def _get_parameters(self, name: str, dtype: str) -> list[Tensor]:
        return [ops.cast(self.parameters[f"{name}.{part}"], dtype) for part in ("weight", "bias")]

    def _convolve(self, maps: Tensor, name: str, stride: int = 1) -> Tensor:
        kernel, bias = self._get_parameters(name, self.compute_dtype)
        return ops.conv(maps, kernel, stride, "same") + bias

    def _project(self, tokens: Tensor, name: str) -> Tensor:
        kernel, bias = self._get_parameters(name, self.compute_dtype)
        return ops.matmul(tokens, kernel) + bias

    def _normalize(self, maps: Tensor, name: str) -> Tensor:
        """Group normalization, with float32 statistics."""
        values, group_size = ops.cast(maps, "float32"), maps.shape[-1] // GROUP_COUNT

        def compute_group_means(cells: Tensor) -> Tensor:
            groups = ops.reshape(ops.mean(cells, axis=(1, 2)), (-1, 1, 1, GROUP_COUNT, group_size))
            return ops.repeat(ops.mean(groups, axis=-1), group_size, axis=-1)

        mean, (scale, bias) = compute_group_means(values), self._get_parameters(name, "float32")
        variance = ops.relu(compute_group_means(values * values) - mean * mean)
        normalized = (values - mean) * (ops.rsqrt(variance + 1e-6) * scale) + bias
        return ops.cast(normalized, self.compute_dtype)

    def _apply_residual(self, maps: Tensor, name: str) -> Tensor:
        update = maps
        for index in (1, 2):
            update = ops.silu(self._normalize(update, f"{name}.norm{index}"))
            update = self._convolve(update, f"{name}.conv{index}")
        if update.shape[-1] != maps.shape[-1]:
            maps = self._convolve(maps, f"{name}.conv_shortcut")
        return maps + update

    def _apply_middle(self, maps: Tensor, name: str) -> Tensor:
        maps, attention = self._apply_residual(maps, f"{name}.resnets.0"), f"{name}.attentions.0"
        _, height, width, channels = maps.shape
        tokens = self._normalize(maps, f"{attention}.group_norm")
        tokens = ops.reshape(tokens, (-1, height * width, channels))
        query, key, value = (self._project(tokens, f"{attention}.to_{part}") for part in "qkv")
        weights = ops.softmax(ops.matmul(query * channels**-0.5, ops.swapaxes(key, 1, 2)))
        update = self._project(ops.matmul(weights, value), f"{attention}.to_out.0")
        maps += ops.reshape(update, (-1, height, width, channels))
        return self._apply_residual(maps, f"{name}.resnets.1")
