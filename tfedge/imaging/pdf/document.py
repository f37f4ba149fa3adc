"""Opens a PDF with PDFium, and lists the objects that a page draws."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from ctypes import c_int
from typing import NamedTuple

from pypdfium2 import PdfDocument, PdfImage, PdfiumError, PdfMatrix, PdfObject, PdfPage, raw

from tfedge.errors import ImageError

_pdfium_lock = threading.Lock()  # PDFium is not thread-safe, even across documents.


class DrawnObject(NamedTuple):
    """An image or a filled path, with its position on the page."""

    pdf_object: PdfObject
    matrix: PdfMatrix  # Object space to page space.
    bounds: tuple[float, float, float, float]  # Left, bottom, right, top, in page space.


@contextmanager
def open_document(file: bytes) -> Iterator[PdfDocument]:
    """Open `file` under the PDFium lock. PDFium's errors become `ImageError`."""
    try:
        with _pdfium_lock, closing(PdfDocument(file)) as document:
            yield document
    except PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise ImageError("the PDF is locked with a password") from error
        raise ImageError(f"the PDF is damaged ({error})") from error


@contextmanager
def open_page(document: PdfDocument, page_index: int) -> Iterator[PdfPage]:
    """Open a page unrotated, with its form fields and annotations merged into its content."""
    with closing(document[page_index]) as page:
        page.set_rotation(0)
        if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_FAIL:
            raise PdfiumError(f"cannot read the annotations of page {page_index + 1}")
    with closing(document[page_index]) as page:  # Flattening takes effect on reload.
        yield page


def list_drawn_objects(page: PdfPage) -> list[DrawnObject]:
    """List the page's images and filled paths in drawing order, those in form XObjects included."""
    return list(_walk_objects(page, page.get_objects(max_depth=1), PdfMatrix()))


def _walk_objects(
    page: PdfPage, pdf_objects: Iterable[PdfObject], to_page: PdfMatrix
) -> Iterator[DrawnObject]:
    for pdf_object in pdf_objects:
        if pdf_object.type == raw.FPDF_PAGEOBJ_FORM:
            children = page.get_objects(max_depth=1, form=pdf_object)
            yield from _walk_objects(page, children, pdf_object.get_matrix().multiply(to_page))
        elif isinstance(pdf_object, PdfImage) or _is_filled_path(pdf_object):
            matrix = pdf_object.get_matrix().multiply(to_page)
            yield DrawnObject(pdf_object, matrix, to_page.on_rect(*pdf_object.get_bounds()))


def _is_filled_path(pdf_object: PdfObject) -> bool:
    fill_mode = c_int()
    is_path = raw.FPDFPath_GetDrawMode(pdf_object, fill_mode, c_int())
    return bool(is_path) and fill_mode.value != raw.FPDF_FILLMODE_NONE
