"""The index's identity rules, its file format, and its behavior under a kill."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from tests.reuse.images import create_scene
from tfedge.errors import DataError
from tfedge.examples import EXAMPLE
from tfedge.reuse import ReuseIndex, Source, extract_features
from tfedge.reuse.index import MAX_POSTINGS_PER_KEY

FEATURES = extract_features(create_scene(0))
# It adds one entry, and is killed in the transaction of a second, before the COMMIT.
KILLED_WRITER = """
import os, signal, sys
from tfedge.examples import EXAMPLE
from tfedge.reuse import ReuseIndex, Source, extract_features
index, features = ReuseIndex(sys.argv[1]), extract_features(EXAMPLE)
index.add_image(features, Source("committed"))
connection = index._database._connection
connection.execute("PRAGMA cache_size = 1")  # Uncommitted pages then reach the disk.
connection.set_trace_callback(lambda sql: sql == "COMMIT" and os.kill(os.getpid(), signal.SIGKILL))
index.add_image(extract_features(sys.argv[2]), Source("interrupted"))
"""


def run_sql(path, statement):
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def test_linking_is_idempotent_and_points_only_to_earlier_entries():
    with ReuseIndex() as index:
        for _ in range(2):
            matches = [index.link_image(FEATURES, Source(name)) for name in "abc"]
            assert [match and match.source.path for match in matches] == [None, "a", "a"]
        assert len(index) == 3


@pytest.mark.parametrize(
    ("first", "second", "is_linked"),
    [
        (Source("a", group="1"), Source("b", group="1"), False),
        (Source("a", group="1"), Source("b", group="2"), True),
        (Source("a"), Source("b", group="2"), True),
        (Source("a.pdf", "hash", 1), Source("a.pdf", "hash", 2), False),
        (Source("a.zip", "hash", 1, "x.jpg"), Source("a.zip", "hash", 2, "y.jpg"), True),
        (Source("a", "old hash"), Source("a", "new hash"), True),
    ],
)
def test_own_file_and_group_are_excluded(first, second, is_linked):
    with ReuseIndex() as index:
        index.add_image(FEATURES, first)
        match = index.link_image(FEATURES, second)
        assert (match and match.source) == (first if is_linked else None)


def test_copies_in_own_group_do_not_hide_another_group():
    with ReuseIndex() as index:
        for number in range(12):
            index.add_image(FEATURES, Source(str(number), group="own"))
        index.add_image(FEATURES, Source("other", group="other"))
        assert index.link_image(FEATURES, Source("query", group="own")).source.path == "other"


def test_postings_per_key_are_limited(tmp_path):
    with ReuseIndex(path := tmp_path / "index") as index:
        for number in range(MAX_POSTINGS_PER_KEY + 3):
            index.add_image(FEATURES, Source(str(number)))
        assert index.find_match(FEATURES).source.path == "0"
    counts = run_sql(path, "SELECT DISTINCT count(*) FROM postings GROUP BY id >> 32")
    assert counts == [(MAX_POSTINGS_PER_KEY,)]


def test_identical_pixels_are_linked_without_postings(monkeypatch):
    monkeypatch.setattr("tfedge.reuse.index.MAX_POSTINGS_PER_KEY", 0)
    with ReuseIndex() as index:
        index.add_image(FEATURES, Source("a"))
        assert index.link_image(FEATURES, Source("b")).source.path == "a"


def test_two_connections_share_entries_with_any_name(tmp_path):
    source = Source("caf\udce9 '\u202f.zip", "hash", 2, "in/\udcff.jpg", "\udc80")
    with ReuseIndex(path := tmp_path / "new/index") as first, ReuseIndex(path) as second:
        first.add_image(FEATURES, source)
        assert second.find_match(FEATURES).source == source


def test_kill_during_a_write_loses_only_that_entry(tmp_path):
    path, image_path = tmp_path / "index", tmp_path / "scene.png"
    Image.fromarray(create_scene(0)).save(image_path)
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, path, image_path])
    assert process.returncode == -signal.SIGKILL
    with ReuseIndex(path) as index:
        assert len(index) == 1
        assert index.find_match(extract_features(EXAMPLE)).source.path == "committed"
        assert index.link_image(FEATURES, Source("interrupted")) is None
        assert index.find_match(FEATURES).source.path == "interrupted"
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_index_of_format_1_still_matches(tmp_path):
    """This fails if a change to the descriptor invalidates stored keys."""
    path = shutil.copy(Path(__file__).with_name("format_1.sqlite"), tmp_path)
    query = ImageOps.crop(ImageOps.mirror(Image.open(EXAMPLE)), 20)
    with ReuseIndex(path) as index:
        assert index.find_match(extract_features(query)).source == Source("example.jpg")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 2", "format version 2.*upgrade tfedge"),
        ("PRAGMA application_id = 0", "another program's SQLite database"),
    ],
)
def test_incompatible_database_is_rejected_unchanged(tmp_path, statement, message):
    ReuseIndex(path := tmp_path / "index").close()
    run_sql(path, statement)
    content = path.read_bytes()
    with pytest.raises(DataError, match=message):
        ReuseIndex(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [b"\n", b"path,score\n" * 100])
def test_other_file_is_rejected_unchanged(tmp_path, content):
    (path := tmp_path / "results.csv").write_bytes(content)
    with pytest.raises(DataError, match=r"results\.csv.*not a"):
        ReuseIndex(path)
    assert path.read_bytes() == content


def test_directory_and_url_are_rejected(tmp_path):
    for path in (tmp_path, "ram://bucket/index"):
        with pytest.raises(DataError, match="must be a local file"):
            ReuseIndex(path)
