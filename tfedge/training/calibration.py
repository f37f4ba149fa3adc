"""Calibrates a trained model on the held-out images of its run."""

import logging
from collections.abc import Iterable, Mapping
from itertools import islice

import keras

from tfedge.errors import DataError, TrainingError
from tfedge.inference import operating_point
from tfedge.inference.calibration import identify_sources, score_examples
from tfedge.inference.local import LocalDetector
from tfedge.inference.mask_fitting import fit_mask_gain
from tfedge.inference.operating_point import Calibration, Label, ScoredImage
from tfedge.models.detector import Detector
from tfedge.models.rcnn.dense import DenseRCNN
from tfedge.models.serialization import read_model, require_detector
from tfedge.ops.backend import IS_TENSORFLOW_BACKEND
from tfedge.training.config import DEFAULT_FALSE_POSITIVE_RATE, TrainConfig
from tfedge.training.run_directory import RunDirectory
from tfedge.training.sources import DataSources
from tfedge.utils.text import escape_unprintable

DEFAULT_SAMPLE_SIZE = 2000  # Examples, of which several can share a source.
DEFAULT_RATES = {"tampered": DEFAULT_FALSE_POSITIVE_RATE, "generated": 0.02}
DEFERRAL_ADVICE = "omit --false-alarms, and run `tfedge calibrate` after training"
log = logging.getLogger(__name__)


def get_operating_points(model: Detector) -> dict[Label, keras.Variable]:
    """Return the weights of `model` that store its operating points."""
    points: dict[Label, keras.Variable] = {"tampered": model.operating_point}
    if hasattr(model, "generated_fusion"):
        points["generated"] = model.generated_fusion.operating_point
    return points


class RunCalibrator:
    """Raises `TrainingError` on construction if `sources` cannot support `config.false_alarms`."""

    def __init__(self, config: TrainConfig, sources: DataSources) -> None:
        self._config, self._sources = config, sources
        rate = config.false_alarms
        required_size = self._count_required_examples(rate) if rate else 0
        self.sample_size = max(DEFAULT_SAMPLE_SIZE, required_size)

    def calibrate_best_model(self, run_directory: RunDirectory, last_model: Detector) -> None:
        """Calibrate the best model of `run_directory`, fit its mask gain, and save it.

        Args:
            last_model: Supplies the initial operating points, so that an earlier calibration of
                the best model has no effect.
        """
        path, sources = run_directory.best_model_path, self._sources
        if not IS_TENSORFLOW_BACKEND or next(sources.read_authentic_examples(), None) is None:
            requirement = "authentic validation images" if IS_TENSORFLOW_BACKEND else "TensorFlow"
            log.warning(f"{path} is not calibrated without {requirement}: see `tfedge calibrate`.")
            return
        model = require_detector(read_model(path), "calibrated")
        detector, calibrations = LocalDetector(model), {}
        # Training can change the input of the generated branch, so that is calibrated too.
        for label, point in get_operating_points(model).items():
            point.assign(get_operating_points(last_model)[label].numpy())
            examples = islice(sources.read_authentic_examples(), self.sample_size)
            images = score_examples(detector, examples, label)
            try:
                calibrations[label] = self.compute_calibration(model, images, label)
            except DataError as error:
                raise TrainingError(
                    f"training is complete and {path} is saved, but calibration failed: {error}. "
                    "Repeating the command calibrates without training again"
                ) from error
        apply_calibrations(model, calibrations)
        if isinstance(model, DenseRCNN):
            fit_mask_gain(model, sources.read_validation_examples(model.config.sizing))
        run_directory.save_calibrated_model(model, calibrations["tampered"])

    def compute_calibration(
        self, model: Detector, images: Iterable[ScoredImage], label: Label
    ) -> Calibration:
        """Compute a new operating point of `label`. Only "tampered" has a requested rate."""
        point, rate = float(get_operating_points(model)[label].numpy()), self._config.false_alarms
        if label == "tampered" and rate is not None:
            calibration = operating_point.compute_calibration(images, point, rate)
            operating_point.validate_calibration(calibration, self._config.allow_outliers)
            return calibration
        rate = DEFAULT_RATES[label]
        calibration = operating_point.compute_best_effort_calibration(images, point, rate)
        if calibration.rate_bound > rate:
            log.warning(
                f"The validation data cannot bound the false positive rate at {rate:.0%} for "
                f"`{label}`, which requires {operating_point.compute_min_sample_size(rate)} "
                "distinct authentic images and few outliers: see `tfedge calibrate`."
            )
            for image in calibration.outliers:
                log.warning("Outlier: %s", escape_unprintable(calibration.format_image(image)))
        return calibration

    def _count_required_examples(self, false_positive_rate: float) -> int:
        """Count the leading authentic examples that contain enough distinct sources."""
        if not IS_TENSORFLOW_BACKEND:
            raise TrainingError(f"calibration requires KERAS_BACKEND=tensorflow; {DEFERRAL_ADVICE}")
        min_size = operating_point.compute_min_sample_size(false_positive_rate)
        source_keys, example_count = set[str](), 0
        for key, _ in identify_sources(self._sources.read_authentic_examples()):
            source_keys.add(key)
            example_count += 1
            if len(source_keys) == min_size:
                break
        try:
            operating_point.validate_sample_size(len(source_keys), false_positive_rate)
        except DataError as error:
            raise TrainingError(f"{error}. Pass more --validation, or {DEFERRAL_ADVICE}") from error
        return example_count


def apply_calibrations(model: Detector, calibrations: Mapping[Label, Calibration]) -> None:
    """Assign the operating points of `calibrations` to `model`, and log them."""
    for label, calibration in calibrations.items():
        get_operating_points(model)[label].assign(calibration.operating_point)
        highest = calibration.format_image(calibration.images[calibration.false_positive_count])
        log.info("Calibration of `%s`:\n%s", label, calibration)
        log.info("Highest score below it: %s", escape_unprintable(highest))
