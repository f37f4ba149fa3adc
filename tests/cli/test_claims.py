"""`detect --group-by`, and reused images across claims, runs and jobs."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from tests.cli.helpers import both_formats, mask_times, read_rows, save_image
from tfedge.examples import EXAMPLE
from tfedge.jobs.result_store import ResultStore
from tfedge.utils.groups import find_group, parse_group_rule

ORIGINAL = Image.open(EXAMPLE).resize((300, 200))


def save_copy(name, transform=lambda image: image):
    """Save the example with a first pixel that the fake model classifies as authentic."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image = transform(ORIGINAL.copy())
    image.putpixel((0, 0), (0, 0, 0))
    image.save(name, compress_level=1)


def downscale_image(image):
    return image.resize((240, 160))


def read_links(name="rows.jsonl", column="similar_to"):
    return {row["path"]: row[column] for row in read_rows(name) if row[column]}


@pytest.mark.parametrize(
    ("rule", "name", "root", "member", "expected"),
    [
        ("1", "in/a/b/c.jpg", "in/", None, "in/a"),
        ("2", "./a/b/c.jpg", ".", None, "a/b"),
        ("0", "in/a/c.jpg", "in/a", None, "in/a"),
        ("1", "in/c.jpg", "in", None, "in/c.jpg"),
        ("1", "in/a.zip", "in", "b/c.jpg", "in/a.zip"),
        ("1", "a.zip", "a.zip", "b/c.jpg", "a.zip/b"),
        ("2", "in/a.zip", "in", "../b\0/c.jpg", "in/a.zip/b\\x00"),
        (r"claim-\d+", "in/claim-17_a.jpg", "in", None, "claim-17"),
        (r"(\d{4})/.*_(\d+)", "in/2027/a_17.jpg", "in", None, "2027/17"),
        (r"claim-\d+", "in/a.zip", "in", "claim-3/a.jpg", "claim-3"),
        (r"claim-\d+", "in/a.jpg", "in", None, "in/a.jpg"),
    ],
)
def test_group_of_a_path(rule, name, root, member, expected):
    assert find_group(parse_group_rule(rule), name, root, member) == expected


def test_rule_that_cannot_apply_is_an_error(detect, cli):
    for path, rule, expected in (("in", "claim", "matches none"), ("in/low.png", 1, "a directory")):
        assert detect(path, "--group-by", rule, expected_status=1) == 0
        assert expected in detect.errors
    for rule in ("(", "-1", ""):
        with pytest.raises(SystemExit, match="2"):
            cli("detect", "in", f"--group-by={rule}")


@both_formats
def test_groups_are_sorted_by_suspicion_and_include_earlier_runs(detect, results_name):
    for name, score in {"a/1": 45, "a/2": 10, "b/1": 20, "=c/1": 60, "=c/2": 5, "d/1": 80}.items():
        save_image(f"claims/{name}.png", score)
    Path("claims/a/notes.txt").touch()
    arguments = "claims", "--out", f"claims/{results_name}", "--report", "r.html", "--group-by"
    detect(*arguments, "claims/(.+)/")
    save_image("claims/e/1.png", 20), Path("claims/b/empty.png").touch()
    assert detect(*arguments, "claims/(.+)/", expected_status=1) == 1
    columns = "score", "images", "tampered", "reused", "errors", "skipped"
    rows = read_rows(f"claims/{results_name.replace('.', '.groups.')}")
    assert [(row["group"], *(float(row[column]) for column in columns)) for row in rows] == [
        ("d", 0.8, 1, 1, 0, 0, 0),
        ("'=c" if results_name.endswith("csv") else "=c", 0.6, 2, 1, 0, 0, 0),
        ("e", 0.2, 1, 0, 1, 0, 0),
        ("a", 0.45, 2, 0, 0, 0, 1),
        ("b", 0.2, 1, 0, 0, 1, 0),
    ]
    assert re.findall(r"(?m)^Group (.+?):", detect.output) == ["d", "=c", "e", "a", "b"]


def test_groups_file_never_replaces_a_user_file(detect):
    Path("rows.groups.csv").write_text("claim,sum\n")
    assert detect("in", "--out", "rows.csv", "--group-by", 0, expected_status=1) == 0
    assert Path("rows.groups.csv").read_text() == "claim,sum\n"


def test_matches_inside_a_group_are_not_leads_also_after_regrouping(detect):
    for name in ("a/1", "a/2", "b/1"):
        save_copy(f"claims/{name}.png")
    save_copy("claims/a/3.png", ImageOps.mirror)
    assert detect("claims", "--out", "rows.jsonl") == 4
    assert read_links(column="same_as").keys() == {"claims/a/2.png", "claims/b/1.png"}
    assert read_links().keys() == {"claims/a/2.png", "claims/a/3.png", "claims/b/1.png"}
    for name, predicted_count in (("rows.jsonl", 0), ("new.jsonl", 4)):
        assert detect("claims", "--out", name, "--group-by", 1) == predicted_count
        assert (
            read_links(name) == read_links(name, "same_as") == {"claims/b/1.png": "claims/a/1.png"}
        )


