"""The version of each stored format, and the migrations from earlier versions."""

import re
from typing import Any

from tfedge.errors import ModelError, TrainingError

MODEL_VERSION = 6
WEIGHTS_VERSION = 4  # The first model format whose weights need no migration.
RUN_VERSION = 4
STUDY_VERSION = 2
type Stored = dict[str, Any]

# Before format 3, Keras stored weights by attribute or class name, then by position.
OLD_LAYER_NAMES = {
    r"^layers/(res_net|vi_t)_stream": "rgb",
    r"^layers/region_proposal_head": "rpn",
    r"^layers/(ro_i|conv5)_head": "roi_head",
    r"^layers/conv2d_2": "predict_32",
    r"^layers/conv2d_3": "predict_16",
    r"^layers/conv2d_4": "predict_8",
    r"^layers/": "",
    r"project_first": "projection_0",
    r"project_second": "projection_1",
    r"\b(block|conv|step|stage|projection|tap_norm)s/\w+?_(\d+)\b": r"\1_\2",
    r"\b(block|conv|step|stage|projection|tap_norm)s/\w+": r"\1_0",
}
OLD_WEIGHT_ORDERS = {
    r"^$": ("operating_point",),
    r"backbone$": ("class_token", "positions"),
    r"block_\d+$": ("attention_scale", "mlp_scale"),
    r"norm(_\d)?$": ("gamma", "beta"),
    r"": ("kernel", "bias", "scale"),
}


def upgrade_model_config(stored: Stored) -> Stored:
    """Upgrade a model's config. Fields that its format lacks take their defaults."""
    if (version := stored["format_version"]) > MODEL_VERSION:
        raise ModelError(f"the model has format {version}, from a newer tfedge: upgrade tfedge")
    if stored.get("probe") and not (stored["generated"] and stored["trace"]):
        return stored | {"probe": None}  # Release 0.6.0 could store a probe that it never ran.
    if version >= 3:
        return stored
    if "hidden_width" in stored:
        return stored | {"architecture": "MFCN"}
    if conv5 := stored.get("conv5"):
        added = {"architecture": "PaperRCNN", "box_fit": conv5 == "shared"}
        unused = ("pyramid_widths", "match_width")
    else:
        added, unused = {"architecture": "DenseRCNN"}, ("conv5", "roi_max_pool")
    return {name: stored[name] for name in stored if name not in unused} | added


def upgrade_weights(store: Any) -> Any:
    """Convert Keras's store of a model's own variables to arrays by their current names."""
    if "format_version" not in store:
        arrays = _rename_weights(store)
    elif store["format_version"][()] < WEIGHTS_VERSION:
        arrays = {name: store[name] for name in store.keys()}  # noqa: SIM118  Not a dict.
    else:
        return store
    if "dense_head.weigh.kernel" in arrays:  # Masks had one gain, and followed the calibration.
        gain = {"point": arrays["operating_point"], "lift": 1.8, "fade": 4.75}
        arrays |= {f"mask_gain.{name}": value for name, value in gain.items()}
    return arrays


def _rename_weights(store: Any) -> Stored:
    paths: list[str] = []
    store.h5_file.visit(paths.append)
    has_box_head = any(path.endswith("head/layout") for path in paths)
    arrays = {}
    for path in paths:
        if (match := re.fullmatch(r"(?!optimizer)(.*?)/?vars/(\d+)", path)) is None:
            continue
        layer = match[1]
        for old, new in OLD_LAYER_NAMES.items():
            layer = re.sub(old, new, layer)
        if has_box_head:
            layer = re.sub(r"(layout|regress)$", r"box_head/\1", layer)
        order = next(names for key, names in OLD_WEIGHT_ORDERS.items() if re.search(key, layer))
        name = f"{layer}/{order[int(match[2])]}".strip("/").replace("/", ".")
        arrays[name] = store.get(match[1])[match[2]]
    return arrays


def upgrade_run(saved: Stored) -> Stored:
    """Upgrade a run's config.json."""
    _validate_version(saved, RUN_VERSION)
    if saved["format_version"] < 2:
        unset = ("depth", "short_side", "filters", "conv5", "roi_max_pool", "roi_width")
        saved = saved | dict.fromkeys((*unset, "roi_samples", "nms_iou"))
        saved |= {"optimizer": "muon", "plain": False}
    if saved["format_version"] < 3:
        default = {"paper": "shared", "faster-rcnn": "shared"}.get(saved["preset"])
        shared = (saved["conv5"] or default) == "shared" and not saved["init"]
        saved = saved | {"box_fit": shared or None, "copy_search": False}
    if saved["format_version"] < 4:
        saved = saved | {"trace": False, "mix": None}
        if saved["preset"] in ("default", "tiny", "mfcn") and not saved["init"]:
            saved["max_pixels"] = saved["max_pixels"] or (None if saved["short_side"] else 448**2)
    return saved


def upgrade_study(saved: Stored) -> Stored:
    """Upgrade the study.json of `tables`. Format 1 used `box_fit`, and its own head for RGB-N."""
    _validate_version(saved, STUDY_VERSION)
    if "rgbn_conv5" not in saved:
        return saved
    fitted = {"conv5": "shared", "box_fit": True}
    rgbn = fitted if saved["rgbn_conv5"] == "shared" else {"conv5": "roi"}
    return saved | {"heads": {"paper": {"box_fit": True}, "rgbn": rgbn}}


def _validate_version(saved: Stored, max_version: int) -> None:
    if (version := saved["format_version"]) > max_version:
        raise TrainingError(f"format_version {version} is from a newer tfedge: upgrade tfedge")
