"""The graph cache, and the lifetime of its session."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import tfedge
from tests.support import (
    REPOSITORY_ROOT,
    assert_same_result,
    create_noise_patch_example,
    create_test_image,
)
from tfedge.imaging.reading import read_image
from tfedge.inference import cached, local
from tfedge.models.config import BackboneConfig
from tfedge.models.serialization import StoredModel, copy_model, save_model
from tfedge.utils.runtime import is_bfloat16_enabled

PIXELS = create_noise_patch_example(1).pixels


def test_cached_graph_runs_other_weights_until_model_is_accessed(
    tiny_model, detector, tmp_path, monkeypatch
):
    modified_model = copy_model(tiny_model)
    modified_model.operating_point.assign(5.0)
    save_model(modified_model, tmp_path / "modified.keras")
    monkeypatch.setattr(cached, "_trace_graph", lambda _: pytest.fail("unexpected cache miss"))
    predictor = tfedge.load(tmp_path / "modified.keras")
    cached_result = predictor.detect(PIXELS, 1e-9)
    assert cached_result.score < detector.detect(PIXELS).score

    model = predictor.model
    assert_same_result(cached_result, predictor.detect(PIXELS, 1e-9))
    model.operating_point.assign(0.0)
    assert_same_result(predictor.detect(PIXELS), detector.detect(PIXELS))
    predictor.detect(create_test_image(200, 70))
    assert predictor._detect.experimental_get_tracing_count() == 1


@pytest.fixture(name="cached_graph")
def redirect_cache(tiny_model_path, detector, tmp_path, monkeypatch):
    """Use `tmp_path` as the cache, and stub tracing with the graph of `detector`."""
    graph = cached._load_graph(StoredModel.read(tiny_model_path))
    monkeypatch.setattr(cached, "_trace_graph", lambda _: graph)
    monkeypatch.setenv("TFEDGE_CACHE", str(tmp_path))
    return graph


def test_corrupt_or_unwritable_cache_falls_back_to_tracing(
    cached_graph, tiny_model_path, detector, tmp_path, monkeypatch
):
    expected = detector.detect(PIXELS)
    entry = cached._get_cache_path(StoredModel.read(tiny_model_path))
    for content in (b"", cached_graph.SerializeToString()[:5001]):
        entry.write_bytes(content)
        assert tfedge.load(tiny_model_path).detect(PIXELS) == expected
        assert entry.stat().st_size == cached_graph.ByteSize()
    monkeypatch.setenv("TFEDGE_CACHE", str(entry / "not a directory"))
    assert tfedge.load(tiny_model_path).detect(PIXELS) == expected


def test_cache_evicts_its_oldest_entry(cached_graph, tiny_model_path, tmp_path):
    paths = [tmp_path / f"{index:032}.pb" for index in range(cached.MAX_CACHE_SIZE)]
    paths.append(tmp_path / "unrelated.pb")
    for index, path in enumerate(paths):
        path.touch()
        os.utime(path, (index, index))
    cached._load_graph(StoredModel.read(tiny_model_path))
    assert [path for path in paths if not path.exists()] == paths[:1]


def test_bfloat16_graph_approximates_the_float32_model(tmp_path, monkeypatch):
    monkeypatch.delenv("TFEDGE_PRECISION")
    if not is_bfloat16_enabled():
        pytest.skip("requires AVX-512 with bfloat16")
    keras.utils.set_random_seed(0)
    model = tfedge.build(tfedge.preset("tiny", rgb=BackboneConfig("vit", 4, 64), trace=True), False)
    save_model(model, path := tmp_path / "vit.keras")
    actual = tfedge.load(path).compute_logits(read_image(PIXELS))
    expected = model.compute_predictions(PIXELS[None])
    for name in ("seam", "trace"):
        assert 1e-5 < abs(actual[name] - expected[f"{name}_logit"][0]) < 0.1
    assert keras.config.dtype_policy().name == "float32"
    cache_path = cached._get_cache_path(StoredModel.read(path))
    monkeypatch.setenv("TFEDGE_PRECISION", "float32")
    assert cached._get_cache_path(StoredModel.read(path)) != cache_path


@pytest.mark.parametrize(("side_length", "expected"), [(10, 2), (11, 1)])
def test_one_image_runs_per_core_unless_it_is_large(monkeypatch, side_length, expected):
    monkeypatch.setattr(local.os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(local, "MAX_CONCURRENT_PIXELS", 100)
    predictor, condition, counts = local.LocalDetector(None, "fake"), threading.Condition(), [0]

    def record_concurrency(*_):
        with condition:
            counts.append(counts[-1] + 1)
            condition.notify_all()
            condition.wait_for(lambda: max(counts) >= expected, timeout=10)
            condition.wait(0.02)  # Lets an excess call start.
            counts.append(counts[-1] - 1)

    predictor._detect = record_concurrency
    images = [read_image(np.zeros((side_length, side_length, 3), np.uint8))] * 4
    with ThreadPoolExecutor(len(images)) as executor:
        list(executor.map(predictor.compute_outputs, images))
    assert max(counts) == expected and predictor.concurrency == 2


@pytest.mark.parametrize(
    ("cpu_count", "has_onednn", "expected"), [(2, True, 1), (2, False, 0), (16, True, 0)]
)
def test_only_concurrent_images_run_unsplit(monkeypatch, cpu_count, has_onednn, expected):
    monkeypatch.setattr(cached.os, "process_cpu_count", lambda: cpu_count)
    monkeypatch.setattr(cached.tf_compat, "is_onednn_enabled", lambda: has_onednn)
    monkeypatch.setattr(cached.tf.config.threading, "get_intra_op_parallelism_threads", lambda: 0)
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)

    def start_session(config):
        """A call with a nonzero `depth` makes another call while it is active."""
        thread_count = config.intra_op_parallelism_threads
        return lambda _, depth: [thread_count, *(dispatcher(None, depth - 1) if depth else [])]

    dispatcher = cached.SessionDispatcher(start_session)
    assert dispatcher(None, 2) == [0, expected, expected]
    assert dispatcher(None, 0) == [0]


def test_global_predictor_exits_without_a_traceback(tiny_model_path, detector):
    script = """
import sys
import numpy as np
import tfedge
predictor = tfedge.load(sys.argv[1])
print(predictor.detect(np.zeros((32, 32, 3), np.uint8)).width)
"""
    command = sys.executable, "-c", script, tiny_model_path
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert (process.returncode, process.stdout) == (0, "32\n"), process.stderr
    assert "Exception ignored" not in process.stderr


@pytest.mark.parametrize(
    ("cpu_count", "variable", "expected"), [(2, "", 2), (64, "", 3), (64, "1", 1)]
)
def test_inter_op_thread_count_is_bounded(monkeypatch, cpu_count, variable, expected):
    monkeypatch.setattr(cached.os, "process_cpu_count", lambda: cpu_count)
    monkeypatch.setenv("TF_NUM_INTEROP_THREADS", variable)
    config = cached._create_session_config()
    assert config.use_per_session_threads and config.inter_op_parallelism_threads == expected
