"""Resuming `detect --out` under other paths, settings and outputs, with a fake model."""

import base64
import hashlib
import io
import os
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.cli.helpers import both_formats, read_rows, save_image, write_version_1
from tests.support import SHARED_DIRECTORY, requires_shared_data, save_test_image
from tfedge.jobs import results_file
from tfedge.report.html import Report
from tfedge.report.tagged_png import write_tagged_png
from tfedge.structures import Result

UNICODE_NAMES = [
    "10.42\u202fAM.png",
    "写真\u30001.png",
    "a\xa0\xad\u200d\u200f\ue000.png",
    "b\u2028\u202e.png",
    "c\\u202f\\n.png",
    "写" * 82 + "1.png",
    "写" * 82 + "2.png",
]
CONTROL_NAMES = ["d\n\t\x1b.png", os.fsdecode(b"e\xff.png")]


@pytest.fixture(name="report_rows")
def record_report_rows(monkeypatch):
    """Return the list of the rows that are passed to `Report.add`."""
    rows, add_outcome = [], Report.add

    def record_row(report, outcome):
        rows.append(outcome.row)
        add_outcome(report, outcome)

    monkeypatch.setattr(Report, "add", record_row)
    return rows


def read_map_values(path):
    """Read the value of a map inside and outside the fake model's box."""
    return np.asarray(Image.open(path))[0, [0, -1]].tolist()


def read_overlays(path):
    urls = re.findall(r'class="mark" src="data:image/png;base64,([^"]+)', Path(path).read_text())
    return [read_map_values(io.BytesIO(base64.b64decode(url))) for url in urls]


