"""Selects an operating point from the logits of authentic images. No model is needed."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit
from scipy.stats import beta, binom

from tfedge.errors import DataError

CONFIDENCE = 0.9
MARGIN = 1e-3  # Keeps the image that sets the operating point just below it.
FENCE_IQRS = 1.5  # Tukey's upper fence: this many interquartile ranges above the third quartile.
MIN_OUTLIER_DISTANCE = 1.5  # In logits: from a score of 0.5 to 0.82.
Label = Literal["tampered", "generated"]  # Each has its own operating point.
POSITIVE_NAMES = {"tampered": "forgeries", "generated": "generated images"}


class ScoredImage(NamedTuple):
    """One image's uncalibrated score."""

    name: str
    logit: float  # Before calibration.
    source: str  # Shared by duplicates and views of one image.
    group: str = ""  # Such as an insurance claim.


class Calibration(NamedTuple):
    """An operating point, in logits, and the authentic images that it was selected from."""

    previous_point: float
    operating_point: float
    images: tuple[ScoredImage, ...]  # One for each source, by descending logit.
    outliers: tuple[ScoredImage, ...]  # See `find_outliers`.
    unit: str = "images"  # "groups" if each of `images` is the highest of its group.

    @property
    def false_positive_count(self) -> int:
        return count_positives(self.images, self.operating_point)

    @property
    def rate_bound(self) -> float:
        return compute_rate_bound(len(self.images), self.false_positive_count)

    @property
    def is_set_by_outliers(self) -> bool:
        return any(image.logit <= self.operating_point for image in self.outliers)

    def format_image(self, image: ScoredImage) -> str:
        """Format the score of `image` at `previous_point`, and its name."""
        return f"{expit(image.logit - self.previous_point):.3f}  {image.name}"

    def __str__(self) -> str:
        return (
            f"Operating point: {self.previous_point:.2f} -> {self.operating_point:.2f} (logits); "
            f"0.5 now corresponds to a previous score of "
            f"{expit(self.operating_point - self.previous_point):.3f}.\n"
            f"False positives: {self.false_positive_count} of {len(self.images)} distinct "
            f"{self.unit}, which bounds the rate at {self.rate_bound:.2%} "
            f"with {CONFIDENCE:.0%} confidence."
        )


def compute_min_sample_size(false_positive_rate: float) -> int:
    """Compute the number of authentic images that can bound `false_positive_rate`."""
    if not 0 < false_positive_rate < 1:
        raise DataError(f"false_positive_rate must be in (0, 1); received {false_positive_rate}")
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-false_positive_rate))


def compute_rate_bound(image_count: int, false_positive_count: int = 0) -> float:
    """Compute the Clopper-Pearson upper bound on the false positive rate at `CONFIDENCE`."""
    return float(beta.ppf(CONFIDENCE, false_positive_count + 1, image_count - false_positive_count))


def validate_sample_size(
    image_count: int, false_positive_rate: float, unit: str = "images"
) -> None:
    """Raise `DataError` unless `image_count` images can bound `false_positive_rate`."""
    if image_count >= (min_size := compute_min_sample_size(false_positive_rate)):
        return
    message = (
        f"a false positive rate of {false_positive_rate:g} requires at least {min_size} distinct "
        f"authentic {unit}, and there are {image_count}"
    )
    if image_count:
        # Rounded up, so that the printed rate is accepted.
        supported_rate = math.ceil(1e4 * compute_rate_bound(image_count) + 1e-6) / 1e4
        message += f"; they support a rate of {supported_rate:g}"
    raise DataError(message)


def count_allowed_false_positives(image_count: int, false_positive_rate: float) -> int:
    """Count the false positives that still bound the true rate at `false_positive_rate`.

    The sample quantile would exceed the rate on new images half of the time.
    """
    validate_sample_size(image_count, false_positive_rate)
    probabilities = binom.cdf(np.arange(image_count), image_count, false_positive_rate)
    return max(0, int((probabilities <= 1 - CONFIDENCE).sum()) - 1)


