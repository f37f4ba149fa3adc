"""Optimizers and learning rate schedules."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import keras
from keras import ops

from tfedge.backbones.lora import ADAPTER_NAMES
from tfedge.models.network import Network
from tfedge.ops.tensor import Tensor

WARM_UP_STEPS = 100
DECAY_FRACTION = 0.6
# The ViT gets 1.5e-5 at the default rate; at four times that, training can diverge.
PRETRAINED_FACTORS = {"resnet": 0.2, "vgg": 0.05, "vit": 0.0075, "lora": 0.2}
ADAMW_GROUPS = ("vit", "lora")
MIN_MUON_WIDTH = 16  # Output layers have fewer channels than this, and use AdamW.


@keras.saving.register_keras_serializable("tfedge")
class WarmHoldDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Linear warm-up to `peak`, then a linear decay to zero over the last 60% of `steps`."""

    def __init__(self, peak: float, steps: int) -> None:
        self.peak, self.steps = peak, steps

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        warm_up = (step + 1) / min(WARM_UP_STEPS, 0.1 * self.steps)
        decay = (self.steps - step) / (DECAY_FRACTION * self.steps)
        return self.peak * ops.clip(ops.minimum(warm_up, decay), 0.0, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "steps": self.steps}


def create_optimizer(
    model: Network, peak_rate: float, steps: int, name: str = "muon"
) -> keras.optimizers.Optimizer:
    """Create an optimizer with its schedule, for the currently trainable variables of `model`.

    Args:
        peak_rate: The highest learning rate, before `PRETRAINED_FACTORS`.
        steps: The length of the schedule.
        name: "muon", "adamw" or "sgd".
    """
    if name == "sgd":
        # The paper divides the rate by 10 after 40k of 120k steps. Keras applies weight decay
        # outside the momentum, which would have multiplied it by 10.
        rates = [peak_rate, peak_rate / 10]
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay([steps // 3], rates)
        return keras.optimizers.SGD(schedule, 0.9, weight_decay=1e-3, global_clipnorm=10.0)
    groups: dict[int, str] = {
        id(weight): backbone.config.kind
        for backbone in model.get_backbones()
        for layer in (backbone.layers if backbone.config.weights else ())
        for weight in layer.weights
    }
    groups |= {id(weight): "lora" for weight in model.weights if weight.name in ADAPTER_NAMES}
    factors, uses_muon = [], []
    for variable in model.trainable_variables:
        group = groups.get(id(variable))
        factors.append(PRETRAINED_FACTORS[group] if group else 1.0)
        uses_muon.append(
            name == "muon" and is_hidden_kernel(variable) and group not in ADAMW_GROUPS
        )
    rate = WarmHoldDecay(peak_rate, steps)
    return ConvMuon(
        factors, uses_muon, learning_rate=rate, beta_2=0.99, weight_decay=0.05, global_clipnorm=2.0
    )


@keras.saving.register_keras_serializable("tfedge")
class ConvMuon(keras.optimizers.AdamW):
    """Muon for selected kernels, and AdamW for the rest. Unlike Keras's, it accepts convolutions.

    Args:
        factors: The learning rate multiplier of each variable.
        uses_muon: Whether each variable uses Muon. Weight decay applies only to those that do and
            whose factor is at least 1.
    """

    def __init__(self, factors: Sequence[float], uses_muon: Sequence[bool], **options: Any) -> None:
        super().__init__(**options)
        self._factors, self._uses_muon = tuple(factors), tuple(uses_muon)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            rows = zip(variables, self._factors, self._uses_muon, strict=True)
            excluded = [variable for variable, factor, is_muon in rows if factor < 1 or not is_muon]
            self.exclude_from_weight_decay(excluded)
            super().build(variables)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "factors": self._factors, "uses_muon": self._uses_muon}

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        index = self._get_variable_index(variable)
        rate = learning_rate * self._factors[index]
        if not self._uses_muon[index]:
            super().update_step(gradient, variable, rate)
            return
        momentum = self._momentums[index]
        self.assign_add(momentum, (gradient - momentum) * (1 - self.beta_1))
        nesterov_momentum = self.beta_1 * momentum + (1 - self.beta_1) * gradient
        matrix = ops.reshape(nesterov_momentum, (-1, variable.shape[-1]))
        # This scale matches the typical RMS of an AdamW update, so both share one rate.
        step = _orthogonalize(matrix) * 0.2 * math.sqrt(max(matrix.shape))
        self.assign_sub(variable, rate * ops.reshape(step, variable.shape))


def is_hidden_kernel(variable: keras.Variable) -> bool:
    """Whether `variable` is a dense or convolution kernel that is wide enough for Muon."""
    return len(variable.shape) in (2, 4) and variable.shape[-1] >= MIN_MUON_WIDTH


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Move every singular value near 1 with Muon's five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return ops.transpose(_orthogonalize(ops.transpose(matrix)))
    matrix = matrix * ops.rsqrt(ops.sum(matrix * matrix) + 1e-20)
    # The iterations use the Gram matrix, which for a 3x3 convolution is a ninth of the size.
    gram = ops.matmul(matrix, ops.transpose(matrix))
    identity, updates = ops.eye(matrix.shape[0], dtype="float32"), []
    for _ in range(5):
        updates.append(3.4445 * identity - 4.775 * gram + 2.0315 * ops.matmul(gram, gram))
        gram = ops.matmul(ops.matmul(updates[-1], gram), updates[-1])
    return ops.matmul(reduce(ops.matmul, updates), matrix)
