"""Invalid files, unsafe models, failed writes and interrupted processes."""

import json
import pickle
import resource
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfedge
from tests.support import (
    REPOSITORY_ROOT,
    create_png_with_header_size,
    create_test_image,
    encode_test_image,
    save_test_image,
    start_tfedge,
)
from tfedge.api import get_model_id
from tfedge.jobs.results_file import ResultsFile


def test_invalid_files_are_rejected_without_tensorflow_under_a_memory_limit(tmp_path):
    files = {
        "empty.jpg": b"",
        "text.png": b"Dear Sir",
        "truncated.jpg": encode_test_image(create_test_image(), "JPEG")[:-300],
        "truncated.png": encode_test_image(create_test_image())[:-12],
        "truncated.webp": encode_test_image(create_test_image(), "WEBP")[:-50],
        "missing_pixels.png": create_png_with_header_size(15000, 15000),
        "oversized.png": create_png_with_header_size(20000, 15000),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
from tfedge.cli.main import main
assert main(["detect", "--json", sys.argv[1]]) == 1 and "tensorflow" not in sys.modules
"""
    lines = subprocess.check_output([sys.executable, "-c", script, tmp_path]).splitlines()
    assert [json.loads(line).keys() - {"examined_at"} for line in lines] == [
        {"path", "sha256", "error"}
    ] * len(files)


def test_wrong_extension_and_unicode_name_are_accepted(cli, tmp_path):
    (tmp_path / "really a PNG 写真.JPG").write_bytes(encode_test_image(create_test_image()))
    (tmp_path / "phone.HEIC").write_bytes((REPOSITORY_ROOT / "tests/cli/scenery.heic").read_bytes())
    status, output, _ = cli("detect", "--model", "noi1", tmp_path, "--json")
    assert status == 0 and [json.loads(line)["width"] for line in output.splitlines()] == [128, 128]


def test_saved_model_that_writes_a_file_is_not_loaded(tmp_path):
    @tf.function
    def write_file():
        tf.io.write_file(str(tmp_path / "written"), "x")

    @tf.function(input_signature=[tf.TensorSpec((None,) * 4, tf.uint8, "pixels")])
    def serve_pixels(pixels):
        tf.cond(tf.shape(pixels)[0] > 0, write_file, lambda: None)
        return {"mask_bytes": pixels}

    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), {"pixels": serve_pixels})
    with pytest.raises(tfedge.ModelError, match="disallowed ops: WriteFile"):
        tfedge.load(tmp_path / "model").detect(create_test_image())
    assert not (tmp_path / "written").exists()


class FileCreator:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_keras_file_is_never_unpickled(tiny_model_path, tmp_path):
    with (
        zipfile.ZipFile(tiny_model_path) as valid_archive,
        zipfile.ZipFile(tmp_path / "bad.keras", "w") as unsafe_archive,
    ):
        unsafe_archive.writestr("config.json", valid_archive.read("config.json"))
        unsafe_archive.writestr("model.weights.h5", pickle.dumps(FileCreator(tmp_path / "ran")))
        with unsafe_archive.open("model.weights.npz", "w") as file:
            np.savez(file, __root__=np.array([FileCreator(tmp_path / "ran")]))
    with pytest.raises(tfedge.ModelError, match="damaged"):
        tfedge.load(tmp_path / "bad.keras")
    assert not (tmp_path / "ran").exists()


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk. Python ignores the accompanying SIGXFSZ."""
    original_limits, original_flag = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        sys.dont_write_bytecode,
    )
    sys.dont_write_bytecode = True  # A first import would leave a truncated .pyc.
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        sys.dont_write_bytecode = original_flag


def test_failed_write_prints_one_line_and_leaves_no_file(
    cli, image_directory, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("tfedge.api.load_model", lambda _: tiny_model)
    output_directory, scores_path = tmp_path / "out", tmp_path / "scores.jsonl"
    row = {"score": 0.1, "model_id": get_model_id("default"), "locations": {}}
    ResultsFile(scores_path).rewrite(row | {"path": name, "sha256": name} for name in "abcde")
    for arguments in (
        (
            "detect",
            image_directory,
            "--model",
            "noi1",
            "--report",
            output_directory / "report.html",
        ),
        ("detect", image_directory / "11.jpg", "--model", "blk", "--masks", output_directory),
        ("synth", image_directory, output_directory / "records", "--count", 9, "--workers", 1),
        (
            "calibrate",
            scores_path,
            "--false-alarms",
            0.5,
            "--out",
            output_directory / "model.keras",
        ),
    ):
        with limit_file_size(1000):
            status, _, errors = cli(*arguments)
        assert status == 1 and len(errors.splitlines()) == 1, arguments
        assert "File too large" in errors
        assert not list(output_directory.iterdir())


def test_sigint_prints_one_line_and_leaves_only_complete_files(tmp_path):
    image_path = save_test_image(tmp_path / "a.jpg", create_test_image(600, 800))
    for index in range(300):
        (tmp_path / f"{index}.jpg").hardlink_to(image_path)
    outputs = "--masks", tmp_path / "out", "--report", tmp_path / "out/report.html"
    with start_tfedge("detect", tmp_path, "--model", "blk", *outputs) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("tfedge: interrupted\n", 130)
    output_paths = list((tmp_path / "out").iterdir())
    assert 0 < len(output_paths) < 300 and all(
        path.read_bytes()[-8:-4] == b"IEND" for path in output_paths
    )


def test_out_of_memory_and_symlink_loop_fail_only_their_own_files(tmp_path):
    Image.new("1", (14000, 14000)).convert("P").save(tmp_path / "a large.png", compress_level=1)
    (tmp_path / "b loop_error.jpg").symlink_to("b loop_error.jpg")
    save_test_image(tmp_path / "c.png")
    script = """
import resource, sys, tfedge.api, tfedge.baselines.classical, tfedge.jobs.detection_job
from tfedge.cli.main import main
max_bytes = int(open("/proc/self/statm").read().split()[0]) * 4096 + 500 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
main(["detect", "--json", "--model", "noi1", sys.argv[1], "--masks", sys.argv[1] + "/masks"])
"""
    lines = subprocess.check_output([sys.executable, "-c", script, tmp_path]).splitlines()
    memory_error, loop_error, no_error = (json.loads(line).get("error") for line in lines)
    assert (
        "not enough memory" in memory_error and "symbolic links" in loop_error and no_error is None
    )


def test_workers_exit_when_their_parent_is_killed():
    script = """
import os, time
from tfedge.utils.executors import LocalRunner
def run_task(_):
    print("started", flush=True)
    time.sleep(120)
list(LocalRunner(2).map(run_task, range(4)))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"started")
        process.kill()
        process.communicate(timeout=30)  # The pipe closes when all workers have exited.
