"""One Chromium for the tests of the report, and reports of fake results."""

import io
import shutil
from contextlib import contextmanager

import numpy as np
import pypdfium2
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from tests.support import create_test_image
from tfedge.imaging.reading import StoredImage
from tfedge.report.html import Report
from tfedge.report.thumbnails import Outcome, render_thumbnails
from tfedge.structures import Result

PHONE, DESKTOP = {"width": 360, "height": 800}, {"width": 1280, "height": 800}
HEATMAP = np.full((6, 4), 255, np.uint8)
requires_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


@contextmanager
def launch_page():
    """Yield a page, and a list that receives its errors, dialogs and network requests."""
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, unexpected_events = browser.new_page(), []
        for event_name in ("dialog", "pageerror", "console"):
            page.on(event_name, lambda event: unexpected_events.append(event))
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("data:", "file:", "blob:"))
                or unexpected_events.append(request)
            ),
        )
        yield page, unexpected_events


def create_outcome(name, score=0.1, regions=(), image=None, row=(), **fields):
    """Create the outcome of `image`, with further `Result` `fields` and `row` fields."""
    image = image or StoredImage(create_test_image(60, 80))
    size = image.pixels.shape[1::-1] if image.orientation < 5 else image.pixels.shape[:2]
    result = Result("m", *size, bool(regions), score, tuple(regions), HEATMAP, **fields)
    row = {"path": name, "sha256": f"5ea1 {name}", **result.to_dict(), **dict(row)}
    return Outcome(row, result, render_thumbnails(image, result))


def write_report(path, outcomes, groups=()):
    report = Report(path)
    for outcome in outcomes:
        report.add(outcome)
    report.write("m", 0.5, groups)
    return path


def get_visible_names(page):
    return page.locator("figure:visible h2").all_text_contents()


def measure_mean_color(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB")).mean((0, 1))


def print_pages(page):
    """Return the text and the number of images of each printed page."""
    image_type = [pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]
    return [
        (" ".join(p.get_textpage().get_text_range().split()), len(list(p.get_objects(image_type))))
        for p in pypdfium2.PdfDocument(page.pdf(format="A4"))
    ]
