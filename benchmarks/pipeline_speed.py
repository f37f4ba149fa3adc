"""Measures the record pipeline's throughput on one and two cores, also in another checkout.

python -m benchmarks.pipeline_speed RECORDS... [--beside CHECKOUT]
"""

import argparse
import statistics
import subprocess
import sys
from itertools import product
from pathlib import Path

ROUND_COUNT = 2
READER_SCRIPT = """
import os, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import tfedge
for records in sys.argv[2:]:
    batches = tfedge.dataset(records)
    next(iter(batches))
    start = time.perf_counter()
    count = sum(len(images) for images, _ in batches)
    print(count / (time.perf_counter() - start))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--beside", type=Path, nargs=1, default=[])
    options = parser.parse_args()
    cases = list(product([Path.cwd(), *options.beside], (1, 2)))
    rates: dict[tuple, list] = {case: [] for case in cases}
    for checkout, core_count in cases * ROUND_COUNT:
        command = [sys.executable, "-c", READER_SCRIPT, str(core_count), *options.records]
        output = subprocess.check_output(command, cwd=checkout, stderr=subprocess.DEVNULL)
        rates[checkout, core_count].append(list(map(float, output.split())))
    for (checkout, core_count), rounds in rates.items():
        medians = [round(statistics.median(samples)) for samples in zip(*rounds, strict=True)]
        print(f"{checkout}, {core_count} of the cores: {medians} images a second")


if __name__ == "__main__":
    main()
