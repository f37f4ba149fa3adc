"""A training run: the steps that `tfedge train` and train.py perform around `model.fit`."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np
from keras.callbacks import Callback, CSVLogger, LambdaCallback, TensorBoard

from tfedge.api import build, load_model
from tfedge.data.pipeline.on_the_fly import ForgeryBatches
from tfedge.errors import TrainingError
from tfedge.models.detector import Detector
from tfedge.models.network import Network
from tfedge.models.presets import preset
from tfedge.models.serialization import (
    configure_branches,
    require_detector,
    save_model,
    use_dtype_policy,
)
from tfedge.ops.backend import IS_TENSORFLOW_BACKEND
from tfedge.training.calibration import RunCalibrator
from tfedge.training.callbacks import Checkpointer, StopOnNaN, Validation
from tfedge.training.config import TrainConfig
from tfedge.training.distribution import create_strategy, log_devices
from tfedge.training.optimizer import create_optimizer
from tfedge.training.run_directory import RunDirectory
from tfedge.training.sources import DataSources
from tfedge.utils.paths import AnyPath, parse_path

log = logging.getLogger(__name__)


def train(config: TrainConfig, verbose: int = 1, calibrate: bool = True) -> AnyPath:
    """Run or resume `config`.

    Args:
        verbose: As for `keras.Model.fit`.
        calibrate: Whether to calibrate the best model on the held-out authentic images.

    Returns:
        The path of the best epoch's model.
    """
    return fit_run(Run(config), verbose, calibrate)


def fit_run(run: Run, verbose: int = 1, calibrate: bool = True) -> AnyPath:
    """Like `train`, for a `Run` or a subclass that has not been entered."""
    with run:
        with run.scope():
            model = run.build()
            model.compile(run.optimizer(model), jit_compile=run.jit_compile)
            first_epoch = run.restore(model)
        batches = run.dataset(model)
        model.fit(
            batches,
            initial_epoch=first_epoch,
            epochs=run.config.epochs,
            steps_per_epoch=run.steps_per_epoch,
            shuffle=False,
            callbacks=run.callbacks(model, batches),
            verbose=verbose,
        )
        return run.save(model, calibrate)


class Run:
    """Opens the data of `config`, and locks its directory within a `with` block.

    Create it before any tensor, which a multi-worker strategy requires. train.py shows its use.

    Attributes:
        jit_compile: The argument for `model.compile`.
        steps_per_epoch: The argument for `model.fit`.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.directory = config, RunDirectory(parse_path(config.out))
        self._strategy, self._worker_index = create_strategy(config.strategy)
        self._sources = DataSources(config)
        self._calibrator = RunCalibrator(config, self._sources)
        self._initial_weights: list[np.ndarray] | None = None  # Set if they require validation.
        self.jit_compile = "auto" if config.xla is None else config.xla
        # `ForgeryBatches` has a length and restarts each epoch; the tf.data pipeline is infinite.
        self.steps_per_epoch = config.steps if self._sources.uses_tf_data else None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._worker_index:
                # Saving reads variables collectively, so every worker saves; the chief's is kept.
                path = stack.enter_context(tempfile.TemporaryDirectory())
                self._output = RunDirectory(parse_path(path))
            else:
                self._output = stack.enter_context(self.directory.acquire_lock())
            self._first_epoch = self.directory.count_completed_epochs()
            self.config = self.directory.register_settings(self.config, not self._worker_index)
            self._exit_stack = stack.pop_all()
        keras.utils.set_random_seed(self.config.seed)
        log_devices()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Apply the distribution strategy and the precision. Build, compile and restore inside."""
        strategy_scope = self._strategy.scope() if self._strategy else nullcontext()
        with strategy_scope, use_dtype_policy(self.config.precision):
            yield

    def build(self) -> Network:
        """Load `config.init`, or build the preset with its pretrained backbones."""
        config = self.config
        model = load_model(config.init) if config.init else self._build_preset()
        model = configure_branches(model, config.copy_search, config.trace)
        if config.false_alarms is not None:
            require_detector(model, "calibrated to --false-alarms")
        if not model.get_backbones() and (config.max_pixels or config.freeze_rgb):
            raise TrainingError(f"max_pixels and freeze_rgb do not apply to {model.config.name}")
        if config.max_pixels:
            model.config = replace(model.config, max_pixels=config.max_pixels, short_side=None)
        if config.freeze_rgb:
            for layer in model.get_backbones()[0].layers:
                layer.trainable = False
        if config.lora_rank:
            model.enable_lora(config.lora_rank)
        return model

    def optimizer(self, model: Network) -> keras.optimizers.Optimizer:
        """Create the optimizer and its schedule, for the currently trainable weights of `model`."""
        step_count = self.config.epochs * self.config.steps
        return create_optimizer(model, self.config.peak_rate, step_count, self.config.optimizer)

    def restore(self, model: Network) -> int:
        """Load any checkpoint into the compiled `model`, and return `initial_epoch` for `fit`."""
        model.optimizer.build(model.trainable_variables)  # Creates the state that is restored.
        is_validated = self._first_epoch and "initial_quality" in self.directory.read_best()
        if self.config.is_fine_tuning and not is_validated:
            self._initial_weights = model.get_weights()
        if self._first_epoch:
            log.info("Resuming after epoch %d.", self._first_epoch)
            model.load_weights(str(self.directory.get_checkpoint_path(self._first_epoch)))
        return self._first_epoch

    def dataset(self, model: Network) -> Any:
        """Create the (images, targets) batches for every step, at the input size of `model`."""
        sizing = model.config.sizing
        return self._sources.create_batches(self._first_epoch, self._worker_index, sizing)

    def create_validation(self, model: Network, log_directory: AnyPath | None) -> Validation:
        """Create the callback whose quality selects the best epoch."""
        examples = self._sources.read_validation_examples(model.config.sizing)
        return Validation(examples, log_directory)

    def callbacks(self, model: Network, batches: Any) -> list[Callback]:
        """Create the callbacks: NaN detection, validation, history.csv, checkpoints, TensorBoard.

        Args:
            batches: The input of `fit`.
        """
        log_directory = self._output.path / "tensorboard" if IS_TENSORFLOW_BACKEND else None
        validation = self.create_validation(model, log_directory and log_directory / "validation")
        callbacks = [
            StopOnNaN(),
            validation,
            CSVLogger(str(self._output.path / "history.csv"), append=True),
            Checkpointer(self._output, validation, self._initial_weights),
        ]
        if log_directory:
            callbacks.append(TensorBoard(str(log_directory), write_graph=False))
        if isinstance(batches, ForgeryBatches):
            # An epoch then has the same examples whether or not the run was resumed before it.
            callbacks.append(
                LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(batches, "epoch", epoch))
            )
        return callbacks

    def save(self, model: Network, calibrate: bool = True) -> AnyPath:
        """Write `model` as last.keras, calibrate the best epoch's model, and return its path."""
        save_model(model, self._output.last_model_path)
        if self._output.read_best().get("epoch") == 0:
            log.warning(
                "Every epoch validated worse than the initial model, so model.keras has the "
                f"initial weights. The last epoch is in {self.directory.last_model_path}."
            )
        if calibrate and not self._worker_index and isinstance(model, Detector):
            self._calibrator.calibrate_best_model(self.directory, model)
        return self.directory.best_model_path

    def _build_preset(self) -> Network:
        config = self.config
        # `saved_config` omits the paths of local weight files, which `build_config` contains.
        saved_config = build_config = preset(config.preset, **config.model_settings)
        for stream, source in (("rgb", config.rgb_weights), ("edge", config.edge_weights)):
            if not source:
                continue
            if not (backbone := getattr(saved_config, stream, None)):
                raise TrainingError(f"{stream}_weights does not apply to preset {config.preset}")
            weights = None if source == "random" else source
            changes: dict[str, Any] = {stream: replace(backbone, weights=weights)}
            build_config = replace(build_config, **changes)
            saved_config = saved_config if weights else replace(saved_config, **changes)
        model = build(build_config, pretrained=not self._first_epoch)
        model.config = saved_config
        return model