@both_formats
def test_equivalent_paths_resume(detect, results_name, monkeypatch):
    job_directory = Path.cwd()
    Path("link").symlink_to("in"), Path("alias.png").symlink_to("in/low.png")
    assert detect("in", "link", "--out", results_name, "--masks", "masks") == 2
    assert "other names for the same files: 2" in detect.errors
    content = Path(results_name).read_bytes()
    for name in (
        "./in/",
        job_directory / "in",
        "link",
        "in/../in",
        "alias.png",
        "../job/in//high.png",
    ):
        assert detect(name, "--out", results_name, "--masks", job_directory / "masks") == 0
    monkeypatch.chdir("in")
    assert (
        detect(
            ".",
            "--out",
            job_directory / results_name,
            "--masks",
            "../masks",
            "--report",
            "../r.html",
        )
        == 0
    )
    assert (job_directory / results_name).read_bytes() == content
    assert read_overlays(job_directory / "r.html") == [[200 // 16, 0]]


def test_job_resumes_after_its_directory_or_its_results_move(detect, monkeypatch):
    detect("in", "--out", "rows.csv", "--masks", "masks")
    monkeypatch.chdir(shutil.copytree(".", "../copy"))
    assert detect("in", "--out", "rows.csv", "--masks", "masks") == 0
    Path("archive").mkdir(), shutil.move("rows.csv", "archive")
    assert detect("in", "--out", "archive/rows.csv", "--masks", "masks") == 0


def test_same_name_in_another_working_directory_is_another_file(detect, monkeypatch):
    job_directory = Path.cwd()
    detect("in", "--out", "rows.jsonl")
    save_image("other/in/low.png", 40)
    monkeypatch.chdir("other")
    assert detect("in", "--out", "../rows.jsonl") == 1
    assert read_rows("../rows.jsonl")[-1]["same_as"] == str(job_directory / "in/low.png")


def test_symlinked_results_file_stays_a_link(detect):
    detect("in/low.png", "--out", "rows.csv")
    Path("in/latest.csv").symlink_to("../rows.csv")
    assert detect("in", "--out", "in/latest.csv") == 1
    assert Path("in/latest.csv").is_symlink() and len(read_rows("rows.csv")) == 2


def test_report_shows_each_image_once_under_the_current_settings(detect):
    arguments = "in", "--out", "rows.jsonl", "--report", "r.html"
    for options, tampered_count, predicted_count in (
        ((), 1, 2),
        (("--threshold", 0.3), 2, 2),
        (("--model", "second"), 1, 2),
        (("--threshold", 0.3), 2, 0),
    ):
        assert detect(*arguments, *options) == predicted_count
        page = Path("r.html").read_text()
        assert f"{tampered_count} of 2 photos" in page and "other settings" not in page
        assert [right for _, right in read_overlays("r.html")] == [0] * tampered_count
    assert [row["same_as"] for row in read_rows("rows.jsonl")] == [None] * 6
    detect("in/low.png", *arguments[1:], "--threshold", 0.2)
    page = Path("r.html").read_text()
    assert "2 of 2 photos" in page and page.count("Examined with other settings") == 1


@both_formats
def test_maps_added_to_a_finished_job_are_written_once(detect, results_name):
    assert [detect("in", "--out", results_name, *extra) for extra in ((), ("--masks", "m"))] == [
        2,
        2,
    ]
    assert detect("in", "--out", results_name, "--heatmaps", "h") == 2
    arguments = "in", "--out", results_name, "--masks", "m", "--heatmaps", "h"
    assert detect(*arguments) == 0
    Path("m/low.png").unlink()
    assert detect(*arguments) == 1
    high, low = read_rows(results_name)
    assert [read_map_values(row["mask"]) for row in (high, low)] == [[200, 0], [0, 0]]
    assert read_map_values(high["heatmap"]) == read_map_values(low["heatmap"]) == [200, 200]


def test_each_model_and_threshold_keeps_its_masks(detect):
    for options in ((), ("--model", "second"), ("--threshold", 0.3)):
        detect("in/low.png", "in/high.png", "--out", "rows.csv", "--masks", "m", *options)
    values = [read_map_values(row["mask"])[0] for row in read_rows("rows.csv")]
    assert values == [0, 200, 0, 250, 200, 200]


def test_without_results_only_another_model_gets_another_mask(detect):
    for options in (("--threshold", 0.95), (), ("--model", "second")):
        detect("in/high.png", "--masks", "m", *options)
    assert sorted(read_map_values(path)[0] for path in Path("m").iterdir()) == [200, 250]
    assert read_map_values("m/high.png") == [200, 0]


@both_formats
def test_unusual_names_resume_and_refer_to_existing_files(detect, results_name):
    names = UNICODE_NAMES + CONTROL_NAMES
    for index, name in enumerate(names):
        save_image(Path("names", name), index)
    arguments = "--out", results_name, "--masks", "m", "--report", "r.html"
    assert [detect(path, *arguments) for path in ("names", "./names")] == [len(names), 0]
    valid_rows = [
        row
        for row in read_rows(results_name)
        if all(map(os.path.exists, (row["path"], row["mask"])))
    ]
    expected_names = UNICODE_NAMES if results_name.endswith("csv") else names
    assert {Path(row["path"]).name for row in valid_rows} == set(expected_names)
    assert len(os.listdir("m")) == Path("r.html").read_text().count('"picture"') == len(names)
    assert b"\x1b" not in Path(results_name).read_bytes()
    assert UNICODE_NAMES[0] in (page := Path("r.html").read_text()) and "\u202e" not in page


@requires_shared_data
def test_shared_unusual_names_refer_to_existing_files(detect):
    arguments = SHARED_DIRECTORY / "data/awkward/names", "--out", "rows.csv", "--masks", "m"
    assert [detect(*arguments), detect(*arguments)] == [2, 0]
    paths = [row[column] for row in read_rows("rows.csv") for column in ("path", "mask")]
    assert len(paths) == 4 and all(map(os.path.isfile, paths))


@both_formats
def test_version_1_resumes_from_another_directory_and_is_repaired(
    detect, results_name, monkeypatch
):
    job_directory, names = Path.cwd(), ["in/a\u202f.png", "in/b\n.png"]
    rows = [(name, save_image(name, index), {}) for index, name in enumerate(names)]
    rows += [
        ("in/low.png", "in/low.png", {}),
        (str(job_directory / "in/high.png"), "in/high.png", {}),
    ]
    rows += [("./in/low.png", "in/low.png", {"same_as": "in/low.png"})]
    Path("../results").mkdir()
    write_version_1(f"../results/{results_name}", rows)
    monkeypatch.chdir("../results")
    assert detect(job_directory / "in", "--out", results_name) == 0
    upgraded = read_rows(results_name)
    assert len(upgraded) == 4 and not any(row["same_as"] for row in upgraded)
    assert upgraded[0]["path"] == names[0] and int(upgraded[0]["format_version"]) == 3


def test_version_1_masks_are_upgraded_unless_two_models_shared_them(detect):
    Path("in/shared.png").write_bytes(save_image("other.png", 80).read_bytes())
    rows = [
        (f"in/{name}", f"in/{name}", {"mask": f"m/{name}"}) for name in sorted(os.listdir("in"))
    ]
    rows += [(*rows[-1][:2], rows[-1][2] | {"model": "second", "model_id": "id-second"})]
    write_version_1("rows.csv", rows)
    for name, _, fields in rows:
        identity = f"{Path(name).resolve()} 1 {hashlib.sha256(Path(name).read_bytes()).hexdigest()}"
        tag = hashlib.sha256(identity.encode()).hexdigest()
        write_tagged_png(Path(fields["mask"]), np.full((8, 8), 222, np.uint8), tag)
    assert detect("in", "--out", "rows.csv", "--masks", "m") == 1
    masks = [row["mask"] and read_map_values(row["mask"]) for row in read_rows("rows.csv")]
    assert masks == [[222, 0], [0, 0], [200, 0], ""]


@pytest.mark.parametrize("option", ["--out", "--report", "--masks", "--heatmaps"])
@pytest.mark.parametrize("parent", ["in/low.png", "/proc", "n" * 300], ids=["file", "proc", "long"])
def test_unwritable_output_fails_before_any_work(detect, option, parent):
    if parent == "/proc" and not os.path.isdir(parent):
        pytest.skip("needs a directory that even root cannot write")
    name = {"--out": "/rows.csv", "--report": "/r.html"}.get(option, "")
    assert detect("in", option, parent + name, expected_status=1) == 0
    assert f"{option} {parent}{name} is not writable" in detect.errors


def test_masks_and_heatmaps_need_different_directories(detect):
    assert detect("in", "--masks", "m", "--heatmaps", "./m/", expected_status=1) == 0
    assert "must differ" in detect.errors


def test_model_file_replaced_before_loading_is_not_mislabelled(detect, monkeypatch):
    model_ids = iter(["old", "new"])
    monkeypatch.setattr("tfedge.api.get_model_id", lambda *_: next(model_ids))
    assert detect("in", "--out", "rows.csv", expected_status=1) == 0
    assert "changed from model_id old to new" in detect.errors


@both_formats
def test_results_resume_after_a_column_is_added(detect, results_name, monkeypatch):
    detect("in/low.png", "--out", results_name)
    header = results_file.CSV_HEADERS[-1].replace(b"\r\n", b",label\r\n")
    monkeypatch.setitem(results_file.COLUMNS, "label", "text")
    monkeypatch.setattr(results_file, "CSV_HEADERS", [*results_file.CSV_HEADERS, header])
    to_dict = Result.to_dict
    monkeypatch.setattr(Result, "to_dict", lambda result: to_dict(result) | {"label": "new"})
    assert detect("in", "--out", results_name) == 1
    assert [row["label"] or None for row in read_rows(results_name)] == [None, "new"]


@both_formats
def test_version_2_resumes_and_keeps_every_value(detect, results_name, report_rows, monkeypatch):
    """Release 0.6.0 wrote these files, and the masks of the CSV file."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_2"), "../version_2"))
    stored_rows = {(row["path"], row["page"]): row for row in read_rows(results_name)}
    has_masks = results_name.endswith("csv")
    arguments = "in", "--out", results_name, "--report", "r.html", *["--masks", "masks"] * has_masks
    assert detect(*arguments, expected_status=1) == 0
    rows = read_rows(results_name)
    assert len(rows) == len(stored_rows) == 5
    for row in rows:
        stored_row = stored_rows[row["path"], row["page"]]
        assert (int(stored_row.pop("format_version")), int(row["format_version"])) == (2, 3)
        assert row.items() > stored_row.items() and bool(row["examined_at"]) == bool(row["error"])
    lacks_overlay = [row.get("lacks_overlay") for row in report_rows if row.get("tampered")]
    assert lacks_overlay == [not has_masks] * 3


@both_formats
@pytest.mark.parametrize("first_options", [(), ("--masks", "m"), ("--report", "r.html")])
def test_overlays_of_a_resumed_job_need_no_masks(detect, results_name, first_options):
    detect("in", "--report", "expected.html")
    detect("in", "--out", results_name, *first_options)
    shutil.rmtree("m", ignore_errors=True)
    assert detect("in", "--out", results_name, "--report", "r.html") == 0
    assert read_overlays("r.html") == read_overlays("expected.html") == [[200 // 16, 0]]


def test_rows_keep_their_time_and_the_report_gets_the_latest_run(detect, report_rows):
    def list_latest_paths(expected_status=0):
        report_rows.clear()
        detect("in", "--out", "rows.jsonl", "--report", "r.html", expected_status=expected_status)
        return sorted(row["path"] for row in report_rows if row["is_latest_run"])

    start_time = datetime.now(UTC).replace(microsecond=0)
    assert list_latest_paths() == ["in/high.png", "in/low.png"]
    first_rows = read_rows("rows.jsonl")
    assert start_time <= datetime.fromisoformat(first_rows[0]["examined_at"]) <= datetime.now(UTC)
    save_image("in/new.png", 10)
    assert list_latest_paths() == list_latest_paths() == ["in/new.png"]
    Path("in/empty.png").touch()
    assert list_latest_paths(expected_status=1) == ["in/empty.png", "in/new.png"]
    assert read_rows("rows.jsonl")[:2] == first_rows


def test_gps_is_output_only_on_request_and_added_to_a_finished_job(detect):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (48, 7, 30), 3: "W", 4: (2, 15, 0)})
    save_test_image(Path("a.jpg"), exif=exif)
    arguments = "a.jpg", "--out", "rows.jsonl", "--report", "r.html"
    assert detect(*arguments) == 1 and read_rows("rows.jsonl")[0]["gps"] is None
    assert [detect(*arguments, "--gps"), detect(*arguments, "--gps")] == [1, 0]
    [row] = read_rows("rows.jsonl")
    assert row["gps"] == {"latitude": 48.125, "longitude": -2.25}
    assert "48.125" in Path("r.html").read_text()
    assert detect(*arguments) == 0 and "48.125" not in Path("r.html").read_text()


def test_another_trust_list_repeats_the_examination(detect, monkeypatch):
    Path("a.pem").write_text("no certificate")
    assert detect("in", "--trust-list", "a.pem", expected_status=1) == 0
    assert "must contain PEM certificates" in detect.errors
    monkeypatch.setattr("tfedge.imaging.provenance.fields._read_trust_list", str)
    options = [(), *(("--trust-list", name) for name in ("a.pem", "a.pem", "b.pem")), ()]
    assert [detect("in", "--out", "rows.csv", *extra) for extra in options] == [2, 2, 0, 2, 0]
    assert len(read_rows("rows.csv")) == 2


def test_skipped_file_keeps_one_row_until_it_becomes_an_image(detect):
    Path("in/upload").write_text("incomplete")
    assert [detect("in", "--out", "rows.jsonl") for _ in range(2)] == [2, 0]
    assert "examined: 0; errors: 0; done earlier: 2; not pictures: 1" in detect.errors
    assert [row["skipped"] for row in read_rows("rows.jsonl")] == [None, None, True]
    save_image("a.png", 20).rename("in/upload")
    assert detect("in", "--out", "rows.jsonl") == 1
    assert [row["score"] for row in read_rows("rows.jsonl")] == [0.9, 0.4, 0.2]
