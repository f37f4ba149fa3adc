"""`tfedge index`."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from tfedge.cli import options as shared
from tfedge.utils.groups import GroupRule, resolve_group
from tfedge.utils.paths import AnyPath
from tfedge.utils.text import escape_unprintable

if TYPE_CHECKING:
    from tfedge.imaging.containers.entries import Entry
    from tfedge.jobs.inputs import InputFile
    from tfedge.report.text import Row
    from tfedge.reuse import ImageFeatures, Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="image files, or directories to search")
    add("--index", required=True, metavar="FILE", help="the index to create or extend")
    shared.add_group_option(parser)


def run(options: argparse.Namespace) -> int:
    from tfedge.jobs.inputs import find_inputs
    from tfedge.jobs.stored_images import map_on_threads
    from tfedge.report.text import format_image_name, format_line
    from tfedge.reuse import ReuseIndex
    from tfedge.reuse.database import is_index_file

    counts = Counter[str]()
    with ReuseIndex(options.index) as index:
        is_output = partial(is_index_file, index_path=options.index)
        files, *_ = find_inputs(options.paths, is_output, include_skipped=True)

        def select_new_images() -> Iterator[tuple[Source, Row, Entry]]:
            for source, row, entry in _list_images(files, options.group_by):
                if source in index:
                    index.update_group(source)
                    counts["indexed earlier"] += 1
                else:
                    yield source, row, entry

        for source, row, features in map_on_threads(_extract_entry, select_new_images()):
            if features is None:
                counts["not images" if row.get("skipped") else "errors"] += 1
                shared.print_above_progress(format_line(row, None), sys.stderr)
                continue
            counts["added"] += 1
            if match := index.link_image(features, source):
                counts["similar to an earlier image"] += 1
                line = (
                    f"{format_image_name(row)}: similar to {escape_unprintable(match.source.name)}"
                )
                shared.print_above_progress(line, sys.stdout)
        names = ("added", "similar to an earlier image", "indexed earlier", "errors", "not images")
        summary = "; ".join(f"{name}: {counts[name]}" for name in names)
        print(f"Images {summary}. Entries in the index: {len(index)}.", file=sys.stderr)
    return int(counts["errors"] > 0)


def _list_images(
    files: dict[AnyPath, InputFile], rule: GroupRule | None
) -> Iterator[tuple[Source, Row, Entry]]:
    """Yield each entry of `files`, not yet decoded."""
    from tfedge.jobs.inputs import read_entries
    from tfedge.reuse import Source

    for path, file in shared.show_progress(files.items(), len(files), "file"):
        for row, entry in read_entries(file):
            group = file.find_group(rule, entry.member)
            group_id = None if rule is None or group is None else resolve_group(rule, group)
            source = Source(
                str(path), row["sha256"] or "", row.get("picture"), entry.member, group_id
            )
            yield source, row, entry


def _extract_entry(item: tuple[Source, Row, Entry]) -> tuple[Source, Row, ImageFeatures | None]:
    from tfedge.jobs.inputs import process_entry
    from tfedge.reuse import extract_features

    source, row, entry = item
    return source, *process_entry(row, entry, lambda _, image: extract_features(image))
