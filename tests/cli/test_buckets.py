"""Paths that only `tf.io.gfile` supports. No test opens gs://, which would use the network."""

import json
import os
import stat
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import tensorflow as tf

import tfedge
from tests.support import (
    assert_same_result,
    create_noise_patch_example,
    encode_test_image,
    save_test_image,
)
from tfedge.training.run_directory import RunDirectory
from tfedge.utils.executors import BeamRunner
from tfedge.utils.files import create_atomic_directory
from tfedge.utils.paths import parse_path


@pytest.fixture(autouse=True)
def simulate_object_store(monkeypatch, tmp_path):
    """Fail if a directory is renamed, or if a file is written to the working directory."""

    def reject_directories(rename, is_dir):
        def rename_file(source, *arguments, **options):
            assert not is_dir(str(source)), "an object store cannot rename a directory"
            return rename(source, *arguments, **options)

        return rename_file

    monkeypatch.setattr(
        tf.io.gfile, "rename", reject_directories(tf.io.gfile.rename, tf.io.gfile.isdir)
    )
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, reject_directories(getattr(os, name), os.path.isdir))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    assert not list((tmp_path / "cwd").iterdir())


@pytest.fixture(params=["ram", "file"], name="root")
def create_bucket(request, tmp_path):
    """Return a URL that has a dataset in `in`."""
    url = f"ram://{tmp_path.name}" if request.param == "ram" else (tmp_path / "bucket").as_uri()
    for seed in range(20):
        example = create_noise_patch_example(seed)
        for directory, pixels in (("images", example.pixels), ("masks", example.mask)):
            tf.io.gfile.makedirs(f"{url}/in/{directory}")
            tf.io.write_file(f"{url}/in/{directory}/{seed}.png", encode_test_image(pixels))
    return url


def list_names(url):
    return sorted(path.name for path in parse_path(url).iterdir())


def read_dataset_images(url):
    """Return the bytes of each 64x64 image that `tfedge.dataset` reads from `url`."""
    batches = tfedge.dataset(url, None, batch_size=1, size=64, max_pixels=None)
    return [np.uint8(images[0]).tobytes() for images, _ in batches]


