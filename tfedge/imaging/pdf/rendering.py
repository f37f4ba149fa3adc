"""Renders what a page shows over one of its images, on that image's pixel grid."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
from pypdfium2 import PdfBitmap, PdfMatrix, PdfPage, raw

from tfedge.imaging.pdf.document import DrawnObject

MIN_OVERLAP = 1.0  # Points. Adjacent strips of one scan overlap by less.
# Pixels. PDFium rounds an image's extent outward, so a rounding error would make it resample.
INSET = 0.01


def is_patched(image: DrawnObject, later_objects: Sequence[DrawnObject]) -> bool:
    """Whether one of `later_objects`, no larger than `image`, covers part of it."""
    matrix = image.matrix
    if not later_objects or matrix.a * matrix.d == matrix.b * matrix.c:  # It has no area.
        return False
    bounds = np.array([drawn.bounds for drawn in (image, *later_objects)])
    starts, ends = bounds[:, :2], bounds[:, 2:]
    overlaps = np.minimum(ends[1:], ends[0]) - np.maximum(starts[1:], starts[0])
    areas = (ends - starts).prod(axis=1)
    return bool(((overlaps > MIN_OVERLAP).all(axis=1) & (areas[1:] <= areas[0])).any())


def render_composite(page: PdfPage, image: DrawnObject) -> np.ndarray:
    """Render the area of `image` as (H, W, 3), one output pixel per stored pixel."""
    width, height = image.pdf_object.get_px_size()
    left, _, _, top = page.get_bbox()
    # PDFium applies the matrix after its own, which puts the origin at the page's top left.
    to_page = PdfMatrix(1, 0, 0, -1, left, top)
    to_pixels = PdfMatrix(width - 2 * INSET, 0, 0, 2 * INSET - height, INSET, height - INSET)
    matrix = to_page.multiply(_invert_matrix(image.matrix)).multiply(to_pixels)
    bitmap = PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
    with closing(bitmap):
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
        clip = raw.FS_RECTF(0, 0, width, height)
        raw.FPDF_RenderPageBitmapWithMatrix(
            bitmap, page, matrix.to_raw(), clip, raw.FPDF_REVERSE_BYTE_ORDER
        )
        return bitmap.to_numpy().copy()


def _invert_matrix(matrix: PdfMatrix) -> PdfMatrix:
    homogeneous = np.column_stack([np.reshape(matrix.get(), (3, 2)), (0, 0, 1)])
    return PdfMatrix(*np.linalg.inv(homogeneous)[:, :2].flat)
