"""Atomic writes, locks and directory traversal, on a local disk or in a bucket."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tfedge.errors import DataError
from tfedge.utils.paths import AnyPath, BucketPath, is_object_store, read_header, resolve_path

PARTIAL_PREFIX = ".partial-"  # Of the names of temporary files and directories.
INCOMPLETE_MARKER = "INCOMPLETE"  # A file that exists while a bucket directory is being written.

# Fingerprints of a file, from the cheapest to the most expensive.
FINGERPRINTS: tuple[Callable[[AnyPath], object], ...] = (
    lambda path: path.stat().st_size,
    lambda path: (path.stat().st_size, hash(read_header(path, 4096))),
    lambda path: hashlib.sha256(path.read_bytes()).hexdigest(),
)


@contextmanager
def write_atomically(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary local path for a file or directory, which moves to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    parent = path.parent if isinstance(path, Path) else None
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent) as staging_directory:
        yield (partial := Path(staging_directory, path.name))
        if isinstance(path, Path):
            os.replace(partial, path)
        elif partial.is_file():
            upload_atomically(partial, path)
        else:
            with create_atomic_directory(path):
                for file in filter(Path.is_file, partial.rglob("*")):
                    upload_atomically(file, path / file.relative_to(partial).as_posix())


def upload_atomically(source: Path, destination: BucketPath) -> None:
    """Replace `destination` with the local file `source`."""
    if destination.is_remote_object:
        destination.upload_file(source)
        return
    destination.parent.mkdir()
    partial = destination.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}")
    try:
        partial.upload_file(source)
        partial.call_gfile("rename", str(destination), True)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def create_atomic_directory(path: AnyPath) -> Iterator[AnyPath]:
    """Yield a directory that remote workers can write, and that becomes `path` on success.

    Object stores cannot rename a directory, so there `path` itself is written, and contains
    `INCOMPLETE_MARKER` until the block ends.
    """
    validate_output_directory(path)
    if isinstance(path, Path):
        with create_scratch_directory(path.resolve().parent) as staging_directory:
            (directory := Path(str(staging_directory), path.resolve().name)).mkdir()
            default_mode = directory.stat().st_mode
            shutil.copymode(directory.parent, directory)
            yield directory
            directory.chmod(default_mode)
            os.replace(directory, path.resolve())
        return
    path.mkdir()
    (path / INCOMPLETE_MARKER).write_bytes(b"The writer of this directory has not finished.\n")
    try:
        yield path
    except BaseException:
        remove_path(path)
        raise
    (path / INCOMPLETE_MARKER).unlink()


@contextmanager
def create_scratch_directory(parent: AnyPath) -> Iterator[AnyPath]:
    """Yield a temporary directory in `parent`, with its permissions, so that workers can write."""
    (directory := parent.absolute() / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}").mkdir(parents=True)
    try:
        if isinstance(directory, Path):
            shutil.copymode(directory.parent, directory)
        yield directory
    finally:
        remove_path(directory)


@contextmanager
def open_local_copy(path: AnyPath) -> Iterator[Path]:
    """Yield `path`, or a temporary local copy of it, for libraries that cannot read buckets."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        path.call_gfile("copy", os.path.join(directory, path.name))
        yield Path(directory, path.name)


def validate_writable(path: AnyPath, description: str) -> None:
    """Raise `DataError`, naming `description`, unless `write_atomically` can write file `path`."""
    try:
        if isinstance(path, Path) and path.exists():
            path.open("ab").close()  # A rename would replace even a read-only file.
        with create_scratch_directory(path.parent) as directory:
            (directory / path.name).write_bytes(b"\0")
    except OSError as error:
        raise DataError(f"{description} is not writable: {error.strerror}") from error


def validate_output_directory(directory: AnyPath) -> None:
    """Raise `DataError` unless `directory` is absent or empty."""
    validate_directory_complete(directory)
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise DataError(f"{directory} already exists and is not empty; choose a new directory")


