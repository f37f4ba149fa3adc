"""Runs a model over input files, on threads or on a `TaskRunner`, and writes their maps."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial
from itertools import batched, chain
from typing import NamedTuple

from tfedge import api
from tfedge.errors import ModelError
from tfedge.imaging.containers.entries import Entry
from tfedge.imaging.provenance.fields import DEFAULT_PROVENANCE, ProvenanceOptions
from tfedge.imaging.reading import StoredImage
from tfedge.inference.predictor import Predictor
from tfedge.jobs.inputs import InputFile, process_entry, read_entries
from tfedge.jobs.map_files import compute_map_tags, decode_overlay, encode_overlay, write_map
from tfedge.report.text import Row
from tfedge.report.thumbnails import Outcome, render_thumbnails
from tfedge.reuse import ImageFeatures, extract_features
from tfedge.serving.client.remote import RemotePredictor
from tfedge.structures import EMPTY_HEATMAP, Result
from tfedge.utils.executors import TaskRunner
from tfedge.utils.groups import GroupRule
from tfedge.utils.paths import AnyPath, resolve_path

FILES_PER_TASK = 32
# Rows are yielded in order, so other threads need this much work while one image is slow.
BUFFERED_FILES_PER_THREAD = 4


@dataclass(frozen=True)
class JobConfig:
    """The options of a detection job. It is pickled for Beam workers."""

    model: str
    timeout: float
    threshold: float
    results_path: AnyPath | None
    report_path: AnyPath | None
    map_directories: dict[str, AnyPath]  # By the column that names their files.
    model_id: str | None = None  # Set by a job that records results.
    index_path: AnyPath | None = None
    group_rule: GroupRule | None = None
    provenance: ProvenanceOptions = DEFAULT_PROVENANCE

    @property
    def settings(self) -> Row:
        """The row fields that say what produced a result."""
        return {"model": self.model, "model_id": self.model_id, "threshold": self.threshold}

    @property
    def provenance_options(self) -> Row:
        """The row field that says which optional provenance values were requested."""
        return {"gps": self.provenance.gps, "trust_list": self.provenance.trust_list_id}


class Detection(NamedTuple):
    """A worker's output for one row."""

    outcome: Outcome
    features: ImageFeatures | None = None  # None if the row has an "error".


def detect_files(
    config: JobConfig, files: Sequence[InputFile], runner: TaskRunner | None
) -> Generator[list[Detection]]:
    """Yield the detections of each file, in order. Without `runner`, threads are used."""
    if runner is None or not files:
        yield from _detect_on_threads(config, files)
        return
    tasks = list(batched(files, FILES_PER_TASK, strict=False))
    yield from chain.from_iterable(runner.map(partial(_run_task, config), tasks))


def format_current_time(timespec: str = "seconds") -> str:
    """Format the time in ISO 8601 and UTC, which sorts chronologically as text."""
    return datetime.now(UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


def _run_task(config: JobConfig, files: Sequence[InputFile]) -> list[list[Detection]]:
    return list(_detect_on_threads(config, files))


def _detect_on_threads(config: JobConfig, files: Sequence[InputFile]) -> Iterator[list[Detection]]:
    with closing(_Pipeline(config)) as pipeline:
        yield from pipeline.detect_files(files)


class _Pipeline:
    """Reads, hashes and expands files on one thread pool, and processes images on a second.

    Reads therefore overlap the model, and the images of a single file use every core. Loading a
    model takes seconds, so the pools start only after the first readable image.
    """

    def __init__(self, config: JobConfig) -> None:
        self._config, self._thread_count = config, 0
        self._executors: dict[str, ThreadPoolExecutor] = {}

    def detect_files(self, files: Iterable[InputFile]) -> Iterator[list[Detection]]:
        return self._map_items("file", self._detect_file, files)

    def close(self) -> None:
        # Cancelling the images first also ends the file tasks that wait for them.
        for executor in self._executors.values():
            executor.shutdown(cancel_futures=True)

    def _map_items[T, R](
        self, pool_name: str, function: Callable[[T], R], items: Iterable[T]
    ) -> Iterator[R]:
        pending = iter(items)
        while not self._executors:
            if (item := next(pending, None)) is None:
                return
            yield function(item)
        # A buffered image holds its member's bytes, whereas a buffered file holds only results.
        factor = BUFFERED_FILES_PER_THREAD if pool_name == "file" else 1
        buffer_size = factor * self._thread_count + 1
        yield from self._executors[pool_name].map(function, pending, buffersize=buffer_size)

    def _detect_file(self, file: InputFile) -> list[Detection]:
        detect_entry = partial(self._detect_entry, file)
        detections = list(self._map_items("image", detect_entry, read_entries(file)))
        for detection in detections:
            if "picture" in detection.outcome.row:
                detection.outcome.row["pictures"] = len(detections)
        return detections

    def _detect_entry(self, file: InputFile, item: tuple[Row, Entry]) -> Detection:
        row, detection = process_entry(*item, partial(self._detect_image, file))
        detection = detection or Detection(Outcome(row))
        detection.outcome.row["examined_at"] = format_current_time()
        return detection

    def _detect_image(self, file: InputFile, row: Row, image: StoredImage) -> Detection:
        config = self._config
        predictor = load_predictor(config.model, config.timeout, config.model_id)
        if not self._executors:
            self._thread_count = predictor.concurrency
            self._executors["image"] = ThreadPoolExecutor(self._thread_count)
            self._executors["file"] = ThreadPoolExecutor(self._thread_count + 1)
        result = predictor.detect(image, config.threshold, provenance=config.provenance)
        return _create_detection(config, file, row, image, result)


def _create_detection(
    config: JobConfig, file: InputFile, row: Row, image: StoredImage, result: Result
) -> Detection:
    """Compute every field and output that needs the pixels of `image`."""
    features = extract_features(image)
    row = row | result.to_dict() | {"perceptual_hash": features.perceptual_hash}
    if result.model_id:  # A server can switch to other weights during the job.
        row["model_id"] = result.model_id
    for column, directory in config.map_directories.items():
        by_content = config.results_path is not None
        tags = compute_map_tags(column, config.settings | row, resolve_path(file.path), by_content)
        pixels = result.mask_uint8 if column == "mask" else result.heatmap_uint8
        row[column] = str(write_map(directory / f"{file.map_stem}.png", row, pixels, tags))
    thumbnails = None
    if config.results_path or config.report_path:
        row["overlay"] = encode_overlay(result)
    if config.report_path:
        # Later runs have only the stored overlay, and must render the same one.
        stored_result = replace(result, raw_heatmap=decode_overlay(row["overlay"]))
        thumbnails = render_thumbnails(image, stored_result)
    # Outcomes are buffered and pickled, so they exclude the heatmaps.
    result = replace(result, raw_heatmap=EMPTY_HEATMAP, source_heatmap=EMPTY_HEATMAP)
    return Detection(Outcome(row, result, thumbnails), features)


@cache
def load_predictor(model: str, timeout: float, model_id: str | None) -> Predictor:
    """Load `model` once per job and process, and verify its `model_id`, if that is set."""
    predictor = api.load(model, timeout=timeout)
    if model_id and isinstance(predictor, RemotePredictor):
        predictor.track_model_id()
    elif model_id and (loaded_id := api.get_model_id(model)) != model_id:
        raise ModelError(
            f"{model} changed from model_id {model_id} to {loaded_id} after the job started; "
            "run the command again"
        )
    return predictor
