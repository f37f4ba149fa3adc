"""Renders the card of one image in the HTML report."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import starmap

from tfedge.data.layouts.review import describe_image
from tfedge.report import text
from tfedge.report.figures import Mark, render_crop, render_image, render_label
from tfedge.report.text import Row, format_score
from tfedge.report.thumbnails import Thumbnails
from tfedge.structures import Result
from tfedge.utils.text import escape_unprintable

MAX_LISTED_NAMES = 5
FILTER_CLASSES = {True: "tampered", False: "clear", None: "map"}  # By `Result.tampered`.
EXPLANATIONS = {
    "seam": "Its outline and texture do not fit what surrounds it, as when something is pasted in.",
    "copy": "It repeats {source} down to its fine grain, which two real things seldom do. "
    "Which of them is the copy is less sure.",
    "trace": "It lacks the grain, sharpness or JPEG history of the rest of the file, as when "
    "something is erased, generated or retyped.",
}
DEFAULT_EXPLANATION = "It has evidence of the type {evidence}."
DIFFERENCE_EXPLANATION = "It differs from the earlier image here. Either one can be the edited one."
GENERATED_EXPLANATION = """The image as a whole resembles the output of an image generator, so no
region is marked for it."""
MISSING_FILE_NOTICE = "The file has been moved or changed since it was examined"
MISSING_MATCH_NOTICE = "The earlier file has been moved or changed, so it is not shown"
MISSING_OVERLAY_NOTICE = (
    "An earlier release did not store this image's overlay: run with --masks to restore it"
)
# By the row field that names this card's image in the row of a later one.
LATER_COPY_NOTICES = {
    "same_as": "The same file appears again as {}",
    "similar_to": "The same photograph appears again in {}",
}
CONFIRM_TEXTS = {"tampered": "tampering", "reused": "reuse", "generated": "generated"}
EXIF_FIELDS = {"camera": "Camera", "date": "Date", "software": "Software"}
PRINTED_FIELDS = {
    "group": "Group",
    "examined_at": "Examined",
    "sha256": "SHA-256",
    "member_sha256": "Member SHA-256",
    "model": "Model",
    "model_id": "Weights",
    "threshold": "Threshold",
}
TOOLS = """<p class="tools">
<button data-decision="confirmed" aria-pressed="false">Confirm {}</button>
<button data-decision="dismissed" aria-pressed="false">Dismiss</button>
<button class="print">Print</button>{}</p>"""
OVERLAY_SWITCH = '<label><input type="checkbox" autocomplete="off" checked> Overlay</label>'


@dataclass
class Card:
    """An examined image.

    Attributes:
        row, result: As in `Outcome`.
        later_copies: The names of the images whose `same_as` or `similar_to` is this one.
        originals: By `Thumbnails` field, the argument `original` of `render_image`.
    """

    row: Row
    result: Result
    later_copies: dict[str, list[str]] = field(default_factory=dict)
    originals: dict[str, str] = field(default_factory=dict)

    @property
    def is_wide(self) -> bool:
        """Whether the card has evidence to show beside its image."""
        has_map = self.result.tampered is None
        return bool(text.is_flagged(self.result) or self.row.get("similar_to") or has_map)

    @property
    def is_reused(self) -> bool:
        return bool(self.row.get("same_as") or self.row.get("similar_to"))

    @property
    def priority(self) -> tuple:
        """An ascending sort key."""
        result, row = self.result, self.row
        return (
            bool(result.tampered),
            not result.tampered and bool(row.get("differences")),
            not result.tampered and bool(row.get("similar_to")),
            result.priority[0],
            self.is_wide,
            not self.is_wide and (self.is_reused, bool(self.later_copies), result.is_inconclusive),
            result.priority[1],
        )

    @property
    def finding(self) -> str:
        """What a confirmation asserts. A reused or generated image has no tampered pixels."""
        if self.result.tampered or self.row.get("differences"):
            return "tampered"
        if self.is_reused or self.later_copies:
            return "reused"
        return "generated" if self.result.generated or self.result.declares_ai else "tampered"


def render_card(card: Card, thumbnails: Thumbnails | None) -> str:
    """Render one image as an HTML figure. Without `thumbnails`, it reports a missing file."""
    row, result = card.row, card.result
    # The values that match the page's filters. A generated or inconclusive image is not "clear".
    classes = {FILTER_CLASSES[result.tampered], *["generated"] * bool(result.generated)}
    classes |= {"inconclusive"} if result.is_inconclusive else set()
    classes -= {"clear"} if len(classes) > 1 else set()
    classes |= {"wide"} if card.is_wide else set()
    notices = list(_list_notices(card, thumbnails))
    evidence = {region.evidence for region in result.regions} | {name for name, _ in notices}
    evidence |= {"redaction"} if result.redactions else set()
    frames, findings = _render_evidence(card, thumbnails)
    # The others take the card's full width, since a long column would leave a gap below the images.
    beside_count = 2 if len(frames) == 1 else 1
    beside, below = "".join(findings[:beside_count]), "".join(findings[beside_count:])
    fields = f"<div>{_render_fields(row, result)}</div>"
    tail = f'</div><div class="more-findings">{below}{fields}' if below else fields
    has_marks = result.tampered is not False or result.redactions or row.get("differences")
    record = json.dumps(describe_image(row) | {"finding": card.finding})
    return f"""<figure class="{" ".join(sorted(classes))}" tabindex="-1" \
