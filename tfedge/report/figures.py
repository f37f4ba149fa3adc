"""Renders an image with its boxes, and crops of it, as buttons that open the viewer."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import product
from typing import NamedTuple

import numpy as np

from tfedge.report.thumbnails import EncodedImage
from tfedge.structures import PixelBox

# In CSS pixels, as in page.css. Labels that are disjoint at the minimum size remain so above it.
LABEL_SIZE = (28, 20)
MIN_DISPLAYED_SIDE = 280


class Mark(NamedTuple):
    """A box that is drawn over an image."""

    box: PixelBox
    css_class: str
    label: str = ""  # At most three characters.
    source: PixelBox | None = None  # A line joins it to `box`.


def render_image(
    image: EncodedImage,
    name: str,
    marks: Sequence[Mark] = (),
    overlay: str | None = None,
    original: str = "",
) -> str:
    """Render the thumbnail of `image` under `overlay` and `marks`.

    Args:
        image: The image.
        name: Its description, unescaped.
        marks: In the pixels of the full-resolution image.
        overlay: A data URL.
        original: The full-resolution image: "#" and the id of a template, or a relative URL.
    """
    size = np.array([image.width, image.height])
    html = f'<img loading="lazy" alt="" class="mark" src="{overlay}">' if overlay else ""
    lines, labels, labelled = [], "", [mark for mark in marks if mark.label]
    for mark in marks:
        x0, y0, x1, y1 = box = mark.box / np.tile(size, 2)
        style = f"left:{x0:.3%};top:{y0:.3%};width:{x1 - x0:.3%};height:{y1 - y0:.3%}"
        html += f'<span class="mark box {mark.css_class}" style="{style}"></span>'
        if mark.source:
            source = mark.source / np.tile(size, 2)
            lines.append(_render_line(_find_endpoint(source, box), _find_endpoint(box, source)))
    for mark, point in zip(labelled, _position_labels(labelled, size), strict=True):
        style = "--x:{:.3%};--y:{:.3%}".format(*point)
        labels += f'<span class="mark label {mark.css_class}" style="{style}">{mark.label}</span>'
        if not np.allclose(point, corner := mark.box[:2] / size):
            lines.append(_render_line(point, corner, f"leader {mark.css_class}"))
    html += f'<svg class="mark" aria-hidden="true">{"".join(lines)}</svg>' if lines else ""
    return f"""<button class="picture" style="--shape:{image.width}/{image.height}" \
data-size="{image.width} {image.height}" data-original="{escape(original)}">
<img loading="lazy" alt="{escape(name)}" src="{image.thumbnail}">{html}{labels}</button>"""


def render_crop(image: EncodedImage, mark: Mark, caption: str, image_index: int = 0) -> str:
    """Render the crop of `mark`, which is in the card's image number `image_index`."""
    if mark.box not in image.crops:
        return ""
    box = " ".join(map(str, mark.box))
    return f"""<button class="crop" data-image="{image_index}" data-box="{box}">
<img loading="lazy" alt="The {caption}, enlarged" src="{image.crops[mark.box]}">
{render_label(mark)} {caption}</button>"""


def render_label(mark: Mark) -> str:
    """Render the label of `mark` for use in text."""
    return f'<span class="label {mark.css_class}">{mark.label}</span>'


def _position_labels(marks: Sequence[Mark], size: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the normalized bottom left point of each label: the free one nearest to its box."""
    label_size = np.minimum(LABEL_SIZE / size * size.max() / MIN_DISPLAYED_SIDE, 1)
    minimum, maximum = (0, label_size[1]), (1 - label_size[0], 1)
    steps = range(-len(marks), len(marks) + 1)
    offsets = np.array(sorted(product(steps, steps), key=np.linalg.norm)) * label_size
    points = np.zeros((0, 2))
    for mark in marks:
        candidates = ((mark.box[:2] / size).clip(minimum, maximum) + offsets).clip(minimum, maximum)
        overlaps = (abs(candidates[:, None] - points) < label_size - 1e-9).all(axis=2).sum(axis=1)
        points = np.vstack([points, candidates[overlaps.argmin()]])
        yield points[-1]


def _find_endpoint(box: np.ndarray, other_box: np.ndarray) -> np.ndarray:
    """Return the point of `box` that is nearest to the center of `other_box`."""
    return ((other_box[:2] + other_box[2:]) / 2).clip(box[:2], box[2:])


def _render_line(start: np.ndarray, end: np.ndarray, css_class: str = "source") -> str:
    coordinates = 'x1="{:.3%}" y1="{:.3%}" x2="{:.3%}" y2="{:.3%}"'.format(*start, *end)
    return f'<line class="{css_class}" {coordinates}/>'
