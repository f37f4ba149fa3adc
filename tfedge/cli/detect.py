"""`tfedge detect`."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tfedge.cli import options as shared
from tfedge.errors import DataError, ServerError
from tfedge.examples import EXAMPLE
from tfedge.utils.paths import parse_path
from tfedge.utils.text import escape_unprintable

if TYPE_CHECKING:
    from tfedge.jobs.detection_job import DetectionJob
    from tfedge.report.thumbnails import Outcome

# These serve only the results file and the report.
UNPRINTED_FIELDS = "locations", "overlay", "similar_to_source"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, add_exclusive = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    probability, seconds = shared.create_positive_type(float, 1), shared.create_positive_type(float)
    add("paths", nargs="*", metavar="PATH", help="image files, or directories to search")
    add("--from-file", metavar="LIST", help="also read one path per line from LIST, or from -")
    add("--out", type=parse_path, metavar="FILE", help="a .csv or .jsonl to append to and resume")
    add("--example", action="store_true", help="run on the bundled forgery")
    add("--json", action="store_true", help="print one JSON object per image")
    add("--masks", type=parse_path, metavar="DIR", help="write each image's mask as <stem>.png")
    add("--heatmaps", type=parse_path, metavar="DIR", help="write each raw heatmap as <stem>.png")
    add("--report", type=parse_path, metavar="FILE.html", help="write one self-contained page")
    add("--threshold", type=probability, default=0.5, help="of `tampered` (%(default)s)")
    add("--index", type=parse_path, metavar="FILE", help="remember images across jobs, for reuse")
    shared.add_group_option(parser)
    add("--trust-list", metavar="FILE.pem", help="the trusted roots of Content Credentials")
    add("--gps", action="store_true", help="output each image's EXIF position")
    models = "'default', 'large', a .keras file, an export directory, or dct, noi1, blk or cfa1"
    add_exclusive("--model", default="default", help=models)
    add_exclusive("--server", metavar="URL", help="http://HOST:8501 or grpc://HOST:8500")
    add("--timeout", type=seconds, default=30, metavar="S", help="for --server (%(default)s)")
    shared.add_beam_option(parser)


def run(options: argparse.Namespace) -> int:
    from tfedge.imaging.provenance.fields import ProvenanceOptions
    from tfedge.jobs.detection_job import JobConfig, open_detection_job
    from tfedge.jobs.group_rows import format_group_line
    from tfedge.report.text import LabelCounts
    from tfedge.report.thumbnails import Outcome
    from tfedge.serving.client.remote import SERVER_URL_SCHEMES
    from tfedge.utils.executors import BeamRunner

    if not (options.paths or options.example or options.from_file):
        raise DataError("at least one of PATH, --from-file and --example is required")
    if (url := options.server) and not url.lower().startswith(SERVER_URL_SCHEMES):
        raise ServerError(f"--server must be like http://HOST:8501 or grpc://HOST:8500; got {url}")
    map_options = {"mask": options.masks, "heatmap": options.heatmaps}
    directories = {column: directory for column, directory in map_options.items() if directory}
    model = options.server or options.model
    config = JobConfig(
        model,
        options.timeout,
        options.threshold,
        options.out,
        options.report,
        directories,
        index_path=options.index,
        group_rule=options.group_by,
        provenance=ProvenanceOptions(options.gps, options.trust_list),
    )
    scratch_directory = options.masks or options.heatmaps or Path()
    runner = None if options.beam is None else BeamRunner(options.beam, scratch_directory)
    names = [*options.paths, *_read_path_list(options.from_file), *[str(EXAMPLE)] * options.example]
    counts = LabelCounts()
    with open_detection_job(config, names) as job:
        for row in job.failed_members:
            fields = {name: value for name, value in row.items() if value is not None}
            _print_outcome(Outcome(fields), options.json)
            counts.add_result(None)
        for outcomes in shared.show_progress(job.run(runner), len(job.pending), "file"):
            for outcome in outcomes:
                _print_outcome(outcome, options.json)
                if not outcome.row.get("skipped"):
                    counts.add_result(outcome.result)
    for group in job.groups:
        print(json.dumps(group) if options.json else format_group_line(group))
    if job.skipped_counts or options.out or job.alias_count or not job.inputs:
        if len(clauses := counts.format_clauses()) > 1:
            print(f"This run: {'; '.join(clauses)}.", file=sys.stderr)
        print(escape_unprintable(_format_file_counts(job, counts.error_count)), file=sys.stderr)
    return int(counts.error_count > 0)


def _print_outcome(outcome: Outcome, as_json: bool) -> None:
    from tfedge.report.text import format_line

    row, result, _ = outcome
    if as_json:
        fields = {name: value for name, value in row.items() if name not in UNPRINTED_FIELDS}
        shared.print_above_progress(json.dumps(fields), sys.stdout)
    elif row["sha256"] or not row.get("skipped"):  # The summary counts a directory's other files.
        shared.print_above_progress(format_line(row, result), sys.stdout if result else sys.stderr)


def _format_file_counts(job: DetectionJob, error_count: int) -> str:
    examined_count = sum(not file.is_skipped for file in job.pending.values())
    earlier_count = len(job.inputs) - job.skipped_counts.total() - examined_count
    types = ", ".join(f"{count} {name}" for name, count in job.skipped_counts.most_common())
    aliases = f"; other names for the same files: {job.alias_count}" if job.alias_count else ""
    return (
        f"Files examined: {examined_count}; errors: {error_count}; "
        f"done earlier: {earlier_count}; "
        f"not pictures: {job.skipped_counts.total()}{types and f' ({types})'}{aliases}."
    )


def _read_path_list(source: str | None) -> list[str]:
    """Read one path per line, without the quotes that Windows's "Copy as path" adds."""
    if source is None:
        return []
    content = sys.stdin.buffer.read() if source == "-" else parse_path(source).read_bytes()
    text = content.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise DataError(f"--from-file must be UTF-8 text with one path per line; {source} is not")
    lines = filter(str.strip, re.split("[\r\n]+", text))
    return [line if os.path.lexists(line) else line.strip().strip('"') for line in lines]
