"""The fixed-structure form of an `Example`, and its encoding as training targets.

The `tf.data` pipeline fills it with tensors, and on-the-fly synthesis with NumPy arrays. Worker
processes import this module, so it must not import TensorFlow.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tfedge.structures import Example

IGNORED = 2  # The value in `Sample.mask` of the pixels that no loss counts.


class Sample(NamedTuple):
    """An image and its label, without optional fields."""

    image: Any  # uint8 (H, W, 3)
    mask: Any  # uint8 (H, W): 0 if authentic, 1 if tampered, or `IGNORED`
    boxes: Any  # float32 (G, 4): x0, y0, x1, y1 in pixels
    tampered: Any  # This and the next two are bool scalars.
    has_mask: Any
    has_boxes: Any

    @classmethod
    def from_example(cls, example: Example) -> Sample:
        """Replace the fields that `example` lacks with empty arrays."""
        image, mask, boxes = example.pixels, example.mask, example.boxes
        classes = np.zeros(image.shape[:2], np.uint8) if mask is None else mask.astype(np.uint8)
        if example.ignored is not None:
            classes[example.ignored] = IGNORED
        corners = np.asarray([] if boxes is None else boxes, np.float32).reshape(-1, 4)
        return cls(image, classes, corners, example.tampered, mask is not None, boxes is not None)

    def encode_targets(self, box_rows: int, has_ignored: bool, xp: ModuleType) -> dict[str, Any]:
        """Encode the label with fixed shapes, and without bools, which strategies reject.

        Args:
            box_rows: The number of boxes after padding with zeros. A sample with more trains no
                box loss, since the truncated boxes would count as background.
            has_ignored: Whether to include "ignored". If false, `mask` must be binary.
            xp: The namespace for the fields: `numpy` or `tf.experimental.numpy`.

        Returns:
            "mask" and "ignored", uint8 (H, W); "boxes", float32 (`box_rows`, 4); and "tampered",
            "has_mask" and "has_boxes", float32 scalars.
        """
        has_boxes = self.has_boxes & (xp.size(self.boxes) <= 4 * box_rows)
        targets = {
            "mask": self.mask,
            "boxes": xp.pad(self.boxes, [[0, box_rows], [0, 0]], "constant")[:box_rows],
            "tampered": xp.asarray(self.tampered, np.float32),
            "has_mask": xp.asarray(self.has_mask, np.float32),
            "has_boxes": xp.asarray(has_boxes, np.float32),
        }
        if has_ignored:
            targets["mask"] = xp.asarray(self.mask == 1, np.uint8)
            targets["ignored"] = xp.asarray(self.mask == IGNORED, np.uint8)
        return targets
