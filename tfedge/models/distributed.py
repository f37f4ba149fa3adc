"""Adapts the standard `fit` to run under TensorFlow's distribution strategies."""

from contextlib import nullcontext
from typing import Any

import keras
from keras import ops


class DistributableModel(keras.Model):
    """A model that builds on construction. Works around keras-team/keras#20585."""

    @property
    def replica_count(self) -> int:
        return self._strategy.num_replicas_in_sync if self._strategy else 1

    @property
    def _strategy(self) -> Any:
        return getattr(self, "_distribute_strategy", None)  # Only the TensorFlow backend has one.

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras averages the first batch across replicas to build the model, which fails on
        # uneven batches and across workers. Only the optimizer remains to be built.
        if self._strategy or keras.backend.backend() != "tensorflow":
            self.build_optimizer()

    def make_train_function(self, force: bool = False) -> Any:
        self.build_optimizer()  # A step that creates variables is traced twice.
        return super().make_train_function(force)

    def build_optimizer(self) -> None:
        """Create the optimizer's variables, in the scope of any strategy."""
        if getattr(self, "optimizer", None) and not self.optimizer.built:
            with self._strategy.scope() if self._strategy else nullcontext():
                self.optimizer.build(self.trainable_variables)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        if self._strategy and self._strategy.cluster_resolver:
            # Across workers Keras reduces logs along axis 0, which a scalar lacks.
            return {name: ops.reshape(value, (1,)) for name, value in logs.items()}
        return logs
