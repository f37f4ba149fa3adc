"""Counts the requests of a job over 10,000 images in 1,000 directories of a fake bucket.

The clock is simulated, at one image a second.

python -m benchmarks.bucket_requests
"""

import io
import math
from contextlib import redirect_stdout
from itertools import pairwise
from unittest.mock import patch

import numpy as np

from tests.cli.helpers import FakePredictor
from tests.fake_bucket import FakeBucket
from tests.support import encode_test_image
from tfedge.cli.main import main as run_command

IMAGE_COUNT = 10_000
INPUT_URL, RESULTS_URL = "s3://bucket/in", "s3://bucket/out/results.csv"


def main() -> None:
    image = encode_test_image(np.zeros((8, 8, 3), np.uint8))
    with (
        FakeBucket().install() as bucket,
        patch("tfedge.api.load", return_value=FakePredictor("first", [])),
        patch("tfedge.api.get_model_id", return_value="id"),
        patch("tfedge.cli.options.print_above_progress", lambda *_: bucket.sleep(1)),
    ):
        bucket.objects |= {f"{INPUT_URL}/{i // 10}/{i}.png": image for i in range(IMAGE_COUNT)}
        for name in ("first run", "resumed run"):
            with redirect_stdout(io.StringIO()):
                run_command(["detect", INPUT_URL, "--out", RESULTS_URL, "--group-by", "1"])
            request_count = bucket.count_overhead_requests(INPUT_URL + "/")
            times, size = bucket.write_times[RESULTS_URL], len(bucket.objects[RESULTS_URL])
            interval = min((end - start for start, end in pairwise(times)), default=math.inf)
            print(
                f"{name}: {request_count} requests beyond reading the images; {len(times)} uploads "
                f"of the results, at least {interval} s apart; "
                f"{bucket.uploaded_bytes / size:.1f} times their size in all"
            )
            bucket.request_counts.clear()
            bucket.write_times.clear()
            bucket.uploaded_bytes = 0


if __name__ == "__main__":
    main()
