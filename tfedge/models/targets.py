"""Converts the `y` of `fit` to complete training targets."""

from typing import Any

from keras import ops

from tfedge.errors import DataError
from tfedge.imaging.masks import MIN_REGION_FRACTION, binarize_mask
from tfedge.ops.boxes import compute_area
from tfedge.ops.masks import compute_component_boxes
from tfedge.ops.tensor import Tensor, Tensors

TARGET_KEYS = ("tampered", "mask", "boxes", "has_mask", "has_boxes", "ignored", "content")
MAX_MASK_BOXES = 32  # A mask with more connected components trains no box loss.


def complete_targets(images: Tensor, y: Any) -> Tensors:
    """Derive the missing targets from the given ones.

    Args:
        images: (B, H, W, 3).
        y: Masks (B, H, W), labels (B,), or a dict with any of the keys below.

    Returns:
        Float32 tensors by key:
        tampered (B,), mask (B, H, W), and boxes (B, G, 4) in pixels, padded with zeros.
        has_mask, has_boxes (B,): 0 disables the losses for which an image has no label.
        ignored (B, H, W): 1 does that for a pixel, as 255 does in a mask of class ids.
        content (B, H, W): If given, the `Content` flags that train the generated branch.
    """
    if not isinstance(y, dict):
        y = {"mask" if len(getattr(y, "shape", ())) > 2 else "tampered": y}
    if y.keys() - set(TARGET_KEYS) or all(y.get(key) is None for key in TARGET_KEYS[:3]):
        raise DataError(f"y must be masks, labels or a dict of {TARGET_KEYS}; received {list(y)}")
    targets = {key: ops.cast(y[key], "float32") for key in y}
    empty = ops.zeros_like(images[..., 0], "float32")
    ones = 1 - empty[:, 0, 0]
    if "mask" in targets:
        mask, ignored = _binarize_batch(_squeeze_to_shape("masks", targets["mask"], empty.shape))
        targets |= {"mask": mask, "ignored": ops.maximum(ignored, targets.get("ignored", 0.0))}
        targets.setdefault("has_mask", ones)
        if "boxes" not in targets:
            boxes, is_complete = compute_component_boxes(mask, MAX_MASK_BOXES, MIN_REGION_FRACTION)
            targets |= {"boxes": boxes, "has_boxes": is_complete * targets["has_mask"]}
    if "tampered" not in targets:
        targets["tampered"] = ops.cast(ops.any(compute_area(targets["boxes"]) > 0, 1), "float32")
    targets["tampered"] = _squeeze_to_shape("labels", targets["tampered"], ones.shape)
    # An authentic image's mask and boxes are known to be empty.
    authentic = 1 - targets["tampered"]
    defaults = {"mask": empty, "ignored": empty, "boxes": ops.tile(empty[:, :1, :1], (1, 1, 4))}
    defaults |= {"has_mask": authentic, "has_boxes": ones if "boxes" in targets else authentic}
    return defaults | targets


def _binarize_batch(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tampered and the ignored pixels as float32."""
    # The input pipelines' masks are binary already, and `binarize_mask` takes many passes.
    return ops.cond(
        ops.all(ops.equal(masks, 0.0) | ops.equal(masks, 1.0)),
        lambda: (masks, ops.zeros_like(masks)),
        lambda: tuple(ops.cast(plane, "float32") for plane in binarize_mask(masks, ops)),
    )


def _squeeze_to_shape(name: str, values: Tensor, shape: tuple) -> Tensor:
    """Remove any last axis of 1 from `values`, and raise `DataError` unless they have `shape`."""
    received = tuple(values.shape)
    values = values[..., 0] if received[len(shape) :] == (1,) else values
    sides = zip(values.shape, shape, strict=False)
    if len(values.shape) != len(shape) or any(a and b and a != b for a, b in sides):
        raise DataError(f"{name} must be shaped {tuple(shape)}; received {received}")
    return values
