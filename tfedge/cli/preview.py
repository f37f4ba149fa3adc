"""`tfedge preview`."""

import argparse
from itertools import islice

from tfedge.cli.options import ALL_SPLITS, add_dataset_options, create_positive_type, open_dataset
from tfedge.errors import DataError
from tfedge.utils.paths import parse_path

TILE_SIZE = 256
COLUMN_COUNT = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_dataset_options(parser, ALL_SPLITS)
    add("--out", type=parse_path, default="preview.png", help="(%(default)s)")
    add("--count", type=create_positive_type(int, 600), default=24, help="(%(default)s)")


def run(options: argparse.Namespace) -> None:
    from tfedge.imaging.drawing import add_caption, create_image_grid
    from tfedge.report.tagged_png import validate_png_path, write_tagged_png

    validate_png_path(options.out, "preview")
    _, read_examples = open_dataset(options, shuffle=True)
    tiles = [
        add_caption(example.render_tile(TILE_SIZE), example.manipulation_type or "tampered")
        for example in islice(read_examples(), options.count)
    ]
    if not tiles:
        raise DataError(f"{options.data} contains no readable image")
    write_tagged_png(options.out, create_image_grid(tiles, COLUMN_COUNT), "preview")
    print(options.out)
