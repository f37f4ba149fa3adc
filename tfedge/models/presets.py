"""The named models. A preset is a config, never a second code path."""

from dataclasses import asdict, replace
from typing import Any

from tfedge.errors import ModelError
from tfedge.models import config as configs
from tfedge.models.config import BackboneConfig, ModelConfig, PaperConfig, validate_choice

CLASSICAL_METHODS = ("dct", "noi1", "blk", "cfa1")  # Named like presets, but without weights.
RESNET_DEPTHS = (18, 34, 50, 101)


def create_resnet_config(depth: int) -> BackboneConfig:
    """Create the config of the pretrained ResNet with `depth` layers."""
    validate_choice("depth", depth, RESNET_DEPTHS)
    return BackboneConfig("resnet", depth, 64, f"timm/resnet{depth}.a1_in1k")


_PAPER = PaperConfig(
    name="paper",
    rgb=create_resnet_config(101),
    edge=create_resnet_config(101),
    short_side=600,
    anchor_sizes=(128, 256, 512, 1024),
    rpn_width=512,
    rpn_candidates=6000,
    proposals=300,
    training_proposals=(12000, 2000),
    roi_width=128,
    roi_samples=64,
    box_margin=20,
    nms_iou=0.5,
    max_regions=20,
)

PRESETS: dict[str, ModelConfig] = {
    "default": configs.DenseConfig(
        name="default",
        rgb=BackboneConfig("vit", 12, 384, "facebook/dinov2-small"),
        edge=create_resnet_config(18),
        copy_search=True,
        trace=True,
        refinement_pixels=512**2,
    ),
    "trace": configs.TraceConfig("trace"),
    "paper": _PAPER,
    "rgbn": replace(_PAPER, name="rgbn", filters=("srm",), conv5="roi"),
    "faster-rcnn": replace(_PAPER, name="faster-rcnn", edge=None),
    "mfcn": configs.MFCNConfig("mfcn", BackboneConfig("vgg", 16, 64, "timm/vgg16.tv_in1k")),
    "tiny": configs.DenseConfig(
        name="tiny",
        rgb=BackboneConfig("resnet", 10, 8),
        edge=BackboneConfig("resnet", 10, 16),
        pyramid_widths=(16, 24, 32),
        match_width=16,
        rpn_width=32,
        rpn_candidates=64,
        proposals=16,
        roi_width=8,
        roi_hidden=32,
    ),
}


def preset(name: str, depth: int | None = None, **settings: Any) -> ModelConfig:
    """Return a preset's config, such as `preset("paper", depth=18, nms_iou=0.4)`.

    Args:
        name: A key of `PRESETS`.
        depth: The depth of the ResNets, for the paper's presets.
        **settings: Fields to replace. For the paper's presets, `short_side` also rescales the
            anchors, the box margin and the numbers of proposals.

    Raises:
        ModelError: If the preset does not exist, or a setting is invalid or has no effect on it.
    """
    validate_choice("the preset", name, tuple(PRESETS))
    config = PRESETS[name]
    unknown = settings.keys() - asdict(config).keys()
    unknown |= {"depth"} if depth and not isinstance(config, PaperConfig) else set()
    unknown |= set() if getattr(config, "edge", None) else settings.keys() & {"filters"}
    if unknown:
        raise ModelError(f"the {name} preset has no setting {', '.join(sorted(unknown))}")
    if depth and isinstance(config, PaperConfig):
        resnet = create_resnet_config(depth)
        config = replace(config, rgb=resnet, edge=config.edge and resnet)
    if isinstance(config, PaperConfig) and config.short_side and settings.get("short_side"):
        config = _rescale_config(config, settings["short_side"] / config.short_side)
    return replace(config, **settings)


def _rescale_config(config: PaperConfig, scale: float) -> PaperConfig:
    def scale_count(count: int, minimum: int) -> int:
        return max(minimum, round(count * min(scale, 1) ** 2))

    pre_nms, post_nms = config.training_proposals or (config.rpn_candidates, config.proposals)
    return replace(
        config,
        anchor_sizes=tuple(size * scale for size in config.anchor_sizes),
        box_margin=config.box_margin * scale,
        rpn_candidates=scale_count(config.rpn_candidates, 128),
        proposals=scale_count(config.proposals, 24),
        training_proposals=(scale_count(pre_nms, 128), scale_count(post_nms, 32)),
        roi_samples=scale_count(config.roi_samples, 32),
    )
