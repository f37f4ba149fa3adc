"""Compares the labels and logits of the default precision with those of float32.

python -m benchmarks.precision DIRECTORY... [--count N] [--model MODEL]

Images in a directory named `masks` are skipped.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tfedge
from tfedge.imaging.reading import find_images, read_image
from tfedge.utils.paths import AnyPath
from tfedge.utils.runtime import PRECISION_VARIABLE, is_bfloat16_enabled


def compute_outputs(model: str, precision: str, paths: list[AnyPath]) -> dict[str, np.ndarray]:
    """Return each score and logit by name, for every one of `paths`."""
    os.environ[PRECISION_VARIABLE] = precision
    predictor: Any = tfedge.load(model)

    def compute_row(path: AnyPath) -> dict[str, float]:
        outputs = predictor.compute_outputs(read_image(path))
        return {name: outputs[name][0] for name in outputs if name.endswith(("logit", "score"))}

    with ThreadPoolExecutor(predictor.concurrency) as executor:
        rows = list(executor.map(compute_row, paths))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--count", type=int, help="compares a random sample of this size")
    parser.add_argument("--model", default="default")
    options = parser.parse_args()
    if not is_bfloat16_enabled():
        parser.error(f"bfloat16 is disabled by this CPU or by {PRECISION_VARIABLE}")
    paths = [path for directory in options.directories for path in find_images(directory)]
    paths = [path for path in paths if path.parent.name != "masks"]
    paths = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))[: options.count]]
    actual, expected = (compute_outputs(options.model, name, paths) for name in ("auto", "float32"))
    for name in expected:
        if name.endswith("score"):
            agreements = (actual[name] >= 0.5) == (expected[name] >= 0.5)
            print(
                f"{name}: {agreements.sum()} of {len(paths)} labels agree, {agreements.mean():.2%}"
            )
        else:
            errors = abs(actual[name] - expected[name])
            print(f"{name}: mean difference {errors.mean():.4f}, maximum {errors.max():.4f}")


if __name__ == "__main__":
    main()
