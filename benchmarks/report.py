"""Measures the CPU time of the report's thumbnails, and of a large report in Chromium.

    python benchmarks/report.py IMAGES --step 3

No model runs: every twentieth image is given a tampered region.
"""

import argparse
import shutil
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from playwright.sync_api import sync_playwright

from tfedge.imaging.orientation import orient_size
from tfedge.imaging.reading import find_images, read_image
from tfedge.report.html import Report
from tfedge.report.thumbnails import Outcome, render_thumbnails
from tfedge.structures import Region, Result

TAMPERED_INTERVAL = 20
WAIT_FOR_FRAME = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def create_outcomes(paths: list[Path]) -> list[Outcome]:
    """Render the thumbnails of `paths`, and print the mean time of each step."""
    outcomes, durations = [], defaultdict(list)
    for index, path in enumerate(paths):
        start = time.process_time()
        image = read_image(path)
        durations["decoding"].append(time.process_time() - start)
        height, width = orient_size(*image.pixels.shape[:2], image.orientation)
        tampered = index % TAMPERED_INTERVAL == 0
        regions = (Region((width // 4, height // 4, width // 2, height // 2), 0.9),) * tampered
        heatmap = np.full((64, 64), 255, np.uint8)
        result = Result("fake", width, height, tampered, 0.9 * tampered, regions, heatmap)
        start = time.process_time()
        outcomes.append(Outcome(result.to_dict(), result, render_thumbnails(image, result)))
        durations["tampered" if tampered else "negative"].append(time.process_time() - start)
    for name, values in durations.items():
        print(f"{name}: {1000 * np.mean(values):.1f} ms ({len(values)} images)")
    return outcomes


def measure_browser(path: Path) -> None:
    """Print the CPU time of Chromium's main thread for each action."""
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, previous_total = browser.new_page(), 0
        page.set_default_timeout(0)
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        for name, run_action in {
            "load": lambda: page.goto(path.as_uri()),
            "select": lambda: page.keyboard.press("j"),
            "confirm": lambda: page.keyboard.press("c"),
            "search": lambda: page.fill("#name", "41"),
            "clear the search": lambda: page.fill("#name", ""),
        }.items():
            run_action()
            page.evaluate(WAIT_FOR_FRAME)
            metrics = session.send("Performance.getMetrics")["metrics"]
            total = next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
            print(f"{name}: {total - previous_total:.2f} s")
            previous_total = total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory")
    parser.add_argument("--step", type=int, default=1, help="read one image in STEP")
    parser.add_argument("--cards", type=int, default=5000, help="the images repeat (%(default)s)")
    options = parser.parse_args()
    cv2.setNumThreads(0)
    outcomes = create_outcomes(find_images(options.images)[:: options.step])
    with tempfile.TemporaryDirectory() as directory:
        report, start = Report(path := Path(directory, "report.html")), time.process_time()
        for index, outcome in zip(range(options.cards), cycle(outcomes)):
            row = outcome.row | {"path": f"{index}.jpg", "sha256": str(index)}
            report.add(outcome._replace(row=row))
        report.write("fake", 0.5)
        print(f"write: {time.process_time() - start:.1f} s, {path.stat().st_size / 1e6:.0f} MB")
        measure_browser(path)


if __name__ == "__main__":
    main()
