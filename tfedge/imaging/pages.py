"""Lists the images in a file: TIFF pages, animation frames, or the images embedded in a PDF."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tfedge.errors import ImageError
from tfedge.imaging import formats, jpeg
from tfedge.imaging.reading import StoredImage, decode_frame, open_image, read_image

MAX_PAGES = 1000


class Page(NamedTuple):
    """One image in a file, decoded on demand."""

    number: int | None  # From 1, or None in a single-image file. Images on one PDF page share it.
    read: Callable[[], StoredImage]  # Can raise `ImageError`.


def read_pages(file: bytes) -> list[Page]:
    """List the images in `file`. Raises `ImageError` if it has none, or over `MAX_PAGES`."""
    if formats.is_pdf(file):
        from tfedge.imaging.pdf.images import list_pdf_images  # Loads two native libraries.

        return [Page(*image) for image in list_pdf_images(file, MAX_PAGES)]
    with open_image(file) as image:
        # The other frames of a JPEG are previews and gain maps, which viewers do not show.
        frame_count = 1 if file.startswith(jpeg.START_MARKER) else getattr(image, "n_frames", 1)
        if frame_count > MAX_PAGES:
            raise ImageError(f"it has {frame_count} images, over the limit of {MAX_PAGES}")
        frames = []
        for frame in range(frame_count):
            if image.format == "TIFF":
                image.seek(frame)
            if not formats.is_preview(image):
                frames.append(frame)
    if frames in ([], [0]):
        return [Page(None, partial(read_image, file))]
    return [Page(n, partial(_read_frame, file, frame)) for n, frame in enumerate(frames, 1)]


def _read_frame(file: bytes, frame: int) -> StoredImage:
    with open_image(file) as image:
        image.seek(frame)
        return decode_frame(file, image)