@pytest.mark.parametrize("root", ["ram"], indirect=True)
@pytest.mark.long_training
def test_convert_train_resume_export_and_detect_in_ram(
    cli, root, tiny_model_path, monkeypatch, caplog
):
    # This test covers storage. The train step and export validation are slow, and tested elsewhere.
    monkeypatch.setattr(tfedge.Detector, "train_step", lambda *_: {"loss": tf.constant(1.0)})
    monkeypatch.setattr("tfedge.serving.export._validate_export", Mock())
    monkeypatch.setattr("tfedge.serving.export._predict_example", Mock())
    assert cli("convert", f"{root}/in", f"{root}/records", "--split", "2,1,0")[0] == 0
    tf.io.gfile.copy(str(tiny_model_path), f"{root}/start.keras")
    config = tfedge.TrainConfig(
        f"{root}/run",
        (f"{root}/records",),
        init=f"{root}/start.keras",
        epochs=2,
        steps=2,
        sizes=(64,),
        optimizer="sgd",
    )

    def interrupt_second_epoch(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tfedge.training.callbacks.StopOnNaN.on_epoch_begin", interrupt_second_epoch)
        tfedge.train(config, verbose=0)
    caplog.set_level("INFO", "tfedge")
    model_path = tfedge.train(config, verbose=0)
    assert "Resuming after epoch 1" in caplog.text and str(model_path) == f"{root}/run/model.keras"
    checkpoints = [name for name in list_names(f"{root}/run") if name.startswith("epoch-")]
    assert "epoch-0002.weights.h5" in checkpoints and "epoch-0001.weights.h5" not in checkpoints
    assert len(parse_path(f"{root}/run/history.csv").read_bytes().splitlines()) == 3
    with pytest.raises(tfedge.TrainingError, match="seed was 0"):
        tfedge.train(replace(config, seed=1))

    assert cli("export", f"{root}/served", "--model", model_path)[1] == f"{root}/served/1\n"
    tf.io.write_file(f"{root}/served/2/INCOMPLETE", "")
    image_url = f"{root}/in/images/1.png"
    assert_same_result(
        tfedge.load(f"{root}/served").detect(image_url), tfedge.load(model_path).detect(image_url)
    )


@pytest.mark.parametrize(
    ("root", "runner"),
    [("ram", []), ("file", ["--beam"])],
    indirect=["root"],
    ids=["local", "beam"],
)
def test_records_images_and_outputs_in_a_bucket(cli, root, runner):
    assert cli("convert", f"{root}/in", f"{root}/converted", *runner)[0] == 0
    synth_options = "--count", 9, "--size", 64, *runner
    assert cli("synth", f"{root}/in/images", f"{root}/synthetic", *synth_options)[0] == 0
    # `len(dataset)` is precomputed and reads no batch, so the images themselves are compared.
    expected = [create_noise_patch_example(seed).pixels.tobytes() for seed in range(20)]
    assert sorted(read_dataset_images(f"{root}/converted")) == sorted(expected)
    synthetic_images = read_dataset_images(f"{root}/synthetic/*")
    assert len(synthetic_images) == len(set(synthetic_images)) == 9
    outputs = "--masks", f"{root}/maps", "--report", f"{root}/report.html", "--json"
    status, output, _ = cli("detect", f"{root}/in/images", "--model", "noi1", *outputs, *runner)
    assert status == 0 and json.loads(output.splitlines()[0])["path"] == f"{root}/in/images/0.png"
    assert list_names(f"{root}/maps") == list_names(f"{root}/in/images")
    assert list_names(root) == ["converted", "in", "maps", "report.html", "synthetic"]
    assert (
        "would overwrite" in cli("detect", f"{root}/in/images", "--masks", f"{root}/in/images")[2]
    )


def test_incomplete_directory_is_rejected_and_removed_on_failure(root, records):
    shard = next(records.glob("train*"))
    with (
        pytest.raises(KeyboardInterrupt),
        create_atomic_directory(parse_path(f"{root}/out")) as directory,
    ):
        (directory / shard.name).write_bytes(shard.read_bytes())
        for source in (f"{root}/out", f"{root}/out/*", [f"{root}/out/{shard.name}"]):
            with pytest.raises(tfedge.DataError, match="is incomplete"):
                tfedge.dataset(source)
        raise KeyboardInterrupt
    assert list_names(root) == ["in"]


@pytest.mark.parametrize("root", ["ram"], indirect=True)
def test_run_in_a_bucket_stops_when_another_acquires_its_directory(root, tiny_model):
    first, second = (RunDirectory(parse_path(f"{root}/run")) for _ in range(2))
    with (
        first.acquire_lock(),
        second.acquire_lock(),
        pytest.raises(tfedge.TrainingError, match="taken over"),
    ):
        first.save_if_best(tiny_model, 1, 1.0)


def test_results_in_a_bucket_resume(cli, root):
    arguments = "detect", f"{root}/in/images", "--model", "noi1", "--out", f"{root}/out/rows.csv"
    assert "examined: 20" in cli(*arguments)[2] and "done earlier: 20" in cli(*arguments)[2]


def test_unknown_scheme_is_an_error_and_not_a_local_directory(cli, image_directory):
    for arguments in (
        ("synth", image_directory, "nowhere://bucket/records"),
        ("train", "--photos", image_directory, "--out", "nowhere://bucket/run"),
        ("detect", image_directory, "--masks", "nowhere:/bucket"),
        ("detect", image_directory, "--model", "nowhere://bucket/model.keras"),
        ("export", "nowhere://bucket"),
    ):
        status, _, errors = cli(*arguments)
        assert status == 1 and "nowhere:// is not a file system" in errors


def test_beam_runner_detects_missing_results(tmp_path, monkeypatch):
    monkeypatch.setattr("tfedge.utils.executors._run_on_beam", lambda *_: None)
    with pytest.raises(tfedge.TfedgeError, match="0 results for 3 tasks"):
        list(BeamRunner(scratch=tmp_path).map(abs, [1, 2, 3]))


def test_staging_directory_has_the_mode_of_its_parent_until_complete(tmp_path, monkeypatch):
    monkeypatch.undo()
    default_mode = stat.S_IMODE(save_test_image(tmp_path / "team/a.png").parent.stat().st_mode)
    (tmp_path / "team").chmod(0o777)
    with create_atomic_directory(tmp_path / "team/out") as directory:
        assert {stat.S_IMODE(path.stat().st_mode) for path in (directory, directory.parent)} == {
            0o777
        }
    assert stat.S_IMODE((tmp_path / "team/out").stat().st_mode) == default_mode
