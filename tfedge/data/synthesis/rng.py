"""The random number generator that synthesis uses."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

type Seed = int | Sequence[int]


class Rng(np.random.Generator):
    """NumPy's PCG64 generator for `seed`, with additional distributions."""

    def __init__(self, seed: Seed) -> None:
        super().__init__(np.random.PCG64(seed))

    def sample_bernoulli(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.random() < probability

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Sample a value in [`low`, `high`) whose logarithm is uniform."""
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def sample_element[T](self, elements: Sequence[T]) -> T:
        """Sample uniformly. Unlike `choice`, this does not convert `elements` to an array."""
        return elements[int(self.integers(len(elements)))]

    def sample_weighted[T](self, weights: Mapping[T, float]) -> T:
        """Sample a key of `weights` with probability proportional to its value."""
        bounds = np.cumsum(list(weights.values()))
        return list(weights)[np.searchsorted(bounds, self.random() * bounds[-1], side="right")]
