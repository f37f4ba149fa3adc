"""The base class of every model: its contract with Keras, training, serialization and inference."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from tfedge.backbones import lora
from tfedge.errors import ModelError
from tfedge.imaging.sizing import MAX_UNIT_RANGE_VALUE, MIN_SIDE_LENGTH, match_dataset_sizing
from tfedge.layers.core import filter_layers, get_named_weights
from tfedge.models import migrations
from tfedge.models.class_weights import attach_class_weights, split_class_weights
from tfedge.models.config import BackboneConfig, deserialize_config, validate_choice
from tfedge.models.distributed import DistributableModel
from tfedge.models.targets import complete_targets
from tfedge.ops.backend import IS_TENSORFLOW_BACKEND
from tfedge.ops.tensor import Tensor, Tensors, pad_to_multiple
from tfedge.utils.runtime import disable_tf32

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_DEVIATION = (58.395, 57.12, 57.375)


class Backbone(NamedTuple):
    config: BackboneConfig
    layers: list[Any]  # The layers that one pretrained checkpoint fills, by `assign_published`.


class Network(DistributableModel):
    """A model that is built from a config, and whose loss is the sum of the parts `loss_names`.

    It takes images (B, H, W, 3) of any size: uint8, or floats up to 255 or up to 1. A call returns
    the inputs of the losses, and `predict` returns `compute_predictions`. `complete_targets`
    describes `y`.
    """

    def __init__(self, config: Any, loss_names: tuple[str, ...], **options: Any) -> None:
        super().__init__(autocast=False, **options)
        if IS_TENSORFLOW_BACKEND:
            disable_tf32()
        self.config = config
        self.loss_means = {name: keras.metrics.Mean(f"{name}_loss") for name in loss_names}
        self.has_output_metrics = False
        self.built = True

    def get_backbones(self) -> list[Backbone]:
        """Return the backbones of the RGB stream and of the second stream, if they exist."""
        return []

    def enable_lora(self, rank: int) -> None:
        """Freeze the ViT and add LoRA adapters, which `save` merges. Call it before `compile`."""
        backbones = self.get_backbones()
        if not (backbones and backbones[0].config.kind == "vit"):
            raise ModelError(f"LoRA requires a ViT backbone, and {self.config.name} has none")
        lora.add_adapters(backbones[0].layers[0], rank)

    def loss_parts(self, outputs: Tensors, targets: Tensors) -> Tensors:
        """Compute each part (B,) of the loss, from a call's `outputs` and `complete_targets`."""
        raise NotImplementedError

    def decode_mask(self, outputs: Tensors, height: Tensor, width: Tensor) -> Tensor:
        """Convert a call's `outputs` to probabilities (B, height, width) of tampered pixels."""
        raise NotImplementedError

    def compute_predictions(self, images: Tensor) -> Tensors:
        """Compute what `predict` returns: the float32 mask (B, H, W). A `Detector` adds more."""
        return {"mask": self.decode_mask(self(images), *ops.shape(images)[1:3])}

    def predict_step(self, *arguments: Any) -> Any:
        *states, data = arguments  # JAX passes the variables, and expects the non-trainable ones.
        images = keras.utils.unpack_x_y_sample_weight(data)[0]
        if not states:
            return self.compute_predictions(images)
        trainable, non_trainable = states[0]
        variables = [*self.trainable_variables, *self.non_trainable_variables]
        with keras.StatelessScope(list(zip(variables, [*trainable, *non_trainable], strict=True))):
            return self.compute_predictions(images), non_trainable

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: None = None,
        loss_weights: None = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        **options: Any,
    ) -> None:
        """Compile as in Keras, with metrics keyed "score" or "mask"; a list is for the score."""
        if loss is not None or loss_weights is not None:
            raise ModelError("`loss` and `loss_weights` must be None: the model has its own losses")
        unweighted, weighted = _group_metrics(metrics), _group_metrics(weighted_metrics)
        if "mask" in unweighted:  # Only sample weights can exclude the images without a mask.
            weighted["mask"] = unweighted.pop("mask") + weighted.get("mask", [])
        self.has_output_metrics = bool(unweighted or weighted)
        super().compile(optimizer, None, None, unweighted or None, weighted or None, **options)
        if self.has_output_metrics:  # Under a strategy, a step cannot create their variables.
            columns = {name: keras.KerasTensor((None, 1)) for name in ("score", "mask")}
            self._compile_metrics.build(columns, columns)

    def fit(self, *arguments: Any, **options: Any) -> Any:
        """Train as in Keras. A `tfedge.dataset` is read at this model's input size.

        `class_weight` maps 0 (authentic) and 1 (tampered) to a factor of each image's loss.
        """
        matched = self._bind_and_match_datasets(super().fit, arguments, options)
        return super().fit(**attach_class_weights(matched))

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Evaluate as in Keras. A `tfedge.dataset` is read at this model's input size."""
        matched = self._bind_and_match_datasets(super().evaluate, arguments, options)
        return super().evaluate(**matched)

    def _bind_and_match_datasets(self, method: Callable, arguments: tuple, options: dict) -> dict:
        """Return the arguments of a call of `method` by name, with datasets at the input size."""
        positional = inspect.signature(method).bind_partial(*arguments).arguments
        match = partial(match_dataset_sizing, model_sizing=self.config.sizing)
        return {name: match(value) for name, value in dict(**positional, **options).items()}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Earlier releases stored any loss that `compile` had received and ignored.
        config = config | {"loss": None, "loss_weights": None}
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.build_optimizer()

    def compute_loss(
        self,
        x: Tensor = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        y, class_weights = split_class_weights(y)
        targets, weights = complete_targets(x, y), _flatten_weights(sample_weight)
        if class_weights is not None:
            weights *= ops.where(
                targets["tampered"] >= 0.5, class_weights[:, 1], class_weights[:, 0]
            )
        parts = self.loss_parts(y_pred, targets)
        for name, part in parts.items():
            self.loss_means[name].update_state(part)
        total = ops.mean(sum(parts.values()) * weights)
        total += sum(ops.sum(ops.cast(penalty, "float32")) for penalty in self.losses)
        return total / self.replica_count  # The replicas' gradients are summed.

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if not self.has_output_metrics:
            return super().compute_metrics(x, y, y_pred, sample_weight)
        targets = complete_targets(x, split_class_weights(y)[0])
        mask = self.decode_mask(y_pred, *ops.shape(x)[1:3])
        score = y_pred.get("score", ops.max(mask, axis=(1, 2)))
        weights = ops.ones_like(score) * _flatten_weights(sample_weight)
        pixel_weights = (weights * targets["has_mask"])[:, None, None] * (1 - targets["ignored"])
        pairs = (targets["tampered"], targets["mask"]), (score, mask), (weights, pixel_weights)
        # With a last axis of 1, Keras's metrics treat each value as one binary sample.
        columns = [{"score": a[..., None], "mask": ops.reshape(b, (-1, 1))} for a, b in pairs]
        return super().compute_metrics(x, *columns)

    def get_config(self) -> dict[str, Any]:
        # No dtype policy: a model that was trained or stored in half precision loads as float32.
        return self.config.to_dict()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Network:
        """Create the model that `config` describes, of any subclass, with random weights."""
        parsed = deserialize_config(config)
        return keras.saving.get_registered_object(f"tfedge>{parsed.architecture}")(parsed)

    def __dir__(self) -> list[str]:
        # Keras would store the layers that it finds here a second time, by attribute name.
        hidden = {"layers", *(name for name, value in vars(self).items() if filter_layers(value))}
        return [name for name in super().__dir__() if name not in hidden]

    @property
    def has_adapters(self) -> bool:
        return any(weight.name in lora.ADAPTER_NAMES for weight in self.weights)

    def create_merged_copy(self) -> Network:
        """Copy the weights to an uncompiled model, with any LoRA adapters merged."""
        copy, arrays = self.from_config(self.get_config()), dict[str, Any]()
        self.save_own_variables(arrays)
        copy.load_own_variables({name: ops.convert_to_numpy(arrays[name]) for name in arrays})
        return copy

    def save(self, *arguments: Any, **options: Any) -> Any:
        """Save as in Keras. A model with LoRA adapters is saved merged, without its optimizer."""
        if self.has_adapters:
            return self.create_merged_copy().save(*arguments, **options)
        return super().save(*arguments, **options)

    def save_own_variables(self, store: Any) -> None:
        store["format_version"] = np.array(migrations.MODEL_VERSION)
        for name, weight in get_named_weights(self).items():
            store[name] = weight

    def load_own_variables(self, store: Any) -> None:
        arrays, weights = migrations.upgrade_weights(store), get_named_weights(self)
        if not self.has_adapters:  # Checkpoints and `keras.saving.save_model` store them unmerged.
            arrays = lora.merge_adapters(arrays)
        if not getattr(self.config, "probe", None):  # See `migrations.upgrade_model_config`.
            arrays = {name: arrays[name] for name in arrays.keys() if not name.startswith("probe.")}  # noqa: SIM118
        if names := sorted(set(arrays.keys()) - {"format_version"} ^ weights.keys()):
            raise ValueError(f"the stored weights and this model differ in {', '.join(names[:3])}")
        for name, weight in weights.items():
            weight.assign(arrays[name])


def rescale_pixels(images: Tensor) -> Tensor:
    """Multiply by 255 those float `images` (B, H, W, 3) whose range is 0 to 1."""
    if not keras.backend.is_float_dtype(images.dtype):
        return images
    maxima = ops.max(images, axis=(1, 2, 3), keepdims=True)
    return ops.cast(images, "float32") * ops.where(maxima <= MAX_UNIT_RANGE_VALUE, 255.0, 1.0)


def pad_pixels(images: Tensor, multiple: int) -> Tensor:
    """Convert `images` to float32 from 0 to 255, with sides that are multiples of `multiple`."""
    # Cast first: a GPU cannot gather uint8.
    return pad_to_multiple(ops.cast(rescale_pixels(images), "float32"), multiple, MIN_SIDE_LENGTH)


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Standardize float32 `pixels` (..., 3) from 0 to 255 with ImageNet's statistics."""
    return (pixels - ops.array(IMAGENET_MEAN, "float32")) / ops.array(IMAGENET_DEVIATION, "float32")


def _flatten_weights(sample_weight: Tensor) -> Tensor:
    if isinstance(sample_weight, dict):  # Keras repeats an array for each key of `y`.
        sample_weight = keras.tree.flatten(sample_weight)[0]
    return 1.0 if sample_weight is None else ops.reshape(ops.cast(sample_weight, "float32"), (-1,))


def _group_metrics(metrics: Any) -> dict[str, list]:
    by_output = metrics if isinstance(metrics, dict) else {"score": metrics} if metrics else {}
    for name in by_output:
        validate_choice("a key of `metrics`", name, ("score", "mask"))
    return {name: keras.tree.flatten(group) for name, group in by_output.items()}
