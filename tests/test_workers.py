"""Worker processes: what they import, and how they fail."""

import os
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest

from tests.support import REPOSITORY_ROOT
from tfedge import ForgeryBatches, PhotoPool, TfedgeError
from tfedge.utils.executors import LocalRunner


def test_workers_use_one_opencv_thread_and_do_not_import_tensorflow():
    def inspect_worker(_):
        import tfedge.data.pipeline.targets
        import tfedge.data.records.convert
        import tfedge.data.records.generate  # noqa: F401

        return cv2.getNumThreads(), "tensorflow" in sys.modules

    assert list(LocalRunner(2).map(inspect_worker, range(2))) == [(1, False)] * 2


def test_killed_worker_raises_one_line_error():
    with pytest.raises(TfedgeError, match=r"^a worker process was killed[^\n]*$"):
        list(LocalRunner(2).map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(9)))


def test_script_without_main_guard_runs_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from tfedge.utils.executors import LocalRunner\n"
        "print(list(LocalRunner(2).map(abs, [-1, -2])))"
    )
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    assert subprocess.check_output([sys.executable, script], env=environment) == b"[1, 2]\n"


def test_default_worker_count_follows_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    assert set(LocalRunner().map(lambda _: os.getpid(), range(2))) == {os.getpid()}


def test_synthesized_batches_do_not_depend_on_worker_count(image_directory):
    pool = PhotoPool.from_folder(image_directory)
    expected, actual = (ForgeryBatches(pool, 2, 2, (64,), workers=count)[1] for count in (1, 2))
    np.testing.assert_equal(actual, expected)


def test_threads_bound_the_number_of_pending_tasks():
    started = []
    results = LocalRunner(2).map(started.append, range(100), use_processes=False)
    next(results)
    results.close()
    assert 1 <= len(started) <= 4
