"""The index's SQLite file: its schema, version and transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tfedge.errors import DataError
from tfedge.utils.paths import URL_PATTERN, AnyPath, PathLike, parse_path, resolve_path

APPLICATION_ID = int.from_bytes(b"tfeR")
FORMAT_VERSION = 1
LOCK_TIMEOUT_SECONDS = 60
CACHE_KIBIBYTES = 32 * 1024  # It must keep the postings' interior pages between lookups.
ENTRY_ID_BITS = 32
FILE_SUFFIXES = ("", "-wal", "-shm", "-journal")

SCHEMA = (
    # Entries with identical pixels share one row.
    """CREATE TABLE images (
        id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE,
        width INTEGER NOT NULL, height INTEGER NOT NULL,
        points BLOB NOT NULL, codes BLOB NOT NULL, thumbnail BLOB NOT NULL
    ) STRICT""",
    # Names are blobs, since a file name need not be valid UTF-8. `id` is the insertion order.
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY, path BLOB NOT NULL, sha256 TEXT NOT NULL, picture INTEGER NOT NULL,
        member BLOB, group_name BLOB, image_id INTEGER NOT NULL REFERENCES images,
        UNIQUE (path, sha256, picture)
    ) STRICT""",
    "CREATE INDEX entries_by_image ON entries (image_id)",
    # `id` is `key << ENTRY_ID_BITS | entries.id`, so that a key's postings are one range.
    "CREATE TABLE postings (id INTEGER PRIMARY KEY) STRICT",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class Database:
    """A connection to an index file, which is created if it is absent or empty.

    Args:
        path: A local file, or None for a temporary one that SQLite deletes, even after a kill.
    """

    def __init__(self, path: PathLike | None) -> None:
        file_name = "" if path is None else _prepare_file(str(path))
        self._name = "the temporary index" if path is None else f"the index {path}"
        with self._translate_errors(), ExitStack() as cleanup:
            self._connection = sqlite3.connect(
                file_name, timeout=LOCK_TIMEOUT_SECONDS, autocommit=True
            )
            cleanup.callback(self.close)
            self._initialize_schema()
            # With a write-ahead log, NORMAL is consistent after a crash without a sync per commit.
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = NORMAL")
            self._connection.execute(f"PRAGMA cache_size = -{CACHE_KIBIBYTES}")
            cleanup.pop_all()

    @contextmanager
    def open_transaction(self, is_write: bool = False) -> Iterator[sqlite3.Connection]:
        """Commit the block's statements atomically. SQLite's errors become `DataError`."""
        with self._translate_errors():
            self._connection.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
            try:
                yield self._connection
                self._connection.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")

    def close(self) -> None:
        self._connection.close()

    def _initialize_schema(self) -> None:
        with self.open_transaction(is_write=True) as connection:
            if not connection.execute("SELECT 1 FROM sqlite_schema").fetchone():
                for statement in SCHEMA:
                    connection.execute(statement)
            if connection.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
                raise DataError(f"{self._name} is another program's SQLite database")
            if (
                version := connection.execute("PRAGMA user_version").fetchone()[0]
            ) > FORMAT_VERSION:
                raise DataError(
                    f"{self._name} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade tfedge"
                )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise DataError(f"{self._name} cannot be used: {error}") from error


def _prepare_file(name: str) -> Path:
    """Validate the index's path, create its directory, and return it as an absolute path."""
    path = Path(name).absolute()  # SQLite gives the name ":memory:" a meaning.
    if URL_PATTERN.fullmatch(name) or (path.exists() and not path.is_file()):
        raise DataError(f"the index must be a local file; received {name}")
    if path.exists() and path.stat().st_size == 1:  # SQLite would overwrite it as an empty file.
        raise DataError(f"the index {name} cannot be used: file is not a database")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_index_file(path: AnyPath, index_path: PathLike) -> bool:
    """Return whether `path` is the index at `index_path`, or one of SQLite's files beside it."""
    index_name = str(resolve_path(parse_path(index_path)))
    return str(resolve_path(path)) in (index_name + suffix for suffix in FILE_SUFFIXES)
