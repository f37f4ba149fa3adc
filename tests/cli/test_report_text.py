"""The terminal's line for each kind of evidence."""

import pytest

from tests.cli.browser import create_outcome
from tfedge.imaging.provenance.fields import METADATA_FLAGS, ContentCredentials, GpsPosition
from tfedge.report.text import format_line
from tfedge.structures import Region

NEGATIVE = "a: no tampering found, score 0.10"
DIFFERENCES = [{"box": [1, 2, 3, 4], "earlier_box": [5, 6, 7, 8]}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"inconclusive": "heavily_compressed", "jpeg_quality": 40},
            "a: inconclusive, score 0.10. Tampering could be missed, because the image is heavily "
            "compressed (JPEG quality 40): ask for the original file",
        ),
        (
            {
                "score": 0.9,
                "regions": [Region((0, 0, 9, 9), 0.9, "copy", (9, 9, 18, 18))],
                "inconclusive": "too_small",
            },
            "a: tampered, score 0.90, regions: [0, 0, 9, 9] 0.90 copy of [9, 9, 18, 18]",
        ),
        (
            {"row": {"member": "b/c.pdf", "page": 2, "picture": 7}},
            "a/b/c.pdf, page 2: no tampering found, score 0.10",
        ),
        (
            {"row": {"similar_to": "b", "differences": DIFFERENCES}},
            f"{NEGATIVE}. It shows the same photograph as b, but differs at [1, 2, 3, 4]",
        ),
        ({"row": {"same_as": "b", "similar_to": "b"}}, f"{NEGATIVE}. It is the same file as b"),
        (
            {"metadata_flags": ("thumbnail_mismatch", "new_flag"), "gps": GpsPosition(1.5, -2)},
            f"{NEGATIVE}. {METADATA_FLAGS['thumbnail_mismatch']}. new_flag. GPS 1.50000, -2.00000",
        ),
        (
            {"content_credentials": ContentCredentials("valid", "A\x1b[2J", False)},
            f'{NEGATIVE}. Its Content Credentials are valid, signed by "A\\x1b[2J" '
            "(not verified: it is not in the trust list)",
        ),
    ],
)
def test_line_states_the_evidence(fields, expected):
    row, result, _ = create_outcome("a", **fields)
    assert format_line(row, result) == expected
