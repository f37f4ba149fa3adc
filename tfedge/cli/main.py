"""The `tfedge` command."""

import argparse
import atexit
import errno
import faulthandler
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib import import_module

from tfedge import __version__
from tfedge.errors import TfedgeError
from tfedge.utils.executors import WORKER_FAILURE_MESSAGE
from tfedge.utils.text import escape_unprintable

# Importing TensorFlow and tracing a model allocate a million objects that are never freed.
GC_THRESHOLDS = 200_000, 10, 10
STDERR_DESCRIPTOR = 2
COMMANDS = {
    "detect": "classify images as tampered or authentic, and localize the tampering",
    "index": "add an archive to the index in which `detect` finds reused images",
    "convert": "convert a dataset to TFRecords",
    "synth": "synthesize labelled forgeries from authentic images",
    "preview": "render a grid of dataset images with their labels",
    "train": "train or fine-tune a detector",
    "finetune": "fine-tune the trace and generated branches, and refit the fusion",
    "calibrate": "set the false positive rate on your own authentic images",
    "evaluate": "evaluate a model on a labelled dataset",
    "tables": "rerun the paper's experiments, and compare the results with its tables",
    "export": "write a SavedModel for TensorFlow Serving",
}


def run_entry_point(parser: argparse.ArgumentParser | None = None) -> int:
    """Call `main` with less frequent garbage collection, which is a process-wide setting."""
    gc.set_threshold(*GC_THRESHOLDS)
    atexit.register(gc.freeze)
    return main(parser=parser)


def main(
    arguments: Sequence[str] | None = None, parser: argparse.ArgumentParser | None = None
) -> int:
    """Run a command, print an expected error without a traceback, and return the exit status.

    Args:
        arguments: The command line; `sys.argv[1:]` by default.
        parser: A parser whose default `run` takes the parsed options; tfedge's by default.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = parser or _create_parser(arguments[0] if arguments else "")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    # TensorFlow otherwise reserves all GPU memory. The variable works without importing it.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _suppress_native_logs(), _enable_package_logs():
            options = parser.parse_args(arguments)  # Parsing a bucket URL imports TensorFlow.
            return options.run(options) or 0
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe; Python must not flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TfedgeError, OSError) as error:
        message, status = str(error), 1
    except KeyboardInterrupt:
        message, status = "interrupted", 130
    except Exception as error:
        # TensorFlow and HDF5 wrap these errors in exceptions of their own.
        causes = os.strerror(errno.ENOSPC), WORKER_FAILURE_MESSAGE
        message, status = next((cause for cause in causes if cause in str(error)), ""), 1
        if not message:
            raise
    print("tfedge:", "\n".join(map(escape_unprintable, message.split("\n"))), file=sys.stderr)
    return status


def _create_parser(command_name: str) -> argparse.ArgumentParser:
    """Create the parser, importing only the module of `command_name`."""
    parser = argparse.ArgumentParser("tfedge", description="Detects image tampering.")
    parser.add_argument("--version", action="version", version=f"tfedge {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == command_name:
            module = import_module(f"tfedge.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


@contextmanager
def _enable_package_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("tfedge"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # Libraries add root handlers, which would duplicate each record.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


@contextmanager
def _suppress_native_logs() -> Iterator[None]:
    """Discard what C libraries write to standard error, unless TFEDGE_DEBUG is set.

    TensorFlow logs before it reads its own log level, and libjpeg and libtiff have none.
    Python's `sys.stderr` keeps working through a copy of the descriptor.
    """
    if os.environ.get("TFEDGE_DEBUG") or sys.stderr is not sys.__stderr__:
        yield
        return
    warnings.simplefilter("ignore")
    for logger_name in ("tensorflow", "absl", "huggingface_hub"):
        logging.getLogger(logger_name).disabled = True
    with (
        open(os.dup(STDERR_DESCRIPTOR), "w", 1, errors="backslashreplace") as terminal,
        open(os.devnull, "w") as null_file,
        redirect_stderr(terminal),
    ):
        faulthandler.enable(terminal)  # A native crash must still be reported.
        os.dup2(null_file.fileno(), STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), STDERR_DESCRIPTOR)
            faulthandler.disable()
