"""Measures the reuse index: recall, false links, and the time of a lookup among a million entries.

python -m benchmarks.reuse UNTOUCHED DISTRACTORS [--entries 1000000] [--edits DIRECTORY ...]

Both directories are indexed, and the links within DISTRACTORS are printed for inspection. Altered
copies of UNTOUCHED are then looked up, before and after the index is filled with synthetic entries.
"""

import argparse
import json
import random
import sqlite3
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from benchmarks.alterations import ALTERATIONS, HELD_OUT_ALTERATIONS, encode_image
from tfedge.imaging.orientation import apply_orientation
from tfedge.imaging.reading import find_images, read_image
from tfedge.reuse import ImageFeatures, ReuseIndex, Source, extract_features
from tfedge.reuse.database import ENTRY_ID_BITS
from tfedge.reuse.features import KEY_BITS
from tfedge.reuse.index import MAX_POSTINGS_PER_KEY
from tfedge.reuse.keys import compute_query_keys

COPY_COUNT = 200
HELD_OUT_COPY_COUNT = 60
CHUNK_SIZE = 1_000_000


class Copy(NamedTuple):
    original: Path
    alteration: str
    features: ImageFeatures


def create_copies(paths: list[Path], alterations: dict, count: int, seed: int) -> Iterator[Copy]:
    """Yield `count` copies, saved at JPEG quality 70-95, that cycle through both arguments."""
    rng = random.Random(seed)
    pairs = zip(cycle(rng.sample(paths, len(paths))), cycle(alterations), strict=False)
    for path, name in islice(pairs, count):
        stored = read_image(path)
        image = Image.fromarray(apply_orientation(stored.pixels, stored.orientation))
        file = encode_image(alterations[name](image, rng), rng.randint(70, 95))
        yield Copy(path, name, extract_features(file))


def index_directory(index: ReuseIndex, directory: Path) -> None:
    """Add each image of `directory`, and print its links and the mean CPU time of each stage."""
    paths, seconds, link_count = find_images(directory), np.zeros(2), 0
    for path in paths:
        image, start = read_image(path), time.process_time()
        features, extracted = extract_features(image), time.process_time()
        match = index.link_image(features, Source(str(path)))
        seconds += extracted - start, time.process_time() - extracted
        if match:
            link_count += 1
            print(f"  {path} -> {match.source.path}, {len(match.differences)} differences")
    extraction, linking = 1000 * seconds / len(paths)
    print(f"{directory}: {link_count} of {len(paths)} linked")
    print(f"  CPU ms per image: extraction {extraction:.1f}, insertion and lookup {linking:.1f}")


def measure_recall(index: ReuseIndex, copies: list[Copy]) -> None:
    """Print the number of `copies` that are linked to their original, by alteration."""
    totals, linked, other_count, difference_count = Counter[str](), Counter[str](), 0, 0
    for original, alteration, features in copies:
        match = index.find_match(features)
        totals[alteration] += 1
        if match and match.source.path == str(original):
            linked[alteration] += 1
            difference_count += bool(match.differences)
        else:
            other_count += match is not None
            print(f"  missed: {alteration} {original} -> {match and match.source.path}")
    print(", ".join(f"{name} {linked[name]}/{count}" for name, count in totals.items()))
    print(
        f"  linked to the original: {linked.total()} of {len(copies)}, {difference_count} of them "
        f"with differences; to another image: {other_count}"
    )


def measure_edits(directory: Path) -> None:
    """Look up `directory`/images among its untouched/, and compare the differences with masks/."""
    counts, paths = Counter[str](), find_images(directory / "images")
    with ReuseIndex() as index:
        for path in find_images(directory / "untouched"):
            index.add_image(extract_features(path), Source(str(path)))
        for path in paths:
            if not (match := index.find_match(features := extract_features(path))):
                continue
            counts["linked"] += 1
            counts["with differences"] += bool(match.differences)
            for mask_path in directory.glob(f"masks/{path.stem}.*"):
                mask = Image.open(mask_path).convert("L").resize(features.size)
                hits = [np.max(mask.crop(difference.box)) > 127 for difference in match.differences]
                counts["with a box on the mask"] += any(hits)
                counts["with a box off the mask"] += not all(hits)
    print(f"{directory}: {len(paths)} edited images, {dict(counts)}")


def measure_lookups(index: ReuseIndex, copies: list[Copy]) -> None:
    """Print the time of `find_match`, for each copy and for it with its original excluded."""
    times = defaultdict(list)
    for original, _, features in copies:
        for source in (None, Source(str(original), picture=1)):
            start = time.perf_counter(), time.process_time()
            match = index.find_match(features, source)
            elapsed = np.subtract((time.perf_counter(), time.process_time()), start)
            times["with a match" if match else "without a match"].append(1000 * elapsed)
    for name, values in times.items():
        (wall, cpu), (wall_95, cpu_95) = np.percentile(values, (50, 95), axis=0)
        print(
            f"  {len(values)} lookups {name}: median {wall:.1f} ms ({cpu:.1f} CPU), "
            f"95th percentile {wall_95:.1f} ms ({cpu_95:.1f} CPU)"
        )


