"""The report and its review loop, in a real browser."""

import base64
import io
import json
import shutil
import zipfile
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli.browser import (
    DESKTOP,
    PHONE,
    create_outcome,
    get_visible_names,
    launch_page,
    measure_mean_color,
    print_pages,
    requires_chromium,
    write_report,
)
from tests.cli.helpers import FakePredictor, read_rows
from tests.support import create_test_image, encode_test_image, save_test_image
from tfedge.data.records.reading import RecordSet
from tfedge.imaging.metadata import Metadata
from tfedge.imaging.provenance.fields import ContentCredentials
from tfedge.imaging.reading import StoredImage, read_image
from tfedge.report.thumbnails import Outcome, attach_match
from tfedge.structures import Redaction, Region

pytestmark = requires_chromium
MARKUP_NAME = 'z"><script>alert(1)</script> $x.png'
SPACED_NAME = "Shot  at 9.41\u202fAM.png"
COPY_REGION = Region((50, 400, 150, 500), 0.9, "copy", (200, 50, 300, 150))
# They cluster in two corners, where labels would overlap or be clipped.
CLUSTERED_BOXES = [
    (0, 0, 20, 20),
    (4, 2, 30, 30),
    (8, 6, 390, 590),
    (390, 0, 400, 9),
    (9, 9, 19, 19),
]
NAMES = [MARKUP_NAME, "cloned.jpg", "render.png", "made.png", "again.png", SPACED_NAME]
NAMES += ["small.jpg", "a clean.png"]
ERROR_COUNT = 40


@pytest.fixture(scope="module", name="shared_page")
def launch_shared_page():
    with launch_page() as page_and_events:
        yield page_and_events


@pytest.fixture(scope="module", name="report_path")
def write_shared_report(tmp_path_factory):
    pixels = create_test_image(400, 600)
    pixels[100:200, 50:150], pixels[250:350, 400:500] = (255, 0, 0), (0, 0, 255)
    image, latest = StoredImage(pixels, orientation=6), {"is_latest_run": True}
    redactions = (Redaction((100, 150, 300, 300), 0.75),)
    outcomes = [
        create_outcome("a clean.png", image=image, redactions=redactions),
        create_outcome("render.png", 0.0, generated=True, generated_score=0.75),
        create_outcome("made.png", 0.0, metadata=Metadata(True, "<b>cam"), row=latest),
        create_outcome("cloned.jpg", 0.9, [COPY_REGION], image),
        create_outcome(MARKUP_NAME, 0.95, [Region(box, 0.95) for box in CLUSTERED_BOXES], image),
        create_outcome(SPACED_NAME, row={"sha256": "a"}),
        create_outcome("again.png", row={"sha256": "a", "same_as": SPACED_NAME} | latest),
        create_outcome("small.jpg", inconclusive="too_small", jpeg_quality=61),
        Outcome({"path": "notes.txt", "error": "not an image", "skipped": True}),
    ]
    error = {"error": "the file is empty"}
    outcomes += [Outcome({"path": f"empty{index}.jpg"} | error) for index in range(ERROR_COUNT)]
    return write_report(tmp_path_factory.mktemp("report") / "report.html", outcomes)


@pytest.fixture(name="open_page")
def create_page_opener(shared_page):
    page, unexpected_events = shared_page

    def open_page(path, viewport=DESKTOP):
        page.set_viewport_size(viewport)
        page.goto(path.as_uri())
        return page

    unexpected_events.clear()
    yield open_page
    page.evaluate("history.replaceState(null, ''), localStorage.clear(), scrollTo(0, 0)")
    assert not unexpected_events


@pytest.fixture(name="page")
def open_shared_report(open_page, report_path):
    return open_page(report_path)


def get_rectangles(locator):
    script = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
    return locator.evaluate_all(script)


def wait_for_viewer(page):
    """Return the description of the viewer's image, once it is loaded."""
    return page.locator("#viewer-source", has_not_text="Loading").inner_text()


