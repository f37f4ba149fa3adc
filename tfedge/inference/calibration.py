"""The model-dependent half of calibration. `operating_point` selects the point from its scores."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tfedge.errors import ModelError
from tfedge.inference.operating_point import Label, ScoredImage
from tfedge.structures import Example

if TYPE_CHECKING:
    import keras

    from tfedge.inference.local import LocalDetector
    from tfedge.models.detector import Detector


def get_operating_point(model: Detector, name: str, label: Label) -> keras.Variable:
    """Return the weight that holds the operating point of `label`. `name` is for the error."""
    if label == "tampered":
        return model.operating_point
    if not hasattr(model, "generated_fusion"):
        raise ModelError(f"the model {name} has no generated branch to calibrate")
    return model.generated_fusion.operating_point


def identify_sources(examples: Iterable[Example]) -> Iterator[tuple[str, Example]]:
    """Pair each example with a key that its duplicates and other views share."""
    sources: dict[str, str] = {}
    for example in examples:
        digest = hashlib.sha256(np.ascontiguousarray(example.pixels).data).hexdigest()
        yield sources.setdefault(digest, example.source or digest), example


def score_examples(
    detector: LocalDetector, examples: Iterable[Example], label: Label = "tampered"
) -> Iterator[ScoredImage]:
    """Compute the uncalibrated logit of `label` for each example.

    Yields:
        One `ScoredImage` an example. Duplicates and views of one image have the same `source`.
    """
    output_name = "generated_logit" if label == "generated" else "image_logit"
    for index, (source, example) in enumerate(identify_sources(examples)):
        name = example.name or example.source or f"example {index}"
        outputs = detector.compute_outputs(example.to_stored_image())
        yield ScoredImage(name, float(outputs[output_name][0]), source)
