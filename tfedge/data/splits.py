"""Split names, seeded partitions that keep source images together, and the hold-out split."""

import hashlib
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product

from tfedge.data.index import DatasetEntry, DatasetIndex, group_by
from tfedge.errors import DataError
from tfedge.utils.files import compute_content_keys
from tfedge.utils.paths import AnyPath

SPLITS = ("train", "validation", "test")
# In order of precedence for a name that matches several: held-out data is never trained on.
SPLIT_PATTERNS = {
    "test": r"(mini)?(test(ing|dev|std)?|h[oe]ldout|unseen)(set|data)?",
    "validation": r"(mini)?(val(id(ation|ate)?)?|eval(uation)?|dev)(set|data)?",
    "train": r"(mini)?train(ing|val)?(set|data)?",
}
DEFAULT_WEIGHTS = (80.0, 10.0, 10.0)
NIST16_WEIGHTS = (404.0, 0.0, 160.0)

type Group = list[DatasetEntry]  # Entries that derive from the same source images.
type Splits = dict[str, list[Group]]


def parse_split_name(name: str) -> str:
    """Return the split that all of `name` denotes, as in `val2017` or `Test set`; else ""."""
    letters = re.sub("[^a-z]", "", name.lower())
    return next((split for split in SPLITS if re.fullmatch(SPLIT_PATTERNS[split], letters)), "")


def find_split_in_name(name: str) -> str:
    """Return the split that a word of `name` denotes, as in `coco_testdev.record`; else ""."""
    joined = re.sub(r"(?i)(h[oe]ld|train)[-_ ](out|val\b|val(?=[\d_]))", r"\1\2", name).lower()
    words = re.findall("[a-z]+", joined) + re.findall("[A-Z][a-z]+", name)
    return next((split for split in SPLIT_PATTERNS if split in map(parse_split_name, words)), "")


def hash_key(key: str) -> float:
    """Map `key` to [0, 1). Changing this function would change users' validation sets."""
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()) / 2**256


def split_holdout[T](
    items: Iterable[T], get_hash: Callable[[T], float], fraction: float
) -> tuple[list[T], list[T]]:
    """Split `items` by hash, so that adding or removing one does not reassign the others.

    Args:
        items: At least two source images, or groups of them.
        get_hash: Maps an item to [0, 1), usually through `hash_key`.
        fraction: Items with a lower hash are held out. Each side gets at least one item.

    Returns:
        The training items and the held-out items, both in order of hash.
    """
    ranked = sorted(items, key=get_hash)
    if len(ranked) < 2:
        raise DataError(f"a hold-out needs at least 2 distinct source images; got {len(ranked)}")
    count = min(max(sum(get_hash(item) < fraction for item in ranked), 1), len(ranked) - 1)
    return ranked[count:], ranked[:count]


def split_index(index: DatasetIndex, weights: Sequence[float] | str | None, seed: int) -> Splits:
    """Assign the entries of `index` to splits.

    Args:
        index: The dataset. It receives a note for every file that duplicates another split's.
        weights: The relative sizes of `SPLITS`, or "paper" for the paper's splits. If None, the
            dataset's own splits are kept, or `DEFAULT_WEIGHTS` apply if it has none.
        seed: Determines the partition and the order of the groups.

    Returns:
        The groups of every non-empty split.
    """
    contents = compute_content_keys(entry.image for entry in index.entries)
    groups = _group_by_source(index.entries, contents)
    random.Random(seed).shuffle(groups)
    if weights is None and any(entry.split for entry in index.entries):
        return _partition_by_field(groups, "split", contents, index)
    if not isinstance(weights, str):
        return _partition_by_weight(groups, weights or DEFAULT_WEIGHTS)
    if index.layout == "nist16":
        return _partition_by_weight(groups, NIST16_WEIGHTS)
    if not all(entry.paper_split for entry in index.entries):
        raise DataError(f"split 'paper' requires NIST16, CASIA or Columbia, not {index.layout}")
    return _partition_by_field(groups, "paper_split", contents, index)


def _group_by_source(entries: Group, contents: Mapping[AnyPath, str]) -> list[Group]:
    """Group entries that are connected by identical `contents` or by shared source images."""
    # Synthesis workers import this module, and must not pay for importing SciPy.
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(contents.values())
    for entry in entries:
        for source in entry.sources:
            components.add(source)
            components.merge(source, contents[entry.image])
    return list(group_by(entries, lambda entry: components[contents[entry.image]]).values())


def _partition_by_field(
    groups: list[Group], field: str, contents: Mapping[AnyPath, str], index: DatasetIndex
) -> Splits:
    """A file whose content is in several splits stays only in the last of `SPLITS`."""
    splits: Splits = {}
    owners: dict[str, tuple[str, AnyPath]] = {}
    for group, split in product(groups, reversed(SPLITS)):
        retained = []
        for entry in (entry for entry in group if (getattr(entry, field) or "train") == split):
            owner_split, duplicate = owners.setdefault(contents[entry.image], (split, entry.image))
            if owner_split == split:
                retained.append(entry)
            else:
                reason = f"it is identical to {duplicate}, in the {owner_split} split"
                index.skip(entry.image, reason, image_count=0)
        if retained:
            splits.setdefault(split, []).append(retained)
    return splits


def _partition_by_weight(groups: list[Group], weights: Sequence[float]) -> Splits:
    """Stratify by whether a group has tampered images, so that every split gets both classes."""
    if len(weights) != len(SPLITS) or min(weights) < 0 or not sum(weights) > 0:
        raise DataError(f"split must be 3 weights >= 0, such as 80,10,10; received {weights}")
    counted = [(group, sum(entry.tampered is not False for entry in group)) for group in groups]
    tampered = [(group, count) for group, count in counted if count]
    authentic = [(group, len(group)) for group, count in counted if not count]
    splits: Splits = {split: [] for split in SPLITS}
    *smaller, (_, largest) = sorted(pair for pair in zip(weights, SPLITS, strict=True) if pair[0])
    for remaining in (tampered, authentic):
        total = sum(count for _, count in remaining)
        for weight, split in smaller:
            target = round(total * weight / sum(weights))
            selected = _solve_subset_sum([count for _, count in remaining], target)
            splits[split] += (remaining[index][0] for index in sorted(selected))
            remaining = [pair for index, pair in enumerate(remaining) if index not in selected]
        splits[largest] += (group for group, _ in remaining)
    return {split: members for split, members in splits.items() if members}


def _solve_subset_sum(counts: list[int], target: int) -> set[int]:
    """Return the indices of early `counts` with the largest sum that does not exceed `target`."""
    reachable, bit_mask = 1, (2 << target) - 1  # Bit n is set if some counts sum to n.
    last_index: dict[int, int] = {}  # By sum: the count that first made it reachable.
    for index, count in enumerate(counts):
        if reachable >> target:
            break
        new_sums = (reachable << count) & bit_mask & ~reachable
        reachable |= new_sums
        while new_sums:
            last_index[new_sums.bit_length() - 1] = index
            new_sums ^= 1 << new_sums.bit_length() - 1
    selected, remainder = set(), reachable.bit_length() - 1
    while remainder:
        selected.add(last_index[remainder])
        remainder -= counts[last_index[remainder]]
    return selected
