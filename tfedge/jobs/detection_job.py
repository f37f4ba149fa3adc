"""One run of `detect`: selects the pending files, and sends their rows to each output."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, compress

from tfedge import api
from tfedge.errors import DataError
from tfedge.imaging.containers.expansion import CONTAINER_EXTENSIONS
from tfedge.jobs.batch import JobConfig, detect_files, format_current_time, load_predictor
from tfedge.jobs.group_rows import GroupsFile, GroupTotals, get_groups_path
from tfedge.jobs.inputs import InputFile, find_inputs
from tfedge.jobs.links import Linker
from tfedge.jobs.map_files import assign_map_stems, reuse_maps
from tfedge.jobs.report_outcomes import attach_similar_image, restore_outcome
from tfedge.jobs.result_store import ResultStore
from tfedge.jobs.results_file import ResultsFile
from tfedge.jobs.stored_images import (
    StoredFile,
    has_recovered_image,
    is_failure,
    map_on_threads,
    map_stored_images,
    read_regular_file,
)
from tfedge.report.html import Report
from tfedge.report.tagged_png import read_png_tag
from tfedge.report.text import Row
from tfedge.report.thumbnails import Outcome
from tfedge.reuse import Match, ReuseIndex
from tfedge.reuse.database import is_index_file
from tfedge.utils.executors import TaskRunner
from tfedge.utils.files import acquire_lock, validate_writable
from tfedge.utils.groups import GroupRule, find_group
from tfedge.utils.paths import AnyPath, resolve_path


@contextmanager
def open_detection_job(config: JobConfig, names: Iterable[str]) -> Iterator[DetectionJob]:
    """Yield a job over the files and directories `names`, with its results file locked.

    Every output is validated before any image is processed.
    """
    results_path, directories = config.results_path, config.map_directories
    if len(set(map(resolve_path, directories.values()))) < len(directories):
        raise DataError(f"--masks and --heatmaps must differ; both are {directories['mask']}")
    for column, directory in directories.items():
        validate_writable(directory / ".probe.png", f"--{column}s {directory}")
    with ExitStack() as resources:
        if results_path:
            validate_writable(results_path, f"--out {results_path}")
            resources.enter_context(acquire_lock(results_path))
        yield DetectionJob(config, names, resources)


class DetectionJob:
    """Construction finds the inputs and loads the rows of earlier runs; see `open_detection_job`.

    Attributes:
        inputs, skipped_counts, alias_count: See `find_inputs`. `inputs` includes skipped files.
        pending: The inputs that lack a result or a requested output, by resolved path.
        failed_members: The error rows in containers that are otherwise complete.
        groups: After `run`, the group rows, most suspicious first.
    """

    def __init__(self, config: JobConfig, names: Iterable[str], resources: ExitStack) -> None:
        self._resources, self._start_time = resources, format_current_time("microseconds")
        results_path, is_grouped = config.results_path, config.group_rule is not None
        results_file = ResultsFile(results_path) if results_path else None
        self._groups_file = GroupsFile(results_path) if results_path and is_grouped else None
        self._report = Report(config.report_path) if config.report_path else None
        is_output = partial(_is_job_output, config)
        self.inputs, self.skipped_counts, self.alias_count = find_inputs(
            names, is_output, include_skipped=True
        )
        if config.group_rule and self.inputs:
            _validate_group_rule(config.group_rule, self.inputs.values())
        if config.map_directories:
            assign_map_stems(self.inputs, config.map_directories.values())
        if results_file or self._report or config.map_directories:
            config = replace(config, model_id=api.get_model_id(config.model, config.timeout))
        self._config, self.pending = config, dict(self.inputs)
        self.failed_members: list[Row] = []
        self.groups: list[Row] = []
        self._group_totals = GroupTotals() if is_grouped else None
        # Two entries: a row's own file and its match's, which can both be large containers.
        self._read_file = lru_cache(2)(read_regular_file)
        index = resources.enter_context(ReuseIndex(config.index_path))
        self._linker = Linker(config, self.inputs, index)
        resources.callback(load_predictor.cache_clear)
        self._store = ResultStore(results_file, self.inputs) if results_file else None
        if self._store:
            self._resume(resources.enter_context(closing(self._store)))

    def run(self, runner: TaskRunner | None) -> Iterator[list[Outcome]]:
        """Yield each pending file's outcomes once they are stored, then write the summaries."""
        config, detected_files, has_new_result = self._config, set(), False
        stored_fields = config.settings | {
            "provenance_options": config.provenance_options,
            "run_started_at": self._start_time,
        }
        batch = detect_files(config, list(self.pending.values()), runner)
        self._resources.enter_context(closing(batch))  # An error must stop the threads at once.
        for (path, file), detections in zip(self.pending.items(), batch, strict=True):
            outcomes, matches = [detection.outcome for detection in detections], []
            for (row, result, _), features in detections:
                row["locations"] = {"path": path}
                if self._group_totals:
                    row["group"] = file.find_group(config.group_rule, row.get("member"))
                matches.append(self._linker.link_row(path, row, features))
                has_new_result |= result is not None
            detected_files.add((path, outcomes[0].row["sha256"]))
            rows = [stored_fields | outcome.row for outcome in outcomes]
            if self._store:
                self._store.add_rows(path, rows)
            for outcome, row, match in zip(outcomes, rows, matches, strict=True):
                self._add_to_summaries(outcome._replace(row=row), is_latest_run=True, match=match)
            yield outcomes
        if self._store and (self._report or self._group_totals):
            self._add_earlier_rows(self._store, detected_files, has_new_result)
        self.groups = self._group_totals.list_rows() if self._group_totals else []
        if self._groups_file:
            self._groups_file.write_rows(self.groups)
        if self._report:
            self._report.write(config.model, config.threshold, self.groups)

    def _resume(self, store: ResultStore) -> None:
        """Remove the complete files from `pending`, and save the repaired rows."""
        files = [(key[0], rows) for key, rows in store.rows_by_key.items()]
        input_files = [(path, rows) for path, rows in files if path in self.inputs]
        # A server can switch between pages, so every row is checked.
        candidates = [file for file in input_files if all(map(self._has_job_options, file[1]))]
        is_complete = map_on_threads(partial(self._is_complete, store), candidates)
        for path, rows in compress(candidates, is_complete):
            self.pending.pop(path, None)
            self.failed_members += filter(is_failure, rows)
        self._linker.restore_files(files, self._assign_groups(files))
        store.save()

    def _is_complete(self, store: ResultStore, file: StoredFile) -> bool:
        path, rows = file
        if self.inputs[path].is_skipped:
            return not rows[0]["sha256"]
        if store.compute_sha256(path) != rows[0]["sha256"] or has_recovered_image(file):
            return False
        directories = self._config.map_directories
        return all(row["error"] or reuse_maps(row, path, directories) for row in rows)

    def _assign_groups(self, files: list[StoredFile]) -> bool:
        """Set `group` in the stored rows, and return whether any image changed its group."""
        if (rule := self._config.group_rule) is None:
            return False
        is_regrouped = False
        for path, rows in files:
            for row in rows:
                previous_id = self._linker.get_group_id(row["group"])
                if path in self.inputs:
                    row["group"] = self.inputs[path].find_group(rule, row["member"])
                elif not row["group"]:  # The directory that the user typed is unknown.
                    row["group"] = find_group(rule, row["path"], row["path"], row["member"])
                if not row["error"] and self._linker.get_group_id(row["group"]) != previous_id:
                    is_regrouped = True
        return is_regrouped

    def _add_earlier_rows(
        self, store: ResultStore, detected_files: set, has_new_result: bool
    ) -> None:
        """Add each stored image once: with the job's settings if possible, or else its latest."""
        items = sorted(
            store.rows_by_key.items(), key=lambda item: self._has_job_settings(item[1][0])
        )
        latest_rows = {key[:2]: rows for key, rows in items}
        files = [
            (path, [self._prepare_earlier_row(path, row) for row in rows])
            for (path, sha256), rows in latest_rows.items()
            if (path, sha256) not in detected_files
        ]
        rows = [row for _, file_rows in files for row in file_rows]
        # If this run only retried errors, the latest run is the last one that examined an image.
        start_times = (row["run_started_at"] or "" for row in rows if not row["error"])
        latest_start_time = None if has_new_result else max(start_times, default=None)
        outcomes: Iterable[Outcome] = map(Outcome, rows)
        if self._report:
            restore_file = partial(map_stored_images, restore_outcome)
            outcomes = chain.from_iterable(map_on_threads(restore_file, files))
        for outcome in outcomes:
            is_latest_run = (outcome.row["run_started_at"] or "") == latest_start_time
            self._add_to_summaries(outcome, is_latest_run)

    def _prepare_earlier_row(self, path: AnyPath, row: Row) -> Row:
        """Copy `row` without the fields that this run did not request."""
        return row | {
            "locations": row["locations"] | {"path": path},
            "gps": row["gps"] if self._config.provenance.gps else None,
            "group": row["group"] if self._group_totals else None,
        }

    def _add_to_summaries(
        self, outcome: Outcome, is_latest_run: bool, match: Match | None = None
    ) -> None:
        if self._group_totals:
            self._group_totals.add_row(outcome.row)
        if self._report:
            has_other_settings = not self._has_job_settings(outcome.row)
            fields = {"has_other_settings": has_other_settings, "is_latest_run": is_latest_run}
            outcome = outcome._replace(row=outcome.row | fields)
            self._report.add(attach_similar_image(outcome, match, self._read_file))

    def _has_job_settings(self, row: Row) -> bool:
        return all(row[key] == getattr(self._config, key) for key in ("model_id", "threshold"))

    def _has_job_options(self, row: Row) -> bool:
        """Return whether `row` has the job's settings, and each requested provenance value."""
        stored, requested = row["provenance_options"] or {}, self._config.provenance_options
        has_values = all(stored.get(name) == value for name, value in requested.items() if value)
        return has_values and self._has_job_settings(row)