def test_resumed_rows_are_linked_without_an_index_and_never_to_later_rows(detect):
    save_copy("claims/b.png")
    detect("claims", "--out", "rows.jsonl")
    save_copy("claims/a.png", downscale_image)
    for options, predicted_count in (((), 1), (("--masks", "m"), 2)):
        assert detect("claims", "--out", "rows.jsonl", *options) == predicted_count
        assert read_links() == {"claims/a.png": "claims/b.png"}


def test_index_links_across_jobs_and_is_added_to_a_finished_job(detect, monkeypatch):
    save_copy("old/a/1.png"), save_copy("1.png", downscale_image)
    detect("old", "--index", "old/index.db", "--group-by", 1, "--json")
    assert len(detect.output.splitlines()) == 2  # The image and its group; not the index's files.
    Path("new").mkdir()
    with zipfile.ZipFile("new/b.zip", "w") as archive:
        archive.write("1.png")
    detect("new", "--out", "rows.jsonl")
    assert read_links() == {}
    assert detect("new", "--out", "rows.jsonl", "--index", "old/index.db") == 0
    assert read_links() == {"new/b.zip": str(Path("old/a/1.png").resolve())}
    monkeypatch.chdir("old")  # The group is the same directory under another name.
    Path("a/1.png").unlink(), shutil.copy("../1.png", "a/2.png")
    detect(".", "--index", "index.db", "--group-by", 1, "--json")
    similar_to = json.loads(detect.output.splitlines()[0])["similar_to"]
    assert similar_to == f"{Path('../new/b.zip').resolve()}/1.png"


def test_moved_job_does_not_link_images_to_their_old_paths(detect, monkeypatch):
    save_copy("claims/a.png")
    arguments = "claims", "--out", "rows.jsonl", "--index", "i.db"
    detect(*arguments)
    monkeypatch.chdir(shutil.copytree(".", "../copy"))
    assert detect(*arguments) == 0 and read_links() == {}


def test_claims_in_one_container_are_linked(detect):
    save_copy("a.png"), save_copy("b.png", downscale_image)
    with zipfile.ZipFile("export.zip", "w") as archive:
        for member in ("1/a.png", "1/b.png", "2/b.png"):
            archive.write(Path(member).name, member)
    detect("export.zip", "--out", "rows.jsonl", "--group-by", 1)
    first, second, third = (row["similar_to"] for row in read_rows("rows.jsonl"))
    assert first is second is None and third.startswith("export.zip/1/")


def test_crash_between_the_index_and_the_results_file_changes_no_link(detect, monkeypatch):
    def store_first_file_only(store, path, rows):
        if path.name != "a.png":
            raise KeyboardInterrupt
        add_rows(store, path, rows)

    save_copy("claims/a.png"), save_copy("claims/b.png", ImageOps.mirror)
    add_rows, arguments = ResultStore.add_rows, ("claims", "--index", "i.db", "--out", "rows.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(ResultStore, "add_rows", store_first_file_only)
        detect(*arguments, expected_status=130)
    assert detect(*arguments) == 1 and read_links() == {"claims/b.png": "claims/a.png"}
    Path("rows.jsonl").unlink()
    assert detect(*arguments) == 2 and read_links() == {"claims/b.png": "claims/a.png"}


def test_report_shows_the_earlier_image_in_first_and_resumed_runs(detect, monkeypatch):
    sizes = []

    def record_sizes(outcome, image, earlier_image, _):
        sizes.append((image.pixels.shape[1], earlier_image and earlier_image.pixels.shape[1]))
        return outcome

    monkeypatch.setattr("tfedge.jobs.report_outcomes.attach_match", record_sizes)
    save_copy("claims/a.png"), save_copy("claims/b.png", downscale_image)
    arguments = "claims", "--out", "rows.csv", "--report", "r.html"
    detect(*arguments), detect(*arguments), Path("claims/a.png").unlink(), detect(*arguments)
    assert sizes == [(240, 300), (240, 300), (240, None)]


def test_beam_links_and_groups_as_threads_do(detect, monkeypatch):
    monkeypatch.setattr("tfedge.jobs.batch.FILES_PER_TASK", 1)
    save_copy("claims/a/1.png"), save_copy("claims/b/1.png", downscale_image)
    detect("claims", "--group-by", 1, "--json")
    expected = mask_times(detect.output)
    assert '"similar_to": "claims/a/1.png"' in expected
    assert detect("claims", "--group-by", 1, "--json", "--index", "i.db", "--beam") == 2
    assert mask_times(detect.output) == expected
