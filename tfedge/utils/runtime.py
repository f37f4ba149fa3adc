"""Process-wide configuration: TensorFlow's CPU kernels and precision, and optional dependencies."""

import ctypes
import os
import platform
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

from tfedge.errors import DataError, ModelError
from tfedge.utils.tf_compat import is_onednn_enabled

ONEDNN_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
PRECISION_VARIABLE = "TFEDGE_PRECISION"
WINDOWS_AVX512F_FEATURE = 41  # The argument of IsProcessorFeaturePresent.


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise a `DataError` that names the package `extra` that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DataError(f"{module} is missing: install tfedge's `{extra}` extra") from error


def configure_onednn() -> None:
    """Disable oneDNN on x86 CPUs without AVX-512, or warn if it is already or explicitly enabled.

    TensorFlow enables it on some of these CPUs, where its convolutions fall back to a reference
    kernel that is hundreds of times slower. TensorFlow reads the setting once, on import.
    """
    if not _lacks_avx512():
        return
    if sys.modules.get("tensorflow"):
        is_enabled = is_onednn_enabled()
    else:
        is_enabled = os.environ.setdefault(ONEDNN_VARIABLE, "0").lower() in ("1", "true")
    if is_enabled:
        message = (
            "oneDNN is enabled and this CPU has no AVX-512, so one detection can take minutes. "
            f"Set {ONEDNN_VARIABLE}=0, or unset it and import tfedge before TensorFlow and Keras."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def configure_thread_pools() -> None:
    """Let each session size its own intra-op pool. TensorFlow reads this when it first runs."""
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")


def _lacks_avx512() -> bool:
    """Whether this is an x86 CPU on which AVX-512 is unavailable to oneDNN."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    if (max_isa := _get_max_isa()) in ("SSE41", "AVX") or max_isa.startswith("AVX2"):
        return True
    if sys.platform == "win32":
        return not ctypes.windll.kernel32.IsProcessorFeaturePresent(WINDOWS_AVX512F_FEATURE)
    return bool(cpu_info := read_cpu_info()) and "avx512f" not in cpu_info


def _get_max_isa() -> str:
    """Return the instruction set to which the environment limits oneDNN, or an empty string."""
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def read_cpu_info() -> str:
    """Return Linux's description of the CPU, or an empty string on another system."""
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def is_bfloat16_enabled() -> bool:
    """Whether oneDNN can use bfloat16 instructions, and `PRECISION_VARIABLE` allows them."""
    precision = os.environ.get(PRECISION_VARIABLE) or "auto"
    if precision not in ("auto", "float32"):
        raise ModelError(f"{PRECISION_VARIABLE} must be auto or float32; received {precision!r}")
    is_limited = _lacks_avx512() or _get_max_isa() in ("AVX512_CORE", "AVX512_CORE_VNNI")
    has_instructions = "avx512_bf16" in read_cpu_info() and not is_limited
    return precision == "auto" and has_instructions and is_onednn_enabled()


def disable_tf32() -> None:
    """Use full float32 in this process's matrix products and convolutions.

    Recent NVIDIA GPUs default to TensorFloat-32, whose 10-bit mantissa would make scores differ
    from those of a CPU and of the server in export/compose.yaml.
    """
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)
