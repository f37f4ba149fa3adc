"""`tfedge finetune`."""

import argparse
import sys
from pathlib import Path

from tfedge.cli import options as shared
from tfedge.errors import DataError
from tfedge.training.config import PRECISIONS, TrainConfig
from tfedge.utils.paths import AnyPath, parse_path
from tfedge.utils.text import escape_unprintable

SPLIT_FRACTIONS = (70, 30, 0)  # Calibration requires more images than `convert` holds out.
RUN_OPTIONS = (
    "epochs",
    "steps",
    "batch_size",
    "learning_rate",
    "validation_size",
    "false_alarms",
    "allow_outliers",
    "precision",
    "seed",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=parse_path, metavar="DATA", help="TFRecords, or what `convert` reads")
    add("--generated", metavar="DIR", help="fully generated images, for the generated branch")
    add("--photos", metavar="DIR", help="also train the trace branch on synthesis from these")
    add("--model", default="default", help="a .keras file, 'default' or 'large'")
    add("--out", type=parse_path, required=True, help="a new .keras file")
    add("--work-directory", type=Path, metavar="DIR", help="for checkpoints (NAME-finetune)")
    add("--freeze-trace", action="store_true", help="do not train the trace branch")
    add("--refit-only", action="store_true", help="train neither branch")
    add("--epochs", type=int, metavar="N", help="for each branch (10)")
    add("--steps", type=int, metavar="N", help="per epoch (100)")
    add("--batch-size", type=int, metavar="N", help="(16)")
    add("--size", type=int, default=256, metavar="PX", help="crop side length (%(default)s)")
    add("--learning-rate", type=float, metavar="RATE", help="(5e-4)")
    add("--validation-size", type=int, metavar="N", help="images scored each epoch (%(default)s)")
    add("--false-alarms", type=float, metavar="RATE", help="calibrate `tampered` to this, or fail")
    add("--allow-outliers", action="store_true", help="let outliers set the operating point")
    add("--precision", choices=PRECISIONS, help="(%(default)s)")
    add("--seed", type=int, help="(%(default)s)")
    shared.add_layout_options(parser)
    parser.set_defaults(**{name: getattr(TrainConfig, name) for name in RUN_OPTIONS})


def run(options: argparse.Namespace) -> None:
    from tfedge.data.records.discovery import find_record_files
    from tfedge.utils.files import acquire_lock

    if options.out.suffix != ".keras" or options.out.exists():
        raise DataError(f"--out must be a new file that ends in .keras; received {options.out}")
    directory = options.work_directory or options.out.with_name(f"{options.out.stem}-finetune")
    is_converted = bool(find_record_files(options.data))
    config = TrainConfig(
        str(directory),
        (str(options.data if is_converted else directory / "records"),),
        options.photos,
        init=options.model,
        sizes=(options.size,),
        **{name: getattr(options, name) for name in RUN_OPTIONS},
    )
    with acquire_lock(directory, is_directory=True):
        _validate_work_directory(directory, options)
        if not is_converted:
            _convert_dataset(options, directory / "records")
        _finetune_model(config, options)


def _validate_work_directory(directory: AnyPath, options: argparse.Namespace) -> None:
    """Raise `TrainingError` if `directory` holds records or checkpoints of other inputs."""
    from tfedge.api import get_model_id
    from tfedge.training.run_directory import register_settings

    settings = {
        "format_version": 1,
        "data": str(options.data.absolute()),
        "generated": options.generated and str(parse_path(options.generated).absolute()),
        "model": get_model_id(options.model),
        "format": options.format,
        "edit_colour": options.edit_colour,
    }
    is_started = any((directory / name).exists() for name in ("records", "trace", "generated"))
    mutable = set() if is_started else set(settings)
    if not (directory / "generated").exists():
        mutable.add("generated")
    register_settings(directory / "finetune.json", settings, dict, mutable)


def _convert_dataset(options: argparse.Namespace, output_directory: AnyPath) -> None:
    from tfedge.data.records.convert import convert_dataset, validate_class_retention
    from tfedge.utils.files import remove_path

    if output_directory.exists():
        print(f"Reusing {escape_unprintable(output_directory)}; delete its parent if DATA changed.")
        return
    index = shared.read_index_with_options(options.data, options)
    fractions = None if any(entry.split for entry in index.entries) else SPLIT_FRACTIONS
    summary = convert_dataset(
        index, output_directory, fractions, progress=shared.show_shard_progress
    )
    shared.print_summary(summary, output_directory)
    try:
        validate_class_retention(summary)
    except DataError:
        remove_path(output_directory)  # A repeated command must not reuse incomplete records.
        raise


def _finetune_model(config: TrainConfig, options: argparse.Namespace) -> None:
    from tfedge.models.serialization import save_model
    from tfedge.training.finetune import FineTuning

    finetuning = FineTuning(config, options.generated)
    verbose = 1 if sys.stdout.isatty() else 2
    if not (options.refit_only or options.freeze_trace):
        finetuning.train_trace_branch(verbose)
    if options.generated and not options.refit_only:
        finetuning.train_generated_branch(verbose)
    metrics = finetuning.refit_model()
    save_model(finetuning.model, options.out)
    print(f"{'held-out images':28}{'before':>14}{'after':>14}")
    for name, value in metrics.items():
        print(f"{name:28}{finetuning.initial_metrics[name]:>14}{value:>14}")
    print("These images also fitted the fusion; measure on others with `tfedge evaluate`.")
    print(f"Wrote {escape_unprintable(options.out)}.")
