"""Lists the files in a container recursively, and selects those that can hold images."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from tfedge.errors import ImageError
from tfedge.imaging import formats
from tfedge.imaging.containers import members as limits
from tfedge.imaging.containers.archives import ZIP_SIGNATURES, list_archive_members
from tfedge.imaging.containers.emails import is_email, list_email_members
from tfedge.imaging.containers.members import LimitError, Member, validate_size

CONTAINER_EXTENSIONS = frozenset({".zip", ".docx", ".xlsx", ".eml"})
INPUT_EXTENSIONS = formats.EXTENSIONS | CONTAINER_EXTENSIONS | {".pdf"}
COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
# Why a file is skipped. Unlike an error, that does not affect the exit status.
HIDDEN_REASON = "hidden"
UNSUPPORTED_REASON = "not an image, a PDF or a supported container"
NO_IMAGES_REASON = "it contains no images"


class Leaf(NamedTuple):
    """A member that is not expanded further."""

    member: Member  # Named by its path below the outermost container.
    header: bytes = b""  # Its first `SIGNATURE_BYTES`.
    error: str | None = None  # Why it is not examined.
    is_skipped: bool = False


def may_contain_images(suffix: str, header: bytes) -> bool:
    """Whether a file's extension, or its first `SIGNATURE_BYTES`, are those of an input."""
    has_signature = formats.has_image_signature(header) or header.startswith(ZIP_SIGNATURES)
    return has_signature or suffix.lower() in INPUT_EXTENSIONS


def is_container(content: bytes) -> bool:
    """Whether `expand_container` applies to `content`."""
    return content.startswith((*ZIP_SIGNATURES, COMPOUND_FILE_SIGNATURE)) or is_email(content)


def expand_container(content: bytes) -> list[Leaf]:
    """List the members in stored order. All limits are checked before any image is decompressed.

    Raises:
        ImageError: The container is damaged or over a limit.
    """
    return list(_Expansion().walk_container(content, "", depth=1))


class _Expansion:
    """Counts what one outermost container has used of each limit."""

    def __init__(self) -> None:
        self._member_count = self._expanded_bytes = self._nested_bytes = 0

    def walk_container(self, content: bytes, prefix: str, depth: int) -> Iterator[Leaf]:
        if depth > limits.MAX_DEPTH:
            raise ImageError(f"over the limit of {limits.MAX_DEPTH} nested containers")
        if content.startswith(COMPOUND_FILE_SIGNATURE):
            raise ImageError(
                "an Office file that is encrypted, or of a format such as .doc or .msg"
            )
        is_archive = content.startswith(ZIP_SIGNATURES)
        members = list_archive_members(content) if is_archive else list_email_members(content)
        self._member_count += len(members)
        limits.validate_member_count(self._member_count)
        for member in members:
            member = member._replace(name=prefix + member.name)
            try:
                yield from self._walk_member(member, depth)
            except LimitError:
                raise
            except ImageError as error:
                yield Leaf(member, error=str(error))

    def _walk_member(self, member: Member, depth: int) -> Iterator[Leaf]:
        # Only macOS's resource forks: a sender could otherwise hide an image by its name.
        path, header = PurePosixPath(member.name), member.read(formats.SIGNATURE_BYTES)
        if path.name.startswith("._") and not may_contain_images("", header):
            yield Leaf(member, error=HIDDEN_REASON, is_skipped=True)
            return
        if not may_contain_images(path.suffix, header):
            yield Leaf(member, error=UNSUPPORTED_REASON, is_skipped=True)
            return
        self._expanded_bytes += member.size
        validate_size(self._expanded_bytes, limits.MAX_EXPANDED_BYTES, "the expanded size")
        has_container_name = path.suffix.lower() in CONTAINER_EXTENSIONS
        if header.startswith(ZIP_SIGNATURES) or has_container_name:
            self._nested_bytes += member.size
            validate_size(
                self._nested_bytes, limits.MAX_NESTED_BYTES, "the nested containers' size"
            )
            if is_container(content := member.read(member.size)):
                leaves = list(self.walk_container(content, f"{member.name}/", depth + 1))
                yield from leaves or [Leaf(member, error=NO_IMAGES_REASON, is_skipped=True)]
                return
        if member.size > limits.MAX_MEMBER_BYTES:
            raise ImageError(
                f"over the limit of {limits.MAX_MEMBER_BYTES // 10**6} MB for a member"
            )
        yield Leaf(member, header)
