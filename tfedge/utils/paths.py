"""One interface for local paths and for the URLs that `tf.io.gfile` supports, such as gs://."""

import errno
import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

from tfedge.errors import DataError

# One slash is accepted because pathlib collapses two. A one-letter scheme is a Windows drive.
URL_PATTERN = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):(/+)(.*)", re.DOTALL)
# These have a flat namespace of objects, and no links, pipes or devices.
OBJECT_STORE_SCHEMES = ("gs", "s3", "ram")
MAX_RAM_DEPTH = 16
MAX_EMPTY_LEVELS = 3  # A name that starts with slashes is listed at none of the levels above it.


@dataclass(frozen=True, order=True)
class BucketPath:
    """The subset of `pathlib.Path` that tfedge uses, on `tf.io.gfile`. Failures raise `OSError`.

    It is not an `os.PathLike`, so that no library can mistake it for a local directory named `gs:`.
    """

    scheme: str
    parts: tuple[str, ...]  # The bucket, then the object's name split at each slash, as in `a//b`.

    def __str__(self) -> str:
        return f"{self.scheme}://{'/' * (self.scheme == 'file')}{'/'.join(self.parts)}"

    def __truediv__(self, name: str | os.PathLike[str]) -> BucketPath:
        text = os.fspath(name).replace(os.sep, "/")
        parts = [] if text.startswith("/") else list(self.parts)
        for part in text.strip("/").split("/") if text.strip("/") else ():
            if part == "..":
                del parts[-1:]
            elif part != ".":
                parts.append(part)
        return BucketPath(self.scheme, tuple(parts))

    name = property(lambda self: self.parts[-1] if self.parts else "")
    stem = property(lambda self: PurePosixPath(self.name).stem)
    suffix = property(lambda self: PurePosixPath(self.name).suffix)
    parent = property(lambda self: self / "..")
    parents = property(lambda self: [self.parent, *self.parent.parents] if self.parts else [])
    # Each call is a request, there are no directories, and an upload is atomic.
    is_remote_object = property(lambda self: is_object_store(self) and self.scheme != "ram")

    def with_name(self, name: str) -> BucketPath:
        return self.parent / name

    def absolute(self) -> BucketPath:
        return self

    def resolve(self) -> AnyPath:
        return resolve_path(Path("/", *self.parts)) if self.scheme == "file" else self

    def exists(self) -> bool:
        return self.call_gfile("exists")

    def is_dir(self) -> bool:
        return self.call_gfile("isdir")

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self.call_gfile("stat").length)

    def iterdir(self) -> Iterator[BucketPath]:
        if self.scheme != "ram":
            names = {name.removesuffix("/") for name in self.call_gfile("listdir")}
        else:
            # `listdir` includes siblings, and omits directories that exist only implicitly.
            names = {parts[0] for parts in self._list_descendants()}
        return (BucketPath(self.scheme, (*self.parts, name)) for name in sorted(names))

    def list_objects(self) -> list[BucketPath]:
        """List the files below this directory, recursively and sorted, with no request for each."""
        descendants = self._list_descendants()
        directories = {parts[:count] for parts in descendants for count in range(len(parts))}
        # An object whose name ends in a slash marks a directory.
        leaves = sorted(parts for parts in descendants - directories if parts[-1])
        paths = [BucketPath(self.scheme, self.parts + parts) for parts in leaves]
        if self.scheme != "ram":
            return paths
        return [path for path in paths if path.suffix or not path.is_dir()]  # Empty directories.

    def _list_descendants(self) -> set[tuple[str, ...]]:
        """List the relative paths of files and directories, by one glob for each depth.

        Cloud Storage answers a glob with one recursive listing, of 1,000 names a request, whereas
        `listdir` takes two requests for each directory.
        """
        descendants: set[tuple[str, ...]] = set()
        prefix = f"{self}/"
        pattern = re.sub(r"[*?[\\]", r"\\\g<0>", prefix) + "*"
        empty_count = 0
        while empty_count < (MAX_RAM_DEPTH if self.scheme == "ram" else MAX_EMPTY_LEVELS):
            with _use_gfile(self) as gfile:
                urls = gfile.glob(pattern)
            descendants.update(tuple(url.removeprefix(prefix).split("/")) for url in urls)
            empty_count = 0 if urls else empty_count + 1
            pattern += "/*"
        return descendants

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        if not self.is_remote_object:
            self.call_gfile("makedirs")

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self.call_gfile("remove")

    @contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        with _use_gfile(self) as gfile, gfile.GFile(str(self), mode) as file:
            yield file

    def read_bytes(self) -> bytes:
        return read_header(self, -1)

    def write_bytes(self, content: bytes) -> None:
        with self.open("wb") as file:
            file.write(content)

    def upload_file(self, source: Path) -> None:
        """Replace this file with the local file `source`."""
        with _use_gfile(self) as gfile:
            gfile.copy(str(source), str(self), overwrite=True)

    def call_gfile(self, function: str, *arguments: Any) -> Any:
        """Call `tf.io.gfile.<function>(self, *arguments)`."""
        with _use_gfile(self) as gfile:
            return getattr(gfile, function)(str(self), *arguments)


