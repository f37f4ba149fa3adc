"""`tfedge synth`."""

import argparse

from tfedge.cli import options as shared
from tfedge.utils.paths import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", metavar="PHOTOS", help="authentic images, a COCO directory, or tfds:NAME")
    add("out", type=parse_path, metavar="OUT", help="a new directory")
    add("--count", type=int, default=2000, metavar="N", help="examples to generate (%(default)s)")
    add("--size", type=int, default=256, metavar="PX", help="side length (%(default)s)")
    add("--validation", type=float, default=0.15, metavar="FRACTION", help="(%(default)s)")
    add("--recipe", choices=("full", "stored", "paper"), default="full", help="(%(default)s)")
    shared.add_mix_option(add)
    add("--images", action="store_true", help="write images and masks instead of TFRecords")
    add("--seed", type=int, default=0, help="(%(default)s)")
    shared.add_runner_options(parser)


def run(options: argparse.Namespace) -> None:
    from tfedge.data.synthesis import PhotoPool, get_generator

    pool = PhotoPool.from_folder(options.photos)
    generator = get_generator(options.recipe, pool, options.mix)
    from tfedge.data.records.generate import generate_dataset

    summary = generate_dataset(
        pool,
        options.out,
        count=options.count,
        size=options.size,
        seed=options.seed,
        validation_fraction=options.validation,
        recipe=generator,
        as_images=options.images,
        runner=shared.create_runner(options),
        progress=shared.show_shard_progress,
    )
    shared.print_summary(summary, options.out)