data-evidence="{" ".join(sorted(evidence))}" data-record="{escape(record)}"\
{" data-latest" * bool(row.get("is_latest_run"))}>
<figcaption><h2>{escape(text.format_image_name(row))}</h2>
<p>{" · ".join(starmap(_render_verdict, _get_label_scores(card).items()))}</p></figcaption>
<div class="content"><div class="frames" style="--count:{len(frames)}">{"".join(frames)}</div>
<div class="evidence">
{"".join(f'<p class="notice {name}">{escape(notice)}.</p>' for name, notice in notices)}{beside}
{f"<p>{GENERATED_EXPLANATION}</p>" if result.generated else ""}
{f"<p>{text.format_redactions(result.redactions)}.</p>" if result.redactions else ""}
{tail}</div></div>
{TOOLS.format(CONFIRM_TEXTS[card.finding], OVERLAY_SWITCH if has_marks else "")}</figure>
"""


def format_names(names: list[str]) -> str:
    """Join at most `MAX_LISTED_NAMES`, so that N copies of a file do not list N**2 names."""
    extra_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + f" and {extra_count} more" * (extra_count > 0)


def _list_notices(card: Card, thumbnails: Thumbnails | None) -> Iterator[tuple[str, str]]:
    """Yield the evidence type and the sentence of each notice."""
    row = card.row
    # The differences have their own numbered entries.
    yield from text.format_notices(row | {"differences": None}, card.result).items()
    for column, names in card.later_copies.items():
        yield column, LATER_COPY_NOTICES[column].format(format_names(names))
    if thumbnails is None:
        yield "status", MISSING_FILE_NOTICE
    elif row.get("similar_to") and not thumbnails.earlier_image:
        yield "status", MISSING_MATCH_NOTICE
    if row.get("lacks_overlay") and card.result.tampered is not False:
        yield "status", MISSING_OVERLAY_NOTICE
    if row.get("has_other_settings"):
        settings = f"model {row['model']} ({row['model_id']}), threshold {row['threshold']:g}"
        yield "status", f"Examined with other settings: {escape_unprintable(settings)}"


def _render_evidence(card: Card, thumbnails: Thumbnails | None) -> tuple[list[str], list[str]]:
    """Render the card's images, and an explanation with crops for each numbered box."""
    marks = [Mark(redaction.box, "redaction") for redaction in card.result.redactions]
    earlier_marks, findings = [], []
    image = thumbnails.image if thumbnails else None
    for number, region in enumerate(card.result.regions, 1):
        mark = Mark(region.box, "region", str(number), region.copy_of)
        source = Mark(region.copy_of or region.box, "source", f"S{number}")
        captions = {source: "source", mark: "copy"} if region.copy_of else {mark: "region"}
        marks += reversed(captions)
        sentence = EXPLANATIONS.get(region.evidence, DEFAULT_EXPLANATION).format(
            source=render_label(source), evidence=escape(region.evidence)
        )
        crops = "".join(render_crop(image, *item) for item in captions.items()) if image else ""
        findings.append(
            _render_finding(mark, f"Score {format_score(region.score)}. {sentence}", crops)
        )
    for index, difference in enumerate(card.row.get("differences") or ()):
        marks.append(mark := Mark(tuple(difference["box"]), "difference", f"D{index + 1}"))
        crops = render_crop(image, mark, "difference") if image else ""
        if thumbnails and thumbnails.earlier_image:
            earlier_marks.append(mark._replace(box=thumbnails.earlier_boxes[index]))
            crops += render_crop(thumbnails.earlier_image, earlier_marks[-1], "earlier image", 1)
        findings.append(_render_finding(mark, DIFFERENCE_EXPLANATION, crops))
    return _render_frames(card, thumbnails, marks, earlier_marks) if thumbnails else [], findings