def test_cards_are_sorted_escaped_and_counted(page):
    assert get_visible_names(page) == NAMES
    text, header = page.text_content("main"), page.text_content("#summary")
    assert all(phrase in text for phrase in ("the file is empty", "<b>cam", "itself says that AI"))
    assert "2 of 8 photos called tampered; 1 of 1 called generated" in header
    assert all(count in header for count in ("1 duplicated", "1 declaring AI", "1 inconclusive"))
    page.get_by_role("button", name="1 duplicated").click()
    later, first = page.locator("figure:visible").all_text_contents()
    assert f"same file as {SPACED_NAME}" in later and "appears again as again.png" in first


def test_filters_select_their_images_and_apply_after_back(page, tmp_path):
    for selector, value, expected in (
        ("#verdict", "generated", ["render.png"]),
        ("#verdict", "inconclusive", ["small.jpg"]),
        ("#verdict", "clear", ["made.png", "again.png", SPACED_NAME, "a clean.png"]),
        ("#run", "latest", ["made.png", "again.png"]),
    ):
        page.select_option(selector, value)
        assert get_visible_names(page) == expected
    page.select_option("#run", ""), page.select_option("#verdict", "")
    page.focus("#verdict")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    page.keyboard.type("a c")
    assert get_visible_names(page) == ["cloned.jpg"]
    (tmp_path / "other.html").write_text("<p>Another page")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert page.input_value("#verdict") == "tampered" and get_visible_names(page) == ["cloned.jpg"]


def test_search_finds_displayed_names_and_unreadable_files(page):
    page.keyboard.press("/")
    page.keyboard.type("shot at 9.41 am")
    assert get_visible_names(page) == [SPACED_NAME]
    page.fill("#name", page.locator("figure:visible h2").inner_text())
    assert get_visible_names(page) == [SPACED_NAME]
    page.fill("#name", "EMPTY7")
    assert page.locator("li:visible").all_inner_texts() == ["empty7.jpg: the file is empty"]
    assert page.inner_text("#shown") == f"1 of {len(NAMES) + ERROR_COUNT + 1} shown"


def test_printed_card_has_its_image_first_and_its_name_on_each_page(page):
    page.evaluate("() => { window.print = () => (document.title = 'printing') }")
    page.locator("figure").first.get_by_role("button", name="Print").press("Enter")
    while page.title() != "printing":
        page.wait_for_timeout(20)
    pages = print_pages(page)
    first_text, first_image_count = pages[0]
    assert "tampered score 0.95" in first_text and first_image_count >= 2
    assert len(pages) == 2 and all("$x.png" in text for text, _ in pages)
    assert "SHA-256 5ea1" in pages[1][0] and not any("cloned" in text for text, _ in pages)


def test_printed_report_names_its_filters_and_lists_every_error(page):
    page.select_option("#verdict", "tampered")
    page.fill("#name", "cloned")
    pages = print_pages(page)
    assert "Filtered by Verdict: Tampered; Name: cloned (1 of 49 shown)" in pages[0][0]
    assert "cloned.jpg" in pages[0][0] and pages[0][1] >= 2
    text = " ".join(text for text, _ in pages)
    assert text.count("the file is empty") == ERROR_COUNT and "render.png" not in text
    assert text.endswith("notes.txt: not an image")


def test_phone_keeps_filters_in_reach_and_labels_apart(open_page, report_path):
    page = open_page(report_path, PHONE)
    card = page.locator("figure").first
    card.scroll_into_view_if_needed()
    labels, [image] = (get_rectangles(card.locator(name)) for name in (".mark.label", ".picture"))
    assert card.locator(".mark.label").all_text_contents() == list("12345")
    assert card.locator(".crop .label").all_text_contents() == list("12345")
    for label in labels:
        assert image["left"] <= label["left"] and label["right"] <= image["right"]
        assert image["top"] <= label["top"] and label["bottom"] <= image["bottom"]
    for first, second in combinations(labels, 2):
        assert any(
            abs(first[x] - second[x]) >= first[w] for x, w in (("x", "width"), ("y", "height"))
        )
    page.locator("figure").last.scroll_into_view_if_needed()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    controls = get_rectangles(page.locator("nav :is(select, input, button)"))
    assert page.evaluate("scrollY") > PHONE["height"] and len(controls) == 6
    assert all(0 <= c["top"] < PHONE["height"] / 5 and c["height"] >= 44 for c in controls)


