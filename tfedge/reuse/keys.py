"""Derives the keys of the inverted index from the leading bits of the codes."""

import numpy as np

from tfedge.reuse.features import IS_NEGATED_BY_MIRRORING, KEY_BITS

STORED_KEYPOINTS = 63  # With the whole image, an entry has 64 keys.
QUERY_KEYPOINTS = 127
PROBED_BITS = 4  # A query tries every value of its least reliable bits.

_BIT_VALUES = 1 << np.arange(KEY_BITS)
_MIRROR_MASK = _BIT_VALUES[IS_NEGATED_BY_MIRRORING[:KEY_BITS]].sum()
_MIRROR_BIT = _BIT_VALUES[IS_NEGATED_BY_MIRRORING.argmax()]
_PROBE_PATTERNS = np.arange(2**PROBED_BITS) >> np.arange(PROBED_BITS)[:, None] & 1


def compute_stored_keys(coefficients: np.ndarray) -> np.ndarray:
    """Return the distinct keys under which an image with `coefficients` is stored."""
    keys = (_select_rows(coefficients, STORED_KEYPOINTS) > 0) @ _BIT_VALUES
    return np.unique(_canonicalize_keys(keys))


def compute_query_keys(coefficients: np.ndarray) -> np.ndarray:
    """Return the distinct keys under which a copy of that image is likely to be stored."""
    rows = _select_rows(coefficients, QUERY_KEYPOINTS)
    unreliable_bits = np.abs(rows).argsort(axis=1, kind="stable")[:, :PROBED_BITS]
    keys = ((rows > 0) @ _BIT_VALUES)[:, None] ^ (_BIT_VALUES[unreliable_bits] @ _PROBE_PATTERNS)
    return np.unique(_canonicalize_keys(keys))


def _select_rows(coefficients: np.ndarray, keypoint_count: int) -> np.ndarray:
    return np.vstack([coefficients[:-1][:keypoint_count], coefficients[-1:]])[:, :KEY_BITS]


def _canonicalize_keys(keys: np.ndarray) -> np.ndarray:
    """Map the keys of a patch and of its mirror image to the same value."""
    return np.where(keys & _MIRROR_BIT, keys ^ _MIRROR_MASK, keys)
