"""The index of earlier images: retrieves candidates by key, then verifies them."""

import hashlib
import json
import sqlite3
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import cv2
import numpy as np

from tfedge.reuse.alignment import Keypoints, Transform, align_images, estimate_transform
from tfedge.reuse.comparison import is_same_photograph
from tfedge.reuse.database import ENTRY_ID_BITS, Database
from tfedge.reuse.differences import find_differences
from tfedge.reuse.features import ImageFeatures, pack_codes
from tfedge.reuse.keys import compute_query_keys, compute_stored_keys
from tfedge.structures import PixelBox, denormalize_boxes
from tfedge.utils.paths import PathLike

MAX_POSTINGS_PER_KEY = 32  # A key this common identifies nothing. The limit bounds a lookup's time.
MAX_RANKED_ENTRIES = 256  # Before those of the query's own group are removed.
MAX_CANDIDATES = 8  # By shared keys; their keypoints are matched.
MAX_COMPARISONS = 3  # By inliers; their pixels are compared.
MIN_RELATIVE_INLIERS = 0.15  # A fraction of the best candidate's.
MAX_HASH_DISTANCE = 8  # Bits. An image with too few keypoints is compared by its whole frame.

_MAX_ENTRY_ID = 2**ENTRY_ID_BITS - 1
_KEY_RANGE = f"BETWEEN value << {ENTRY_ID_BITS} AND (value << {ENTRY_ID_BITS}) + :last_id"
_IS_ELIGIBLE = """entries.id <= :last_id AND (path, sha256, member) IS NOT (:path, :sha256, :member)
    AND (:group_name IS NULL OR group_name IS NOT :group_name)"""
_IS_SOURCE = "(path, sha256, picture) = (:path, :sha256, :picture)"
_UPDATE_GROUP = (
    f"UPDATE entries SET group_name = :group_name WHERE {_IS_SOURCE} AND :group_name NOT NULL"
)
_ENTRY_COLUMNS = "entries.id, image_id, path, sha256, picture, member, group_name"