def count_positives(images: Iterable[ScoredImage], operating_point: float) -> int:
    """Count the images that are classified as positive at `operating_point`."""
    return len([image for image in images if image.logit >= operating_point])


def rank_sources(
    images: Iterable[ScoredImage], key: Literal["source", "group"] = "source"
) -> tuple[ScoredImage, ...]:
    """Return the highest-scoring image of each value of `key`, by descending logit."""
    highest: dict[str, ScoredImage] = {}
    for image in sorted(images, key=lambda image: -image.logit):
        if math.isnan(image.logit):
            raise DataError(f"the model's score for {image.name} is NaN")
        highest.setdefault(getattr(image, key), image)
    return tuple(highest.values())


def find_outliers(
    images: tuple[ScoredImage, ...], previous_point: float
) -> tuple[ScoredImage, ...]:
    """Find the images that are far above both `previous_point` and the rest of `images`.

    The quartiles follow a sample that scores higher overall, whereas outliers in up to a
    quarter of it cannot mask each other.
    """
    logits = [image.logit for image in images]
    # No interpolation, since a saturated score has an infinite logit.
    first_quartile, third_quartile = np.quantile(logits, (0.25, 0.75), method="nearest").tolist()
    spread = third_quartile - first_quartile
    fence = max(previous_point, third_quartile + FENCE_IQRS * spread)
    limit = fence + max(MIN_OUTLIER_DISTANCE, spread)
    return tuple(image for image in images if image.logit > limit)


def compute_calibration(
    images: Iterable[ScoredImage],
    previous_point: float,
    false_positive_rate: float,
    unit: str = "images",
) -> Calibration:
    """Find the lowest point that bounds `false_positive_rate`; see `validate_calibration`."""
    ranked = rank_sources(images)
    validate_sample_size(len(ranked), false_positive_rate, unit)
    point = ranked[count_allowed_false_positives(len(ranked), false_positive_rate)].logit + MARGIN
    return Calibration(previous_point, point, ranked, find_outliers(ranked, previous_point), unit)


def compute_best_effort_calibration(
    images: Iterable[ScoredImage], previous_point: float, false_positive_rate: float
) -> Calibration:
    """Like `compute_calibration`, but accept a higher `rate_bound` where `images` require it.

    With too few images, or a point set by outliers, the point is raised above every image that is
    not an outlier. It is never lowered on such evidence. `images` must not be empty.
    """
    ranked = rank_sources(images)
    if len(ranked) >= compute_min_sample_size(false_positive_rate):
        calibration = compute_calibration(ranked, previous_point, false_positive_rate)
        if not calibration.is_set_by_outliers:
            return calibration
    outliers = find_outliers(ranked, previous_point)
    point = max(previous_point, ranked[len(outliers)].logit + MARGIN)
    return Calibration(previous_point, point, ranked, outliers)


def validate_calibration(
    calibration: Calibration, allow_outliers: bool = False, label: Label = "tampered"
) -> None:
    """Raise `DataError` if outliers set the operating point, or if it is not finite."""
    if calibration.is_set_by_outliers and not allow_outliers:
        names = "".join(f"\n  {calibration.format_image(image)}" for image in calibration.outliers)
        cause = "generated" if label == "generated" else "manipulated or retouched"
        raise DataError(
            f"outliers would move the operating point from {calibration.previous_point:.2f} to "
            f"{calibration.operating_point:.2f}, and {POSITIVE_NAMES[label]} below it would be "
            f"missed. {len(calibration.outliers)} of {len(calibration.images)} {calibration.unit} "
            f"score far above the rest:{names}\nRemove those that are {cause}, add more images, "
            "or pass --allow-outliers if all are authentic"
        )
    if not math.isfinite(calibration.operating_point):
        raise DataError(
            f"the score of {calibration.images[0].name} is saturated at 1, so its logit is "
            "unknown; calibrate on the image files instead"
        )
