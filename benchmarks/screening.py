"""Compares a 2,000-image job that is killed three times with an uninterrupted one.

Then measures the rendering time of a report on 1,000 images.

python -m benchmarks.screening MODEL PHOTOS...
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.timing import TFEDGE_COMMAND
from tests.cli.helpers import read_without_times
from tfedge.imaging.reading import find_images

IMAGE_COUNT = 2000
KILL_AFTER_ROWS = (300, 500, 700)  # One value for each interrupted run.


def run_detection(
    work_directory: Path, *options: str, kill_after: int | None = None
) -> dict[int, int]:
    """Run `tfedge detect`, and return its resident megabytes after every 500 rows."""
    command = *TFEDGE_COMMAND, "detect", "--model", str(Path(sys.argv[1]).resolve())
    memory = {}
    with subprocess.Popen(
        [*command, *options], cwd=work_directory, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        for row_count, _ in enumerate(process.stdout, 1):
            if row_count % 500 == 0:
                page_count = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                memory[row_count] = page_count // 256
            if row_count == kill_after:
                process.kill()
    return memory


def main() -> None:
    paths = [path.resolve() for directory in sys.argv[2:] for path in find_images(Path(directory))]
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        for index, path in enumerate(paths[:IMAGE_COUNT]):
            (directory := work_directory / f"in/{index // 1000}").mkdir(parents=True, exist_ok=True)
            (directory / f"{index}{path.suffix}").symlink_to(str(path))
        job_options = "in", "--masks", "masks", "--out"
        for row_count in (*KILL_AFTER_ROWS, None):
            run_detection(work_directory, *job_options, "killed.csv", kill_after=row_count)
        memory = run_detection(work_directory, *job_options, "complete.csv", "--report", "all.html")
        print("MB by rows, uninterrupted:", memory)
        killed, uninterrupted = (
            read_without_times(work_directory / file_name)
            for file_name in ("killed.csv", "complete.csv")
        )
        print(f"{len(killed.splitlines()) - 1} rows; identical output: {killed == uninterrupted}")
        start = time.perf_counter()
        run_detection(work_directory, *job_options, "killed.csv")
        print(f"with no pending image: {time.perf_counter() - start:.1f} s")

        run_detection(work_directory, "in/0", "--report", "report.html")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            start = time.perf_counter()
            page.goto((work_directory / "report.html").as_uri())
            page.screenshot()
            seconds = time.perf_counter() - start
            size = (work_directory / "report.html").stat().st_size
            print(f"report: {size / 1e6:.0f} MB, rendered in {seconds:.1f} s")


if __name__ == "__main__":
    main()
