"""The frozen config of each architecture. Field names are serialization keys."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

from tfedge.errors import ModelError
from tfedge.imaging.sizing import DEFAULT_MAX_PIXELS, NO_RESIZING, Sizing
from tfedge.models.migrations import MODEL_VERSION, upgrade_model_config

EDGE_FILTERS = ("log", "px", "py")
FILTERS = (*EDGE_FILTERS, "srm")
BACKBONE_DEPTHS = {
    "resnet": (10, 18, 34, 50, 101),
    "vit": range(4, 100),
    "vgg": (16,),
    "siglip": (4, 8, 12),
}


def validate_choice(name: str, value: Any, choices: Any) -> None:
    """Raise `ModelError` unless the setting `name` has a `value` in `choices`."""
    if value not in choices:
        raise ModelError(f"{name} must be one of {choices}; received {value!r}")


@dataclass(frozen=True)
class BackboneConfig:
    """A backbone of type `kind` with `depth` layers, the first of which has `width` channels."""

    kind: Literal["resnet", "vit", "vgg", "siglip"]
    depth: int
    width: int
    weights: str | None = None  # The hub name or file of the pretrained weights.

    def __post_init__(self) -> None:
        validate_choice("the backbone's kind", self.kind, tuple(BACKBONE_DEPTHS))
        validate_choice(f"the depth of a {self.kind}", self.depth, BACKBONE_DEPTHS[self.kind])


@dataclass(frozen=True)
class ModelConfig:
    """The base class of every architecture's config."""

    architecture: ClassVar[str]  # The name of the model's class.

    name: str

    @property
    def sizing(self) -> Sizing:
        """How images are resized for training and inference."""
        return NO_RESIZING

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the config of a `.keras` file."""
        # Empty tuples are defaults. Omitting them keeps model ids stable when a field is added.
        fields = {name: value for name, value in asdict(self).items() if value != ()}
        return {"format_version": MODEL_VERSION, "architecture": self.architecture, **fields}


@dataclass(frozen=True)
class TraceConfig(ModelConfig):
    architecture = "TraceNet"

    max_regions: int = 8
    generated: bool = False  # Also predict which pixels a generative model decoded.


@dataclass(frozen=True)
class BackboneModelConfig(ModelConfig):
    """The config of a model that has backbones, and resizes its inputs."""

    rgb_types: ClassVar[tuple[str, ...]]

    rgb: BackboneConfig
    edge: BackboneConfig | None = None
    max_pixels: int = DEFAULT_MAX_PIXELS  # Larger images are downscaled to this area,
    short_side: int | None = None  # unless this is set: then every image is resized to it.

    def __post_init__(self) -> None:
        validate_choice(f"rgb.kind of {self.name}", self.rgb.kind, self.rgb_types)
        if self.edge:
            validate_choice(f"edge.kind of {self.name}", self.edge.kind, ("resnet",))

    @property
    def sizing(self) -> Sizing:
        return Sizing(self.max_pixels, self.short_side)


@dataclass(frozen=True)
class MFCNConfig(BackboneModelConfig):
    architecture, rgb_types = "MFCN", ("vgg",)

    hidden_width: int = 1024  # Of the two convolutions that replace VGG's dense layers.


@dataclass(frozen=True)
class RCNNConfig(BackboneModelConfig):
    """The settings that both R-CNNs have."""

    filters: tuple[str, ...] = EDGE_FILTERS  # The input filters of the second stream.

    anchor_sizes: tuple[float, ...] = (24, 48, 96, 192, 384)
    anchor_ratios: tuple[float, ...] = (0.5, 1, 2)
    rpn_width: int = 128
    rpn_samples: int = 64
    rpn_candidates: int = 256  # The number of anchors that enter NMS.
    rpn_nms_iou: float = 0.7
    proposals: int = 32
    training_proposals: tuple[int, int] | None = None  # Before and after NMS, if they differ.

    roi_width: int = 32  # The streams are fused into a vector whose length is its square.
    roi_hidden: int = 192
    roi_context: float = 1.4  # Regions are enlarged by this factor, to include their boundaries.
    roi_samples: int = 16
    box_margin: float = 0.0  # Pixels added around ground-truth boxes, and removed from predictions.
    nms_iou: float = 0.3
    max_regions: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.filters != ("srm",) and not set() < set(self.filters) <= set(EDGE_FILTERS):
            expected = f"srm alone, or a subset of {EDGE_FILTERS}"
            raise ModelError(f"filters must be {expected}; received {self.filters}")
        if not 0 < self.nms_iou < 1:
            raise ModelError(f"nms_iou must be between 0 and 1; received {self.nms_iou}")
        if self.roi_width < 2 or self.roi_width % 2:
            raise ModelError(f"roi_width must be even and at least 2; received {self.roi_width}")
        if self.roi_samples < 4:
            raise ModelError(f"roi_samples must be at least 4; received {self.roi_samples}")


@dataclass(frozen=True)
class DenseConfig(RCNNConfig):
    architecture, rgb_types = "DenseRCNN", ("resnet", "vit")

    pyramid_widths: tuple[int, int, int] = (48, 96, 128)  # At strides 4, 8 and 16.
    match_width: int = 64
    # `fit` trains none of the following.
    copy_search: bool = False  # The copy-move branch.
    trace: bool = False  # The trace branch.
    generated: bool = False  # The head for redactions and, with `trace`, generated images.
    probe: BackboneConfig | None = None  # Of one more input to the generated score.
    # A second pass, at up to this area, refines the masks of images with a high R-CNN logit.
    refinement_pixels: int | None = None
    extra_branches: tuple[str, ...] = ()  # Any other keys of `BRANCH_REGISTRY`.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.edge:
            raise ModelError("the dense head requires a second stream; received edge=None")
        if self.probe and not (self.generated and self.trace):
            received = f"generated={self.generated} and trace={self.trace}"
            raise ModelError(f"probe requires generated and trace; received {received}")

    @property
    def evidence_types(self) -> tuple[str, ...]:
        """The evidence types of the enabled branches, in the order of fusion."""
        return ("copy",) * self.copy_search + ("trace",) * self.trace + self.extra_branches


@dataclass(frozen=True)
class PaperConfig(RCNNConfig):
    architecture, rgb_types = "PaperRCNN", ("resnet",)

    # The last ResNet stage runs once on the "shared" map, or on each "roi" as in RGB-N.
    conv5: Literal["shared", "roi"] = "shared"
    roi_max_pool: bool = False
    box_fit: bool = False  # Adds the RGB-only box head's logit to the class's; the paper does not.

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("conv5", self.conv5, ("shared", "roi"))
        if self.box_fit and self.conv5 == "roi":
            raise ModelError("box_fit requires conv5='shared'; received conv5='roi'")


def deserialize_config(stored: dict[str, Any]) -> ModelConfig:
    """Invert `ModelConfig.to_dict`, for any format version."""
    stored = upgrade_model_config(stored)
    values: dict = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
    del values["format_version"]
    for stream in values.keys() & {"rgb", "edge", "probe"}:
        values[stream] = values[stream] and BackboneConfig(**values[stream])
    classes = {cls.architecture: cls for cls in (DenseConfig, PaperConfig, MFCNConfig, TraceConfig)}
    return classes[values.pop("architecture")](**values)
