"""The files of a run: its settings, checkpoint and best model. Every write is atomic."""

import json
import math
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from tfedge.errors import TrainingError
from tfedge.inference.operating_point import CONFIDENCE, Calibration
from tfedge.models.migrations import RUN_VERSION, upgrade_run
from tfedge.models.network import Network
from tfedge.models.serialization import save_model
from tfedge.training.config import TrainConfig
from tfedge.utils.files import (
    PARTIAL_PREFIX,
    acquire_lock,
    remove_path,
    write_atomically,
    write_json,
)
from tfedge.utils.paths import AnyPath, BucketPath

# A checkpoint stays valid if these change between restarts.
MUTABLE_SETTINGS = ("out", "epochs", "xla", "false_alarms", "allow_outliers")
# If these are None, a resumed run uses the saved values.
INHERITED_SETTINGS = ("box_fit", "copy_search", "trace", "max_pixels")
HDF5_ENTRY_BYTES = 8192  # An upper bound on the overhead per variable.

Settings = dict[str, Any]


def register_settings(
    path: AnyPath,
    settings: Settings,
    upgrade: Callable[[Settings], Settings],
    mutable: Collection[str] = (),
    inherited: Collection[str] = (),
    write: bool = True,
) -> Settings:
    """Compare `settings` with any that are saved in the JSON file `path`, and save them there.

    Args:
        upgrade: Migrates the saved settings to the current format.
        mutable: The keys whose values can differ from the saved ones.
        inherited: The keys that take their saved values if they are None in `settings`.
        write: False to compare only.

    Returns:
        `settings` with the inherited values.

    Raises:
        TrainingError: If another value differs, since results of both would be mixed.
    """
    settings = json.loads(json.dumps(settings))
    saved = json.loads(path.read_bytes()) if path.exists() else settings
    if "format_version" not in saved:
        raise TrainingError(f"{path} was not written by tfedge; choose another directory")
    saved = upgrade(saved)
    settings |= {name: saved[name] for name in inherited if settings.get(name) is None}
    keys = sorted(saved.keys() & settings.keys() - {"format_version", *mutable})
    if changes := [f"{key} was {saved[key]!r}" for key in keys if saved[key] != settings[key]]:
        raise TrainingError(
            f"{path.parent} contains results of other settings ({', '.join(changes)}); "
            "repeat their command to resume, or choose another directory"
        )
    if write:
        write_json(path, settings)
    return settings


class RunDirectory:
    """Reads and writes the run directory `path`, which is local or in a bucket."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self.best_model_path, self.last_model_path = path / "model.keras", path / "last.keras"
        self._best_path, self._calibration_path = path / "best.json", path / "calibration.json"
        self._owner_path, self._owner_token = path / ".owner", b""

    @contextmanager
    def acquire_lock(self) -> Iterator[RunDirectory]:
        """Exclude other runs. A bucket has no locks, so there a later run stops the earlier one."""
        with acquire_lock(self.path, is_directory=True):
            if isinstance(self.path, BucketPath):
                self._owner_token = uuid.uuid4().hex.encode()
                self.path.mkdir()
                self._owner_path.write_bytes(self._owner_token)
            yield self

    def register_settings(self, config: TrainConfig, write: bool = True) -> TrainConfig:
        """Validate `config` against config.json, and return it with its inherited values.

        With `write`, also save it and delete the partial files of an interrupted run.
        """
        path, has_model = self.path / "config.json", self.best_model_path.exists()
        if not path.exists() and (has_model or self.last_model_path.exists()):
            raise TrainingError(f"{self.path} already contains a model; choose another directory")
        settings = {"format_version": RUN_VERSION, **asdict(config)}
        # A run that stopped in its first epoch has saved only a copy of its initial model.
        epoch_count = self.count_completed_epochs()
        is_untrained = not epoch_count and self.read_best().get("epoch") == 0
        is_started = epoch_count or (has_model and not is_untrained)
        mutable = MUTABLE_SETTINGS if is_started else tuple(settings)
        inherited = INHERITED_SETTINGS if is_started else ()
        settings = register_settings(path, settings, _upgrade_settings, mutable, inherited, write)
        if write and is_untrained:
            self.best_model_path.unlink(missing_ok=True)
            self._best_path.unlink()
        for child in list[AnyPath](self.path.iterdir() if write else ()):
            if child.name.startswith(PARTIAL_PREFIX):
                remove_path(child)
        return replace(config, **{name: settings[name] for name in INHERITED_SETTINGS})

    def count_completed_epochs(self) -> int:
        """Return the epoch number of the latest checkpoint, or 0."""
        paths = self.path.iterdir() if self.path.is_dir() else ()
        matches = (re.fullmatch(r"epoch-(\d+)\.weights\.h5", path.name) for path in paths)
        return max((int(match[1]) for match in matches if match), default=0)

    def get_checkpoint_path(self, epoch: int) -> AnyPath:
        return self.path / f"epoch-{epoch:04}.weights.h5"

    def save_checkpoint(self, model: Network, epoch: int) -> None:
        """Save the weights and the optimizer state, then delete the previous checkpoint."""
        # HDF5 crashes the process if the disk fills during a write.
        variables = [*model.variables, *model.optimizer.variables]
        size = sum(4 * math.prod(variable.shape) + HDF5_ENTRY_BYTES for variable in variables)
        with write_atomically(self.get_checkpoint_path(epoch)) as partial_path:
            if shutil.disk_usage(partial_path.parent).free < size:
                raise TrainingError(
                    f"no space in {partial_path.parents[1]} for a checkpoint of "
                    f"{math.ceil(size / 1e6)} MB; free some, and repeat the command to resume"
                )
            model.save_weights(partial_path)
        self.get_checkpoint_path(epoch - 1).unlink(missing_ok=True)

    def read_best(self) -> dict[str, Any]:
        """Read best.json: the best `epoch`, its `quality`, and any `initial_quality`."""
        return json.loads(self._best_path.read_bytes()) if self._best_path.exists() else {}

    def save_if_best(self, model: Network, epoch: int, quality: float) -> None:
        """Save `model` if it is the best. Ties go to the later `epoch`; 0 is the initial model."""
        if self._owner_token and self._owner_path.read_bytes() != self._owner_token:
            raise TrainingError(f"another run has taken over {self.path}, so this one stops")
        best = self.read_best()
        if not best or (quality, epoch) >= (best["quality"], best["epoch"]):
            self._save_best_model(model)
            best |= {"epoch": epoch, "quality": quality}
        write_json(self._best_path, best if epoch else best | {"initial_quality": quality})

    def save_calibrated_model(self, model: Network, calibration: Calibration) -> None:
        """Replace the best model, and store the rate that its calibration achieved."""
        self._save_best_model(model)
        summary = {
            "false_alarms": calibration.rate_bound,
            "confidence": CONFIDENCE,
            "image_count": len(calibration.images),
            "false_positive_count": calibration.false_positive_count,
            "previous_point": calibration.previous_point,
            "operating_point": calibration.operating_point,
            "outliers": [image.name for image in calibration.outliers],
        }
        write_json(self._calibration_path, summary)

    def _save_best_model(self, model: Network) -> None:
        self._calibration_path.unlink(missing_ok=True)  # It describes the model that is replaced.
        save_model(model, self.best_model_path)


def _upgrade_settings(saved: Settings) -> Settings:
    return {"lora_rank": None} | upgrade_run(saved)  # A run without the key has no adapters.
