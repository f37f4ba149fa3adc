import pytest

from tests.cli.helpers import FakePredictor, save_image


@pytest.fixture(name="detect")
def create_detect(cli, tmp_path, monkeypatch):
    """Return a function that runs `detect` and returns the number of predicted images."""
    calls = []
    monkeypatch.setattr("tfedge.api.load", lambda name, **_: FakePredictor(name, calls))
    monkeypatch.setattr("tfedge.api.get_model_id", lambda name, *_: f"id-{name}")
    save_image(tmp_path / "job/in/low.png", 40), save_image(tmp_path / "job/in/high.png", 90)
    monkeypatch.chdir(tmp_path / "job")

    def run_detect(*arguments, expected_status=0):
        calls.clear()
        status, run_detect.output, run_detect.errors = cli("detect", "--model", "first", *arguments)
        assert status == expected_status, run_detect.errors
        return len(calls)

    return run_detect
