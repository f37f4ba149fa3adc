"""Layers that build on construction, so that creating a model needs no tracing, and weight names.

A weight is stored under the `name`s of its layers, never under attribute names.
"""

from collections.abc import Sequence
from typing import Any

import keras

from tfedge.ops.tensor import Tensor

LAYER_NORM_EPSILON = 1e-6
MASK_STRIDE = 4  # Of the pixel-level heads.


class Layer(keras.layers.Layer):
    """A layer that creates its weights in its constructor. `name` is a serialization key."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name=name, **options)
        self.built = True


def build_conv(
    inputs: int, outputs: int, size: int = 1, activation: str | None = None, **options: Any
) -> keras.layers.Conv2D:
    """Build a convolution with "same" padding, from `inputs` to `outputs` channels."""
    options.setdefault("kernel_initializer", "he_uniform" if activation else "lecun_uniform")
    layer = keras.layers.Conv2D(outputs, size, padding="same", activation=activation, **options)
    layer.build((None, None, None, inputs))
    return layer


def build_dense(inputs: int, outputs: int, activation: str | None = None, **options: Any) -> Any:
    """Build a dense layer from `inputs` to `outputs` channels."""
    layer = keras.layers.Dense(outputs, activation=activation, **options)
    layer.build((None, inputs))
    return layer


def build_layer_norm(channels: int, name: str, rank: int = 4) -> keras.layers.LayerNormalization:
    """Build a normalization over the last axis of inputs with `rank` axes."""
    layer = keras.layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON, name=name)
    layer.build((None,) * (rank - 1) + (channels,))
    return layer


def build_output_conv(inputs: int, outputs: int, bias: float, name: str) -> keras.layers.Conv2D:
    """Build a 1x1 convolution that initially predicts about `bias` everywhere."""
    return build_conv(inputs, outputs, name=name, **get_output_initializers(bias))


def get_output_initializers(bias: float = 0.0) -> dict[str, Any]:
    """Return the options with which an output layer initially predicts about `bias`."""
    kernel = keras.initializers.RandomNormal(stddev=0.01)
    return {"kernel_initializer": kernel, "bias_initializer": keras.initializers.Constant(bias)}


def apply_sequentially(layers: Sequence[keras.layers.Layer], inputs: Tensor) -> Tensor:
    """Apply each of `layers` to the output of the previous one."""
    for layer in layers:
        inputs = layer(inputs)
    return inputs


def crop_padding(maps: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Crop `maps` (B, h, w, ...) at `MASK_STRIDE` to the cells of `height` x `width` pixels."""
    rows, columns = ((side + MASK_STRIDE - 1) // MASK_STRIDE for side in (height, width))
    return maps[:, :rows, :columns]


def filter_layers(value: Any) -> list[keras.layers.Layer]:
    """Return `value` if it is a layer, or the layers among its elements."""
    elements = value if isinstance(value, list | tuple) else [value]
    return [element for element in elements if isinstance(element, keras.layers.Layer)]


def get_sublayers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Return the direct children of `layer`, each once."""
    children = (child for value in vars(layer).values() for child in filter_layers(value))
    return list(dict.fromkeys(children))


def get_named_weights(layer: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Return every weight in `layer` by its stored name, such as `rgb.backbone.stem.kernel`."""
    nested = {
        f"{child.name}.{name}": weight
        for child in get_sublayers(layer)
        for name, weight in get_named_weights(child).items()
    }
    nested_ids = set(map(id, nested.values()))
    own = {weight.name: weight for weight in layer.weights if id(weight) not in nested_ids}
    if len(own) + len(nested) != len(layer.weights):
        raise ValueError(f"the names of layers and weights must be unique within {layer.name}")
    return own | nested
