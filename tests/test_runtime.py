"""Runtime configuration: CPU kernels, GPU precision and memory, and device logging."""

import os
import platform
import subprocess
import sys

import pytest
import tensorflow as tf

from tfedge.cli.main import main
from tfedge.errors import ModelError
from tfedge.inference.local import create_graph_function
from tfedge.training import distribution
from tfedge.utils import runtime

requires_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only x86 has the slow kernel"
)


@requires_x86
@pytest.mark.parametrize(
    ("flags", "max_isa", "expected"),
    [("avx2 avx_vnni", "", "0"), ("avx512f", "", None), ("avx512f", "AVX2_VNNI", "0")],
)
def test_onednn_is_disabled_only_without_avx512(tmp_path, monkeypatch, flags, max_isa, expected):
    (tmp_path / "cpuinfo").write_text(flags)
    monkeypatch.setattr(runtime, "Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr(os, "environ", {"ONEDNN_MAX_CPU_ISA": max_isa})
    monkeypatch.delitem(sys.modules, "tensorflow")
    runtime.configure_onednn()
    assert os.environ.get(runtime.ONEDNN_VARIABLE) == expected


@pytest.mark.parametrize(
    ("flags", "variables", "has_onednn", "expected"),
    [
        ("avx512f avx512_bf16", {}, True, True),
        ("avx512f", {}, True, False),
        ("avx512f avx512_bf16", {}, False, False),
        ("avx512f avx512_bf16", {"TFEDGE_PRECISION": "float32"}, True, False),
        ("avx512f avx512_bf16", {"ONEDNN_MAX_CPU_ISA": "avx512_core_vnni"}, True, False),
    ],
)
def test_bfloat16_requires_its_instructions(monkeypatch, flags, variables, has_onednn, expected):
    monkeypatch.setattr(runtime, "read_cpu_info", lambda: flags)
    monkeypatch.setattr(runtime, "is_onednn_enabled", lambda: has_onednn)
    monkeypatch.setattr(os, "environ", variables)
    assert runtime.is_bfloat16_enabled() == expected


def test_unknown_precision_is_rejected(monkeypatch):
    monkeypatch.setenv("TFEDGE_PRECISION", "fp32")
    with pytest.raises(ModelError, match="must be auto or float32; received 'fp32'"):
        runtime.is_bfloat16_enabled()


@requires_x86
def test_warning_names_the_variable_if_tensorflow_was_imported_first(monkeypatch):
    monkeypatch.setattr(os, "environ", {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    monkeypatch.setattr(runtime, "is_onednn_enabled", lambda: True)
    with pytest.warns(RuntimeWarning, match="Set TF_ENABLE_ONEDNN_OPTS=0"):
        runtime.configure_onednn()


@requires_x86
def test_importing_tfedge_warns_if_onednn_is_explicitly_enabled():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", runtime.ONEDNN_VARIABLE: "1"}
    command = [sys.executable, "-c", "import tfedge"]
    output = subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
    assert "Set TF_ENABLE_ONEDNN_OPTS=0" in output


@pytest.mark.parametrize(("vendor", "expects_warning"), [("10DE", True), ("8086", False)])
def test_training_logs_its_devices_and_an_unusable_gpu(
    tmp_path, monkeypatch, caplog, vendor, expects_warning
):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/modalias").write_text(f"pci:v0000{vendor}d00002684sv0sd0bc03sc00i00")
    monkeypatch.setattr(distribution, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr("keras.distribution.list_devices", lambda: ["cpu:0"])
    monkeypatch.setenv("PATH", "")
    caplog.set_level("INFO", "tfedge")
    distribution.log_devices()
    assert "on cpu:0" in caplog.text and ("`gpu` extra" in caplog.text) == expects_warning


def test_scoring_graphs_disable_tf32():
    tf.config.experimental.enable_tensor_float_32_execution(True)
    create_graph_function(tf.identity)
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


def test_commands_enable_gpu_memory_growth(monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    with pytest.raises(SystemExit):
        main(["--version"])
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
