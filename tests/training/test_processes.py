"""Training that requires its own processes: signals, the JAX backend and strategies."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

import tfedge
from tests.support import REPOSITORY_ROOT, create_small_config, start_tfedge
from tests.training.helpers import read_history, read_iteration_count, read_json
from tfedge.models.serialization import save_model
from tfedge.training.run_directory import RunDirectory

STEP_COUNT = 6
SGD = "--optimizer", "sgd"  # Traces in half the time of Muon.
TIMEOUT = 400
PROLOGUE = """
import gc, sys
from tfedge.cli.main import GC_THRESHOLDS, run_entry_point
gc.set_threshold(*GC_THRESHOLDS)
"""
DISABLE_GRAPPLER = """
import tensorflow as tf
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
"""


@pytest.fixture(scope="module", name="single_stream_path")
def save_single_stream_model(tmp_path_factory):
    """A model that traces faster than `tiny`, for tests to which the architecture is irrelevant."""
    path = tmp_path_factory.mktemp("initial") / "model.keras"
    save_model(tfedge.build(create_small_config("faster-rcnn")), path)
    return path


@pytest.fixture(name="options")
def create_options(tmp_path):
    options = "--out", tmp_path, "--epochs", 1, "--steps", STEP_COUNT
    return *options, "--size", 64, "--batch-size", 4, "--validation-size", 8


def start_script(script, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PROLOGUE + script, *map(str, arguments)],
        cwd=REPOSITORY_ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def collect_outputs(*processes):
    """Wait until `processes` succeed, and return their standard outputs."""
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs


def assert_trained(run_directory):
    assert read_iteration_count(run_directory / "epoch-0001.weights.h5") == STEP_COUNT
    bias = tfedge.load_model(run_directory / "last.keras").rpn.hidden.bias.numpy()
    assert np.isfinite(bias).all() and bias.any()


def test_run_resumes_after_sigkill_and_reports_sigint(
    cli, image_directory, single_stream_path, options, tmp_path
):
    arguments = "train", "--photos", image_directory, *options, *SGD, "--epochs", 1000
    arguments += "--init", single_stream_path
    directory = RunDirectory(tmp_path)

    def wait_for_checkpoint(process, epoch):
        deadline = time.monotonic() + TIMEOUT
        while directory.count_completed_epochs() < epoch:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with start_tfedge(*arguments) as process:
        wait_for_checkpoint(process, 1)
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    resumed_epoch = directory.count_completed_epochs()

    with start_tfedge(*arguments) as process:
        wait_for_checkpoint(process, resumed_epoch + 1)
        time.sleep(0.2)  # Until the next epoch's workers are busy.
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert errors.splitlines() == [
        "Training with tensorflow on cpu:0.",
        f"Resuming after epoch {resumed_epoch}.",
        "tfedge: interrupted",
    ]
    assert "Epoch 1/" not in output
    epoch = directory.count_completed_epochs()
    assert read_iteration_count(directory.get_checkpoint_path(epoch)) == epoch * STEP_COUNT
    assert {"val_pixel_f1", "val_box_ap", "val_image_auc"} <= read_history(tmp_path)[-1].keys()
    assert read_json(tmp_path, "config.json")["steps"] == STEP_COUNT
    tags = {
        value.tag
        for path in tmp_path.glob("tensorboard/*/events*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
    }
    assert {"epoch_loss", "epoch_pixel_f1", "labels_and_predictions"} <= tags

    status, _, errors = cli(*arguments, "--seed", 5)
    assert status == 1 and "seed was 0" in errors


JAX_SCRIPT = """
sys.modules["tensorflow"] = None
import runpy, jax, numpy as np
from tfedge.models.copy_move.branch import CopyMoveBranch
from tfedge.models.targets import complete_targets

masks = np.pad(np.ones((1, 9, 9)), ((0, 0), (5, 50), (20, 35)))
assert complete_targets(np.zeros((1, 64, 64, 3)), masks)["boxes"][0, 0].tolist() == [20, 5, 29, 14]
evidence = jax.eval_shape(CopyMoveBranch(), np.zeros((1, 64, 80, 3), "uint8"))
assert evidence.boxes.shape[2:] == (2, 4)
runpy.run_path("train.py", run_name="__main__")
"""


@pytest.mark.long_training
def test_train_script_runs_under_jax_without_tensorflow(image_directory, options, tmp_path):
    arguments = "--photos", image_directory, "--preset", "tiny", *options
    [output] = collect_outputs(start_script(JAX_SCRIPT, *arguments, KERAS_BACKEND="jax"))
    assert "val_box_ap" in output and output.endswith(f"{tmp_path}/model.keras\n")
    assert_trained(tmp_path)


MIRRORED_SCRIPT = """
import keras, numpy as np, tfedge
from tests.support import create_noise_patch_example
from tfedge.data.pipeline.targets import collate_examples
from tfedge.training.optimizer import ConvMuon

devices = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
images, targets = collate_examples(list(map(create_noise_patch_example, range(4))))
targets["has_boxes"] *= 0  # The box losses sample at random.

def compute_update(model, inputs, labels, callbacks=()):
    initial = model.get_weights()
    model.fit(inputs, labels, batch_size=4, callbacks=list(callbacks), verbose=0)
    return np.concatenate([np.ravel(a - b) for a, b in zip(model.get_weights(), initial)])

def compile_dense_model():
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(16, None, True, "identity")])
    model.compile(ConvMuon([1, 1], [True, False]), loss="mse")
    return model

def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)

def fit(config, verbose):
    with tfedge.Run(config) as run:
        with run.scope():
            model, dense_model = run.build(), compile_dense_model()
            model.compile(keras.optimizers.SGD(0.1), metrics={"mask": ["binary_accuracy"]})
            run.restore(model)
        assert model.distribute_strategy.num_replicas_in_sync == 2
        actual = compute_update(model, images, targets, run.callbacks(model, None))
        run.save(model, calibrate=False)
    reference = tfedge.load_model(config.init)
    reference.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    assert_close(actual, compute_update(reference, images, targets))
    data = np.random.default_rng(0).normal(size=(2, 4, 16))
    assert_close(compute_update(dense_model, *data), compute_update(compile_dense_model(), *data))

sys.exit(tfedge.train_command(fit))
"""


@pytest.mark.long_training
def test_mirrored_step_equals_single_device_step(records, untrained_model_path, options, tmp_path):
    arguments = records, *options, "--init", untrained_model_path, "--strategy", "mirrored"
    collect_outputs(start_script(DISABLE_GRAPPLER + MIRRORED_SCRIPT, *arguments))
    assert read_iteration_count(tmp_path / "epoch-0001.weights.h5") == 1


WORKER_SCRIPT = """
from tfedge.training import run

def save_and_print(model, path, save_model=run.save_model):
    print("weights", model.rpn.hidden.bias.numpy().tolist())
    save_model(model, path)

run.save_model = save_and_print
sys.exit(run_entry_point())
"""


@pytest.mark.long_training
def test_two_loopback_workers_end_with_equal_weights(
    records, single_stream_path, options, tmp_path
):
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    arguments = "train", records, *options, *SGD, "--strategy", "multi-worker"
    arguments += "--init", single_stream_path
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    script = DISABLE_GRAPPLER + WORKER_SCRIPT
    workers = [start_script(script, *arguments, TF_CONFIG=json.dumps(item)) for item in configs]
    weights = [re.search("weights .*", output)[0] for output in collect_outputs(*workers)]
    assert weights[0] == weights[1]
    assert_trained(tmp_path)
    assert (tmp_path / "calibration.json").exists()
