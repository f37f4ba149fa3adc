"""Lists the attachments and inline images of an email."""

import email
import email.policy
import mimetypes
import re
from binascii import Error as Base64Error
from binascii import a2b_base64
from codecs import BOM_UTF8
from collections.abc import Iterator
from email.message import Message
from functools import partial
from itertools import count
from typing import Any

from tfedge.errors import ImageError
from tfedge.imaging.containers.members import (
    LimitError,
    Member,
    validate_member_count,
    validate_size,
)

# The parser takes ten times the file's size in memory, and time for each line and nesting level.
MAX_EMAIL_BYTES = 50 * 10**6
MAX_EMAIL_LINES = 1_000_000
MAX_PART_DEPTH = 20
MAX_CONTENT_HEADER_LENGTH = 2048
USED_HEADERS = "content-type", "content-disposition", "content-transfer-encoding"
# An optional mbox separator, then header fields, of which one is specific to email.
EMAIL_SIGNATURE = re.compile(
    rb"(?i)\s*+(?:From [^\r\n]*+[\r\n]++)?(?:[\w.-]++:[^\r\n]*+[\r\n]++|[ \t][^\r\n]*+[\r\n]++)*?"
    rb"(?:From|Subject|MIME-Version|Content-Type):"
)
MAX_SIGNATURE_BYTES = 2**17
DATA_URL = re.compile(rb"data:(image/[\w.+-]++);base64,([\w+/=\s]++)")


class _BoundedMessage(Message):
    """A MIME part that stops the parser as soon as a limit is exceeded."""

    def __init__(self, part_numbers: Iterator[int], policy: Any = email.policy.compat32) -> None:
        super().__init__(policy)
        self.number, self.depth = next(part_numbers), 0
        validate_member_count(self.number)

    def attach(self, payload: Any) -> None:
        payload.depth = self.depth + 1
        if payload.depth > MAX_PART_DEPTH:
            raise LimitError(f"the email is over the limit of {MAX_PART_DEPTH} levels of parts")
        super().attach(payload)

    def set_raw(self, name: str, value: str) -> None:
        if name.lower() not in USED_HEADERS or name in self:
            return  # Each lookup scans all the stored headers.
        if len(value) > MAX_CONTENT_HEADER_LENGTH:
            raise LimitError(f"a header is over the limit of {MAX_CONTENT_HEADER_LENGTH} bytes")
        text = value.encode(errors="surrogateescape").decode(errors="replace")  # RFC 6532
        super().set_raw(name, re.sub("[\r\n]", "", text).strip())


def is_email(content: bytes) -> bool:
    """Whether `content` starts with the headers of an email."""
    return bool(EMAIL_SIGNATURE.match(content[:MAX_SIGNATURE_BYTES].removeprefix(BOM_UTF8)))


def list_email_members(content: bytes) -> list[Member]:
    """List the parts other than the message's text. Forwarded emails are directories."""
    validate_size(len(content), MAX_EMAIL_BYTES, "the email")
    if content.count(b"\n") + content.count(b"\r") - content.count(b"\r\n") > MAX_EMAIL_LINES:
        raise LimitError(f"the email is over the limit of {MAX_EMAIL_LINES} lines")
    create_part: Any = partial(_BoundedMessage, count())
    content = content.removeprefix(BOM_UTF8).lstrip()
    try:
        # The newer policy takes a tenth of a second for each part with a long header.
        message = email.message_from_bytes(content, create_part, policy=email.policy.compat32)
        return list(_walk_part(message, ""))
    except (ValueError, LookupError, TypeError) as error:
        raise ImageError(f"the email is damaged ({error})") from error


def _walk_part(part: Any, prefix: str) -> Iterator[Member]:
    content_type, encoding = part.get_content_type(), part.get("Content-Transfer-Encoding", "")
    # Parsing it as unstructured text decodes the encoded words of RFC 2047.
    file_name = str(email.policy.default.header_factory("Subject", part.get_filename("")))
    name = prefix + (file_name or _create_name(f"part-{part.number}", content_type))
    if not part.is_multipart():
        content = part.get_payload(decode=True) or b""
        if file_name or content_type not in ("text/plain", "text/html"):
            yield _create_member(name, content)
        if content_type == "text/html":
            for number, url in enumerate(DATA_URL.finditer(content), 1):
                validate_member_count(number)
                url_name = _create_name(f"{name}/image-{number}", url[1].decode())
                yield _create_member(url_name, _decode_base64(url[2]))
    elif content_type == "message/rfc822" and encoding.lower() == "base64":
        # MIME forbids this encoding here, so the parser leaves the message as undecoded text.
        yield _create_member(name, _decode_base64(part.get_payload(0).get_payload(decode=True)))
    else:
        for child in part.get_payload():
            yield from _walk_part(child, f"{name}/" if content_type == "message/rfc822" else prefix)


def _create_name(stem: str, content_type: str) -> str:
    return stem + (mimetypes.guess_extension(content_type) or "")


def _create_member(name: str, content: bytes) -> Member:
    return Member(name, len(content), lambda byte_count: content[:byte_count])


def _decode_base64(text: bytes) -> bytes:
    """Decode `text`, or return it if it is invalid, so that its member gets an error."""
    try:
        return a2b_base64(text + b"==")
    except Base64Error:
        return text
