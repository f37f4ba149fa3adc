"""The members of a container, and the limits on them."""

from collections.abc import Callable
from typing import NamedTuple

from tfedge.errors import ImageError

MAX_DEPTH = 5  # Containers within one another, including the outermost.
MAX_MEMBER_BYTES = 128 * 10**6  # Of one image or PDF.
# These three apply to the outermost container, together with everything nested in it.
MAX_MEMBERS = 2000
MAX_EXPANDED_BYTES = 2 * 10**9
MAX_NESTED_BYTES = 256 * 10**6  # Nested containers stay in memory, whereas images do not.


class Member(NamedTuple):
    """A file in a container."""

    name: str  # A path with slashes, which is only displayed, never opened.
    size: int  # `read` returns at most this many bytes.
    read: Callable[[int], bytes]  # Returns that many leading bytes, or raises `ImageError`.


class LimitError(ImageError):
    """A limit on the outermost container is exceeded, so none of it is examined."""


def validate_member_count(member_count: int) -> None:
    """Raise `LimitError` if `member_count` exceeds `MAX_MEMBERS`."""
    if member_count > MAX_MEMBERS:
        raise LimitError(f"the container is over the limit of {MAX_MEMBERS} members")


def validate_size(byte_count: int, max_bytes: int, description: str) -> None:
    """Raise `LimitError`, naming `description`, if `byte_count` exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise LimitError(f"{description} is over the limit of {max_bytes // 10**6} MB")