class Source(NamedTuple):
    """Where an image came from. `path`, `sha256` and `picture` identify it in the index."""

    path: str  # The commands store the resolved path.
    sha256: str = ""  # Of the file. Without it, `path` must be unique to the image.
    picture: int | None = None  # The image's number, from 1, in a file of several.
    member: str | None = None  # Its path inside a container.
    group: str | None = None  # Images of one group are not linked to each other.

    @property
    def name(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path


class Difference(NamedTuple):
    """A region in which a copy differs from the earlier image, in each one's upright pixels."""

    box: PixelBox
    earlier_box: PixelBox

    def to_dict(self) -> dict[str, list[int]]:
        """Return the fields as JSON types."""
        return {"box": list(self.box), "earlier_box": list(self.earlier_box)}


@dataclass(frozen=True)
class Match:
    """An earlier image of which the query is a copy.

    Attributes:
        source: The earlier image.
        differences: Where they differ locally, largest first.
        aligned_pixels: uint8 (h, w, 3): the earlier thumbnail, warped to the query's frame.
    """

    source: Source
    differences: tuple[Difference, ...]
    aligned_pixels: np.ndarray = field(repr=False, compare=False)


class _Candidate(NamedTuple):
    entry_id: int
    image_id: int
    source: Source
    inlier_count: int = 0
    transform: Transform | None = None


class ReuseIndex:
    """The images seen so far. Use it as a context manager, on the thread that created it.

    Args:
        path: A local SQLite file, created if it is absent; or None for a temporary index.

    Raises:
        DataError: From any method, if the file is not an index, is damaged or is not writable.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self._database = Database(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        with self._database.open_transaction() as connection:
            return connection.execute("SELECT count(*) FROM entries").fetchone()[0]

    def __contains__(self, source: Source) -> bool:
        with self._database.open_transaction() as connection:
            return _find_entry_id(connection, source) is not None

    def close(self) -> None:
        self._database.close()

    def link_image(self, features: ImageFeatures, source: Source) -> Match | None:
        """Add the image, and return its match among the earlier ones. Idempotent."""
        self.add_image(features, source)  # First, so that concurrent jobs cannot miss each other.
        return self.find_match(features, source)

    def add_image(self, features: ImageFeatures, source: Source) -> bool:
        """Add the image atomically, and return True; if it is present, only update its group."""
        values = _encode_source(source)
        with self._database.open_transaction(is_write=True) as connection:
            if _find_entry_id(connection, source):
                connection.execute(_UPDATE_GROUP, values)
                return False
            values |= {
                "digest": _compute_digest(features),
                "width": features.size[0],
                "height": features.size[1],
                "points": features.points.astype("<f4").tobytes(),
                "codes": pack_codes(features.coefficients).astype("<u8").tobytes(),
                "thumbnail": features.thumbnail,
                "keys": json.dumps(compute_stored_keys(features.coefficients).tolist()),
            }
            connection.execute(
                """INSERT OR IGNORE INTO images
                VALUES (NULL, :digest, :width, :height, :points, :codes, :thumbnail)""",
                values,
            )
            values["last_id"] = connection.execute(
                """INSERT INTO entries SELECT NULL, :path, :sha256, :picture, :member, :group_name,
                id FROM images WHERE digest = :digest""",
                values,
            ).lastrowid
            connection.execute(
                f"""INSERT INTO postings
                SELECT (value << {ENTRY_ID_BITS}) + :last_id FROM json_each(:keys)
                WHERE (SELECT count(*) FROM postings WHERE postings.id {_KEY_RANGE})
                    < {MAX_POSTINGS_PER_KEY}""",
                values,
            )
        return True

    def update_group(self, source: Source) -> None:
        """Move an indexed image to `source.group`, unless that is None."""
        with self._database.open_transaction(is_write=True) as connection:
            connection.execute(_UPDATE_GROUP, _encode_source(source))

    def find_match(self, features: ImageFeatures, source: Source | None = None) -> Match | None:
        """Return an indexed image of which `features` describe a copy, or None.

        Args:
            features: Of the query image.
            source: Excludes its own file or container member, its group, and later entries.
        """
        with self._database.open_transaction() as connection:
            entry_id = source and _find_entry_id(connection, source)
            values = _encode_source(source or Source("")) | {
                "last_id": entry_id - 1 if entry_id else _MAX_ENTRY_ID
            }
            for candidate in _retrieve_candidates(connection, features, values):
                query = _decode_thumbnail(features.thumbnail)
                thumbnail, *size = connection.execute(
                    "SELECT thumbnail, width, height FROM images WHERE id = ?",
                    (candidate.image_id,),
                ).fetchone()
                pair = align_images(query, _decode_thumbnail(thumbnail), candidate.transform)
                if is_same_photograph(pair):
                    boxes = find_differences(pair)
                    differences = map(
                        Difference,
                        denormalize_boxes(boxes, *features.size),
                        denormalize_boxes(pair.map_boxes(boxes), *size),
                        strict=True,
                    )
                    return Match(candidate.source, tuple(differences), pair.earlier)
        return None


def _retrieve_candidates(
    connection: sqlite3.Connection, features: ImageFeatures, values: dict
) -> list[_Candidate]:
    """Return the entries that agree best with `features` geometrically, in comparison order."""
    ranked_ids = _rank_entries(connection, features, values["last_id"])
    values = values | {"digest": _compute_digest(features), "ids": json.dumps(ranked_ids)}
    # Identical pixels are found even if every one of their keys is over the posting limit.
    rows = connection.execute(
        f"""SELECT {_ENTRY_COLUMNS} FROM images CROSS JOIN entries ON image_id = images.id
        WHERE digest = :digest AND {_IS_ELIGIBLE} ORDER BY entries.id LIMIT 1""",
        values,
    ).fetchall()
    rows += connection.execute(
        f"""SELECT {_ENTRY_COLUMNS}
        FROM (SELECT key, value FROM json_each(:ids)) CROSS JOIN entries ON entries.id = value
        WHERE {_IS_ELIGIBLE} ORDER BY key LIMIT {MAX_CANDIDATES}""",
        values,
    ).fetchall()
    query_codes, candidates = pack_codes(features.coefficients), []
    for entry_id, image_id, *source in dict.fromkeys(rows):
        statement = "SELECT points, codes FROM images WHERE id = ?"
        points, codes = connection.execute(statement, (image_id,)).fetchone()
        points, codes = np.frombuffer(points, "<f4").reshape(-1, 2), np.frombuffer(codes, "<u8")
        inlier_count, transform = estimate_transform(
            Keypoints(features.points, query_codes[:-1]), Keypoints(points, codes[:-1])
        )
        if inlier_count or np.bitwise_count(query_codes[-1] ^ codes[-1]) <= MAX_HASH_DISTANCE:
            candidates.append(
                _Candidate(entry_id, image_id, _decode_source(*source), inlier_count, transform)
            )
    candidates.sort(key=lambda candidate: -candidate.inlier_count)
    # Chance alignments go last, so that they are compared only if no other candidate matches.
    min_count = max((c.inlier_count for c in candidates), default=0) * MIN_RELATIVE_INLIERS
    return sorted(
        candidates[:MAX_COMPARISONS], key=lambda c: (c.inlier_count < min_count, c.entry_id)
    )


def _rank_entries(
    connection: sqlite3.Connection, features: ImageFeatures, last_id: int
) -> list[int]:
    """Return the entry IDs up to `last_id` that share the most, and the rarest, keys."""
    values = {"keys": json.dumps(compute_query_keys(features.coefficients).tolist())}
    # One string is several times faster to fetch than a row per posting.
    (text,) = connection.execute(
        f"""SELECT group_concat(postings.id)
        FROM json_each(:keys) CROSS JOIN postings ON postings.id {_KEY_RANGE}""",
        values | {"last_id": last_id},
    ).fetchone()
    postings = np.fromstring(text or "", np.int64, sep=",")
    keys = np.unique_all(postings >> ENTRY_ID_BITS)
    entry_ids, entry_indices = np.unique_inverse(postings & _MAX_ENTRY_ID)
    scores = np.bincount(entry_indices, keys.counts[keys.inverse_indices] ** -0.5)
    return entry_ids[np.argsort(-scores, kind="stable")[:MAX_RANKED_ENTRIES]].tolist()


def _find_entry_id(connection: sqlite3.Connection, source: Source) -> int | None:
    statement = f"SELECT id FROM entries WHERE {_IS_SOURCE}"
    row = connection.execute(statement, _encode_source(source)).fetchone()
    return row and row[0]


def _compute_digest(features: ImageFeatures) -> bytes:
    return hashlib.sha256(b"%d %d " % features.size + features.thumbnail).digest()


def _decode_thumbnail(file: bytes) -> np.ndarray:
    if (pixels := cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)) is None:
        raise sqlite3.DataError("a thumbnail is damaged")
    return pixels


def _encode_source(source: Source) -> dict:
    names = {"path": source.path, "member": source.member, "group_name": source.group}
    return {"sha256": source.sha256, "picture": source.picture or 0} | {
        column: None if name is None else str(name).encode(errors="surrogatepass")
        for column, name in names.items()
    }


def _decode_source(
    path: bytes, sha256: str, picture: int, member: bytes | None, group: bytes | None
) -> Source:
    member_name, group_name = (
        None if name is None else name.decode(errors="surrogatepass") for name in (member, group)
    )
    return Source(
        path.decode(errors="surrogatepass"), sha256, picture or None, member_name, group_name
    )