def test_tall_card_leaves_no_gap_beside_it(page):
    page.add_style_tag(content="figure { content-visibility: visible }")
    cards = get_rectangles(page.locator("figure"))
    assert cards[0]["height"] > 1.5 * cards[-1]["height"]
    [image], findings = (
        get_rectangles(page.locator("figure").first.locator(s)) for s in (".picture", ".finding")
    )
    assert any(f["x"] < image["right"] and 0 < f["y"] - image["bottom"] < 20 for f in findings)
    for card in cards:
        below = [other["top"] for other in cards if other["top"] > card["top"]]
        assert not below or min(below) - card["bottom"] < 20


def test_copy_and_redaction_are_drawn_at_their_boxes(page):
    card = page.locator("figure").nth(1)
    assert "It repeats S1" in card.text_content() and card.locator("line.source").count() == 1
    crops = (card.get_by_alt_text(f"The {label}") for label in ("source", "copy"))
    assert [measure_mean_color(crop).argmax() for crop in crops] == [0, 2]
    page.select_option("#evidence", "redaction")
    card = page.locator("figure:visible")
    assert "not counted as tampering: [100, 150, 300, 300] 0.75" in card.text_content()
    assert card.locator(".box").evaluate("box => getComputedStyle(box).outlineStyle") == "dotted"
    [box], [image] = (get_rectangles(card.locator(name)) for name in (".box", ".picture"))
    assert (box["y"] - image["y"]) / image["height"] == pytest.approx(0.25, abs=0.01)
    assert box["width"] / image["width"] == pytest.approx(0.5, abs=0.01)


