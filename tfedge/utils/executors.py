"""Maps a function over tasks, on local cores or on Apache Beam."""

import hmac
import os
import pickle
import secrets
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from tfedge.errors import TfedgeError
from tfedge.utils.files import create_scratch_directory
from tfedge.utils.paths import AnyPath, parse_path
from tfedge.utils.runtime import import_extra

WORKER_FAILURE_MESSAGE = (
    "a worker process was killed or crashed; if memory ran out, use fewer workers"
)
SIGNATURE_BYTES = 32

type TaskRunner = LocalRunner | BeamRunner

_worker_function: Callable


@dataclass(frozen=True)
class LocalRunner:
    """Runs tasks on this machine."""

    workers: int | None = None  # None: one per core in this process's CPU affinity.

    def map[T, R](
        self, function: Callable[[T], R], tasks: Sequence[T], use_processes: bool = True
    ) -> Iterator[R]:
        """Yield `function(task)` for each task, in order.

        Args:
            function: Must be picklable.
            tasks: Must be picklable.
            use_processes: False uses threads, which buckets need: ram:// is local to a process.
        """
        worker_count = min(self.workers or os.process_cpu_count() or 1, len(tasks))
        if worker_count <= 1:
            yield from map(function, tasks)
        elif use_processes:
            yield from WorkerPool(function, worker_count).map_tasks(tasks)
        else:
            with ThreadPoolExecutor(worker_count) as executor:
                yield from executor.map(function, tasks, buffersize=2 * worker_count - 1)


@dataclass(frozen=True)
class BeamRunner:
    """Runs tasks on Beam, whose workers need the inputs, outputs and `scratch` at these paths."""

    options: Sequence[str] = ()  # Beam's flags, such as --runner=FlinkRunner.
    scratch: AnyPath = Path()  # Beam's --temp_location overrides it.

    def map[T, R](
        self, function: Callable[[T], R], tasks: Sequence[T], use_processes: bool = True
    ) -> Iterator[R]:
        """Behave as `LocalRunner.map`, ignoring `use_processes`."""
        beam = import_extra("apache_beam", "beam")
        # By default Beam downloads its Prism runner, whereas FnApiRunner is built in.
        flags = ["--runner=FnApiRunner", *self.options]
        options = beam.options.pipeline_options.PipelineOptions(flags)
        scratch = parse_path(options.get_all_options()["temp_location"] or self.scratch)
        key = secrets.token_bytes()
        with create_scratch_directory(scratch) as directory:
            paths = [directory / str(index) for index in range(len(tasks))]
            with beam.Pipeline(options=options) as pipeline:
                pickled_tasks = beam.Create(list(enumerate(map(pickle.dumps, tasks))))
                _ = pipeline | pickled_tasks | beam.Map(_run_on_beam, function, directory, key)
            if (result_count := len({*directory.iterdir()} & {*paths})) < len(tasks):
                raise TfedgeError(
                    f"Beam gave {result_count} results for {len(tasks)} tasks; "
                    f"its workers must write to the same {scratch.absolute()} as this process"
                )
            yield from (_read_result(path, key) for path in paths)


def _run_on_beam(task: tuple[int, bytes], function: Callable, output: AnyPath, key: bytes) -> None:
    """Write the signed result to a file, since Beam returns nothing to the launching process."""
    try:
        result = pickle.dumps(function(pickle.loads(task[1])))
    except TfedgeError as error:
        # An input error: Beam would retry it, then wrap it in a long traceback.
        result = pickle.dumps(error)
    (output / str(task[0])).write_bytes(hmac.digest(key, result, "sha256") + result)


def _read_result(path: AnyPath, key: bytes) -> Any:
    content = path.read_bytes()
    signature, pickled = content[:SIGNATURE_BYTES], content[SIGNATURE_BYTES:]
    # Other users may have write access to the directory, and unpickling can execute code.
    if not hmac.compare_digest(signature, hmac.digest(key, pickled, "sha256")):
        raise TfedgeError(f"the Beam result {path} is damaged")
    if isinstance(result := pickle.loads(pickled), TfedgeError):
        raise result
    return result


class WorkerPool[T, R]:
    """Calls `function` in `worker_count` processes, which start at the first call.

    `function` can hold a large object, so it is sent once per worker rather than with each task.

    loky starts workers without forking and without importing `__main__`. The standard library's
    forkserver would rerun the caller's script in each worker, and with it the TensorFlow import.
    """

    def __init__(self, function: Callable[[T], R], worker_count: int) -> None:
        from loky import ProcessPoolExecutor  # Deferred, since `--help` imports this module.

        self._worker_count = worker_count
        # Only this process holds the write end, so workers read EOF however it exits.
        read_end, self._write_end = Pipe(duplex=False)
        self._executor = ProcessPoolExecutor(
            worker_count, initializer=_initialize_worker, initargs=(function, read_end)
        )

    def run_task(self, task: T) -> R:
        """Return `function(task)`. Thread-safe."""
        with _translate_worker_failure():
            return self._executor.submit(_call_worker_function, task).result()

    def map_tasks(self, tasks: Iterable[T]) -> Iterator[R]:
        """Yield `function(task)` in order. The workers stop when the iterator ends or is closed."""
        try:
            with _translate_worker_failure():
                # loky's override of `map` ignores `buffersize`.
                yield from Executor.map(
                    self._executor, _call_worker_function, tasks, buffersize=2 * self._worker_count
                )
        finally:
            self._executor.shutdown(kill_workers=True)


@contextmanager
def _translate_worker_failure() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise TfedgeError(WORKER_FAILURE_MESSAGE) from error


def _initialize_worker(function: Callable, parent_pipe: Connection) -> None:
    import cv2  # `--help` imports this module, and must not load OpenCV.

    global _worker_function
    _worker_function = function
    cv2.setNumThreads(0)  # The workers already occupy every core.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, args=(parent_pipe,), daemon=True).start()


def _exit_with_parent(parent_pipe: Connection) -> None:
    wait([parent_pipe])
    os._exit(1)


def _call_worker_function(task: Any) -> Any:
    return _worker_function(task)
