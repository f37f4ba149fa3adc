"""Completes outcomes for the report, with the images that have to be decoded again."""

from collections.abc import Callable
from contextlib import suppress

from tfedge.errors import ImageError
from tfedge.imaging.containers.entries import read_picture
from tfedge.imaging.reading import StoredImage
from tfedge.jobs.map_files import read_stored_map
from tfedge.report.text import Row
from tfedge.report.thumbnails import Outcome, attach_match, render_thumbnails
from tfedge.reuse import Match
from tfedge.structures import EMPTY_HEATMAP, Result
from tfedge.utils.paths import AnyPath

type FileReader = Callable[[AnyPath], tuple[bytes, str | None]]  # See `read_regular_file`.


def restore_outcome(row: Row, image: StoredImage | None) -> Outcome:
    """Rebuild the outcome of a stored `row`. It has thumbnails only if there is an `image`."""
    if row["error"]:
        return Outcome(row)
    overlay = read_stored_map(row, row["locations"]["path"])
    row = row | {"lacks_overlay": overlay is EMPTY_HEATMAP and row["tampered"] is not False}
    result = Result.from_dict(row, overlay)
    return Outcome(row, result, render_thumbnails(image, result) if image else None)


def attach_similar_image(outcome: Outcome, match: Match | None, read_file: FileReader) -> Outcome:
    """Add the image that the row's `similar_to` names, if any. Only a new row has `match`."""
    row = outcome.row
    if not row.get("similar_to"):
        return outcome

    def read_image(path: AnyPath, source: Row) -> StoredImage | None:
        content, sha256 = read_file(path)
        with suppress(ImageError):
            if sha256 == source["sha256"]:
                return read_picture(content, source.get("picture"))
        return None

    if (image := read_image(row["locations"]["path"], row)) is None:
        return outcome
    earlier_image = read_image(row["locations"]["similar_to"], row["similar_to_source"])
    return attach_match(outcome, image, earlier_image, match.aligned_pixels if match else None)
