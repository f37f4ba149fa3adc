import re

import numpy as np
import pytest
from scipy.stats import binom, norm

from tfedge.errors import DataError
from tfedge.inference.operating_point import (
    MARGIN,
    ScoredImage,
    compute_best_effort_calibration,
    compute_calibration,
    count_allowed_false_positives,
    validate_calibration,
    validate_sample_size,
)


def create_images(count, outlier_logits=(), mean=-3.0, deviation=1.0):
    """Create `count` images: normal quantiles, followed by `outlier_logits`."""
    quantiles = np.linspace(0, 1, count - len(outlier_logits) + 2)[1:-1]
    logits = [*norm.ppf(quantiles, mean, deviation), *outlier_logits]
    return [ScoredImage(f"{index}.jpg", logit, str(index)) for index, logit in enumerate(logits)]


@pytest.mark.parametrize(("count", "rate"), [(45, 0.05), (230, 0.01), (1000, 0.05), (50000, 0.1)])
def test_operating_point_is_binomial_bound(count, rate):
    allowed = count_allowed_false_positives(count, rate)
    assert binom.cdf(allowed, count, rate) <= 0.1 < binom.cdf(allowed + 1, count, rate)
    calibration = compute_calibration(create_images(count), 0, rate)
    assert calibration.operating_point == calibration.images[allowed].logit + MARGIN
    assert calibration.rate_bound <= rate


@pytest.mark.parametrize("count", [1, 2, 10, 44, 229])
def test_suggested_rate_is_accepted(count):
    with pytest.raises(DataError, match="at least 230") as error:
        validate_sample_size(count, 0.01)
    suggested_rate = float(re.search(r"support a rate of (.*)", str(error.value))[1])
    assert suggested_rate == pytest.approx(1 - 0.1 ** (1 / count), abs=2e-4)
    assert count_allowed_false_positives(count, suggested_rate) == 0


@pytest.mark.parametrize(
    ("count", "rate", "mean", "outlier_logits"),
    [
        (45, 0.05, -3, [2.5]),
        (45, 0.05, -3, [np.inf]),
        (45, 0.05, -3, [5.3] * 8),
        (45, 0.05, -3, [2, 3, 4, 5, 6]),
        (45, 0.05, 4, [11]),
        (230, 0.01, -3, [4]),
        (200, 0.05, -3, [4] * 8),
    ],
)
def test_point_set_by_outliers_is_rejected(count, rate, mean, outlier_logits):
    images = create_images(count, outlier_logits, mean)
    calibration = compute_calibration(images, 0, rate)
    assert set(calibration.outliers) == set(images[-len(outlier_logits) :])
    with pytest.raises(DataError, match=rf"(?s)outliers would move .* {count - 1}\.jpg"):
        validate_calibration(calibration)


@pytest.mark.parametrize(
    ("images", "expected_point"),
    [
        (create_images(45, mean=4), 6.02),
        (create_images(45, mean=4, deviation=3), 10.06),
        (create_images(45, [0.5], mean=-9), 0.5),  # Far from the rest, but near the previous point.
        (create_images(200, [8, 9]), -0.95),  # Within the allowed false positives.
    ],
)
def test_point_not_set_by_outliers_is_accepted(images, expected_point):
    calibration = compute_calibration(images, 0, 0.05)
    validate_calibration(calibration)
    assert calibration.operating_point == pytest.approx(expected_point, abs=0.01)


@pytest.mark.parametrize(("logit", "cause"), [(np.inf, "saturated"), (np.nan, "NaN")])
def test_non_finite_point_is_rejected(logit, cause):
    with pytest.raises(DataError, match=rf"44\.jpg is {cause}"):
        validate_calibration(compute_calibration(create_images(45, [logit]), 0, 0.05), True)


def test_views_count_once_at_highest_logit():
    views = [ScoredImage("view", logit, "source") for logit in (-1, 1, 0)]
    calibration = compute_calibration(views, 0, 0.95)
    assert (calibration.images, calibration.operating_point) == ((views[1],), 1 + MARGIN)


@pytest.mark.parametrize(
    ("images", "expected_point", "expected_bound"),
    [
        (create_images(45), -0.98, 0.0499),
        (create_images(10), 0, 0.2057),  # Too few to lower the point.
        (create_images(10, mean=2), 3.34, 0.2057),
        (create_images(45, [6]), 0, 0.0837),  # The outlier counts as a false positive.
    ],
)
def test_best_effort_calibration_reports_achieved_rate(images, expected_point, expected_bound):
    calibration = compute_best_effort_calibration(images, 0, 0.05)
    assert calibration.operating_point == pytest.approx(expected_point, abs=0.01)
    assert calibration.rate_bound == pytest.approx(expected_bound, abs=1e-4)
