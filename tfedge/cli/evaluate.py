"""`tfedge evaluate`."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tfedge.cli import options as shared
from tfedge.errors import DataError
from tfedge.report.tables import NO_DEGRADATION, format_comparison, format_robustness
from tfedge.utils.paths import AnyPath, parse_path, resolve_path
from tfedge.utils.text import escape_unprintable

HELD_OUT_SPLITS = ("test", "validation")  # In order of preference.
DEFAULT_PLOT_PATH = Path("robustness.png")


class Method(NamedTuple):
    predict: Callable  # Maps examples to (example, result) pairs.
    threshold: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_dataset_options(parser, "test if DATA has it, else validation, else all")
    add("--model", action="append", help="as for `detect`; repeat it to compare")
    add("--masks", action="append", type=parse_path, metavar="DIR", help="another tool's masks")
    add("--scores", action="append", type=parse_path, metavar="CSV", help="another tool's scores")
    add("--threshold", type=float, help="the minimum score of a positive (0.5)")
    add("--scores-threshold", type=float, metavar="THRESHOLD", help="for --scores (--threshold)")
    add("--out", type=parse_path, metavar="FILE", help="write per-image rows, as .csv or .jsonl")
    add("--curves", type=parse_path, metavar="FILE.png", help="plot ROC and precision-recall")
    add("--limit", type=shared.create_positive_type(int), metavar="N", help="sample N images")
    add("--marks-source", action="store_true", help="the data's masks mark a copy and its source")
    add("--robustness", action="store_true", help="also under noise, blur, JPEG and downscaling")
    add("--plot", type=parse_path, metavar="FILE.png", help="for --robustness (robustness.png)")
    add("--json", action="store_true", help="print one JSON object per model and degradation")


def run(options: argparse.Namespace) -> None:
    from tfedge.cli.evaluation_rows import write_image_rows
    from tfedge.evaluation.degradations import DEGRADATIONS
    from tfedge.evaluation.evaluator import Evaluator, evaluate_predictions

    _validate_options(options)
    split, read_examples = shared.open_dataset(options, bool(options.limit), HELD_OUT_SPLITS)
    methods = _load_methods(options)
    scope = "all" if split == shared.ALL_SPLITS else f"the {split} split"
    reason = "" if options.split or split in HELD_OUT_SPLITS else ", which has no held-out split"
    heading = escape_unprintable(f"Scoring {scope} of {options.data}{reason}.")
    print(heading, file=sys.stderr if options.json else sys.stdout)
    runs: dict[str, dict[str, dict]] = {}
    evaluators: dict[str, Evaluator] = {}
    image_rows = []
    for degradation in [None, *DEGRADATIONS * options.robustness]:
        label = str(degradation or NO_DEGRADATION)
        runs[label] = {}
        for name, (predict, threshold) in methods.items():
            examples: Iterable = islice(read_examples(), options.limit)
            examples = degradation.apply(examples) if degradation else examples
            pairs = predict(shared.show_progress(examples, None, "image"))
            if options.marks_source:
                pairs = ((example, result.include_source_regions()) for example, result in pairs)
            evaluator = evaluate_predictions(pairs, threshold)
            evaluators.setdefault(name, evaluator)  # The first run has no degradation.
            metrics = runs[label][name] = evaluator.to_dict()
            if not metrics["tampered"] + metrics["untouched"] and not degradation:
                raise DataError(
                    f"{options.data} (split: {split}) has no readable image that {name} can be "
                    "scored on; a method that outputs only a map requires forgeries with masks"
                )
            settings = {"model": name, "split": split, "threshold": threshold}
            settings |= {"degradation": label} if options.robustness else {}
            if options.out:
                image_rows += [settings | row for row in evaluator.list_image_rows()]
            if options.json:
                print(json.dumps(settings | metrics), flush=True)
        if not options.json and not degradation:
            print(format_comparison(runs[label]), flush=True)
    if options.out:
        write_image_rows(options.out, image_rows)
        _print_written(options.out)
    if options.robustness:
        from tfedge.report.plot import plot_robustness

        if not options.json:
            print("\n" + format_robustness(runs))
        plot_robustness(plot_path := options.plot or DEFAULT_PLOT_PATH, runs)
        _print_written(plot_path)
    if options.curves:
        from tfedge.report.plot import plot_curves

        plot_curves(options.curves, evaluators)
        _print_written(options.curves)


def _validate_options(options: argparse.Namespace) -> None:
    """Validate every option and output path before any image is scored."""
    from tfedge.cli.evaluation_rows import validate_rows_path
    from tfedge.report.tagged_png import validate_png_path
    from tfedge.utils.files import validate_writable

    if options.plot and not options.robustness:
        raise DataError("--plot requires --robustness; --curves plots ROC and precision-recall")
    if options.robustness and (options.masks or options.scores):
        option = "--masks" if options.masks else "--scores"
        raise DataError(f"--robustness reruns each method, so it cannot be used with {option}")
    if options.scores_threshold is not None and not options.scores:
        raise DataError("--scores-threshold requires --scores")
    for threshold in options.threshold, options.scores_threshold:
        if threshold is not None and not math.isfinite(threshold):
            raise DataError(f"a threshold must be finite; received {threshold}")
    plot_path = options.plot or DEFAULT_PLOT_PATH if options.robustness else None
    if plot_path and options.curves and resolve_path(plot_path) == resolve_path(options.curves):
        raise DataError(f"--plot and --curves must differ; both are {plot_path}")
    for path in filter(None, (plot_path, options.curves)):
        validate_png_path(path, "plot")
        validate_writable(path, str(path))
    if options.out:
        if resolve_path(options.out) in map(resolve_path, [options.data, *(options.scores or ())]):
            raise DataError(f"--out would overwrite the input {options.out}")
        validate_rows_path(options.out)


def _load_methods(options: argparse.Namespace) -> dict[str, Method]:
    """Return the models, then the other tools, by name."""
    from tfedge.api import load
    from tfedge.evaluation.evaluator import predict_examples
    from tfedge.evaluation.mask_directory import MaskDirectory
    from tfedge.evaluation.score_table import ScoreTable
    from tfedge.structures import DEFAULT_THRESHOLD

    threshold = DEFAULT_THRESHOLD if options.threshold is None else options.threshold
    readers = {
        f"{path}/": Method(MaskDirectory(path).read_predictions, threshold)
        for path in options.masks or ()
    }
    is_default = options.threshold is None and options.scores_threshold is None
    scores_threshold = threshold if options.scores_threshold is None else options.scores_threshold
    for path in options.scores or ():
        predict = partial(ScoreTable(path).read_predictions, requires_probabilities=is_default)
        readers[str(path)] = Method(predict, scores_threshold)
    names = options.model or ([] if readers else ["default"])
    if names and not 0 < threshold <= 1:
        raise DataError(f"--threshold must be in (0, 1] for a --model; received {threshold:g}")
    models = {name: Method(partial(predict_examples, load(name)), threshold) for name in names}
    return models | readers


def _print_written(path: AnyPath) -> None:
    print(f"Wrote {escape_unprintable(path)}.", file=sys.stderr)
