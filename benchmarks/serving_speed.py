"""Compares the export in the C++ loader with local detection, and tracks its memory.

python -m benchmarks.serving_speed
"""

import multiprocessing
import resource
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import tfedge
from benchmarks.timing import create_timer, measure_medians
from tests.serving import c_loader
from tests.support import encode_test_image
from tfedge.examples import EXAMPLE

IMAGE_SIZES = ((384, 256), (512, 512), (4000, 3000))
ROUND_COUNT = 5
REQUEST_COUNT = 300


def create_request(width: int, height: int) -> np.ndarray:
    """Return a batch of one encoded JPEG."""
    image = Image.open(EXAMPLE).resize((width, height))
    return np.array([encode_test_image(image, "JPEG", quality=90)], object)


def track_memory(export_directory: Path, tensor_names: dict) -> None:
    """Print the resident memory while serving requests of random sizes."""
    session, rng = c_loader.Session(export_directory, tensor_names), np.random.default_rng(0)
    for request_count in range(1, REQUEST_COUNT + 1):
        size = np.exp(rng.uniform(np.log(100), np.log(2000), 2)).astype(int)
        session.run("serving_default", create_request(*size))
        if request_count % 50 == 0:
            page_count = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes = page_count * resource.getpagesize() / 2**20
            print(f"after {request_count} requests: {megabytes:.0f} MB", flush=True)


def main() -> None:
    # Not at module level, which would add to the memory of the spawned process.
    from tfedge.serving.export import export_saved_model

    detector = tfedge.load()
    with tempfile.TemporaryDirectory() as base_directory:
        export_directory = export_saved_model(tfedge.load_model(), base_directory)
        tensor_names = c_loader.read_tensor_names(export_directory)
        serve = partial(c_loader.Session(export_directory, tensor_names).run, "serving_default")
        for size in IMAGE_SIZES:
            request = create_request(*size)
            timers = create_timer(detector.detect, request[0]), create_timer(serve, request)
            local, served = measure_medians(ROUND_COUNT, *timers)
            summary = f"local {local:.3f} s, export {served:.3f} s, ratio {local / served:.2f}"
            print(f"{size}: {summary}", flush=True)
        batch = create_request(512, 512).repeat(8)
        separate, batched = measure_medians(
            1, create_timer(lambda: [serve(batch[:1]) for _ in batch]), create_timer(serve, batch)
        )
        print(f"8 images: {separate:.2f} s separately, {batched:.2f} s in one request", flush=True)
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=track_memory, args=(export_directory, tensor_names))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
