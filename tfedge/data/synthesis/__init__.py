"""Synthetic forgeries. Every example is a deterministic NumPy and OpenCV function of a seed.

The pretrained weights depend on the order of the random draws: reordering two draws changes every
example of that seed.
"""

from tfedge.data.synthesis.generators import (
    ExampleGenerator,
    generate_authentic_views,
    get_generator,
    synthesize_example,
    synthesize_paper_example,
    synthesize_stored_example,
)
from tfedge.data.synthesis.pool import PhotoPool

__all__ = [
    "ExampleGenerator",
    "PhotoPool",
    "generate_authentic_views",
    "get_generator",
    "synthesize_example",
    "synthesize_paper_example",
    "synthesize_stored_example",
]
