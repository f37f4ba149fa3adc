"""The index of a dataset: which files belong together, and what their labels are."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, NamedTuple

from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath

type Polarity = Literal["auto", "white", "black", "green", "classes"]  # See `masks.read_mask`.
type Box = tuple[float, ...]  # x0, y0, x1, y1 in pixels
type Color = tuple[int, ...]  # Red, green and blue.

# The names of the two classes in directories and annotations.
_TAMPERED = "tampered tamper forged forgery fake edited manipulated positive tp sp"
_AUTHENTIC = "untouched untampered authentic original originals real pristine genuine negative au"
TAMPERED_NAMES, AUTHENTIC_NAMES = frozenset(_TAMPERED.split()), frozenset(_AUTHENTIC.split())


@dataclass(frozen=True)
class DatasetEntry:
    """One image and its label: a mask file, COCO segmentations, boxes, or `tampered` alone."""

    image: AnyPath
    tampered: bool | None  # If None, the image is tampered unless `mask` is empty.
    mask: AnyPath | None = None
    polarity: Polarity = "auto"
    authentic_colors: tuple[Color, ...] = ()  # Classes in `mask` that are not tampered.
    segmentations: tuple[list | dict, ...] = ()
    boxes: tuple[Box, ...] = ()
    annotated_size: tuple[int, ...] = (0, 0)  # The stated (height, width); 0 if unspecified.
    manipulation_type: str = ""
    sources: tuple[str, ...] = ()  # Source images. Entries that share one are in the same split.
    split: str = ""  # As specified by the dataset's own files.
    paper_split: str = ""  # "train" or "test", if the paper used the entire dataset as one split.
    picture: int | None = None  # The image's number, from 1, in a file of several images.
    sha256: str = ""  # Of the file that was labelled, if that is known.

    @property
    def picture_suffix(self) -> str:
        return f"#{self.picture}" if self.picture else ""

    @property
    def name(self) -> str:
        return f"{self.image}{self.picture_suffix}"


class Note(NamedTuple):
    """A diagnostic about one input file, as summary.json stores it."""

    action: Literal["skipped", "repaired"]
    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.action} {self.path}: {self.reason}"


@dataclass
class DatasetIndex:
    """The usable entries of a dataset, with a note for every skipped or repaired file."""

    root: AnyPath  # Absolute, because workers can have another working directory.
    display_root: AnyPath  # `root` as the user specified it.
    layout: str = ""
    entries: list[DatasetEntry] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # Images of neither class, such as generated ones. `manipulation_type` says what they are.
    unlabelled: list[DatasetEntry] = field(default_factory=list)
    # The number of images that `notes` report as skipped, by `DatasetEntry.tampered`.
    skipped: Counter[bool | None] = field(default_factory=Counter)

    def skip(
        self, location: object, reason: str, tampered: bool | None = None, image_count: int = 1
    ) -> None:
        """Record that `location` is skipped, with `image_count` images of class `tampered`."""
        self.notes.append(Note("skipped", str(location), reason))
        self.skipped[tampered] += image_count

    def skip_unused_masks(self, masks: Iterable[AnyPath]) -> None:
        for mask in sorted(masks):
            self.skip(mask, "a mask that belongs to no image", image_count=0)

    @contextmanager
    def skip_on_error(self, location: object, image_count: int = 1) -> Iterator[SimpleNamespace]:
        """Call `skip` instead of raising if the block fails to parse an annotation.

        The block sets `tampered` on the yielded object as soon as it knows the class.
        """
        pending = SimpleNamespace(tampered=None)
        try:
            yield pending
        except KeyError as error:
            self.skip(location, f"an entry has no key {error}", pending.tampered, image_count)
        except (DataError, TypeError, ValueError, AttributeError, OverflowError) as error:
            reason = str(error) if isinstance(error, DataError) else f"malformed: {error!r}"
            self.skip(location, reason, pending.tampered, image_count)

    def merge_duplicates(self) -> None:
        """Merge the boxes of entries with the same image; skip it if other fields conflict."""
        merged: dict[str, DatasetEntry] = {}
        conflicts = set()
        for entry in self.entries:
            first = merged.get(entry.name, entry)
            boxes = tuple(dict.fromkeys(first.boxes + entry.boxes))
            merged[entry.name] = replace(first, boxes=boxes, split=first.split or entry.split)
            if merged[entry.name] != replace(entry, boxes=boxes, split=entry.split or first.split):
                conflicts.add(entry.name)
        for name in sorted(conflicts):
            self.skip(name, "it is listed more than once, with conflicting labels")
        self.entries = [entry for entry in merged.values() if entry.name not in conflicts]

    def get_image_name(self, entry: DatasetEntry) -> str:
        """Return the path of the image relative to `root`."""
        if isinstance(entry.image, Path) and isinstance(self.root, Path):
            return Path(os.path.relpath(entry.image, self.root)).as_posix() + entry.picture_suffix
        return entry.name.removeprefix(f"{self.root}/")

    def shorten_paths(self, note: Note) -> Note:
        """Replace `root` with `display_root` throughout `note`."""
        prefix = os.path.join(str(self.root), "")
        display = "" if self.display_root == Path() else os.path.join(str(self.display_root), "")
        return Note(note.action, *(text.replace(prefix, display) for text in note[1:]))


def group_by[T, K](values: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `values` by key, preserving their order."""
    groups: dict[K, list[T]] = {}
    for value in values:
        groups.setdefault(get_key(value), []).append(value)
    return groups


def format_reasons(notes: list[Note]) -> str:
    """Format the first notes as indented lines, to append to an error message."""
    return "".join(f"\n  {note.path}: {note.reason}" for note in notes[:5])
