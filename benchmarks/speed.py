"""Compares tfedge with other tools: medians of interleaved warm runs, from file to result.

python -m benchmarks.speed PEERS/bin/python [classical] [default] [paper] [step] [--photos DIR]

The input is the bundled forgery, whose mask is refined. `--photos` adds three authentic images.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tfedge
from benchmarks.timing import create_timer, measure_medians, select_images, write_image
from tfedge.examples import EXAMPLE
from tfedge.imaging.reading import read_image
from tfedge.models.presets import CLASSICAL_METHODS
from tfedge.structures import Example
from tfedge.utils.paths import AnyPath


class Case(NamedTuple):
    label: str
    function: Callable[[Path], object]
    peer_name: str  # As `peers.get_peer` takes it.
    size: tuple[int, int]  # Width and height.
    round_count: int


def create_classical_cases() -> Iterator[Case]:
    for size, round_count in (((384, 256), 7), ((2000, 1504), 1)):
        for name in CLASSICAL_METHODS:
            yield Case(name, tfedge.load(name).detect, name, size, round_count)


def create_default_cases() -> Iterator[Case]:
    yield Case("default", tfedge.load().detect, "sparsevit", (512, 512), 3)


def create_paper_cases() -> Iterator[Case]:
    detector = tfedge.load(tfedge.build("paper", pretrained=False))
    yield Case("paper", detector.detect, "rgbn", (900, 600), 3)


def create_training_cases() -> Iterator[Case]:
    from tfedge.data.pipeline.targets import collate_examples
    from tfedge.training.optimizer import create_optimizer

    model = tfedge.build(tfedge.preset("paper", depth=18))
    model.compile(create_optimizer(model, 1e-3, 100, "sgd"))
    boxes = np.array([[200, 150, 500, 450]], np.float32)

    def run_step(path: Path) -> None:
        example = Example(read_image(path).pixels, True, None, boxes)
        model.train_on_batch(*collate_examples([example]))

    yield Case("paper-18 step", run_step, "rgbn-step", (900, 600), 5)


def run_case(case: Case, peers: subprocess.Popen[str], directory: Path, source: AnyPath) -> None:
    """Time `case` alternately in this process and in `peers`, which runs peers.py."""
    path = write_image(directory, *case.size, source)

    def time_peer() -> float:
        assert peers.stdout
        print(json.dumps([case.peer_name, str(path)]), file=peers.stdin, flush=True)
        return float(peers.stdout.readline())

    time, peer_time = measure_medians(
        case.round_count, create_timer(case.function, path), time_peer
    )
    comparison = f"{case.peer_name} {peer_time:.3f} s, {peer_time / time:.1f}x"
    print(f"{case.label} {path.stem}: {time:.3f} s, {comparison}", flush=True)


def main() -> None:
    factories = {
        "classical": create_classical_cases,
        "default": create_default_cases,
        "paper": create_paper_cases,
        "step": create_training_cases,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the interpreter of the peers' environment")
    parser.add_argument("cases", nargs="*", choices=factories)
    parser.add_argument("--photos", type=Path)
    options = parser.parse_args()
    sources = [EXAMPLE, *(select_images(options.photos, 3) if options.photos else ())]
    command, pipe = [options.peers, str(Path(__file__).with_name("peers.py"))], subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peers,
    ):
        for name in options.cases or factories:
            for case in factories[name]():
                for source in sources:
                    run_case(case, peers, Path(directory), source)


if __name__ == "__main__":
    main()
