"""Formats results as text, for the terminal and the report."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tfedge.imaging.provenance.fields import (
    INCONCLUSIVE_REASONS,
    METADATA_FLAGS,
    ContentCredentials,
)
from tfedge.structures import Redaction, Region, Result
from tfedge.utils.text import escape_unprintable

type Row = dict[str, Any]  # The fields of one image; `jobs.results_file.COLUMNS` lists them.

INCONCLUSIVE_ADVICE = "Tampering could be missed, because {}: ask for the original file"
TRUST_CLAUSES = {
    True: "in the trust list",
    False: "not verified: it is not in the trust list",
    None: "not verified: no trust list was given",
}


class LabelCounts:
    """`tampered` and `generated` count images by that field's value: True, False or None."""

    def __init__(self) -> None:
        self.tampered, self.generated = Counter[bool | None](), Counter[bool | None]()
        self.redacted_count = self.inconclusive_count = self.error_count = 0

    def add_result(self, result: Result | None) -> None:
        self.error_count += result is None
        if result:
            self.tampered[result.tampered] += 1
            self.generated[result.generated] += 1
            self.redacted_count += bool(result.redactions)
            self.inconclusive_count += result.is_inconclusive

    def format_clauses(self) -> list[str]:
        """Format the count of tampered images, then those of the other labels that apply.

        Images that no generated branch scored are excluded, so "0 of N" is always a prediction.
        """
        scored_count = self.tampered[True] + self.tampered[False]
        clauses = [f"{self.tampered[True]} of {scored_count} photos called tampered"]
        if scored_count := self.generated[True] + self.generated[False]:
            clauses.append(f"{self.generated[True]} of {scored_count} called generated")
        if self.redacted_count:
            clauses.append(f"{self.redacted_count} with redactions")
        if self.inconclusive_count:
            clauses.append(f"{self.inconclusive_count} inconclusive")
        return clauses


def is_flagged(result: Result) -> bool:
    """Return whether the file alone, without the archive, gives a reason to review it."""
    is_positive = result.tampered or result.generated or result.declares_ai
    return bool(is_positive or result.metadata_flags or has_invalid_credentials(result))


def has_invalid_credentials(result: Result) -> bool:
    return result.content_credentials is not None and result.content_credentials.status != "valid"


def format_score(score: float) -> str:
    """Round down, so that 0.499 never appears to reach the threshold, nor any score to be 1."""
    return f"{min(math.floor(score * 100), 99) / 100:.2f}"


def format_image_name(row: Row) -> str:
    """Format the file's name, and the position of the image in it."""
    member = f"/{row['member']}" if row.get("member") else ""
    page = f", page {row['page']}" if row.get("page") else ""
    # In a container, `picture` also counts the images of the other members.
    has_number = page and not member and row["picture"] != row["page"]
    number = f", picture {row['picture']}" if has_number else ""
    return escape_unprintable(row["path"] + member) + page + number


def format_line(row: Row, result: Result | None) -> str:
    """Format the `result` of an image as one line, or `row["error"]` if it has none."""
    if result is None:
        prefix = "not examined: " if row.get("skipped") else ""
        return f"{format_image_name(row)}: {prefix}{escape_unprintable(row['error'])}"
    clauses = [
        f"{label}; see it with --masks or --report"
        if score is None
        else f"{label}, score {format_score(score)}"
        for label, score in result.label_scores.items()
    ]
    if result.regions:
        clauses[0] += ", regions: " + "; ".join(map(_format_region, result.regions))
    sentences = [f"{format_image_name(row)}: {'; '.join(clauses)}"]
    if result.redactions:
        sentences.append(format_redactions(result.redactions))
    sentences += format_notices(row, result).values()
    if result.gps:
        sentences.append(f"GPS {format_position(result.gps)}")
    return ". ".join(sentences)


def format_redactions(redactions: Iterable[Redaction]) -> str:
    """Format the boxes and scores of `redactions` as a sentence."""
    boxes = (f"{list(redaction.box)} {format_score(redaction.score)}" for redaction in redactions)
    return f"Redactions, not counted as tampering: {'; '.join(boxes)}"


def format_notices(row: Row, result: Result) -> dict[str, str]:
    """Format the evidence that does not affect the score, as sentences by evidence type."""
    notices = {}
    if result.declares_ai:
        notices["declares_ai"] = "The file itself says that AI generated or edited it"
    if row.get("same_as"):
        notices["same_as"] = f"It is the same file as {row['same_as']}"
    if row.get("similar_to") and row["similar_to"] != row.get("same_as"):
        boxes = "; ".join(str(list(d["box"])) for d in row.get("differences") or ())
        suffix = boxes and f", but differs at {boxes}"
        notices["similar_to"] = f"It shows the same photograph as {row['similar_to']}{suffix}"
    if result.metadata_flags:
        flags = (METADATA_FLAGS.get(flag, flag) for flag in result.metadata_flags)
        notices["metadata"] = ". ".join(flags)
    if credentials := result.content_credentials:
        notices[f"{credentials.status}_credentials"] = _format_credentials(credentials)
    if result.is_inconclusive:
        reason = INCONCLUSIVE_REASONS.get(str(result.inconclusive), result.inconclusive)
        quality = f" (JPEG quality {result.jpeg_quality})" if result.jpeg_quality else ""
        notices["inconclusive"] = INCONCLUSIVE_ADVICE.format(f"{reason}{quality}")
    return {name: escape_unprintable(notice) for name, notice in notices.items()}


def format_position(position: tuple[float, float]) -> str:
    """Format a latitude and a longitude, to about one meter."""
    return "{:.5f}, {:.5f}".format(*position)


def _format_credentials(credentials: ContentCredentials) -> str:
    signer = f'"{credentials.signer}"' if credentials.signer else "an unnamed signer"
    if credentials.status == "valid":
        trust = TRUST_CLAUSES[credentials.trusted]
        return f"Its Content Credentials are valid, signed by {signer} ({trust})"
    reason = f": {credentials.reason}" if credentials.reason else ""
    claim = f". They name {signer} (not verified)" if credentials.signer else ""
    return f"Its Content Credentials are invalid{reason}{claim}"


def _format_region(region: Region) -> str:
    evidence = f"copy of {list(region.copy_of)}" if region.copy_of else region.evidence
    return f"{list(region.box)} {format_score(region.score)} {evidence}"
