"""Runs `tfedge calibrate` on image files, and on the scores that `detect --out` stored."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logit

from tfedge import api
from tfedge.cli.calibration_inputs import Entry, get_group, list_inputs, print_skipped
from tfedge.cli.options import show_progress
from tfedge.data.index import DatasetEntry
from tfedge.data.layouts.loading import load_entries
from tfedge.errors import DataError
from tfedge.imaging.containers.expansion import CONTAINER_EXTENSIONS
from tfedge.inference import operating_point
from tfedge.inference.calibration import get_operating_point, score_examples
from tfedge.inference.operating_point import POSITIVE_NAMES, Calibration, Label, ScoredImage
from tfedge.jobs.inputs import InputFile, process_images
from tfedge.report.text import Row, format_image_name, format_line
from tfedge.structures import Example
from tfedge.utils.groups import GroupRule
from tfedge.utils.text import escape_unprintable

MAX_LISTED_FALSE_POSITIVES = 20
SCORE_COLUMNS = {"tampered": "score", "generated": "generated_score"}


def run_calibration(options: argparse.Namespace) -> None:
    """Set an operating point of `options.model`, and save the model as `options.out`."""
    if options.out.suffix != ".keras" or options.out.exists():
        raise DataError(f"--out must be a new file that ends in .keras; received {options.out}")
    authentic, positives = list_inputs(options)
    rule, unit = options.group_by, "images" if options.group_by is None else "groups"
    # A container's members are not counted until it is read.
    files = [entry for entry in authentic if isinstance(entry, InputFile)]
    if not any(file.path.suffix.lower() in CONTAINER_EXTENSIONS for file in files):
        units = authentic if rule is None else {get_group(entry, rule) for entry in authentic}
        operating_point.validate_sample_size(len(units), options.false_alarms, unit)

    # This imports TensorFlow, so the inputs are validated first.
    from tfedge.models.serialization import require_detector, save_model

    model = require_detector(api.load_model(options.model), "calibrated")
    label: Label = "generated" if options.generated else "tampered"
    variable = get_operating_point(model, options.model, label)
    previous_point = float(variable.numpy())
    # The predictor of `detect` has a cached graph, and the same precision as stored rows.
    has_files = not all(isinstance(entry, dict) for entry in (*authentic, *positives))
    detector: Any = api.load(options.model) if has_files else None

    def score_entries(entries: list[Entry], rule: GroupRule | None) -> Iterator[ScoredImage]:
        """The pages of a file share a `source`, so it counts once, at its highest score."""
        for row in (entry for entry in entries if isinstance(entry, dict)):
            image = _convert_row(row, SCORE_COLUMNS[label], previous_point)
            yield image._replace(group="" if rule is None else get_group(row, rule))
        groups: dict[str, str] = {}
        for image in score_examples(detector, _read_examples(entries, rule, groups), label):
            yield image._replace(group=groups.get(image.name, ""))

    forgeries = operating_point.rank_sources(score_entries(positives, None))
    if options.forgeries and not forgeries:
        raise DataError("--forgeries contains no readable image")
    images = list(score_entries(authentic, rule))
    forgery_sources = {image.source for image in forgeries}
    if names := dict.fromkeys(image.name for image in images if image.source in forgery_sources):
        raise DataError(f"these files are in both UNTOUCHED and --forgeries: {', '.join(names)}")
    if rule is not None:  # A group is positive if its highest-scoring image is.
        images = list(operating_point.rank_sources(images, "group"))
    calibration = operating_point.compute_calibration(
        images, previous_point, options.false_alarms, unit
    )
    if forgeries:
        # Before validation, since the cost informs the decision to allow outliers.
        _print_recall(calibration, forgeries, label)
    operating_point.validate_calibration(calibration, options.allow_outliers, label)
    variable.assign(calibration.operating_point)
    save_model(model, options.out)
    _print_calibration(calibration, label)
    print(f"Wrote {escape_unprintable(options.out)}.")


def _read_examples(
    entries: list[Entry], rule: GroupRule | None, groups: dict[str, str]
) -> Iterator[Example]:
    """Decode the entries that have no stored score, and add their names to `groups`."""
    files = [entry for entry in entries if not isinstance(entry, dict)]
    for file in show_progress(files, len(files), "file"):
        for example, member in _decode_file(file):
            if rule is not None:
                groups[example.name] = get_group(file, rule, member)
            yield example


def _decode_file(file: InputFile | DatasetEntry) -> Iterator[tuple[Example, str | None]]:
    """Yield each image of `file`, and the container's member that holds it."""
    if isinstance(file, DatasetEntry):
        for _, example in load_entries([file]):
            yield replace(example, source=file.sha256), None
        return
    for row, image in process_images(file, lambda _, image: image):
        if image is None:
            print_skipped(format_line(row, None))
            continue
        name, source = format_image_name(row), _get_source(row)
        example = Example(image.pixels, False, name=name, stored_image=image, source=source)
        yield example, row.get("member")


def _get_source(row: Row) -> str:
    return row.get("member_sha256") or row["sha256"]


def _convert_row(row: Row, column: str, point: float) -> ScoredImage:
    """Convert the score in `row[column]`, which is relative to `point`, to a logit."""
    score = row[column]
    if not isinstance(score, int | float) or not 0 <= score <= 1:
        raise DataError(f"the {column} of {row['path']} must be in [0, 1]; received {score!r}")
    # Near 1, float32 rounding exceeds `MARGIN`; rounding up keeps the rate bound valid.
    score = float(np.nextafter(np.float32(score), np.float32(1)))
    return ScoredImage(format_image_name(row), float(logit(score)) + point, _get_source(row))


def _print_recall(calibration: Calibration, forgeries: Sequence[ScoredImage], label: Label) -> None:
    points = calibration.previous_point, calibration.operating_point
    counts = (operating_point.count_positives(forgeries, point) for point in points)
    before, after = (f"{count} ({count / len(forgeries):.0%})" for count in counts)
    print(f"Recall on {len(forgeries)} {POSITIVE_NAMES[label]}: {before} -> {after}.", flush=True)


def _print_calibration(calibration: Calibration, label: Label) -> None:
    count = calibration.false_positive_count
    images = calibration.images[: count + 1]
    *lines, last = (f"  {escape_unprintable(calibration.format_image(image))}" for image in images)
    print(f"The operating point is just above this image (previous score, name):\n{last}")
    if lines:
        print(f"These are classified as {label}:", *lines[:MAX_LISTED_FALSE_POSITIVES], sep="\n")
    if count > MAX_LISTED_FALSE_POSITIVES:
        print(f"  ... and {count - MAX_LISTED_FALSE_POSITIVES} more")
    print(calibration)