def test_viewer_shows_stored_pixels_without_metadata(open_page, tmp_path):
    # A checkerboard of single pixels, which any resampling would turn gray.
    pixels = np.repeat(np.indices((1000, 1400)).sum(0)[..., None] % 2 * np.uint8(255), 3, 2)
    options = {"orientation": 6, "quality": 95, "comment": "secret"}
    image = read_image(encode_test_image(pixels.astype(np.uint8), "JPEG", **options))
    outcome = create_outcome("a.jpg", 0.9, [Region((100, 500, 900, 1300), 0.9)], image)
    assert b"secret" not in base64.b64decode(outcome.thumbnails.image.original.split(",")[1])
    page = open_page(write_report(tmp_path / "report.html", [outcome]), PHONE)
    page.click(".crop")
    assert wait_for_viewer(page) == "1000 x 1400 stored pixels"
    [box], [viewport] = (get_rectangles(page.locator(s)) for s in ("dialog .box", "#viewport"))
    assert (box["width"], box["height"]) == pytest.approx((800, 800), abs=0.5)
    assert box["x"] + 400 == pytest.approx(viewport["width"] / 2, abs=10)
    [switch] = get_rectangles(page.locator("#viewer-overlay"))
    assert switch["right"] < PHONE["width"] and 0 < switch["bottom"] < viewport["top"]
    red, green, _ = measure_mean_color(page.locator("#viewport"))
    assert red > green + 50
    page.uncheck("#viewer-overlay")
    clip = {"x": 100, "y": 300, "width": 50, "height": 50}
    shown = np.asarray(Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB"))
    assert shown.std() > 120 and np.ptp(shown, axis=2).max() < 5
    page.keyboard.press("0")
    assert get_rectangles(page.locator("dialog .picture"))[0]["width"] == pytest.approx(360, abs=1)
    page.keyboard.press("Escape")
    assert not page.locator("figure .box").is_visible() and not page.is_visible("dialog")


def test_viewer_falls_back_to_the_file_then_to_the_thumbnail(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr("tfedge.report.html.MAX_ORIGINALS_BYTES", 10)
    path = save_test_image(tmp_path / "in/a #1%.png", create_test_image(500, 700))
    row, regions = {"locations": {"path": path}}, [Region((0, 0, 9, 9), 0.9)]
    outcome = create_outcome("a.png", 0.9, regions, read_image(path), row)
    page = open_page(write_report(tmp_path / "report.html", [outcome]))
    page.click("figure .picture")
    assert wait_for_viewer(page) == "700 x 500 stored pixels, from the file as it is now"
    save_test_image(path)
    page.reload()
    page.click("figure .picture")
    assert wait_for_viewer(page).startswith("Preview only")


def test_groups_show_provenance_and_differences(open_page, tmp_path):
    image = StoredImage(np.full((60, 80, 3), (255, 0, 0), np.uint8))
    earlier_pixels = np.full((30, 40, 3), (0, 255, 0), np.uint8)
    earlier_pixels[:, 20:] = (0, 0, 255)
    differences = [{"box": [4, 4, 24, 24], "earlier_box": [28, 2, 38, 12]}]  # It is flipped.
    row = {"group": "<b>", "similar_to": "first.jpg", "differences": differences}
    reused = create_outcome("mail.eml", image=image, row=row | {"member": "in.zip/b.jpg"})
    credentials = ContentCredentials("invalid", "<i>Acme", None, "the hash differs")
    outcomes = [
        create_outcome("first.jpg", row={"group": "a"}, content_credentials=credentials),
        attach_match(reused, image, StoredImage(earlier_pixels)),
        attach_match(create_outcome("c.jpg", image=image, row=row), image, None, earlier_pixels),
        Outcome({"path": "broken.jpg", "error": "damaged", "group": "a"}),
    ]
    groups = [{"group": name, "images": 2, "score": 0.1, "reused": 2} for name in ("<b>", "a")]
    page = open_page(write_report(tmp_path / "report.html", outcomes, groups))
    assert page.locator("main h2").all_text_contents() == [
        *("<b>", "mail.eml/in.zip/b.jpg", "c.jpg", "a", "first.jpg", "Could not be examined (1)")
    ]
    crops = page.locator(".crop img").all()
    assert [measure_mean_color(crop).argmax() for crop in crops] == [0, 2, 0, 1]
    first_frame, second_frame, *_ = get_rectangles(page.locator(".frame"))
    assert first_frame["y"] == second_frame["y"] and first_frame["right"] < second_frame["x"]
    text = page.locator("section").nth(1).text_content()
    assert "Not examined: broken.jpg" in text and "again in mail.eml/in.zip/b.jpg, c.jpg" in text
    assert 'invalid: the hash differs. They name "<i>Acme" (not verified)' in text
    page.fill("#name", "<b>")
    assert page.locator("section:visible").count() == 1 and len(get_visible_names(page)) == 2


def test_decisions_need_a_visible_card_and_survive_a_reload(page):
    for key in "c", "Control+c", "c", "d", "d", "u":  # The first key only selects a card.
        page.keyboard.press(key)
    page.reload()
    decisions = page.locator("figure").evaluate_all("all => all.map(c => c.dataset.decision)")
    assert decisions == ["confirmed", "dismissed"] + [None] * 6
    assert page.inner_text("#reviewed") == "2 of 8 reviewed"
    page.select_option("#decision", "undecided")
    page.focus("#decision")
    page.keyboard.press("Escape")
    page.keyboard.type("dd")
    assert get_visible_names(page) == NAMES[4:]
    page.keyboard.type("uuc")  # Undoing selects the card again.
    page.select_option("#decision", "confirmed")
    assert get_visible_names(page) == [NAMES[0], NAMES[2]]


def test_mismatched_exif_thumbnail_is_beside_its_image(open_page, tmp_path):
    image = StoredImage(np.full((60, 80, 3), (255, 0, 0), np.uint8))
    thumbnail = encode_test_image(np.full((30, 40, 3), (0, 0, 255), np.uint8), "JPEG")
    image = replace(image, headers=replace(image.headers, thumbnail=thumbnail))
    outcome = create_outcome("a.jpg", image=image, metadata_flags=("thumbnail_mismatch",))
    page = open_page(write_report(tmp_path / "report.html", [outcome]))
    assert page.inner_text("figcaption p") == "flagged · no tampering found score 0.10"
    assert [measure_mean_color(i).argmax() for i in page.locator(".picture").all()] == [0, 2]


@pytest.fixture(name="detect")
def create_claims(cli, tmp_path, monkeypatch):
    """Write claims whose images score, in percent, as they are named; return a job's runner."""

    def encode_image(percent):
        return encode_test_image(np.full((32, 48, 3), percent, np.uint8))

    monkeypatch.setattr("tfedge.api.load", lambda *_, **__: FakePredictor("first", []))
    monkeypatch.setattr("tfedge.api.get_model_id", lambda *_: "id")
    monkeypatch.chdir(tmp_path)
    names = {'a/90,"é".png': 90, "a/20.png": 20, "=b/80\\\udcff.png": 80, "d/10.png": 10}
    for name, percent in (names | {"e/10.png": 10, "e/30.png": 30}).items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(encode_image(percent))
    with zipfile.ZipFile("in/c.zip", "w") as archive:
        archive.writestr("60.png", encode_image(60)), archive.writestr("70.png", encode_image(70))
    options = "--out", "rows.csv", "--report", "report.html", "--group-by", 1
    return lambda *arguments: cli("detect", "in", *options, *arguments)


def test_next_run_keeps_overlays_and_decisions_and_is_the_latest(open_page, detect):
    def get_overlays():
        return page.locator("img.mark").evaluate_all("images => images.map(image => image.src)")

    detect("--masks", "masks")
    page = open_page(Path("report.html").absolute())
    page.get_by_role("button", name="Dismiss").first.click()
    overlays = get_overlays()
    shutil.rmtree("masks")
    save_test_image(Path("in/d/new.png"), np.full((9, 9, 3), 40, np.uint8))
    detect()
    page.reload()
    assert get_overlays() == overlays and len(overlays) == 4
    assert page.inner_text("#reviewed") == "1 of 9 reviewed"
    page.select_option("#run", "latest")
    assert get_visible_names(page) == ["in/d/new.png"]


def test_manifest_round_trip(detector, open_page, detect, cli, tiny_model_path, monkeypatch):
    detect()
    page = open_page(Path("report.html").absolute())
    names = [Path(name).name[:2] for name in get_visible_names(page)]
    assert names == ["90", "20", "80", "70", "60", "10", "30", "10"]
    page.keyboard.type("jcjcddcd")  # The second confirmed "10" is a duplicate.
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(manifest := Path("downloads/review.csv"))
    labels = [row["label"] for row in read_rows(str(manifest))]
    assert labels == ["tampered", "tampered", "untouched", "untouched", "", "untouched"]

    _, output, errors = cli("evaluate", manifest, "--json", "--out", "scored.csv")
    assert "confirmed as reused" in errors and json.loads(output)["false_alarms"] == 2
    scores = [row["score"] for row in read_rows("scored.csv")]
    assert scores == ["0.9", "0.8", "0.7", "0.6", "0.3"]

    assert cli("convert", manifest, "records", "--workers", 1)[0] == 0
    examples = RecordSet.open(Path("records")).read_examples()
    labels = {example.pixels[0, 0, 0]: example.tampered for example in examples}
    assert labels == {90: True, 80: True, 70: False, 60: False, 30: False}

    options = "--model", tiny_model_path, "--false-alarms", 0.6, "--allow-outliers"
    output = cli("calibrate", "rows.csv", manifest, *options, "--group-by=1", "--out=a.keras")[1]
    assert "Recall on 2 forgeries" in output and "0 of 3 distinct groups" in output
    assert "0.700  in/c.zip/70.png" in output
    monkeypatch.setattr("tfedge.api.load", lambda *_, **__: detector)
    output = cli("calibrate", manifest, *options, "--false-alarms", 0.7, "--out", "b.keras")[1]
    assert "Recall on 2 forgeries" in output and "of 2 distinct images" in output

    Path("in/e/30.png").write_bytes(encode_test_image(create_test_image()))
    assert "has changed since it was reviewed" in cli("evaluate", manifest)[2]
