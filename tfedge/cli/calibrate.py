"""`tfedge calibrate`."""

import argparse
from functools import partial

from tfedge.cli.options import add_group_option
from tfedge.utils.paths import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_paths = partial(add, nargs="+", action="extend", type=parse_path, metavar="PATH")
    authentic_help = "authentic images, directories, rows of `detect --out`, or a manifest"
    add_paths("authentic", metavar="UNTOUCHED", help=authentic_help)
    add(
        "--false-alarms",
        type=float,
        default=0.05,
        metavar="RATE",
        help="per image or group (%(default)s)",
    )
    add_group_option(parser)
    add("--generated", action="store_true", help="calibrate `generated` instead of `tampered`")
    add_paths("--forgeries", default=[], help="positive images or their scores, to report recall")
    add_paths("--exclude", default=[], help="files of UNTOUCHED to omit")
    add("--allow-outliers", action="store_true", help="let outliers set the operating point")
    add("--model", default="default", help="a .keras file, 'default' or 'large'")
    add("--out", type=parse_path, default="calibrated.keras", help="a new file (%(default)s)")


def run(options: argparse.Namespace) -> None:
    from tfedge.cli.calibration_run import run_calibration

    run_calibration(options)
