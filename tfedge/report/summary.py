"""Renders the parts of the report that describe many files: counts, groups and unexamined files."""

from collections import Counter
from collections.abc import Sequence
from html import escape

from tfedge.report.cards import Card, format_names
from tfedge.report.text import Row, format_image_name, format_notices, format_score
from tfedge.structures import EVIDENCE_TYPES
from tfedge.utils.text import escape_unprintable

# By evidence type: its name in the filter, and after a count in the header.
NOTICE_NAMES = {
    "same_as": ("A duplicate file", "duplicated"),
    "similar_to": ("A reused photograph", "reused"),
    "declares_ai": ("Declares AI", "declaring AI"),
    "metadata": ("Inconsistent metadata", "with inconsistent metadata"),
    "invalid_credentials": ("Invalid credentials", "with invalid credentials"),
    "valid_credentials": ("Valid credentials", "with valid credentials"),
}
GROUP_COUNT_NAMES = ("tampered", "reused", "generated", "flagged", "inconclusive")
REGION_LEGEND = """A score is a lead, not proof: some untouched photos score high, and many edits
are missed. Red pixels and numbered yellow boxes are the edit behind a verdict, and a dashed box is
the source of a copy."""
DIFFERENCE_LEGEND = "A pink box is where an image differs from an earlier one."
REDACTION_LEGEND = """A dotted white box is a redaction (blur, pixelation or a solid box), which
does not count as tampering."""
MAP_LEGEND = """Where a method gives no verdict, red shows where its measure is high,
and untouched photos have red too."""


def render_evidence_options() -> str:
    names = {name: f"A {name}" for name in (*EVIDENCE_TYPES, "redaction")}
    names |= {name: option for name, (option, _) in NOTICE_NAMES.items()}
    return "".join(f'<option value="{value}">{name}' for value, name in names.items())


def render_legend(cards: Sequence[Card]) -> str:
    """Explain the marks that occur in `cards`."""
    conditions = {
        REGION_LEGEND: any(card.result.tampered is not None for card in cards),
        MAP_LEGEND: any(card.result.tampered is None for card in cards),
        DIFFERENCE_LEGEND: any(card.row.get("differences") for card in cards),
        REDACTION_LEGEND: any(card.result.redactions for card in cards),
    }
    return " ".join(filter(conditions.get, conditions))


def render_counts(cards: Sequence[Card], unexamined_count: int) -> str:
    """Render the count of each notice, as a button that sets its filter."""
    counts = Counter(name for card in cards for name in format_notices(card.row, card.result))
    buttons = [
        ("evidence", name, f"{counts[name]} {suffix}")
        for name, (_, suffix) in NOTICE_NAMES.items()
        if counts[name]
    ]
    if unexamined_count:
        buttons.append(("verdict", "unexamined", f"{unexamined_count} not examined"))
    return " ".join('<button data-filter="{}" value="{}">{}</button>'.format(*b) for b in buttons)


def render_group_heading(group: Row, unexamined_rows: Sequence[Row]) -> str:
    """Render the heading of the section of `group`, a row of `detect --group-by`."""
    clauses = [f"{group['images']} image{'s' * (group['images'] != 1)}"]
    clauses += [
        f'<b data-label="{name}">{group[name]} {name}</b>'
        for name in GROUP_COUNT_NAMES
        if group.get(name)
    ]
    if group["score"] is not None:
        clauses.append(f"highest score {format_score(group['score'])}")
    names = escape(format_names(list(map(format_image_name, unexamined_rows))))
    return f"""<header><h2>{escape(escape_unprintable(group["group"]))}</h2>
<p>{" · ".join(clauses)}</p>{names and f'<p class="notice">Not examined: {names}</p>'}</header>"""


def render_unexamined(rows: Sequence[Row]) -> str:
    """List the files that failed, then those that were skipped."""
    html = ""
    for is_skipped, title in (False, "Could not be examined"), (True, "Skipped"):
        items = [
            f"<li{' data-latest' * bool(row.get('is_latest_run'))}>"
            f"<code>{escape(format_image_name(row))}</code>: "
            f"{escape(escape_unprintable(row['error']))}</li>"
            for row in rows
            if bool(row.get("skipped")) == is_skipped
        ]
        if items:
            html += f"""<section class="unexamined"><header><h2>{title} ({len(items)})</h2></header>
<ul>{"".join(items)}</ul></section>"""
    return html