def _validate_group_rule(rule: GroupRule, files: Iterable[InputFile]) -> None:
    """Raise `DataError` if `rule` cannot apply to any of `files`, or to a member of one."""
    for file in files:
        name = file.name.replace(os.sep, "/")
        is_grouped = file.root if isinstance(rule, int) else rule.search(name)
        if is_grouped or file.path.suffix.lower() in CONTAINER_EXTENSIONS:
            return
    if isinstance(rule, int):
        raise DataError(f"--group-by {rule} needs a directory as PATH; for files, use a pattern")
    raise DataError(f"--group-by {rule.pattern} matches none of the input paths")


def _is_job_output(config: JobConfig, path: AnyPath) -> bool:
    """Return whether a run with `config` wrote `path`, which is in an input directory."""
    results_path = config.results_path
    if results_path and path.name == f".{resolve_path(results_path).name}.lock":
        return True
    if config.index_path and is_index_file(path, config.index_path):
        return True
    groups_path = results_path and get_groups_path(results_path)
    outputs = filter(None, (results_path, groups_path, config.report_path))
    if any(out.name == path.name and resolve_path(out) == resolve_path(path) for out in outputs):
        return True
    if any(resolve_path(path.parent) == resolve_path(d) for d in config.map_directories.values()):
        return path.suffix == ".png" and path.is_file() and read_png_tag(path) is not None
    return False
