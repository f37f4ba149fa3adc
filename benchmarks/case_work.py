"""Times `detect --out` on a directory with reuse, provenance and groups, and without them.

The model is loaded beforehand, so that start-up does not dilute the ratio.

python -m benchmarks.case_work DIRECTORY [--count 40] [--rounds 3] [--model default]
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import tfedge
from benchmarks.timing import measure_medians
from tfedge.cli.main import main as run_command
from tfedge.imaging.reading import find_images

IMAGES_PER_GROUP = 5
# What each step is replaced with, to leave the work that release 0.6.0 did.
DISABLED_STEPS = {
    "tfedge.jobs.batch.extract_features": lambda _: SimpleNamespace(perceptual_hash=None),
    "tfedge.jobs.batch.encode_overlay": lambda _: None,
    "tfedge.reuse.ReuseIndex.link_image": lambda *_: None,
    "tfedge.structures.examine_provenance": lambda image, _: {"metadata": image.metadata},
}


@contextmanager
def disable_features() -> Iterator[None]:
    with ExitStack() as patches:
        for target, replacement in DISABLED_STEPS.items():
            patches.enter_context(patch(target, replacement))
        yield


def time_job(directory: str, model: str, has_features: bool, cpu_times: list[float]) -> float:
    """Return the wall time of a new job in seconds, and append its CPU time to `cpu_times`."""
    with tempfile.TemporaryDirectory() as output_directory, ExitStack() as contexts:
        arguments = ["detect", directory, "--model", model, "--out", f"{output_directory}/a.csv"]
        if has_features:
            arguments += ["--index", f"{output_directory}/index", "--group-by", "1", "--gps"]
        else:
            contexts.enter_context(disable_features())
        contexts.enter_context(redirect_stdout(io.StringIO()))
        errors = contexts.enter_context(redirect_stderr(io.StringIO()))
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        if run_command(arguments):
            raise SystemExit(errors.getvalue())
        cpu_times.append(time.process_time() - start_cpu_time)
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=40, help="images, evenly spaced by name")
    parser.add_argument("--rounds", type=int, default=3, help="after one warm-up round")
    parser.add_argument("--model", default="default")
    options = parser.parse_args()
    paths = find_images(options.directory.resolve())
    paths = paths[:: max(1, len(paths) // options.count)][: options.count]
    predictor = tfedge.load(options.model)
    with tempfile.TemporaryDirectory() as name, patch("tfedge.api.load", return_value=predictor):
        for index, path in enumerate(paths):
            (directory := Path(name, str(index // IMAGES_PER_GROUP))).mkdir(exist_ok=True)
            (directory / f"{index}{path.suffix}").symlink_to(str(path))
        cpu_times: dict[bool, list[float]] = {False: [], True: []}
        timers = (partial(time_job, name, options.model, *item) for item in cpu_times.items())
        wall_times = measure_medians(options.rounds, *timers)
    cpu_medians = [statistics.median(times[1:]) for times in cpu_times.values()]
    for clock, (disabled, enabled) in {"wall": wall_times, "CPU": cpu_medians}.items():
        print(
            f"{len(paths)} images, {clock} time: {disabled:.2f} s without, {enabled:.2f} s with; "
            f"ratio {enabled / disabled:.3f}"
        )


if __name__ == "__main__":
    main()
