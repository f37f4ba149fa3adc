"""`tfedge tables`."""

import argparse
import sys
from dataclasses import asdict, replace

from tfedge.cli.options import create_positive_type
from tfedge.errors import DataError
from tfedge.models.presets import RESNET_DEPTHS
from tfedge.paper.scale import SCALES
from tfedge.training.config import PEAK_RATES, PRECISIONS
from tfedge.utils.paths import parse_path

SYNTHETIC_TABLES = (1, 3, 4)
BENCHMARK_TABLES = (6, 7, 8, 9)
DATASETS = ("casia2", "casia1", "columbia", "nist16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", metavar="PHOTOS", help="COCO images, with their instances*.json")
    add("--out", type=parse_path, required=True, metavar="DIR", help="repeat a command to resume")
    tables_help = "(1 3 4, and 6 to 9 if their datasets are given)"
    choices = SYNTHETIC_TABLES + BENCHMARK_TABLES
    add("--tables", type=int, nargs="+", choices=choices, help=tables_help)
    for name in DATASETS:
        add(f"--{name}", type=parse_path, metavar="DIR", help="for tables 6 to 9")
    add("--scale", choices=SCALES, default="reduced", help="(%(default)s)")
    add = parser.add_argument_group("overrides of the scale").add_argument
    add("--depth", type=int, choices=RESNET_DEPTHS)
    for name in ("short-side", "samples", "batch-size", "test-images"):
        add(f"--{name}", type=create_positive_type(int), metavar="N")
    add("--box-fit", action="store_true", default=None, help="as for `train`")
    add("--optimizer", choices=PEAK_RATES)
    add("--precision", choices=PRECISIONS)
    add("--pretrained", action=argparse.BooleanOptionalAction, help="start from ImageNet (yes)")


def run(options: argparse.Namespace) -> None:
    from tfedge.paper.ablations import create_ablation_table
    from tfedge.paper.benchmarks import Benchmarks
    from tfedge.paper.study import Study

    values = {name: value for name, value in vars(options).items() if value is not None}
    scale = SCALES[options.scale]
    scale = replace(scale, **{name: values[name] for name in asdict(scale).keys() & values})
    study = Study(options.out, options.photos, scale, verbose=1 if sys.stdout.isatty() else 0)
    directories = {name: values[name] for name in DATASETS if name in values}
    benchmarks = Benchmarks(study, directories)
    numbers = options.tables or SYNTHETIC_TABLES + (BENCHMARK_TABLES if directories else ())
    if set(numbers) & set(BENCHMARK_TABLES) and not benchmarks.names:
        raise DataError("tables 6 to 9 require --nist16, or --casia2 with --casia1 or --columbia")
    print(", ".join(f"{name.replace('_', ' ')} {value}" for name, value in asdict(scale).items()))
    for number in numbers:
        if number in SYNTHETIC_TABLES:
            print("\n" + create_ablation_table(study, number), flush=True)
        else:
            print("\n" + benchmarks.create_table(number), flush=True)