def validate_directory_complete(directory: AnyPath) -> None:
    """Raise `DataError` if `create_atomic_directory` has not finished writing `directory`."""
    if (directory / INCOMPLETE_MARKER).exists():
        raise DataError(f"{directory} is incomplete; wait for its writer, or delete it and rerun")


def remove_path(path: AnyPath) -> None:
    """Delete a directory tree, or a file in a bucket, and ignore errors."""
    with suppress(OSError):
        if isinstance(path, Path):
            shutil.rmtree(path)
        else:
            path.call_gfile("rmtree" if path.is_dir() else "remove")


def write_json(path: AnyPath, content: object) -> None:
    """Write `content` atomically as indented JSON."""
    with write_atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def acquire_lock(path: AnyPath, is_directory: bool = False) -> Iterator[None]:
    """Lock `path` against other writers for the duration of the block.

    Object stores have no locks, so bucket paths are not protected.

    Raises:
        DataError: Another process holds the lock.
    """
    if not isinstance(target := resolve_path(path), Path):
        yield
        return
    lock_path = target / ".lock" if is_directory else target.with_name(f".{target.name}.lock")
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise DataError(f"another tfedge is writing {path}; wait, or use another path") from None
    with lock:
        yield


def find_files(directory: AnyPath) -> list[AnyPath]:
    """List the files under `directory` recursively, sorted, without hidden ones such as `._*`."""
    entries = list(walk_directory(directory)) if directory.is_dir() else []
    if error := next((error for _, error in entries if error), None):
        raise error
    return [path for path, _ in entries if not path.name.startswith(".")]


def walk_directory(
    directory: AnyPath, visited: set[AnyPath] | None = None
) -> Iterator[tuple[AnyPath, OSError | None]]:
    """Traverse `directory` in name order, following symbolic links.

    Args:
        directory: The root.
        visited: Resolved directories to skip, which the traversal extends. Datasets are often
            assembled from links, which can form a cycle.

    Yields:
        (path, None) for each file and each hidden directory, which is not entered, and
        (path, error) for each unreadable directory.
    """
    if isinstance(directory, BucketPath) and is_object_store(directory):
        yield from _walk_bucket(directory)
        return
    visited = set() if visited is None else visited
    if (resolved := resolve_path(directory)) in visited:
        return
    visited.add(resolved)
    try:
        children: list[AnyPath] = list(directory.iterdir())
        entries = [(path, path.is_dir()) for path in sorted(children, key=lambda path: path.name)]
    except OSError as error:
        yield directory, error
        return
    for path, is_directory in entries:
        is_entered = is_directory and not path.name.startswith(".")
        yield from walk_directory(path, visited) if is_entered else [(path, None)]


def _walk_bucket(directory: BucketPath) -> Iterator[tuple[AnyPath, OSError | None]]:
    try:
        paths = directory.list_objects()
    except OSError as error:
        yield directory, error
        return

    def truncate_at_hidden_directory(path: BucketPath) -> BucketPath:
        counts = range(len(directory.parts) + 1, len(path.parts))
        count = next((count for count in counts if path.parts[count - 1].startswith(".")), None)
        return BucketPath(path.scheme, path.parts[:count])

    yield from ((path, None) for path in dict.fromkeys(map(truncate_at_hidden_directory, paths)))


def compute_content_keys(paths: Iterable[AnyPath]) -> dict[AnyPath, str]:
    """Map each path to a key that is equal only for non-empty files with identical content."""
    keys = {path: str(path) for path in paths}
    candidates = list(keys)
    # Each fingerprint is computed only for the files that the previous one did not distinguish.
    for compute_fingerprint in FINGERPRINTS:
        fingerprints = {}
        for path in candidates:
            with suppress(OSError):  # The error is reported when the file is read.
                fingerprints[path] = compute_fingerprint(path)
        counts = Counter(fingerprints.values())
        candidates = [path for path, value in fingerprints.items() if value and counts[value] > 1]
    return keys | {path: str(fingerprints[path]) for path in candidates}


def get_cache_directory() -> Path:
    """Return the directory for files that tfedge can create again."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TFEDGE_CACHE") or Path(cache_home, "tfedge"))
