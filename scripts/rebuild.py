"""Trains, fuses, calibrates and packs the pretrained model. Repeat the command to resume it.

python scripts/rebuild.py DATA LICENCES WORK [--scale 0.001] [--keep scene copy trace]

DATA holds `train` (authentic images, with COCO outlines), `train-generated` (a directory for each
source) and `untouched` (for calibration). LICENCES is a tab-separated table with the columns
`path`, relative to DATA, and `licence`. The results are WORK/default.keras and WORK/large.npz. At
full scale it needs a GPU and 64 GB of memory. The stages `autoencode` and `networks` also run
under KERAS_BACKEND=jax.
"""

import argparse
import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from rebuild_stages.networks import NETWORKS, load_pool, train_network
from rebuild_stages.reconstruction import SIDE_LENGTH, autoencode_images, get_output_path
from rebuild_stages.sources import RebuildSources, read_sources

STAGES = ("autoencode", "networks", "finish")
MIN_IMAGE_COUNT = 16
REDUCED_SIDE_LENGTH = 128


def run_concurrently(*functions: Callable[[], object]) -> None:
    """Run each function in a forked process, so that this one never starts a backend's threads."""
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        wait(running)
    if any(process.exitcode for process in processes):
        sys.exit("a stage failed; repeat the command to resume it")


def train_networks(sources: RebuildSources, options: argparse.Namespace) -> None:
    """Train the networks that are neither kept nor complete, concurrently."""
    requested = NETWORKS.keys() - options.keep
    names = [name for name in requested if not (options.work / f"{name}.npz").exists()]
    if not names:
        return
    images = sources.authentic.training
    paths = (get_output_path(image, options.work / "autoencoded") for image in images)
    autoencoded = list(filter(Path.exists, paths))
    pool = load_pool(images, autoencoded, sources.generated_training)
    print(f"training on {len(images)} images, {len(autoencoded)} autoencoded")
    settings = pool, options.work, options.scale, options.minutes, options.precision, options.init
    fractions = {name: NETWORKS[name].core_fraction for name in names}
    core_count = len(os.sched_getaffinity(0)) / sum(fractions.values())
    run_concurrently(
        *(
            partial(train_network, name, *settings, math.ceil(core_count * fraction))
            for name, fraction in fractions.items()
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    for name in ("data", "licences", "work"):
        add(name, type=Path)
    add("--keep", nargs="+", choices=("scene", "copy", "trace"), default=(), help="not retrained")
    add("--init", type=Path, help="a .keras model to start the R-CNN (scene) from")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--scale", type=float, default=1, help="the fraction of the steps and of the images to use")
    add("--minutes", type=float, default=math.inf, help="a limit on each network's training")
    add("--precision", choices=("float32", "mixed_bfloat16"), default="float32")
    options = parser.parse_args()

    # Both networks share the GPU. TF32 would blur the JPEG coefficients that the trace reads.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    sources = read_sources(options.data, options.licences, options.scale**0.5)
    if "autoencode" in options.stages and NETWORKS.keys() - options.keep:
        images, side = sources.authentic.training, SIDE_LENGTH
        if options.scale < 1:
            images = images[: max(round(len(images) * options.scale**0.5), MIN_IMAGE_COUNT)]
            side = SIDE_LENGTH if options.scale > 0.01 else REDUCED_SIDE_LENGTH
        output_directory = options.work / "autoencoded"
        run_concurrently(
            partial(autoencode_images, images, output_directory, side, options.precision)
        )
    if "networks" in options.stages:
        train_networks(sources, options)
    if "finish" in options.stages:
        from rebuild_stages.finish import finish_model  # It requires TensorFlow.

        finish_model(sources, options.work, options.keep, options.scale, options.init)


if __name__ == "__main__":
    main()
