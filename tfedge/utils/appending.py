"""Files that grow by appending, on a local disk or in a bucket."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from tfedge.utils.files import upload_atomically, write_atomically
from tfedge.utils.paths import AnyPath, BucketPath, resolve_path

MIN_WRITE_INTERVAL = 1.0  # Seconds. Cloud Storage rejects more frequent writes to one object.
MIN_UPLOAD_INTERVAL = 10.0  # Seconds.
UPLOAD_INTERVAL_FRACTION = 0.2  # Of the time from opening the file to its last upload.


class AppendableFile:
    """A local file, whose writes survive a kill of this process as soon as they return."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def rewrite(self, chunks: Iterable[bytes]) -> None:
        """Replace the content atomically."""
        with write_atomically(self._path) as partial_path, partial_path.open("wb") as file:
            file.writelines(chunks)

    def append(self, content: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(content)

    def close(self) -> None:
        """Persist the buffered writes, of which a local file has none."""


class AppendableObject(AppendableFile):
    """A bucket's object, buffered in a local file. The first write must be a `rewrite`.

    An object can only be replaced whole. The interval between uploads therefore grows
    geometrically: their number is logarithmic in the duration, and their total size linear.
    """

    def __init__(self, destination: BucketPath) -> None:
        self._destination, self._directory = destination, tempfile.TemporaryDirectory()
        super().__init__(Path(self._directory.name, "buffer"))
        self._start_time = self._upload_time = time.monotonic()
        self._has_changes = False

    def rewrite(self, chunks: Iterable[bytes]) -> None:
        super().rewrite(chunks)
        self._has_changes = True

    def append(self, content: bytes) -> None:
        super().append(content)
        self._has_changes = True
        interval = UPLOAD_INTERVAL_FRACTION * (self._upload_time - self._start_time)
        if time.monotonic() - self._upload_time >= max(interval, MIN_UPLOAD_INTERVAL):
            self._upload()

    def close(self) -> None:
        with self._directory:
            if self._has_changes:
                self._upload()

    def _upload(self) -> None:
        if self._upload_time > self._start_time:
            time.sleep(max(0, self._upload_time + MIN_WRITE_INTERVAL - time.monotonic()))
        upload_atomically(self._path, self._destination)
        self._upload_time, self._has_changes = time.monotonic(), False


def open_appendable(path: AnyPath) -> AppendableFile:
    """Open `path` for writing. The caller must `close` the result."""
    # Renaming onto a symbolic link would replace the link and leave its target stale.
    target = resolve_path(path)
    return AppendableFile(target) if isinstance(target, Path) else AppendableObject(target)
