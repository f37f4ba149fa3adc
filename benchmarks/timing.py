"""Timing and memory measurement, and the input image, that the speed benchmarks share."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from tfedge.examples import EXAMPLE
from tfedge.imaging.reading import find_images, read_image
from tfedge.utils.paths import AnyPath

TFEDGE_COMMAND = (sys.executable, "-m", "tfedge")


def select_images(directory: Path, count: int) -> list[AnyPath]:
    """Select `count` evenly spaced images of `directory`."""
    paths = find_images(directory)
    return [paths[index * len(paths) // count] for index in range(count)]


def write_image(directory: Path, width: int, height: int, source: AnyPath = EXAMPLE) -> Path:
    """Write `source` at this size, with noise so that upscaling leaves no flat area."""
    image = Image.fromarray(read_image(source).pixels)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).clip(0, 250)
    noise = np.random.default_rng(0).integers(0, 6, (height, width, 1), np.uint8)
    path = directory / f"{source.stem}-{width}x{height}.jpg"
    Image.fromarray(pixels + noise).save(path, quality=90)
    return path


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the duration of `function(*arguments)` in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def create_timer(function: Callable[..., object], *arguments: object) -> Callable[[], float]:
    return partial(time_call, function, *arguments)


def measure_medians(round_count: int, *timers: Callable[[], float]) -> list[float]:
    """Run `timers` interleaved, and return each one's median after one warm-up round."""
    rounds = [[timer() for timer in timers] for _ in range(round_count + 1)]
    return [statistics.median(durations) for durations in zip(*rounds[1:], strict=True)]


def run_process(*command: object) -> float:
    """Run `command` with its output discarded, and return its peak resident memory in MiB."""
    arguments = list(map(str, command))
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), arguments)
    return usage.ru_maxrss / 1024
