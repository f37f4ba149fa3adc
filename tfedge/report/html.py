"""Writes the report: one self-contained HTML page, with images by descending priority."""

import base64
import hashlib
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import NamedTuple
from urllib.parse import quote

from tfedge.data.index import group_by
from tfedge.data.layouts.review import get_row_path
from tfedge.errors import DataError
from tfedge.report import summary
from tfedge.report.cards import Card, render_card
from tfedge.report.text import LabelCounts, Row, format_image_name
from tfedge.report.thumbnails import EncodedImage, Outcome, Thumbnails
from tfedge.utils.files import validate_writable, write_atomically
from tfedge.utils.paths import AnyPath, read_header, resolve_path
from tfedge.utils.text import escape_unprintable

SIGNATURE = b"<title>tfedge report</title>"
SCRIPT_NAMES = ("page.filters.js", "page.viewer.js", "page.review.js")  # They share one scope.
MAX_ORIGINALS_BYTES = 64 * 10**6  # The data URLs of all full-resolution images in one page.


class _Entry(NamedTuple):
    card: Card
    thumbnails_offset: int  # In the spool.
    originals: dict[str, tuple[int, int]]  # The offset and size of each, by `Thumbnails` field.


class Report:
    """Collects outcomes for the page at `path`. Images are spooled to disk to bound memory."""

    def __init__(self, path: AnyPath) -> None:
        # `--report *.jpg` would otherwise overwrite the first image.
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise DataError(f"--report must be a file that ends in .html; received {path}")
        if path.exists() and SIGNATURE not in read_header(path, 1024):
            raise DataError(f"--report {path} would be overwritten, and is not a tfedge report")
        validate_writable(path, f"--report {path}")
        self.path, self._spool = path, tempfile.TemporaryFile()  # noqa: SIM115
        self._directory = resolve_path(path.parent)
        self._entries: list[_Entry] = []
        self._unexamined_rows: list[Row] = []

    def add(self, outcome: Outcome) -> None:
        """Add a card for `outcome`, or an entry in the list of unexamined files."""
        row, result, thumbnails = outcome
        if result is None:
            self._unexamined_rows.append(row)
            return
        card, originals = Card(row, result), {}
        fields = thumbnails._asdict() if thumbnails else {}
        for name, image in fields.items():
            if isinstance(image, EncodedImage):
                card.originals[name] = self._create_file_url(row) if name == "image" else ""
                if image.original:
                    originals[name] = self._spool.tell(), self._spool.write(image.original.encode())
                    fields[name] = image._replace(original=None)
        self._entries.append(_Entry(card, self._spool.tell(), originals))
        pickle.dump(thumbnails and Thumbnails(**fields), self._spool)

    def write(self, model: str, threshold: float, groups: Sequence[Row] = ()) -> None:
        """Write the page atomically, and close the report.

        Args:
            model, threshold: The job's settings.
            groups: The rows of `detect --group-by`, in the order of their sections.
        """
        cards = [entry.card for entry in self._entries]
        _link_later_copies(cards)
        self._entries.sort(key=lambda entry: entry.card.priority, reverse=True)
        originals = self._select_originals()
        script = "".join(map(_read_asset, SCRIPT_NAMES))
        counts = LabelCounts()
        for card in cards:
            counts.add_result(card.result)
        has_only_maps = set(counts.tampered) == {None}
        heading = "; ".join(counts.format_clauses())
        values = {
            "heading": f"Maps of {len(cards)} photos" if has_only_maps else heading,
            "counts": summary.render_counts(cards, len(self._unexamined_rows)),
            "legend": summary.render_legend(cards),
            "model": escape(escape_unprintable(model)),
            "threshold": "" if has_only_maps else f", threshold {threshold:g}",
            "evidence_options": summary.render_evidence_options(),
            "unexamined": summary.render_unexamined(self._unexamined_rows),
            "style": _read_asset("page.css"),
            "script": script,
            # The content security policy allows only this script, whatever a file name contains.
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        }
        parts = _read_asset("page.html").split("$cards")
        header, footer = (Template(part).substitute(values).encode() for part in parts)
        with write_atomically(self.path) as path, path.open("wb") as file, self._spool:
            file.write(header)
            file.writelines(map(str.encode, self._render_sections(groups)))
            file.write(footer)
            # These come last, so that the page is usable while they load.
            for index, (offset, size) in enumerate(originals):
                self._spool.seek(offset)
                url = self._spool.read(size)
                file.write(b'<template id="original-%d" data-url="%b"></template>\n' % (index, url))

    def _create_file_url(self, row: Row) -> str:
        """Return the URL of the row's file relative to the page, if the file is just its image."""
        path, directory = get_row_path(row), self._directory
        if not (isinstance(path, Path) and isinstance(directory, Path)):
            return ""
        if row.get("page") or row.get("member") or path.anchor != directory.anchor:
            return ""
        return "./" + quote(os.fsencode(path.relative_to(directory, walk_up=True).as_posix()))

    def _select_originals(self) -> list[tuple[int, int]]:
        """Assign `MAX_ORIGINALS_BYTES` by priority, and return the selected spans of the spool."""
        spans, remaining_bytes = list[tuple[int, int]](), MAX_ORIGINALS_BYTES
        for card, _, originals in self._entries:
            for name, (offset, size) in originals.items():
                if size <= remaining_bytes:
                    card.originals[name] = f"#original-{len(spans)}"
                    spans.append((offset, size))
                    remaining_bytes -= size
        return spans

    def _render_sections(self, groups: Sequence[Row]) -> Iterator[str]:
        unexamined_rows = group_by(self._unexamined_rows, lambda row: row.get("group"))
        headings = {
            group["group"]: summary.render_group_heading(
                group, unexamined_rows.get(group["group"], ())
            )
            for group in groups
        }
        entries_by_group = group_by(
            self._entries,
            lambda entry: name if (name := entry.card.row.get("group")) in headings else None,
        )
        if None in entries_by_group:
            headings.setdefault(None, "<header><h2>No group</h2></header>" if groups else "")
        for name, heading in headings.items():
            yield f'<section>{heading}<div class="cards">\n'
            for card, offset, _ in entries_by_group.get(name, ()):
                self._spool.seek(offset)
                yield render_card(card, pickle.load(self._spool))
            yield "</div></section>\n"


def _link_later_copies(cards: Sequence[Card]) -> None:
    """Set `later_copies`. A row names only the earlier image of a pair."""
    cards_by_name = group_by(cards, lambda card: format_image_name(card.row))
    # The first of identical files may have been typed under another name, so hashes are compared.
    first_cards = group_by(
        (card for card in cards if not card.row.get("same_as")), _get_content_key
    )
    for card in cards:
        if card.row.get("same_as"):
            column, earlier_cards = "same_as", first_cards.get(_get_content_key(card), [])
        elif similar_to := card.row.get("similar_to"):
            column, earlier_cards = (
                "similar_to",
                cards_by_name.get(escape_unprintable(similar_to), []),
            )
        else:
            continue
        for earlier_card in earlier_cards:
            earlier_card.later_copies.setdefault(column, []).append(format_image_name(card.row))


def _get_content_key(card: Card) -> tuple:
    return card.row.get("member_sha256") or card.row["sha256"], card.row.get("page")


def _read_asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