def fill_index(path: Path, entry_count: int, copies: list[Copy]) -> None:
    """Add synthetic entries, in bulk, until the index at `path` has `entry_count`.

    Uniform keys would collide with a query's far less than real ones do. So each synthetic entry
    takes a real entry's keys with one random bit flipped, and shares its `images` row.
    """
    rng = np.random.default_rng(0)
    with closing(sqlite3.connect(path)) as connection, connection:
        real = np.fromiter((row[0] for row in connection.execute("SELECT id FROM postings")), int)
        real_keys, real_ids = np.divmod(real, 2**ENTRY_ID_BITS)
        real_count, parts = int(real_ids.max()), [real]
        # Otherwise a synthetic entry could share the pixels of an original.
        originals = json.dumps([str(copy.original) for copy in copies])
        statement = """SELECT id, image_id FROM entries
            WHERE CAST(path AS TEXT) NOT IN (SELECT value FROM json_each(?))"""
        templates = np.array(connection.execute(statement, (originals,)).fetchall())
        is_template = np.isin(real_ids, templates[:, 0])
        keys, offsets = (
            real_keys[is_template],
            np.searchsorted(templates[:, 0], real_ids[is_template]),
        )
        for first_id in range(real_count + 1, entry_count + 1, len(templates)):
            flips = 1 << rng.integers(KEY_BITS, size=len(keys))
            ids = first_id + offsets
            parts.append(((keys ^ flips) << ENTRY_ID_BITS | ids)[ids <= entry_count])
        rows = zip(range(real_count + 1, entry_count + 1), cycle(templates[:, 1].tolist()))
        statement = "INSERT INTO entries VALUES (?, x'', CAST(?1 AS TEXT), 0, NULL, NULL, ?)"
        connection.executemany(statement, rows)
        postings = np.concatenate(parts)
        postings.sort()
        limit, keys = MAX_POSTINGS_PER_KEY, postings >> ENTRY_ID_BITS
        postings = postings[np.r_[np.ones(limit, bool), keys[limit:] != keys[:-limit]]]
        connection.execute("DELETE FROM postings")  # Insertion in order is several times faster.
        for start in range(0, len(postings), CHUNK_SIZE):
            chunk = json.dumps(postings[start : start + CHUNK_SIZE].tolist())
            connection.execute(
                "INSERT OR IGNORE INTO postings SELECT value FROM json_each(?)", (chunk,)
            )
    print(f"{entry_count} entries, {len(postings)} postings")
    counts = [count_postings_read(values, copies) for values in (real[is_template], postings)]
    print(f"  read per lookup: {counts[0]:.0f} of real distractors, {counts[1]:.0f} after filling")


def count_postings_read(postings: np.ndarray, copies: list[Copy]) -> float:
    """Return the mean number of the sorted `postings` under the query keys of `copies`."""
    keys = np.concatenate([compute_query_keys(copy.features.coefficients) for copy in copies])
    starts = keys << ENTRY_ID_BITS
    first, last = np.searchsorted(postings, [starts, starts + (2**ENTRY_ID_BITS - 1)])
    return (last - first).sum() / len(copies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("untouched", type=Path)
    parser.add_argument("distractors", type=Path)
    parser.add_argument("--seed", type=int, default=1, help="0 guided development")
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--edits", type=Path, nargs="*", default=[], help="see `measure_edits`")
    options = parser.parse_args()
    cv2.setNumThreads(0)
    for edits_directory in options.edits:
        measure_edits(edits_directory)
    paths = find_images(options.untouched)
    copies = list(create_copies(paths, ALTERATIONS, COPY_COUNT, options.seed))
    held_out = list(create_copies(paths, HELD_OUT_ALTERATIONS, HELD_OUT_COPY_COUNT, options.seed))
    with tempfile.TemporaryDirectory() as directory:
        with ReuseIndex(path := Path(directory, "index.sqlite")) as index:
            index_directory(index, options.distractors)
            index_directory(index, options.untouched)
            measure_recall(index, copies)
            measure_recall(index, held_out)
            entry_count = len(index)
        print(f"{path.stat().st_size / entry_count / 1000:.0f} kB per entry")
        fill_index(path, options.entries, copies)
        with ReuseIndex(path) as index:
            measure_recall(index, copies)
            measure_lookups(index, copies)


if __name__ == "__main__":
    main()
