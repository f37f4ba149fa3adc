"""A directory of training runs and their metrics. Completed steps are not repeated."""

import json
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import count, islice
from typing import Any

import keras

from tfedge.api import load, load_model
from tfedge.data.synthesis import PhotoPool, synthesize_paper_example
from tfedge.evaluation.evaluator import evaluate_predictions, predict_examples
from tfedge.models.migrations import STUDY_VERSION, upgrade_study
from tfedge.models.network import Network
from tfedge.paper.scale import Scale
from tfedge.structures import Example
from tfedge.training.config import PEAK_RATES, TrainConfig
from tfedge.training.run import train
from tfedge.training.run_directory import RunDirectory, Settings, register_settings
from tfedge.utils.files import write_json
from tfedge.utils.paths import AnyPath

TEST_SEED = 2**31 + 1  # Distinct from every training seed and from `VALIDATION_SEED`.
SAMPLES_PER_CHECKPOINT = 4000
VALIDATION_SIZE = 24  # For monitoring only: the last model is evaluated, never the best.
# The overrides of the `paper` preset in each pre-training run.
RUNS: dict[str, Settings] = {
    "paper": {},
    "paper-seed-1": {"seed": 1},
    "log": {"filters": ("log",)},
    "log-px": {"filters": ("log", "px")},
    "log-py": {"filters": ("log", "py")},
    "paper-max-pool": {"roi_max_pool": True},
    "rgbn": {"preset": "rgbn"},
    "rgbn-max-pool": {"preset": "rgbn", "roi_max_pool": True},
}
Metrics = dict[str, Any]
log = logging.getLogger(__name__)


class Study:
    """Trains and evaluates models in `directory`, by synthesis from the directory `photos`."""

    def __init__(self, directory: AnyPath, photos: str, scale: Scale, verbose: int = 2) -> None:
        self.directory, self.photos, self.scale, self.verbose = directory, photos, scale, verbose
        self._test_pool = PhotoPool.from_folder(photos).split()[1]
        # The presets share one head, so that a table shows only the effect of what it varies.
        head = {"conv5": "shared", "box_fit": scale.box_fit}
        heads = None if (directory / "study.json").exists() else {"paper": head, "rgbn": head}
        settings = {"photos": photos, **asdict(scale), "heads": heads}
        self._heads = self.register_settings("study", settings, ["heads"])["heads"]

    def register_settings(
        self, name: str, settings: Settings, inherited: Collection[str] = ()
    ) -> Settings:
        """Save `settings` as NAME.json. Raises `TrainingError` if it contains other settings."""
        path = self.directory / f"{name}.json"
        settings = {"format_version": STUDY_VERSION, **settings}
        return register_settings(path, settings, upgrade_study, inherited=inherited)

    def pretrain_model(self, name: str) -> AnyPath:
        """Train `RUNS[name]` on the paper's synthetic splices, and return the model's path."""
        scale, settings = self.scale, {"preset": "paper", "photos": self.photos, **RUNS[name]}
        settings |= self._heads[settings["preset"]]
        settings |= {key: getattr(scale, key) for key in ("depth", "short_side", "roi_width")}
        if not scale.pretrained:
            settings |= {"rgb_weights": "random", "edge_weights": "random"}
        return self.train_model(name, scale.samples, **settings)

    def train_model(self, name: str, samples: int, **settings: Any) -> AnyPath:
        """Run or resume the run `name`, and return the path of its last model.

        Args:
            samples: The total number of training examples.
            **settings: Fields of `TrainConfig`, which override those of the scale.
        """
        directory, scale = RunDirectory(self.directory / name), self.scale
        if directory.last_model_path.exists():
            return directory.last_model_path
        log.info("Training %s.", name)
        epochs = math.ceil(samples / SAMPLES_PER_CHECKPOINT)
        defaults: Settings = {
            "epochs": epochs,
            "steps": math.ceil(samples / epochs / scale.batch_size),
            "batch_size": scale.batch_size,
            "sizes": (scale.short_side,) if scale.batch_size > 1 else (),
            "optimizer": scale.optimizer,
            "precision": scale.precision,
            "validation_size": VALIDATION_SIZE,
        }
        config = TrainConfig(str(directory.path), **(defaults | settings))
        if config.optimizer == "sgd" and scale.batch_size > 1:
            # The paper's rate is for a batch size of 1, and scales linearly.
            config = replace(config, learning_rate=PEAK_RATES["sgd"] * scale.batch_size)
        train(config, self.verbose, calibrate=False)
        keras.backend.clear_session()
        return directory.last_model_path

    def evaluate_on_synthetic(self, name: str, nms_iou: float | None = None) -> Metrics:
        """Evaluate `RUNS[name]` on splices of held-out images, optionally at another `nms_iou`."""

        def get_model() -> Network:
            model = load_model(self.pretrain_model(name))
            model.config = replace(model.config, nms_iou=nms_iou or model.config.nms_iou)
            return model

        key = f"{name}-nms-{nms_iou}" if nms_iou else name
        return self.evaluate_model(key, get_model, self._generate_splices())

    def evaluate_model(
        self, key: str, get_model: Callable[[], Any], examples: Iterable[Example]
    ) -> Metrics:
        """Return the metrics cached under `key`, or evaluate `tfedge.load(get_model())`."""
        path = self.directory / "scores" / f"{key}.json"
        if not path.exists():
            predictions = predict_examples(load(get_model()), examples)
            write_json(path, evaluate_predictions(predictions).to_dict())
        return json.loads(path.read_bytes())

    def _generate_splices(self) -> Iterator[Example]:
        pool, size = self._test_pool, self.scale.short_side
        examples = (synthesize_paper_example(pool, (TEST_SEED, index), size) for index in count())
        return islice((example for example in examples if example.tampered), self.scale.test_images)
