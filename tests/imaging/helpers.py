"""Runs detection with a fake predictor, for the fields that do not depend on a model."""

from tfedge.imaging.provenance.fields import DEFAULT_PROVENANCE
from tfedge.inference.predictor import Predictor
from tfedge.structures import Predictions


class ConstantPredictor(Predictor):
    name = "constant"

    def __init__(self, score):
        self.score = score

    def predict_image(self, image):
        return Predictions(self.score)


def detect_file(source, provenance=DEFAULT_PROVENANCE, score=0.1):
    return ConstantPredictor(score).detect(source, provenance=provenance)
