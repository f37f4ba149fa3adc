"""`tfedge convert`."""

import argparse

from tfedge.cli import options as shared
from tfedge.utils.paths import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.register("type", "split", _parse_split)  # argparse prints this name in its errors.
    add("source", type=parse_path, metavar="SRC", help="a directory or an annotation file")
    add("out", type=parse_path, metavar="OUT", help="a new directory")
    split_help = "train,validation,test fractions, or 'paper' (the dataset's own, else 80,10,10)"
    add("--split", type="split", metavar="FRACTIONS", help=split_help)
    add("--seed", type=int, default=0, help="of the split (%(default)s)")
    shared.add_layout_options(parser)
    shared.add_runner_options(parser)


def run(options: argparse.Namespace) -> None:
    index = shared.read_index_with_options(options.source, options)
    print(f"Found {len(index.entries)} images in the {index.layout} layout.", flush=True)
    from tfedge.data.records.convert import convert_dataset, validate_class_retention

    runner, show_progress = shared.create_runner(options), shared.show_shard_progress
    summary = convert_dataset(
        index, options.out, options.split, options.seed, runner, show_progress
    )
    shared.print_summary(summary, options.out)
    validate_class_retention(summary)


def _parse_split(text: str) -> str | list[float]:
    return text if text == "paper" else [float(fraction) for fraction in text.split(",")]
