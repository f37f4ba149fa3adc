"""Session fixtures. Expensive artifacts are created once and shared by all xdist workers.

Models and predictors from these fixtures are read-only: modify a `copy_model` instead. Do not
access `.model` on a shared predictor, which discards its cached graph and traces the model again.
"""

import gc
import os
from functools import partial

import pytest

import tfedge  # Before Keras, so that it can select the CPU kernels.

# isort: split
import keras
import tensorflow as tf
from filelock import FileLock

from tests.support import (
    create_noise_patch_example,
    create_once,
    create_test_image,
    save_test_image,
)
from tfedge.cli.main import GC_THRESHOLDS, main
from tfedge.data.pipeline.targets import collate_examples
from tfedge.models.serialization import save_model
from tfedge.training.optimizer import create_optimizer

gc.set_threshold(*GC_THRESHOLDS)
os.environ["TFEDGE_PRECISION"] = "float32"  # Tests compare local results with those of exports.
# Tests run few steps, so compiler optimizations cost far more time than they save.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
# Likewise for Grappler. It still runs on the cached graphs and in the C++ loader.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


@pytest.fixture(scope="module", autouse=True)
def freeze_gc():
    """Exclude the objects of earlier modules from collections, which would take seconds each."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    """A temporary directory that all workers share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session", autouse=True)
def graph_cache(session_directory):
    """Redirect the graph cache from the user's directory, in subprocesses too."""
    os.environ["TFEDGE_CACHE"] = str(session_directory / "graphs")


@pytest.fixture(scope="session")
def tiny_model(session_directory):
    """The `tiny` preset with its optimizer, trained by Keras's `fit` to detect noise patches."""

    def train_model(path):
        keras.utils.set_random_seed(0)
        model = tfedge.build("tiny")
        model.compile(create_optimizer(model, 4e-3, 300), jit_compile=False)
        images, targets = collate_examples(list(map(create_noise_patch_example, range(800))))
        model.fit(images, targets, batch_size=8, epochs=3, verbose=0)
        model.save(path)

    return keras.saving.load_model(create_once(session_directory / "trained.keras", train_model))


@pytest.fixture(scope="session")
def tiny_model_path(tiny_model, session_directory):
    return create_once(session_directory / "tiny.keras", lambda path: save_model(tiny_model, path))


@pytest.fixture(scope="session")
def detector(tiny_model_path):
    """The predictor of `tiny_model_path`."""
    with FileLock(f"{tiny_model_path}.lock"):  # The second worker reads the cached graph.
        return tfedge.load(tiny_model_path)


@pytest.fixture(scope="session")
def pretrained_model():
    return tfedge.load_model()


@pytest.fixture(scope="session")
def pretrained_detector(session_directory):
    with FileLock(session_directory / "pretrained.lock"):
        return tfedge.load()


@pytest.fixture(scope="session")
def pretrained_export(pretrained_model, session_directory):
    """The version directory of the pretrained model's export."""
    from tfedge.serving.export import export_saved_model

    export_model = partial(export_saved_model, pretrained_model)
    return create_once(session_directory / "pretrained_export", export_model) / "1"


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Twelve authentic JPEG files of different sizes."""
    directory = tmp_path_factory.mktemp("images")
    for seed in range(12):
        save_test_image(directory / f"{seed}.jpg", create_test_image(120 + 10 * seed, 200, seed))
    return directory


@pytest.fixture(scope="session")
def records(image_directory, session_directory):
    """A directory of 60 synthetic 64x64 records, in a train and a validation split."""

    def synthesize_records(directory):
        options = "--count", "60", "--size", "64", "--validation", "0.3", "--workers", "1"
        assert main(["synth", str(image_directory), str(directory), *options]) == 0

    return create_once(session_directory / "records", synthesize_records)


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process and returns its status, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run_command