def _render_frames(
    card: Card, thumbnails: Thumbnails, marks: list[Mark], earlier_marks: list[Mark]
) -> list[str]:
    """Render the image, then those that it is compared with."""
    name, originals = text.format_image_name(card.row), card.originals
    html = render_image(thumbnails.image, name, marks, thumbnails.overlay, originals["image"])
    frames = {"This image": html}
    if image := thumbnails.earlier_image:
        suffix = " (the index's thumbnail, aligned)" * thumbnails.is_earlier_aligned
        caption = f"Earlier: {escape_unprintable(card.row['similar_to'])}{suffix}"
        frames[caption] = render_image(
            image, caption, earlier_marks, None, originals["earlier_image"]
        )
    if image := thumbnails.exif_thumbnail:
        caption = "Its EXIF thumbnail"
        frames[caption] = render_image(image, caption, original=originals["exif_thumbnail"])
    return [
        f'<div class="frame">{html}{f"<p>{escape(caption)}</p>" * (len(frames) > 1)}</div>'
        for caption, html in frames.items()
    ]


def _render_finding(mark: Mark, explanation: str, crops: str) -> str:
    return f"""<div class="finding"><div class="crops">{crops}</div>
<p>{render_label(mark)} {explanation} <small>{list(mark.box)}</small></p></div>"""


def _get_label_scores(card: Card) -> dict[str, float | None]:
    """Return the result's labels. Other leads precede a negative, so that it does not hide them."""
    result = card.result
    leads = {"reused": card.is_reused, "flagged": text.is_flagged(result) and not result.generated}
    other_leads = dict.fromkeys(filter(leads.get, leads)) if not result.tampered else {}
    return other_leads | result.label_scores


def _render_verdict(label: str, score: float | None) -> str:
    score_suffix = "" if score is None else f" score {format_score(score)}"
    return f'<b data-label="{label}">{label}</b>{score_suffix}'


def _render_fields(row: Row, result: Result) -> str:
    quality = f", JPEG quality {result.jpeg_quality}" if result.jpeg_quality else ""
    visible = {"Size": f"{result.width} x {result.height}{quality}"}
    visible |= {label: row[key] for key, label in EXIF_FIELDS.items() if row.get(key)}
    visible |= {"GPS": text.format_position(result.gps)} if result.gps else {}
    printed = {label: row[key] for key, label in PRINTED_FIELDS.items() if row.get(key)}
    visible_html, printed_html = (
        "".join(f"<dt>{key}<dd>{escape(escape_unprintable(value))}" for key, value in items)
        for items in (visible.items(), printed.items())
    )
    return f'<dl>{visible_html}</dl><dl class="print-only">{printed_html}</dl>'