type AnyPath = Path | BucketPath
type PathLike = str | os.PathLike[str] | BucketPath


def parse_path(path: PathLike) -> AnyPath:
    """Parse a local path or a URL. Raises `DataError` if TensorFlow lacks the URL's scheme."""
    if isinstance(path, BucketPath):
        return path
    if not (url := URL_PATTERN.fullmatch(os.fspath(path))):
        return Path(path)
    scheme, slashes, key = url.groups()
    with _use_gfile(path) as gfile:
        schemes = sorted(filter(None, gfile.get_registered_schemes()))
    if scheme not in schemes:
        raise DataError(f"{scheme}:// is not a file system of TensorFlow: {', '.join(schemes)}")
    if scheme == "file" and len(slashes) == 2:
        raise DataError(f"{path} must be written file:///, with an absolute path")
    if scheme in OBJECT_STORE_SCHEMES:  # Here `a//b` and `a/./b` name other objects than `a/b`.
        return BucketPath(scheme, tuple(key.removesuffix("/").split("/")))
    return BucketPath(scheme, ()) / posixpath.normpath(key)


def is_object_store(path: AnyPath) -> bool:
    """Whether `path` has one of `OBJECT_STORE_SCHEMES`."""
    return isinstance(path, BucketPath) and path.scheme in OBJECT_STORE_SCHEMES


def expand_glob(pattern: AnyPath) -> list[AnyPath]:
    """List the paths that match `pattern`."""
    matches = glob.glob(str(pattern)) if isinstance(pattern, Path) else pattern.call_gfile("glob")
    return list(map(parse_path, matches))


def get_path_parts(path: AnyPath) -> tuple[str, ...]:
    """Return the components of the absolute `path`, without the root or the scheme."""
    return path.parts if isinstance(path, BucketPath) else path.absolute().parts[1:]


def resolve_path(path: AnyPath) -> AnyPath:
    """Resolve symbolic links. Broken links and link cycles raise no error."""
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path.resolve()


def read_header(path: AnyPath, byte_count: int) -> bytes:
    """Read the first `byte_count` bytes of a file, or all of them if it is -1."""
    with path.open("rb") as file:
        return file.read(byte_count)


def read_within_limit(path: AnyPath, max_bytes: int) -> bytes | None:
    """Read a file, or return None if it has over `max_bytes`. An object's size is queried once."""
    if (size := path.stat().st_size) > max_bytes:
        return None
    return path.read_bytes() if isinstance(path, Path) else read_header(path, size)


@contextmanager
def _use_gfile(path: object) -> Iterator[Any]:
    """Yield `tf.io.gfile`, and translate its errors to an `OSError` on `path`."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from error
    except tf.errors.OpError as error:
        raise OSError(errno.EIO, error.message.partition("\n")[0], str(path)) from error
