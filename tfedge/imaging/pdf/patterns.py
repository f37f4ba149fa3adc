"""Converts tiling patterns to pages, since PDFium provides only a resampled rendering of them."""

import io
from collections.abc import Iterator
from typing import Any

import pikepdf

from tfedge.errors import ImageError

HIDDEN_FLAG = 2  # Of an annotation's /F.


def extract_pattern_pages(file: bytes) -> tuple[bytes, list[int]]:
    """Build a PDF with one page for each tiling pattern that a page of `file` paints with.

    Returns:
        That PDF, and the source page's index for each of its pages. Both are empty if there is no
        such pattern.
    """
    try:
        with pikepdf.open(io.BytesIO(file)) as document:
            if not any(map(_is_tiling_pattern, document.objects)):
                return b"", []
            patterns = [
                (page_index, stream, resources)
                for page_index, page in enumerate(document.pages)
                for stream, resources in _walk_page(page)
                if _is_tiling_pattern(stream)
            ]
            if not patterns:
                return b"", []
            page_count = len(document.pages)
            for _, stream, resources in patterns:
                page = document.add_blank_page()
                page.Contents, page.Resources, page.MediaBox = stream, resources, stream.BBox
            del document.pages[:page_count]
            document.save(output := io.BytesIO(), compress_streams=False)
            return output.getvalue(), [page_index for page_index, *_ in patterns]
    except (pikepdf.PikepdfError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise ImageError(f"the PDF is damaged ({error})") from error


def _is_tiling_pattern(pdf_object: Any) -> bool:
    return isinstance(pdf_object, pikepdf.Stream) and pdf_object.get("/PatternType") == 1


def _walk_page(page: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each content stream that `page` draws, with its resources."""
    visited: set[tuple[int, int]] = set()
    yield from _walk_stream(page.obj, page.resources, visited)
    for annotation in filter(None, page.obj.get("/Annots", ())):
        appearance = annotation.get("/AP", {}).get("/N")
        if isinstance(appearance, pikepdf.Dictionary):
            appearance = appearance.get(annotation.get("/AS", "/Off"))
        if appearance is not None and not int(annotation.get("/F", 0)) & HIDDEN_FLAG:
            yield from _walk_stream(appearance, page.resources, visited)


def _walk_stream(
    stream: Any, parent_resources: Any, visited: set[tuple[int, int]]
) -> Iterator[tuple[Any, Any]]:
    if stream.objgen in visited:
        return
    visited.add(stream.objgen)
    resources = stream.get("/Resources", parent_resources)
    yield stream, resources
    for instruction in pikepdf.parse_content_stream(stream, "Do scn SCN"):
        operands = instruction.operands
        if operands and isinstance(operands[-1], pikepdf.Name):
            category = "/XObject" if str(instruction.operator) == "Do" else "/Pattern"
            child = resources.get(category, {}).get(str(operands[-1]))
            is_form = child is not None and child.get("/Subtype") == "/Form"
            if is_form or _is_tiling_pattern(child):
                yield from _walk_stream(child, resources, visited)
