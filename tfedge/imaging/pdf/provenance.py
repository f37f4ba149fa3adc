"""Reads what a PDF states about itself, which applies to each of its images."""

import io
import zlib
from contextlib import suppress
from typing import NamedTuple

import pikepdf

from tfedge.imaging.ai_labels import has_ai_label

MAX_XMP_BYTES = 64 * 2**20  # Decompressed.


class DocumentProvenance(NamedTuple):
    """The document's contribution to the fields of `Metadata` and `Headers` with these names."""

    declares_ai: bool
    signed_files: tuple[bytes, ...]


def read_document_provenance(file: bytes) -> DocumentProvenance:
    """Read the PDF's AI labels, and whether it has a C2PA manifest. Damaged entries are ignored."""
    with pikepdf.open(io.BytesIO(file)) as document:
        # The catalog's associated files are an array, or a single file specification.
        associated = document.Root.get("/AF")
        is_signed = any(
            isinstance(entry, pikepdf.Dictionary)
            and entry.get("/AFRelationship") == pikepdf.Name.C2PA_Manifest
            for entry in (associated if isinstance(associated, pikepdf.Array) else [associated])
        )
        info = document.trailer.get("/Info")
        label = info.get("/AIGC") if isinstance(info, pikepdf.Dictionary) else None
        declares_ai = isinstance(label, pikepdf.String) and has_ai_label(
            "AIGC", bytes(label).replace(b"\0", b"")
        )
        if isinstance(xmp := document.Root.get("/Metadata"), pikepdf.Stream):
            with suppress(pikepdf.PikepdfError, zlib.error):
                text = xmp.read_raw_bytes()
                if "/Filter" in xmp:  # `read_bytes` has no size limit.
                    text = zlib.decompressobj().decompress(text, MAX_XMP_BYTES)
                declares_ai |= has_ai_label("xmp", text)
    return DocumentProvenance(declares_ai, (file,) if is_signed else ())
