"""`detect` on an object store, whose requests are counted."""

import json
from itertools import pairwise

import numpy as np
import pytest

from tests.fake_bucket import FakeBucket
from tests.support import encode_test_image
from tfedge.jobs.inputs import find_inputs
from tfedge.utils.appending import open_appendable
from tfedge.utils.paths import parse_path

IMAGE = encode_test_image(np.full((8, 8, 3), 90, np.uint8))
RESULTS_URL = "s3://b/out/rows.jsonl"


@pytest.fixture(name="bucket")
def install_bucket():
    with FakeBucket().install() as bucket:
        yield bucket


def read_results(bucket):
    return list(map(json.loads, bucket.objects[RESULTS_URL].splitlines()))


def test_listing_takes_requests_by_page_and_not_by_file_or_directory(bucket):
    urls = [f"s3://b/in/{index // 10:03}/{index % 10}.jpg" for index in range(10_000)]
    bucket.objects |= dict.fromkeys(urls, IMAGE)
    assert [file.name for file in find_inputs(["s3://b/in"])[0].values()] == urls
    assert bucket.request_counts.total() <= 60
    bucket.request_counts.clear()
    assert len(find_inputs(urls[:100])[0]) == 100 and not bucket.request_counts


def test_appends_have_logarithmic_uploads_and_linear_traffic(bucket):
    file = open_appendable(parse_path(RESULTS_URL))
    file.rewrite([b"header"])
    for count in range(1, 10_001):
        bucket.sleep(1)
        file.append(b"x")
        assert count - len(bucket.objects.get(RESULTS_URL, b"")) <= max(10, count / 6)
    file.close()
    times = bucket.write_times[RESULTS_URL]
    assert bucket.objects[RESULTS_URL] == b"header" + b"x" * 10_000
    assert len(times) < 40 and bucket.uploaded_bytes < 7 * 10_000


def test_last_upload_waits_one_second_after_the_previous(bucket):
    file = open_appendable(parse_path(RESULTS_URL))
    file.rewrite([])
    bucket.sleep(10)
    file.append(b"a"), file.append(b"b"), file.close()
    assert bucket.write_times[RESULTS_URL] == [10, 11] and bucket.objects[RESULTS_URL] == b"ab"


def test_job_makes_no_request_per_image_beyond_reading_it(detect, bucket, monkeypatch):
    monkeypatch.setattr("tfedge.cli.options.print_above_progress", lambda *_: bucket.sleep(0.3))
    bucket.objects |= {f"s3://b/in/{index}/a.png": IMAGE for index in range(100)}
    for predicted_count in (100, 0):
        bucket.request_counts.clear()
        assert detect("s3://b/in", "--out", RESULTS_URL) == predicted_count
        assert bucket.count_overhead_requests("s3://b/in/") < 30
        assert len(read_results(bucket)) == 100
        bucket.sleep(1)
    assert min(end - start for start, end in pairwise(bucket.write_times[RESULTS_URL])) >= 1


def test_interrupted_job_uploads_its_rows(detect, bucket, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    bucket.objects |= {f"s3://b/in/{index}.png": IMAGE for index in range(3)}
    with monkeypatch.context() as patch:
        patch.setattr("tfedge.cli.options.print_above_progress", raise_interrupt)
        detect("s3://b/in", "--out", RESULTS_URL, expected_status=130)
    assert detect("s3://b/in", "--out", RESULTS_URL) == 2


def test_object_names_are_not_normalized(detect, bucket):
    names = "/a.png", "b//c.png", "b/c.png", "d[1]*/e.png", "f/no-extension"
    urls = [f"s3://b/in/{name}" for name in names]
    bucket.objects |= dict.fromkeys(urls, IMAGE)
    bucket.objects |= dict.fromkeys(("s3://b/in/empty/", "s3://b/in/b/", "s3://b/input.png"), b"")
    bucket.objects |= dict.fromkeys(("s3://b/in/.git/a.png", "s3://b/in/.git/b.png"), IMAGE)
    arguments = "--out", RESULTS_URL, "--masks", "s3://b/out//masks"
    assert [detect("s3://b/in/", *arguments), detect(*urls, *arguments)] == [5, 0]
    rows = read_results(bucket)
    assert [row["path"] for row in rows if not row["skipped"]] == urls
    assert [row["path"] for row in rows if row["skipped"]] == ["s3://b/in/.git"]
    masks = {url for url in bucket.objects if url.startswith("s3://b/out//masks/")}
    assert masks == {row["mask"] for row in rows} - {None} and len(masks) == 5
    assert detect("s3://b/in/b//c.png") == detect("s3://b/in/d[1]*") == 1
