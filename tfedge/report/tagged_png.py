"""Writes PNGs with a tag that identifies their content, so that no other file is replaced."""

import numpy as np
from PIL import Image, PngImagePlugin

from tfedge.errors import DataError, ImageError
from tfedge.imaging.reading import open_image
from tfedge.utils.files import write_atomically
from tfedge.utils.paths import AnyPath


def read_png_tag(path: AnyPath) -> str | None:
    """Return the tag given to `write_tagged_png`, or None if tfedge did not write `path`."""
    try:
        with open_image(path) as image:
            return image.info.get("Source", "") if image.info.get("Software") == "tfedge" else None
    except ImageError:
        return None


def validate_png_path(path: AnyPath, tag: str) -> None:
    """Raise `DataError` unless `path` is a new .png file, or an earlier output with `tag`."""
    if path.suffix.lower() != ".png":
        raise DataError(f"the {tag} path must end in .png; received {path}")
    if path.exists() and read_png_tag(path) not in (tag, ""):
        raise DataError(f"{path} would be overwritten, and is not a tfedge {tag}")


def write_tagged_png(path: AnyPath, pixels: np.ndarray, tag: str) -> None:
    """Write uint8 `pixels` of shape (H, W) or (H, W, 3) atomically."""
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Software", "tfedge")
    chunks.add_text("Source", tag)
    with write_atomically(path) as partial_path:
        Image.fromarray(pixels).save(partial_path, "PNG", compress_level=1, pnginfo=chunks)
