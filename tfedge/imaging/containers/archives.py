"""Lists the members of a ZIP archive, such as a .docx or .xlsx file."""

import io
import zipfile
import zlib
from functools import partial

from tfedge.errors import ImageError
from tfedge.imaging.containers.members import Member, validate_member_count

ZIP_SIGNATURES = b"PK\x03\x04", b"PK\x05\x06"  # The second starts an empty archive.
DIRECTORY_ENTRY_SIGNATURE = b"PK\x01\x02"
ENCRYPTION_FLAG = 1
OFFICE_MANIFEST = "[Content_Types].xml"
OFFICE_MARKUP_SUFFIXES = ".xml", ".rels", ".vml"
ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError


def list_archive_members(content: bytes) -> list[Member]:
    """List the files in archive order, without the markup of an Office document."""
    # Before parsing, which takes seconds and gigabytes for millions of entries.
    validate_member_count(content.count(DIRECTORY_ENTRY_SIGNATURE))
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except ZIP_ERRORS as error:
        raise ImageError(f"the ZIP archive is damaged or truncated ({error})") from error
    markup_suffixes = OFFICE_MARKUP_SUFFIXES if OFFICE_MANIFEST in archive.namelist() else ()
    return [
        Member(info.filename, info.file_size, partial(_read_member, archive, info))
        for info in archive.infolist()
        if not (info.is_dir() and not info.file_size)
        and not info.filename.endswith(markup_suffixes)
    ]


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, byte_count: int) -> bytes:
    if info.flag_bits & ENCRYPTION_FLAG:
        raise ImageError("the member is encrypted")
    # For other methods, `zipfile` decompresses without a bound, whatever size is declared.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ImageError(f"ZIP compression method {info.compress_type} is unsupported; use Deflate")
    try:
        with archive.open(info) as file:
            return file.read(byte_count)
    except ZIP_ERRORS as error:
        raise ImageError(f"the member is damaged or truncated ({error})") from error
