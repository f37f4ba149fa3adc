"""Measures the speed of `default` against SparseViT, by image size, in batches and at startup.

python -m benchmarks.ratios PEERS/bin/python PHOTOS [cold] [peer] [sizes] [batch]

PHOTOS has authentic images, which are resized to the inputs. Every time includes decoding.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tfedge
from benchmarks.timing import (
    TFEDGE_COMMAND,
    create_timer,
    measure_medians,
    run_process,
    select_images,
    time_call,
    write_image,
)
from tfedge.utils.runtime import read_cpu_info

AVX2_ENVIRONMENT = {
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
SIZES = ((1224, 816), (4240, 2832), (8688, 5792))  # 1, 12 and 50 megapixels.
# Of the mixed images. Each of the sizes is written for `BATCH_SOURCE_COUNT` images.
BATCH_SIZES = (
    *[(384, 256), (500, 375), (512, 512), (640, 480), (480, 640), (800, 600)] * 2,
    *[(320, 240), (720, 540), (1024, 768), (768, 1024), (1280, 720), (1600, 1200), (1080, 1920)],
    (4032, 3024),
)
BATCH_SOURCE_COUNT = 10


def measure_cold_start(options: argparse.Namespace, directory: Path) -> None:
    [source] = select_images(options.photos, 1)
    detect = *TFEDGE_COMMAND, "detect", write_image(directory, *SIZES[0], source)
    commands = (sys.executable, "-c", "import tensorflow"), detect
    # The warm-up round also caches the graph.
    import_time, detect_time = measure_medians(
        2, *(create_timer(run_process, *c) for c in commands)
    )
    comparison = f"import {import_time:.2f} s, {detect_time / import_time:.2f}x"
    print(f"cold start: {detect_time:.2f} s, {comparison}")


def measure_peer(options: argparse.Namespace, _directory: Path) -> None:
    command = sys.executable, "-m", "benchmarks.speed", options.peers, "default"
    for name, variables in (("all instructions", {}), ("AVX2", AVX2_ENVIRONMENT)):
        print(f"with {name}:", flush=True)
        environment = os.environ | variables
        subprocess.run([*command, "--photos", options.photos], env=environment, check=True)


def measure_sizes(options: argparse.Namespace, directory: Path) -> None:
    sources = select_images(options.photos, 3)
    paths = [[write_image(directory, *size, source) for source in sources] for size in SIZES]
    # This comes before loading a model here, since a child inherits its parent's peak memory.
    outputs = "--out", directory / "results.csv", "--masks", directory / "masks"
    inputs = paths[2][0], paths[2][1], paths[1][0], paths[2][2]
    peak_memory = run_process(*TFEDGE_COMMAND, "detect", *inputs, *outputs)
    print(f"three 50-megapixel images and one of 12, by the command: {peak_memory:.0f} MiB")
    predictor, times = tfedge.load(), []
    for same_size in paths:
        predictor.detect(same_size[0])
        times.append(sum(time_call(predictor.detect, path) for path in same_size) / len(same_size))
    print("1, 12 and 50 megapixels:", *(f"{t:.2f} s ({t / times[0]:.1f}x)" for t in times))


def measure_batch(options: argparse.Namespace, directory: Path) -> None:
    (images := directory / "images").mkdir()
    paths = []
    for source in select_images(options.photos, BATCH_SOURCE_COUNT):
        for size in BATCH_SIZES:
            path = write_image(directory, *size, source)
            paths.append(shutil.move(path, images / f"{len(paths):03}.jpg"))
    [startup_time] = measure_medians(
        1, create_timer(run_process, *TFEDGE_COMMAND, "detect", paths[0])
    )
    outputs = "--out", directory / "results.csv"
    command_time = time_call(run_process, *TFEDGE_COMMAND, "detect", images, *outputs)
    predictor = tfedge.load()
    for path in paths[: len(BATCH_SIZES)]:  # The first image of each size compiles kernels.
        predictor.detect(path)
    loop_time = sum(time_call(predictor.detect, path) for path in paths)
    many_time = time_call(lambda: list(predictor.detect_many(paths)))
    print(f"{len(paths)} mixed images: loop {loop_time:.1f} s")
    print(f"detect_many: {many_time:.1f} s, {loop_time / many_time:.2f}x")
    speedup = (loop_time + startup_time) / command_time
    print(
        f"command: {command_time:.1f} s, {speedup:.2f}x the loop plus {startup_time:.1f} s startup"
    )


BENCHMARKS = {
    "cold": measure_cold_start,
    "peer": measure_peer,
    "sizes": measure_sizes,
    "batch": measure_batch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the interpreter of the environment with SparseViT")
    parser.add_argument("photos", type=Path)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS)
    options = parser.parse_args()
    cpu_names = re.findall(r"(?:model name|cpu family)\s*: (.*)", read_cpu_info())[:2]
    print(f"{os.process_cpu_count()} cores, family", *cpu_names, flush=True)
    for name in options.benchmarks or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](options, Path(directory))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
