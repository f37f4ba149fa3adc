"""Links rows to earlier ones: `same_as` by their bytes, and `similar_to` by their pixels."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial

from tfedge.jobs.batch import JobConfig
from tfedge.jobs.inputs import InputFile
from tfedge.jobs.stored_images import StoredFile, map_on_threads, map_stored_images
from tfedge.report.text import Row
from tfedge.reuse import ImageFeatures, Match, ReuseIndex, Source, extract_features
from tfedge.utils.groups import resolve_group
from tfedge.utils.paths import AnyPath, parse_path, resolve_path

logger = logging.getLogger(__name__)

type Location = tuple[AnyPath, str | None]  # A resolved path, and a member of that file.


class Linker:
    """Sets the link fields of rows, which must arrive in input order."""

    def __init__(
        self, config: JobConfig, inputs: Mapping[AnyPath, InputFile], index: ReuseIndex
    ) -> None:
        self._inputs, self._index, self._rule = inputs, index, config.group_rule
        self._index_path = config.index_path and resolve_path(config.index_path)
        self._resolve_group = cache(resolve_group)
        self._typed_names: dict[AnyPath, str] = {}
        # By SHA-256: the arrival order of each location, and the first location in each group.
        self._ranks = defaultdict[str, dict[Location, int]](dict)
        self._first_locations = defaultdict[str, dict[object, Location]](dict)
        self._unindexed_files: list[StoredFile] = []

    def get_group_id(self, group: str | None) -> str | None:
        """Return the identifier of `group` in the index, or None without `--group-by`."""
        if self._rule is None or group is None:
            return None
        return self._resolve_group(self._rule, group)

    def restore_files(self, files: list[StoredFile], is_regrouped: bool) -> None:
        """Register the rows of earlier runs. Other groups or another index update their links."""
        stale_files = []
        for path, rows in files:
            for row in rows:
                same_as = self._register_content(path, row)
                # Version 1 could report a file as a duplicate of itself.
                if is_regrouped or not same_as:
                    row["same_as"] = same_as
            if not (image_rows := [row for row in rows if not row["error"]]):
                continue
            if is_regrouped or any(self._is_missing_from_index(path, row) for row in image_rows):
                stale_files.append((path, rows))
            elif not self._index_path:
                self._unindexed_files.append((path, rows))
        for row, source, features in self._extract_stored_features(stale_files):
            if is_regrouped or self._is_new_index(row["locations"].get("index")):
                self._link_similar_image(row, source, features)
            else:  # The job was moved, and a lookup would find each image at its old path.
                self._index.add_image(features, source)
                row["locations"]["index"] = self._index_path

    def link_row(self, path: AnyPath, row: Row, features: ImageFeatures | None) -> Match | None:
        """Link a new row before it is stored: after a kill, linking it again is harmless."""
        if same_as := self._register_content(path, row):
            row["same_as"] = same_as
        if features is None:
            return None
        if self._unindexed_files:  # Deferred, so that a run without a new image decodes nothing.
            for _, source, stored_features in self._extract_stored_features(self._unindexed_files):
                self._index.add_image(stored_features, source)
            self._unindexed_files = []
        return self._link_similar_image(row, self._create_source(path, row), features)

    def _register_content(self, path: AnyPath, row: Row) -> str | None:
        """Return the name of the first earlier file or member with the same bytes as `row`."""
        location = path, (member := row.get("member"))
        self._typed_names.setdefault(path, row["path"])
        if not (sha256 := row.get("member_sha256") if member else row["sha256"]):
            return None
        ranks, first_locations = self._ranks[sha256], self._first_locations[sha256]
        rank = ranks.setdefault(location, len(ranks))
        group = self.get_group_id(row.get("group")) or location
        first_locations.setdefault(group, location)
        first = next((first for key, first in first_locations.items() if key != group), location)
        return self._format_name(*first) if ranks[first] < rank else None

    def _link_similar_image(
        self, row: Row, source: Source, features: ImageFeatures
    ) -> Match | None:
        match = self._index.link_image(features, source)
        row |= dict.fromkeys(("similar_to", "differences", "similar_to_source"))
        row["perceptual_hash"] = features.perceptual_hash
        row["locations"].pop("similar_to", None)
        if self._index_path:
            row["locations"]["index"] = self._index_path
        if match:
            earlier = match.source
            row["locations"]["similar_to"] = path = parse_path(earlier.path)
            row["similar_to"] = self._format_name(path, earlier.member)
            row["similar_to_source"] = {"sha256": earlier.sha256, "picture": earlier.picture}
            row["differences"] = [difference.to_dict() for difference in match.differences]
        return match

    def _is_missing_from_index(self, path: AnyPath, row: Row) -> bool:
        """The row is checked too: a kill can follow the insertion and precede the row's update."""
        return bool(self._index_path) and (
            row["locations"].get("index") != self._index_path
            or self._create_source(path, row) not in self._index
        )

    def _is_new_index(self, recorded_path: AnyPath | None) -> bool:
        return not recorded_path or (recorded_path != self._index_path and recorded_path.exists())

    def _extract_stored_features(
        self, files: list[StoredFile]
    ) -> Iterator[tuple[Row, Source, ImageFeatures]]:
        extract_file = partial(
            map_stored_images, lambda _, image: extract_features(image) if image else None
        )
        missing_count = 0
        for (path, rows), batch in zip(files, map_on_threads(extract_file, files), strict=True):
            for row, features in zip(rows, batch, strict=True):
                source = self._create_source(path, row)
                if features:
                    yield row, source, features
                elif not row["error"]:
                    missing_count += source not in self._index
        if missing_count:
            logger.warning(
                "Earlier images that were moved or changed, and that `similar_to` therefore "
                f"cannot name: {missing_count}."
            )

    def _create_source(self, path: AnyPath, row: Row) -> Source:
        group = self.get_group_id(row.get("group"))
        return Source(str(path), row["sha256"], row.get("picture"), row.get("member"), group)

    def _format_name(self, path: AnyPath, member: str | None) -> str:
        name = self._inputs[path].name if path in self._inputs else self._typed_names.get(path)
        # A name that was typed in another working directory may now resolve to another file.
        if not name or resolve_path(parse_path(name)) != path:
            name = str(path)
        return f"{name}/{member}" if member else name
