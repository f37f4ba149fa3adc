"""The stage of scripts/rebuild.py that fits and calibrates the probe of `large`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from rebuild_stages.cache import OutputCache
from rebuild_stages.sources import RebuildSources
from tfedge.data.synthesis import hosts
from tfedge.data.synthesis.documents import create_receipt
from tfedge.data.synthesis.pool import PhotoPool, SourceImage
from tfedge.data.synthesis.rng import Rng
from tfedge.inference.local import create_graph_function
from tfedge.models.generated.probe import GeneratedProbe
from tfedge.training.content_run import equalize_image

# By directory name, so that no one subject dominates a class.
MAX_IMAGE_COUNTS = {
    "openimages": 1200,
    "coco": 330,
    "groceries": 60,
    "clothing": 80,
    "tiles": 70,
    "facades": 70,
    "microsoft": 230,
}
MAX_AUTHENTIC_COUNT, MAX_GENERATED_COUNT = 200, 400  # In any other directory.
# Without these negatives, screenshots and documents would score highest of all authentic images.
GRAPHIC_COUNTS = {
    hosts.create_screenshot: 120,
    hosts.create_collage: 40,
    hosts.create_gradient: 16,
    create_receipt: 40,
}
SIDE_LENGTHS = (384, 512)
L2_REGULARIZATION = 10.0
BATCH_SIZE = 8


def train_probe(
    probe: GeneratedProbe, sources: RebuildSources, cache_directory: Path, scale: float
) -> None:
    """Fit the classifier of `probe`. `scale` multiplies the number of synthetic negatives."""
    authentic = _limit_directories(sources.authentic.training, MAX_AUTHENTIC_COUNT)
    generated = _limit_directories(sources.generated_training, MAX_GENERATED_COUNT)
    extract, pool = create_graph_function(probe.extract_features), PhotoPool(authentic)

    def generate_negatives() -> Iterator[np.ndarray]:
        yield from (image.read_stored_pixels() for image in authentic)
        for create_graphic, count in GRAPHIC_COUNTS.items():
            for seed in range(round(count * scale)):
                yield create_graphic(pool, SIDE_LENGTHS[0], Rng(seed)).pixels

    def extract_features(images: Iterable[np.ndarray]) -> np.ndarray:
        features = []
        for index, batch in enumerate(batched(enumerate(images), BATCH_SIZE, strict=False)):
            side = SIDE_LENGTHS[index % len(SIDE_LENGTHS)]
            features.append(extract(np.stack([equalize_image(x, side, i) for i, x in batch])))
        return np.vstack(features)

    def extract_classes() -> tuple[np.ndarray, np.ndarray]:
        positives = (image.read_stored_pixels() for image in generated)
        return extract_features(generate_negatives()), extract_features(positives)

    key = repr([scale, *(image.path for image in authentic + generated)]).encode()
    cache = OutputCache(cache_directory, probe.backbone)
    fit_classifier(probe, *cache.load_or_compute("probe-features", key, extract_classes))


def fit_classifier(probe: GeneratedProbe, negatives: np.ndarray, positives: np.ndarray) -> None:
    """Fit a logistic regression to standardized features (N, F), and assign it to `probe`."""
    features = np.vstack([negatives, positives])
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    regression = LogisticRegression(alpha=L2_REGULARIZATION, max_iter=500)
    regression.fit((features - mean) / deviation, np.arange(len(features)) >= len(negatives))
    kernel = regression.coef_ / deviation
    probe.classify.set_weights([kernel.T, regression.intercept_ - kernel @ mean])


def _limit_directories(images: Sequence[SourceImage], default_count: int) -> list[SourceImage]:
    groups = defaultdict(list)
    for image in images:
        groups[image.path.parent.name].append(image)
    selected = []
    for name, group in groups.items():
        selected += group[:: -(-len(group) // MAX_IMAGE_COUNTS.get(name, default_count))]
    return [image for image in selected if image.is_readable()]
