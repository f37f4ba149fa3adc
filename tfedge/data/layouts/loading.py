"""Loads a dataset entry as an `Example`, aligning its label with the stored pixels."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from tfedge.data.index import DatasetEntry, Note, Polarity
from tfedge.data.layouts.masks import get_label_orientation, rasterize_segmentations, read_mask
from tfedge.data.layouts.padding import compute_padding_multiple, detect_padding_mode
from tfedge.errors import DataError, ImageError
from tfedge.imaging.containers.entries import read_picture
from tfedge.imaging.masks import compute_mask_boxes
from tfedge.imaging.orientation import apply_orientation, orient_boxes, orient_size
from tfedge.imaging.reading import StoredImage, read_file, read_image
from tfedge.structures import Example
from tfedge.utils.text import escape_unprintable

POLARITY_SAMPLE_SIZE = 24
MIN_CONTRAST_RATIO = 1.3  # Between the boundary contrasts of a mask's two possible rotations.
BOX_TOLERANCE = 2  # Pixels by which annotation tools exceed the image bounds.


def load_entry(entry: DatasetEntry) -> tuple[Example | None, list[Note]]:
    """Return the example and a note per repair, or None and the reason for skipping `entry`."""
    name = entry.name
    try:
        loader = _LabelLoader(entry, _read_entry_image(entry))
        example = replace(loader.load_example(), name=name, stored_image=loader.image)
    except (DataError, ImageError) as error:
        return None, [Note("skipped", name, str(error))]
    return example, [Note("repaired", name, repair) for repair in dict.fromkeys(loader.repairs)]


def _read_entry_image(entry: DatasetEntry) -> StoredImage:
    content = read_file(entry.image)
    if entry.sha256 and hashlib.sha256(content).hexdigest() != entry.sha256:
        raise DataError("the file has changed since it was reviewed")
    return read_picture(content, entry.picture) if entry.picture else read_image(content)


def load_entries(
    entries: Iterable[DatasetEntry], reported: set[Note] | None = None
) -> Iterator[tuple[DatasetEntry, Example]]:
    """Yield the entries that load. Notes that are not in `reported` are logged and added to it."""
    reported = set() if reported is None else reported
    for entry in entries:
        example, notes = load_entry(entry)
        for note in sorted(set(notes) - reported):
            reported.add(note)
            logging.getLogger(__name__).warning("%s", escape_unprintable(note))
        if example is not None:
            yield entry, example


def infer_label(entry: DatasetEntry) -> bool | None:
    """Return whether `entry` is tampered, without its image; None if its mask is unreadable."""
    if entry.tampered is None and entry.mask is not None:
        with suppress(DataError, ImageError):
            return bool(read_mask(entry.mask, entry.polarity, entry.authentic_colors)[0].any())
    return entry.tampered


def infer_polarity(entries: Sequence[DatasetEntry]) -> Polarity:
    """Infer the polarity from a sample of the masks; raise `DataError` if they appear inverted."""
    masked, areas = [entry for entry in entries if entry.mask and entry.polarity == "auto"], []
    for entry in masked[:: max(1, len(masked) // POLARITY_SAMPLE_SIZE)]:
        assert entry.mask is not None
        with suppress(DataError, ImageError):  # Reported when the entry is loaded.
            mask, ignored = read_mask(entry.mask, "auto", entry.authentic_colors)
            if ignored is not None:
                return "classes"  # Then 255 is ignored in the masks of authentic images too.
            areas += [mask.mean()] if mask.any() else []
    if len(areas) >= 3 and np.mean(np.array(areas) > 0.5) >= 0.8:
        raise DataError(
            "most masks are mostly white, as if black marked the tampered region; "
            "pass `--edit-colour black` or `--edit-colour white`"
        )
    return "auto"


class _LabelLoader:
    """Maps the label of `entry` to the stored pixels of `image`, and collects `repairs`."""

    def __init__(self, entry: DatasetEntry, image: StoredImage) -> None:
        self.entry, self.image, self.repairs = entry, image, list[str]()
        self.size = height, width = image.pixels.shape[:2]
        upright_size = orient_size(height, width, image.orientation)
        self.label_size = entry.annotated_size if all(entry.annotated_size) else upright_size
        if self.label_size not in (self.size, upright_size):
            annotated_size = "{1}x{0}".format(*self.label_size)
            raise DataError(f"it is {width}x{height}, but annotated as {annotated_size}")

    def load_example(self) -> Example:
        entry, pixels, ignored = self.entry, self.image.pixels, None
        tampered_example = Example(pixels, True, manipulation_type=entry.manipulation_type)
        if entry.mask:
            try:
                mask, ignored = read_mask(entry.mask, entry.polarity, entry.authentic_colors)
            except ImageError as error:
                raise DataError(f"its mask {entry.mask.name}: {error}") from error
            if ignored is not None and not mask.any() and entry.tampered is None:
                self.repairs.append(
                    "it is labelled authentic: other masks contain class ids, so 255 means ignore "
                    "(with `--edit-colour white`, it means tampered in a mask with no class)"
                )
            align = self._find_alignment(mask)
            mask, ignored = align(mask), ignored if ignored is None else align(ignored).copy()
            if entry.boxes and (omitted := self._find_omitted_boxes(mask)):
                boxes = np.array([*compute_mask_boxes(mask), *omitted], np.float32)
                return replace(tampered_example, boxes=boxes)
        elif entry.segmentations:
            mask = rasterize_segmentations(entry.segmentations, *self.label_size)
            mask = self._find_alignment(mask)(mask)
        elif entry.boxes:
            return replace(tampered_example, boxes=self._load_boxes())
        else:
            return tampered_example if entry.tampered else Example.create_authentic(pixels)

        if entry.tampered and not mask.any():
            raise DataError("it is labelled tampered, but its mask is empty")
        if entry.tampered is False and mask.any():
            raise DataError("it is labelled authentic, but its mask has a tampered region")
        manipulation_type = entry.manipulation_type if mask.any() else "untouched"
        example = Example.from_mask(pixels, np.ascontiguousarray(mask), manipulation_type)
        return replace(example, ignored=ignored)

    def _get_orientation(self, label_size: Sequence[int]) -> int:
        if (orientation := get_label_orientation(self.image, label_size)) != 1:
            self.repairs.append("its label is assumed to be upright, after the EXIF orientation")
        return orientation

    def _load_boxes(self) -> np.ndarray:
        """Return the boxes (G, 4) in stored pixels."""
        orientation, (height, width) = self._get_orientation(self.label_size), self.label_size
        scale = np.array([width, height, width, height])
        clipped = np.clip(self.entry.boxes, 0, scale)
        for box, corners in zip(self.entry.boxes, clipped, strict=True):
            if not (corners[2:] - corners[:2] >= 1).all():
                raise DataError(f"its XYXY box {box} covers no pixel of {width}x{height}")
        if abs(clipped - self.entry.boxes).max() > BOX_TOLERANCE:
            self.repairs.append("a box exceeded the image bounds and was clipped")
        boxes = orient_boxes(clipped / scale, orientation) * np.tile(self.size[::-1], 2)
        return boxes.astype(np.float32)

    def _find_omitted_boxes(self, mask: np.ndarray) -> list[tuple]:
        """Return the annotated boxes in which `mask` is empty. Only then do their repairs count."""
        box_loader = _LabelLoader(self.entry, self.image)
        omitted = [
            (x0, y0, x1, y1)
            for x0, y0, x1, y1 in box_loader._load_boxes()
            if not mask[round(y0) : round(y1), round(x0) : round(x1)].any()
        ]
        if omitted:
            self.repairs += box_loader.repairs
            self.repairs.append("its mask omits an annotated box, so its label is boxes only")
        return omitted

    def _find_alignment(self, mask: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the rotation or padding that aligns `mask` with the stored pixels."""
        orientation = self._get_orientation(mask.shape)
        if orientation != 1 or mask.shape == self.size:
            return partial(apply_orientation, orientation=orientation)
        pixels, (height, width) = self.image.pixels, self.size
        mismatch = f"it is {width}x{height}, but its mask is {mask.shape[1]}x{mask.shape[0]}"
        if multiple := compute_padding_multiple(mask.shape, self.size):
            mode = detect_padding_mode(pixels, *mask.shape)
            if mode is None or self.image.orientation != 1:
                raise DataError(f"{mismatch}, and its pixels do not show that it was padded")
            self.repairs.append(f"its mask was padded to a multiple of {multiple}, like the image")
            # The network padded its own copy of the mask in this way, then inpainted that copy.
            widths = (0, height - mask.shape[0]), (0, width - mask.shape[1])
            return partial(np.pad, pad_width=widths, mode=mode)
        if mask.shape != (width, height):
            raise DataError(mismatch)
        contrasts = {k: _compute_boundary_contrast(pixels, np.rot90(mask, k)) for k in (-1, 1)}
        worst, best = sorted(contrasts, key=contrasts.__getitem__)
        if contrasts[best] <= MIN_CONTRAST_RATIO * contrasts[worst]:
            raise DataError(f"{mismatch}, and the direction of its rotation is ambiguous")
        direction = "clockwise" if best < 0 else "anticlockwise"
        self.repairs.append(f"its mask was rotated 90° {direction}, to match the image's edges")
        return partial(np.rot90, k=best)


def _compute_boundary_contrast(pixels: np.ndarray, mask: np.ndarray) -> float:
    kernel = np.ones((3, 3), np.uint8)
    boundary = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_GRADIENT, kernel)
    return float(sum(cv2.mean(cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, kernel), boundary)))
