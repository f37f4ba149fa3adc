"""`tfedge export`."""

import argparse

from tfedge.utils.paths import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("base", type=parse_path, metavar="BASE", help="the next version is written to BASE/<n>")
    add("--model", default="default", help="a .keras file, 'default' or 'large'")
    add("--max-megapixels", type=float, default=64, metavar="N", help="per image (%(default)s)")


def run(options: argparse.Namespace) -> None:
    from tfedge.api import get_model_id, load_model
    from tfedge.serving.export import export_saved_model

    model, model_id = load_model(options.model), get_model_id(options.model)
    print(export_saved_model(model, options.base, options.max_megapixels, model_id))
