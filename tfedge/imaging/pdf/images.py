"""Lists the images of a PDF: each as stored, and each partly covered one also as rendered."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from pypdfium2 import PdfImage

from tfedge.errors import ImageError
from tfedge.imaging.pdf.document import list_drawn_objects, open_document, open_page
from tfedge.imaging.pdf.patterns import extract_pattern_pages
from tfedge.imaging.pdf.provenance import DocumentProvenance, read_document_provenance
from tfedge.imaging.pdf.rendering import is_patched, render_composite
from tfedge.imaging.reading import StoredImage, read_image, validate_image_size

# Mean absolute intensity difference. Color management stays below it; a /Decode inversion does not.
MAX_COLOR_DIFFERENCE = 24

type ImageReader = Callable[[], StoredImage]


def list_pdf_images(file: bytes, max_count: int) -> list[tuple[int, ImageReader]]:
    """List (page number, reader) by page. Raises `ImageError` for none, or over `max_count`."""
    images: list[tuple[int, ImageReader]] = []
    for page_index, readers in _scan_pages_and_patterns(file, max_count):
        images += ((page_index + 1, reader) for reader in readers)
        _validate_count(len(images), max_count)
    if not images:
        raise ImageError("the PDF has no images, and its text and drawings are not analyzed")
    provenance = read_document_provenance(file)
    images.sort(key=lambda image: image[0])
    return [(number, partial(_read_with_provenance, read, provenance)) for number, read in images]


def _read_with_provenance(read: ImageReader, provenance: DocumentProvenance) -> StoredImage:
    image = read()
    declares_ai = image.metadata.declares_ai or provenance.declares_ai
    signed_files = image.headers.signed_files + provenance.signed_files
    return replace(
        image,
        metadata=image.metadata._replace(declares_ai=declares_ai),
        headers=replace(image.headers, signed_files=signed_files),
    )


def _validate_count(image_count: int, max_count: int) -> None:
    if image_count > max_count:
        raise ImageError(f"the PDF's image count is over the limit of {max_count}")


def _scan_pages_and_patterns(
    file: bytes, max_count: int
) -> Iterator[tuple[int, list[ImageReader]]]:
    yield from enumerate(_scan_pages(file, max_count))
    pattern_file, page_indices = extract_pattern_pages(file)
    if page_indices:
        yield from zip(page_indices, _scan_pages(pattern_file, max_count), strict=True)


def _scan_pages(file: bytes, max_count: int) -> list[list[ImageReader]]:
    """List each page's readers. They reopen `file`, so that no PDFium object outlives the lock."""
    readers_by_page: list[list[ImageReader]] = []
    image_count = 0
    with open_document(file) as document:
        for page_index in range(len(document)):
            readers: dict[object, ImageReader] = {}
            with open_page(document, page_index) as page:
                drawn_objects = list_drawn_objects(page)
                for index, drawn in enumerate(drawn_objects):
                    if not isinstance(image := drawn.pdf_object, PdfImage):
                        continue
                    # An image that a page draws repeatedly is listed once.
                    key = hashlib.sha256(image.get_data()).digest(), image.get_px_size()
                    readers.setdefault(key, partial(_read_stored, file, page_index, index))
                    if is_patched(drawn, drawn_objects[index + 1 :]):
                        readers[index] = partial(_read_composite, file, page_index, index)
                    _validate_count(image_count + len(readers), max_count)
            image_count += len(readers)
            readers_by_page.append(list(readers.values()))
    return readers_by_page


def _read_stored(file: bytes, page_index: int, object_index: int) -> StoredImage:
    with open_document(file) as document, open_page(document, page_index) as page:
        image = list_drawn_objects(page)[object_index].pdf_object
        validate_image_size(*image.get_px_size())
        stored = None
        if image.get_filters(skip_simple=True) in (["DCTDecode"], ["DCT"]):
            stored = read_image(bytes(image.get_data(decode_simple=True)))
        displayed = read_image(image.get_bitmap().to_pil())
    if stored is None:
        return displayed
    if stored.encoded_file and _have_same_colors(stored.pixels, displayed.pixels):
        return stored
    # The PDF, not the JPEG, defines CMYK polarity and /Decode. PDFium keeps the pixel grid.
    return replace(stored, pixels=displayed.pixels, encoded_file=None)


def _have_same_colors(stored: np.ndarray, displayed: np.ndarray) -> bool:
    if stored.shape != displayed.shape:  # The PDF misstates the size, so they cannot be compared.
        return True
    return cv2.norm(stored, displayed, cv2.NORM_L1) / stored.size <= MAX_COLOR_DIFFERENCE


def _read_composite(file: bytes, page_index: int, object_index: int) -> StoredImage:
    with open_document(file) as document, open_page(document, page_index) as page:
        image = list_drawn_objects(page)[object_index]
        validate_image_size(*image.pdf_object.get_px_size())
        return StoredImage(render_composite(page, image))
