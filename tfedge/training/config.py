"""The settings of a training run. The field names are the keys of its config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfedge.errors import TrainingError

PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")
STRATEGIES = ("none", "mirrored", "multi-worker")
PEAK_RATES = {"muon": 2e-3, "adamw": 1e-3, "sgd": 1e-3}
DEFAULT_FALSE_POSITIVE_RATE = 0.05

# The hyperparameters that depend on the preset. Empty `sizes` selects uncropped images.
HYPERPARAMETER_NAMES = ("epochs", "steps", "batch_size", "sizes", "optimizer", "plain")
DEFAULT_HYPERPARAMETERS = (10, 100, 16, (256,), "muon", False)
PRESET_HYPERPARAMETERS: dict[str, tuple] = {
    **dict.fromkeys(("paper", "rgbn", "faster-rcnn"), (120, 1000, 1, (), "sgd", True)),
    "mfcn": (10, 100, 16, (256,), "adamw", True),
}
PRESET_DEFAULT: Any = None  # Replaced in `TrainConfig.__post_init__`.
MODEL_SETTINGS = (
    "depth",
    "short_side",
    "filters",
    "conv5",
    "roi_max_pool",
    "roi_width",
    "roi_samples",
    "nms_iou",
    "box_fit",
)

# For each field: its accepted values in words, and a predicate. None is always accepted.
CONSTRAINTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(
        ("epochs", "steps", "batch_size", "validation_size", "lora_rank"),
        ("at least 1", lambda count: count >= 1),
    ),
    "seed": ("at least 0", lambda seed: seed >= 0),
    "weights": ("positive", lambda weights: all(weight > 0 for weight in weights)),
    "sizes": ("at least 64", lambda sizes: all(size >= 64 for size in sizes)),
    "max_pixels": ("from 64x64 to 1024x1024", lambda area: 64**2 <= area <= 1024**2),
    "short_side": ("from 64 to 1024", lambda side: 64 <= side <= 1024),
    "learning_rate": ("positive", lambda rate: rate > 0),
    "false_alarms": ("in (0, 1)", lambda rate: 0 < rate < 1),
    "optimizer": (f"one of {tuple(PEAK_RATES)}", lambda name: name in PEAK_RATES),
    "precision": (f"one of {PRECISIONS}", lambda name: name in PRECISIONS),
    "strategy": (f"one of {STRATEGIES}", lambda name: name in STRATEGIES),
}


@dataclass(frozen=True)
class TrainConfig:
    """A run that writes to the directory `out`. The fields are the options of `tfedge train`.

    Raises:
        TrainingError: If a value is out of range, or two values conflict.
    """

    out: str
    records: tuple[str, ...] = ()  # TFRecord directories or files.
    photos: str | None = None  # A directory of authentic images, for on-the-fly synthesis.
    weights: tuple[float, ...] = ()  # Sampling weights: `records` in order, then `photos`.
    validation: str | None = None  # TFRecords that replace the sources' validation splits.

    preset: str = "default"
    init: str | None = None  # A model to fine-tune; `preset` then sets only hyperparameters.
    # These two replace the preset's pretrained weights; "random" selects random initialization.
    rgb_weights: str | None = None
    edge_weights: str | None = None
    freeze_rgb: bool = False
    lora_rank: int | None = None  # Freeze the ViT, and train adapters on its QKV projections.
    max_pixels: int | None = None  # The area that images are downscaled to; None keeps the model's.
    copy_search: bool | None = None  # Add or remove the pretrained branch; None keeps the model's.
    trace: bool | None = None  # The same, for the trace branch.

    epochs: int = PRESET_DEFAULT
    steps: int = PRESET_DEFAULT  # Per epoch. Validation and a checkpoint follow each epoch.
    batch_size: int = PRESET_DEFAULT
    sizes: tuple[int, ...] = PRESET_DEFAULT
    learning_rate: float | None = None  # None selects the optimizer's default; see `peak_rate`.
    flip: bool = True  # Flip half of the records horizontally.
    degrade: bool = False
    seed: int = 0

    validation_size: int = 200
    # A requirement if set. None uses `DEFAULT_FALSE_POSITIVE_RATE` where the data supports it.
    false_alarms: float | None = None
    allow_outliers: bool = False  # Let outliers set the operating point for `false_alarms`.
    precision: str = "float32"
    xla: bool | None = None  # None selects the Keras default: on for one GPU, otherwise off.
    strategy: str = "none"

    optimizer: str = PRESET_DEFAULT
    plain: bool = PRESET_DEFAULT  # Synthesize from `photos` with the paper's generator.
    mix: dict[str, float] | None = None  # The sampling weight of each manipulation type.
    # Overrides of the preset, as `tfedge.preset` takes them; None keeps the preset's value.
    depth: int | None = None
    short_side: int | None = None
    filters: tuple[str, ...] | None = None
    conv5: str | None = None
    roi_max_pool: bool | None = None
    roi_width: int | None = None
    roi_samples: int | None = None
    nms_iou: float | None = None
    box_fit: bool | None = None

    def __post_init__(self) -> None:
        defaults = PRESET_HYPERPARAMETERS.get(self.preset, DEFAULT_HYPERPARAMETERS)
        for name, value in zip(HYPERPARAMETER_NAMES, defaults, strict=True):
            if getattr(self, name) is PRESET_DEFAULT:
                object.__setattr__(self, name, value)
        self._validate_values()
        self._validate_combinations()

    @property
    def model_settings(self) -> dict[str, Any]:
        """The overrides of the preset that are set."""
        values = {name: getattr(self, name) for name in MODEL_SETTINGS}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the run starts from a trained detector, as the `trace` preset does."""
        return bool(self.init) or self.preset == "trace"

    @property
    def peak_rate(self) -> float:
        """The peak learning rate. `init` divides the default by 4, except with the paper's SGD."""
        divisor = 4 if self.init and self.optimizer != "sgd" else 1
        return self.learning_rate or PEAK_RATES[self.optimizer] / divisor

    def _validate_values(self) -> None:
        for name, (description, is_valid) in CONSTRAINTS.items():
            if (value := getattr(self, name)) is not None and not is_valid(value):
                raise TrainingError(f"{name} must be {description}; received {value!r}")

    def _validate_combinations(self) -> None:
        source_count = len(self.records) + (self.photos is not None)
        if not source_count:
            raise TrainingError("records or photos is required; received neither")
        if len(self.weights) not in (0, source_count):
            raise TrainingError(f"weights must have length {source_count}; received {self.weights}")
        if self.records and not self.sizes and self.batch_size > 1:
            raise TrainingError(f"batch_size must be 1 without --size; received {self.batch_size}")
        if self.mix and (self.plain or not self.photos):
            raise TrainingError("--mix requires --photos and --recipe full")
        if self.lora_rank and self.freeze_rgb:
            raise TrainingError("--lora-rank adapts the RGB backbone, so omit --freeze-rgb")
        if self.allow_outliers and self.false_alarms is None:
            raise TrainingError("--allow-outliers requires --false-alarms")
        if self.xla and self.strategy != "none":
            raise TrainingError(f"xla requires strategy 'none'; received {self.strategy!r}")
        if self.init and (self.rgb_weights or self.edge_weights):
            raise TrainingError("init sets all weights, so omit rgb_weights and edge_weights")
        if self.init and self.model_settings:
            raise TrainingError(f"init sets the architecture, so omit {self.model_settings}")
