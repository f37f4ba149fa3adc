"""Generated images and redactions in results, rows and the terminal, with a fake model."""

import json
from pathlib import Path

import numpy as np
import pytest

import tfedge
from tests.cli.helpers import both_formats, encode_pages, write_version_1
from tests.support import encode_test_image, save_test_image
from tfedge.inference.predictor import Predictor
from tfedge.jobs.results_file import ResultsFile
from tfedge.structures import EMPTY_HEATMAP, Predictions

REDACTION_BOXES = np.array([[0.5, 0.5, 1, 1], [0, 0, 0.25, 0.5], [0, 0, 1, 1], [0, 0, 0, 0]])


class FakePredictor(Predictor):
    """Reads the tampering, generated and redaction scores, in percent, from the first pixel."""

    name = "fake"

    def predict_image(self, image):
        score, generated_score, redaction_score = (image.pixels[0, 0] / 100).tolist()
        boxes, heatmap = np.array([[0, 0, 0.5, 1]]), np.full((4, 4), 255, np.uint8)
        return Predictions(
            score, boxes, np.array([score]), heatmap, [0], 0 * boxes, EMPTY_HEATMAP
        )._replace(
            generated_score=generated_score,
            redaction_boxes=REDACTION_BOXES,
            redaction_scores=np.minimum([0.5, 1, 0.49, 0], redaction_score),
        )


def create_image(tampered=10, generated=10, redaction=0):
    return np.full((20, 40, 3), (tampered, generated, redaction), np.uint8)


@pytest.fixture(autouse=True)
def disable_inconclusive(monkeypatch):
    """These images are blank, which would replace the negative label."""
    target = "tfedge.imaging.provenance.examination.find_inconclusive_reason"
    monkeypatch.setattr(target, lambda _: None)


@pytest.fixture(name="detect")
def create_detect(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tfedge.api.load", lambda *_, **__: FakePredictor())
    monkeypatch.setattr("tfedge.api.get_model_id", lambda *_: "id-first")
    monkeypatch.chdir(tmp_path)
    save_test_image(Path("in/both.png"), create_image(tampered=75, generated=50))
    save_test_image(Path("in/authentic.png"), create_image(generated=49))
    save_test_image(Path("in/generated.png"), create_image(generated=75))
    save_test_image(Path("in/redacted.png"), create_image(redaction=75))
    return lambda *arguments: cli("detect", "in", *arguments)


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.99])
def test_redactions_are_upright_sorted_and_independent_of_the_threshold(threshold):
    file = encode_test_image(create_image(generated=50, redaction=75), orientation=6)
    result = FakePredictor().detect(file, threshold)
    expected = tfedge.Redaction((10, 0, 20, 10), 0.75), tfedge.Redaction((0, 20, 10, 40), 0.5)
    assert (result.redactions, result.generated, result.generated_score) == (expected, True, 0.5)
    assert (result.tampered, result.score, result.mask.max()) == (False, 0.1, 0)
    assert list(result.label_scores) == ["generated", "no tampering found"]
    assert tfedge.Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result


def test_predictor_without_the_branch_predicts_neither(cli, tmp_path):
    result = tfedge.load("noi1").detect(path := save_test_image(tmp_path / "a.png"))
    assert (result.generated, result.generated_score, result.redactions) == (None, None, ())
    row = result.to_dict()
    for name in ("generated", "generated_score", "redactions"):
        del row[name]
    assert tfedge.Result.from_dict(row) == result
    errors = cli("detect", path, "--model", "noi1", "--out", tmp_path / "rows.csv")[2]
    assert errors.startswith("Files examined: 1;")


@pytest.mark.parametrize(
    ("scores", "expected_page"),
    [
        ([(40, 10), (5, 60), (30, 55)], 2),
        ([(5, 99), (55, 10), (51, 99)], 2),
        ([(5, 49), (30, 10)], 2),
    ],
    ids=["generated over authentic", "tampered over generated", "authentic by score"],
)
def test_multi_page_file_returns_the_page_of_highest_priority(scores, expected_page):
    file = encode_pages("TIFF", *(create_image(*page_scores) for page_scores in scores))
    assert FakePredictor().detect(file).page == expected_page


def test_terminal_lines_and_counts(detect):
    status, output, errors = detect("--out", "rows.csv")
    assert status == 0
    assert output.splitlines() == [
        "in/authentic.png: no tampering found, score 0.10",
        "in/both.png: tampered, score 0.75, regions: [0, 0, 20, 20] 0.75 seam; "
        "generated, score 0.50",
        "in/generated.png: generated, score 0.75; no tampering found, score 0.10",
        "in/redacted.png: no tampering found, score 0.10. "
        "Redactions, not counted as tampering: [0, 0, 10, 10] 0.75; [20, 10, 40, 20] 0.50",
    ]
    assert errors.splitlines() == [
        "This run: 1 of 4 photos called tampered; 2 of 4 called generated; 1 with redactions.",
        "Files examined: 4; errors: 0; done earlier: 0; not pictures: 0.",
    ]


@both_formats
def test_rows_match_json_and_a_resumed_report_matches_the_first(detect, results_name):
    output = detect("--json", "--out", results_name, "--masks", "masks", "--report", "first.html")[
        1
    ]
    expected = [tfedge.Result.from_dict(json.loads(line)) for line in output.splitlines()]
    assert [result.generated_score for result in expected] == [0.49, 0.5, 0.75, 0.1]
    assert [len(result.redactions) for result in expected] == [0, 0, 0, 2]
    assert detect("--out", results_name, "--report", "resumed.html")[:2] == (0, "")
    assert [
        tfedge.Result.from_dict(row)
        for [row] in ResultsFile(Path(results_name)).read_rows_by_file()
    ] == expected
    assert Path("resumed.html").read_text() == Path("first.html").read_text()


@both_formats
def test_version_1_rows_resume_with_no_generated_prediction(detect, results_name):
    path = save_test_image(Path("in/old.png"), np.full((8, 8, 3), 20, np.uint8))
    write_version_1(results_name, [(str(path), path, {})])
    assert "done earlier: 1" in detect("--out", results_name, "--report", "report.html")[2]
    [row], *_ = ResultsFile(Path(results_name)).read_rows_by_file()
    assert (row["path"], row["generated"], row["redactions"]) == (str(path), None, [])
    assert "1 of 5 photos called tampered; 2 of 4 called gen" in Path("report.html").read_text()
