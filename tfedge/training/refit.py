"""Refits a model's fusion layers from the outputs of its branches on held-out images."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

from tfedge.evaluation.metrics import compute_image_auc
from tfedge.inference import operating_point
from tfedge.inference.calibration import identify_sources
from tfedge.inference.local import LocalDetector
from tfedge.inference.operating_point import Label, ScoredImage
from tfedge.models.detector import Detector
from tfedge.structures import EVIDENCE_TYPES, Example
from tfedge.training.config import DEFAULT_FALSE_POSITIVE_RATE

# Each branch alone exceeds one common logit on this fraction of the authentic images.
BRANCH_FALSE_POSITIVE_RATE = 0.01
# A lower logit is the padding of a branch that has no region. Aligning it would flag every region.
MIN_EVIDENCE_LOGIT = -15.0
# With fewer, calibration could not bound the false positives that a shifted branch adds.
MIN_AUTHENTIC_COUNT = operating_point.compute_min_sample_size(DEFAULT_FALSE_POSITIVE_RATE)
L2_REGULARIZATION = 0.2
log = logging.getLogger(__name__)


class BranchOutputs(NamedTuple):
    """The outputs of a model's branches on N images."""

    names: list[str]
    sources: list[str]
    logits: dict[str, np.ndarray]  # (N,) by evidence type, on the fusion's scale at that time.
    generated_features: np.ndarray  # (N, F), or (N, 0) from a model without that branch.

    def shift_logits(self, shifts: Mapping[str, float]) -> BranchOutputs:
        logits = {name: values + shifts.get(name, 0) for name, values in self.logits.items()}
        return self._replace(logits=logits)

    def compute_logits(self, model: Detector, label: Label) -> np.ndarray:
        """Compute the image logits (N,) of `label`, as the fusion layers of `model` do."""
        if label == "tampered":
            return logsumexp(list(self.logits.values()), axis=0)
        *coefficients, bias = model.generated_fusion.coefficients.numpy()
        return self.generated_features @ coefficients + bias

    def score_images(self, model: Detector, label: Label) -> list[ScoredImage]:
        logits = self.compute_logits(model, label).tolist()
        return list(map(ScoredImage, self.names, logits, self.sources, strict=True))


class ClassOutputs(NamedTuple):
    """The outputs on both classes of one label."""

    positives: BranchOutputs
    negatives: BranchOutputs

    def compute_auc(self, model: Detector, label: Label) -> float:
        return compute_image_auc(*(outputs.compute_logits(model, label) for outputs in self))


def collect_outputs(detector: LocalDetector, examples: Iterable[Example]) -> BranchOutputs:
    """Run `detector` on `examples`, which must not be empty."""
    names, sources, rows, features = [], [], [], []
    for index, (source, example) in enumerate(identify_sources(examples)):
        outputs = detector.compute_outputs(example.to_stored_image())
        names.append(example.name or example.source or f"example {index}")
        sources.append(source)
        evidence_types = [name for name in EVIDENCE_TYPES if f"{name}_logit" in outputs]
        rows.append({name: float(outputs[f"{name}_logit"][0]) for name in evidence_types})
        features.append(np.asarray(outputs.get("generated_features", [[]]))[0])
    logits = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return BranchOutputs(names, sources, logits, np.array(features))


def fit_logistic_regression(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit an L2-regularized logistic regression without an intercept.

    Args:
        features: (N, F).
        labels: (N,) bool. They can all be equal.

    Returns:
        The coefficients, (F,).
    """
    # scikit-learn requires both classes. Without an intercept, (-x, not y) has the same loss as
    # (x, y), so adding it and doubling alpha leaves the optimum unchanged.
    regression = LogisticRegression(alpha=2 * L2_REGULARIZATION, fit_intercept=False, tol=1e-8)
    regression.fit(np.vstack([features, -features], dtype=float), np.hstack([labels, ~labels]))
    return regression.coef_[0]


def compute_shifts(authentic: BranchOutputs) -> dict[str, float]:
    """Compute the offset that aligns each branch's upper quantile with the R-CNN branch's."""
    # A small sample cannot estimate an extreme quantile.
    rate = max(BRANCH_FALSE_POSITIVE_RATE, operating_point.compute_rate_bound(len(authentic.names)))
    quantiles = {
        name: float(np.quantile(logits, 1 - rate, method="nearest"))
        for name, logits in authentic.logits.items()
    }
    return {
        name: quantiles["seam"] - quantile
        for name, quantile in quantiles.items()
        if name != "seam" and quantile > MIN_EVIDENCE_LOGIT
    }


def apply_shifts(model: Detector, shifts: Mapping[str, float]) -> None:
    """Add `shifts`, by evidence type, to the biases of the tampering fusion of `model`."""
    for name, shift in shifts.items():
        weights = getattr(model.fusion, f"{name}_weights")
        weights.assign(weights.numpy() + np.array([0, shift]))


def fit_generated_fusion(model: Detector, outputs: ClassOutputs) -> None:
    """Fit the coefficients of the generated branch of `model` by logistic regression."""
    features = np.vstack([item.generated_features for item in outputs])
    labels = np.arange(len(features)) < len(outputs.positives.names)
    with_bias = np.column_stack([features, np.ones(len(features))])
    model.generated_fusion.coefficients.assign(fit_logistic_regression(with_bias, labels))


def refit_generated_fusion(model: Detector, outputs: ClassOutputs) -> None:
    """Like `fit_generated_fusion`, but leave `model` unchanged if the AUC would fall."""
    fusion, previous_auc = model.generated_fusion, outputs.compute_auc(model, "generated")
    previous_coefficients = fusion.coefficients.numpy()
    fit_generated_fusion(model, outputs)
    if outputs.compute_auc(model, "generated") < previous_auc:
        log.info("The generated fusion is unchanged: refitting lowers the held-out AUC.")
        fusion.coefficients.assign(previous_coefficients)
    else:  # The logit has a new scale, whose decision boundary is 0.
        fusion.operating_point.assign(0.0)


def refit_tampering_fusion(model: Detector, outputs: ClassOutputs | None) -> dict[str, float]:
    """Give the branches of `model` one false positive rate, unless the AUC would fall.

    Args:
        outputs: The current outputs of `model`, or None if no tampered image is held out.

    Returns:
        The shifts that were applied, by evidence type.
    """
    if outputs is None or len(set(outputs.negatives.sources)) < MIN_AUTHENTIC_COUNT:
        log.warning(
            "The tampering fusion is unchanged: refitting requires held-out tampered images, and "
            f"{MIN_AUTHENTIC_COUNT} distinct authentic ones."
        )
        return {}
    shifts = compute_shifts(outputs.negatives)
    shifted = ClassOutputs(*(item.shift_logits(shifts) for item in outputs))
    if shifted.compute_auc(model, "tampered") < outputs.compute_auc(model, "tampered"):
        log.info("The tampering fusion is unchanged: refitting lowers the held-out AUC.")
        return {}
    apply_shifts(model, shifts)
    return shifts
