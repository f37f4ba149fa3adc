"""Finds images that are altered copies of earlier ones. It does not import TensorFlow.

with ReuseIndex("archive.sqlite") as index:
    match = index.link_image(extract_features("claim/1.jpg"), Source("claim/1.jpg"))
"""

from tfedge.reuse.features import ImageFeatures, extract_features
from tfedge.reuse.index import Difference, Match, ReuseIndex, Source

__all__ = ["Difference", "ImageFeatures", "Match", "ReuseIndex", "Source", "extract_features"]
