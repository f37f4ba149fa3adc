"""Fine-tunes the trace and generated branches of a model, then refits and calibrates it."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from tfedge.api import build, load_model
from tfedge.data.records.reading import RecordSet
from tfedge.data.synthesis.pool import PhotoPool, SourceImage
from tfedge.errors import DataError, ModelError
from tfedge.imaging.encoding import encode_png
from tfedge.inference.local import LocalDetector
from tfedge.inference.operating_point import Calibration, Label, count_positives, rank_sources
from tfedge.layers.core import get_named_weights
from tfedge.models.network import Network
from tfedge.models.rcnn.dense import DenseRCNN
from tfedge.models.serialization import assign_weights, configure_branches, save_model
from tfedge.structures import Example
from tfedge.training import refit
from tfedge.training.calibration import RunCalibrator, apply_calibrations, get_operating_points
from tfedge.training.config import TrainConfig
from tfedge.training.content_run import ContentRun, equalize_image, select_side_length
from tfedge.training.run import Run, fit_run
from tfedge.training.sources import DataSources
from tfedge.utils.paths import parse_path

MIN_GENERATED_COUNT = 40  # Holds out 10, against the 4 coefficients of the generated fusion.
HELD_OUT_STRIDE = 4
log = logging.getLogger(__name__)


class FineTuning:
    """Validates the inputs and measures the initial model on construction, before any training.

    Args:
        config: The data, the initial model (`init`) and the hyperparameters of both branches.
            `out` is the parent directory of their runs.
        generated_directory: Fully generated images.

    Attributes:
        model: The model, which each method updates in place.
        initial_metrics: Its formatted image-level metrics before fine-tuning, by name.
    """

    _authentic: refit.BranchOutputs  # On the held-out authentic images, as stored.

    def __init__(self, config: TrainConfig, generated_directory: str | None = None) -> None:
        self._config, self._directory = config, parse_path(config.out)
        self._sources = DataSources(config)
        self._calibrator = RunCalibrator(config, self._sources)
        if next(self._read_held_out(tampered=False), None) is None:
            raise DataError("the validation split has no authentic images to calibrate on")
        model = load_model(config.init or "default")
        if not (isinstance(model, DenseRCNN) and model.config.trace):
            raise ModelError(f"{config.init} fuses no trace branch; use `tfedge train --init`")
        if generated_directory and not model.config.generated:
            raise ModelError(f"{config.init} has no generated branch; omit --generated")
        self.model, self._detector = model, LocalDetector(model)
        self._generated = _list_generated(generated_directory) if generated_directory else []
        if held_out := self._generated[::HELD_OUT_STRIDE]:
            self._side_length = select_side_length(
                (example.pixels for example in self._read_held_out(tampered=False)),
                (image.read_pixels() for image in held_out),
            )
            authentic = self._read_held_out(tampered=False)
            self._validation_pool = self._write_pool("validation", authentic, held_out)
        self._collect_outputs()
        self.initial_metrics = self._compute_metrics()
        if config.false_alarms is not None:  # Reports outliers now, rather than after training.
            self._compute_calibrations()

    def train_trace_branch(self, verbose: int = 1) -> None:
        """Run or resume the training of the trace branch, and keep its best epoch."""
        if "tampered" not in self._outputs:
            raise DataError("the validation split has no tampered images; pass --freeze-trace")
        branch = build("trace", pretrained=False)
        assign_weights(branch, get_named_weights(self.model), ("trace.",))
        self._train_branch(Run(self._prepare_run("trace", branch)), "trace.", verbose)
        if self._are_outputs_stale and self.model.config.generated and not self._generated:
            log.warning(
                "The trace branch also feeds the generated score. Its operating point is "
                "recalibrated, but refitting it and measuring its recall require --generated."
            )

    def train_generated_branch(self, verbose: int = 1) -> None:
        """Run or resume the training of the content head. Requires `generated_directory`."""
        authentic = _read_class(self._sources.training, tampered=False)
        generated = [image for i, image in enumerate(self._generated) if i % HELD_OUT_STRIDE]
        training_pool = self._write_pool("train", authentic, generated)
        config = self._prepare_run("generated", configure_branches(self.model, False, False))
        run = ContentRun(config, training_pool, self._validation_pool)
        self._train_branch(run, "content_head.", verbose)

    def refit_model(self) -> dict[str, str]:
        """Refit the fusion and the operating points. Returns metrics like `initial_metrics`."""
        if self._are_outputs_stale:
            self._collect_outputs()
        if "generated" in self._outputs:
            refit.refit_generated_fusion(self.model, self._outputs["generated"])
        if shifts := refit.refit_tampering_fusion(self.model, self._outputs.get("tampered")):
            tampered = self._outputs["tampered"].positives.shift_logits(shifts)
            self._authentic = self._authentic.shift_logits(shifts)
            self._outputs["tampered"] = refit.ClassOutputs(tampered, self._authentic)
        apply_calibrations(self.model, self._compute_calibrations())
        return self._compute_metrics()

    def _compute_calibrations(self) -> dict[Label, Calibration]:
        return {
            label: self._calibrator.compute_calibration(
                self.model, self._authentic.score_images(self.model, label), label
            )
            for label in get_operating_points(self.model)
        }

    def _compute_metrics(self) -> dict[str, str]:
        model, metrics = self.model, {}
        for label, point in get_operating_points(model).items():
            groups = {}
            if outputs := self._outputs.get(label):
                metrics[f"{label}: AUC"] = f"{outputs.compute_auc(model, label):.3f}"
                groups["recall"] = tuple(outputs.positives.score_images(model, label))
            groups["false positives"] = rank_sources(self._authentic.score_images(model, label))
            for name, images in groups.items():
                positive_count = count_positives(images, float(point.numpy()))
                metrics[f"{label}: {name}"] = f"{positive_count} of {len(images)}"
        return metrics

    def _prepare_run(self, name: str, initial_model: Network) -> TrainConfig:
        log.info("Fine-tuning the %s branch.", name)
        save_model(initial_model, path := self._directory / f"{name}-initial.keras")
        return replace(self._config, out=str(self._directory / name), init=str(path))

    def _train_branch(self, run: Run, prefix: str, verbose: int) -> None:
        """Fit `run`, and copy the weights under `prefix` from its best epoch."""
        path = fit_run(run, verbose, calibrate=False)
        if run.directory.read_best()["epoch"] > 0:
            weights = get_named_weights(self.model) | get_named_weights(load_model(path))
            assign_weights(self.model, weights, (prefix,))
            self._are_outputs_stale = True

    def _read_held_out(self, tampered: bool) -> Iterator[Example]:
        return islice(_read_class(self._sources.held_out, tampered), self._calibrator.sample_size)

    def _write_pool(
        self, split: str, authentic: Iterable[Example], generated: Iterable[SourceImage]
    ) -> PhotoPool:
        """Write equalized copies of both classes to the work directory."""

        def write_images(label: str, images: Iterable[np.ndarray]) -> list[SourceImage]:
            directory, paths = self._directory / "equalized" / split / label, []
            directory.mkdir(parents=True, exist_ok=True)
            for index, pixels in enumerate(images):
                paths.append(directory / f"{index}.png")
                paths[-1].write_bytes(encode_png(equalize_image(pixels, self._side_length, index)))
            if not paths:
                raise DataError(f"the {split} split has no {label} images")
            return list(map(SourceImage, paths))

        authentic_images = write_images("authentic", (example.pixels for example in authentic))
        generated_pixels = (image.read_stored_pixels() for image in generated)
        return PhotoPool(authentic_images, generated=write_images("generated", generated_pixels))

    def _collect_outputs(self) -> None:
        def collect_pool(pool: PhotoPool) -> refit.BranchOutputs:
            pixels = (image.read_stored_pixels() for image in pool.photos)
            return refit.collect_outputs(self._detector, map(Example.create_authentic, pixels))

        log.info("Scoring the held-out images.")
        self._authentic = refit.collect_outputs(self._detector, self._read_held_out(tampered=False))
        self._outputs: dict[Label, refit.ClassOutputs] = {}
        if next(self._read_held_out(tampered=True), None):
            tampered = refit.collect_outputs(self._detector, self._read_held_out(tampered=True))
            self._outputs["tampered"] = refit.ClassOutputs(tampered, self._authentic)
        if self._generated and (generated_pool := self._validation_pool.generated):
            pools = generated_pool, self._validation_pool
            self._outputs["generated"] = refit.ClassOutputs(*map(collect_pool, pools))
        self._are_outputs_stale = False


def _read_class(record_sets: Iterable[RecordSet], tampered: bool) -> Iterator[Example]:
    examples = (example for records in record_sets for example in records.read_examples())
    return (example for example in examples if example.tampered == tampered)


def _list_generated(directory: str) -> list[SourceImage]:
    images = [image for image in PhotoPool.from_folder(directory).photos if image.is_readable()]
    if len(images) < MIN_GENERATED_COUNT:
        raise DataError(
            f"--generated requires at least {MIN_GENERATED_COUNT} distinct, readable images; "
            f"{directory} has {len(images)}"
        )
    return images
