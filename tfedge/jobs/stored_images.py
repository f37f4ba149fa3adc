"""Decodes the images of stored rows again, for the report and the reuse index."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tfedge.errors import ImageError
from tfedge.imaging.containers.entries import iterate_entries
from tfedge.imaging.reading import StoredImage, read_file
from tfedge.report.text import Row
from tfedge.utils.paths import AnyPath, is_object_store

type StoredFile = tuple[AnyPath, list[Row]]  # A resolved path, and every row of that file.


def map_on_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order, using one thread per core."""
    thread_count = os.process_cpu_count() or 1
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=2 * thread_count)


def read_regular_file(path: AnyPath) -> tuple[bytes, str | None]:
    """Return the content of `path` and its SHA-256, or `b""` and None if it cannot be read."""
    with suppress(ImageError, OSError):
        # A pipe can be read only once, so it never counts as unchanged.
        if is_object_store(path) or path.is_file():
            return (content := read_file(path)), hashlib.sha256(content).hexdigest()
    return b"", None


def is_failure(row: Row) -> bool:
    """Return whether `row` has an error, other than being skipped."""
    return bool(row["error"]) and not row["skipped"]


def has_recovered_image(file: StoredFile) -> bool:
    """Return whether an image that failed can now be decoded, as after installing an extra."""
    path, rows = file
    if not any(map(is_failure, rows)):
        return False
    for row, entry in zip(rows, iterate_entries(read_regular_file(path)[0]), strict=False):
        with suppress(ImageError):
            if is_failure(row) and entry.read():
                return True
    return False


def map_stored_images[T](
    function: Callable[[Row, StoredImage | None], T], file: StoredFile
) -> list[T]:
    """Call `function` on each row and its image, which is None on an error or a changed file."""
    path, rows = file
    has_images = not all(row["error"] for row in rows)
    content, sha256 = read_regular_file(path) if has_images else (b"", None)
    entries = iterate_entries(content) if sha256 and sha256 == rows[0]["sha256"] else iter(())
    results = []
    for row in rows:
        entry, image = next(entries, None), None
        with suppress(ImageError):
            image = entry.read() if entry and not row["error"] else None
        results.append(function(row, image))
    return results
