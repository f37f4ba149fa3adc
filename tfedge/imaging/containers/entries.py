"""Lists every image of a file, through containers, PDFs and pages, in the order of its rows."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, NoReturn

from tfedge.errors import ImageError
from tfedge.imaging import jpeg
from tfedge.imaging.containers.expansion import (
    NO_IMAGES_REASON,
    Leaf,
    expand_container,
    is_container,
)
from tfedge.imaging.pages import read_pages
from tfedge.imaging.reading import OUT_OF_MEMORY_MESSAGE, StoredImage

MAX_ENTRIES = 4000  # Each member can have up to `MAX_PAGES`.


class Entry(NamedTuple):
    """One image, or one file or member that is not examined."""

    read: Callable[[], StoredImage]  # Raises `ImageError` with the reason if there is no image.
    page: int | None = None  # See `Page.number`.
    member: str | None = None
    member_sha256: str | None = None
    is_skipped: bool = False  # Whether the reason is expected, as for a text file.

    @classmethod
    def from_error(cls, reason: str, member: str | None = None, is_skipped: bool = False) -> Entry:
        return cls(partial(_raise_image_error, reason), member=member, is_skipped=is_skipped)


def iterate_entries(content: bytes, start: int = 0) -> Iterator[Entry]:
    """Yield the entries of a file from the index `start`. A file has at least one.

    Members are decompressed one at a time, as the iterator advances.
    """
    try:
        if not is_container(content):
            yield from [Entry(page.read, page.number) for page in read_pages(content)][start:]
            return
        leaves = expand_container(content)
    except (ImageError, MemoryError) as error:
        yield Entry.from_error(describe_error(error))
        return
    if not leaves:
        yield Entry.from_error(NO_IMAGES_REASON, is_skipped=True)
    index = 0
    for leaf in leaves:
        if index < start and leaf.header.startswith(jpeg.START_MARKER):
            index += 1  # A JPEG has one entry, so it need not be decompressed.
            continue
        if index >= MAX_ENTRIES:
            leaf = Leaf(leaf.member, error=f"after the limit of {MAX_ENTRIES} images in one file")
        entries = _list_member_entries(leaf)
        yield from islice(entries, max(start - index, 0), None)
        index += len(entries)


def read_picture(content: bytes, picture: int | None) -> StoredImage:
    """Decode the image that the row with this `picture` refers to. Raises `ImageError`."""
    for entry in iterate_entries(content, (picture or 1) - 1):
        return entry.read()
    raise ImageError(f"the file has no picture {picture}")


def describe_error(error: ImageError | MemoryError) -> str:
    """Return the `error` field of the row for which `error` was raised."""
    return str(error) if isinstance(error, ImageError) else OUT_OF_MEMORY_MESSAGE


def _list_member_entries(leaf: Leaf) -> list[Entry]:
    member = leaf.member
    if leaf.error:
        return [Entry.from_error(leaf.error, member.name, leaf.is_skipped)]
    try:
        pages = read_pages(content := member.read(member.size))
    except (ImageError, MemoryError) as error:
        return [Entry.from_error(describe_error(error), member.name)]
    sha256 = hashlib.sha256(content).hexdigest()
    return [Entry(page.read, page.number, member.name, sha256) for page in pages]


def _raise_image_error(reason: str) -> NoReturn:
    raise ImageError(reason)
