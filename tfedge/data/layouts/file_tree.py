"""Lists the files of a dataset, and resolves the paths in its annotations."""

import unicodedata
from collections.abc import Set
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import PurePosixPath, PureWindowsPath

from tfedge.data.index import group_by
from tfedge.data.splits import find_split_in_name, parse_split_name
from tfedge.errors import DataError
from tfedge.imaging.formats import has_image_extension
from tfedge.utils.files import find_files
from tfedge.utils.paths import AnyPath, BucketPath, get_path_parts, parse_path


def normalize_name(name: str) -> str:
    """Normalize letter case and Unicode, as Windows and macOS do to compare file names."""
    return unicodedata.normalize("NFC", name).casefold()


def get_stem(path: AnyPath) -> str:
    """Return the normalized stem of `path`."""
    return normalize_name(path.stem)


class FileTree:
    """The files under `source`: a directory, or one annotation file in the dataset's root."""

    def __init__(self, source: AnyPath) -> None:
        if not source.exists():
            raise DataError(f"{source} does not exist")
        source = source.absolute()
        self.annotation_file = source if source.is_file() else None
        self.root = source.parent if self.annotation_file else source
        self.root_name = normalize_name(self.root.resolve().name)

    @cached_property
    def files(self) -> list[AnyPath]:
        return find_files(self.root)

    @cached_property
    def images(self) -> list[AnyPath]:
        return list(filter(has_image_extension, self.files))

    @cached_property
    def images_by_name(self) -> dict[str, list[AnyPath]]:
        """The images in all directories, by normalized file name and by normalized stem."""
        by_name = group_by(self.images, lambda path: normalize_name(path.name))
        return group_by(self.images, get_stem) | by_name

    def list_annotation_files(self, *suffixes: str) -> list[AnyPath]:
        candidates = [self.annotation_file] if self.annotation_file else self.files
        return [path for path in candidates if path.suffix.lower() in suffixes]

    def get_directories(self, path: AnyPath) -> list[str]:
        """Return the normalized names of the directories between `root` and `path`."""
        return list(map(normalize_name, get_path_parts(path)[len(get_path_parts(self.root)) : -1]))

    def is_under(self, path: AnyPath, directories: Set[str]) -> bool:
        return not directories.isdisjoint(self.get_directories(path))

    def get_split(self, path: AnyPath) -> str:
        """Return the split that a directory (train/) or annotation file (test.json) names."""
        splits = list(map(parse_split_name, self.get_directories(path)))
        if not has_image_extension(path) and path.suffix.lower() != ".xml":
            splits.append(find_split_in_name(path.stem))
        return next(filter(None, reversed(splits)), "")

    def resolve_image(self, reference: str, annotation_file: AnyPath) -> AnyPath:
        """Return the image that `reference`, a path in `annotation_file`, refers to.

        If exactly one file matches, `reference` can differ in letter case, use backslashes, omit
        leading directories or the extension, or be an absolute path from another machine.
        """
        if isinstance(url := parse_path(reference.strip()), BucketPath):
            return url
        relative = PurePosixPath(reference.strip().replace("\\", "/"))
        with suppress(OSError):  # The name can exceed the file system's length limit.
            if (annotation_file.parent / relative).is_file():
                return annotation_file.parent / relative
        expected = [normalize_name(part) for part in relative.parts[:-1]]
        is_absolute = bool(PureWindowsPath(relative).anchor)
        matches: dict[int, list[AnyPath]] = {}  # By the number of matching parent directories.
        for path in self.images_by_name.get(normalize_name(relative.name), ()):
            actual = [self.root_name, *self.get_directories(path)]
            is_equal = map(str.__eq__, reversed(actual), reversed(expected), strict=False)
            depth = sum(takewhile(bool, is_equal))
            if depth == len(expected) or (is_absolute and depth >= len(actual) - 1):
                matches.setdefault(depth, []).append(path)
        if not matches:
            raise DataError(f"{reference} does not exist")
        image, *others = matches[max(matches)]
        if others:
            raise DataError(f"{reference} is ambiguous: it matches {image} and {others[0]}")
        return image
