"""The image sizes on which the input pipelines and the models must agree."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from tfedge.errors import DataError

MAX_STRIDE = 16  # The stride of the coarsest feature map; images are padded to a multiple of it.
JPEG_MCU_SIZE = 16  # A crop at a multiple of this preserves the JPEG grid, including chroma.
MIN_SIDE_LENGTH = 64  # Smaller images are padded to this.
DEFAULT_MAX_PIXELS = 384 * 384  # Larger images are downscaled to this; see docs/model-card.md.
MAX_ASPECT_RATIO = 1000 / 600  # The long side is at most this multiple of `Sizing.short_side`.
MAX_UNIT_RANGE_VALUE = 1.5  # A float image with no higher value is in [0, 1], not in [0, 255].
NAME_PREFIX = "tfedge.dataset: "


class Sizing(NamedTuple):
    """A resizing rule: up or down to `short_side` if it is set, and else down to `max_pixels`."""

    max_pixels: int = DEFAULT_MAX_PIXELS
    short_side: int | None = None

    @property
    def square_side(self) -> int:
        """The side of the largest square training crop that is not resized."""
        return self.short_side or min(math.isqrt(self.max_pixels), 1024)


NO_RESIZING = Sizing(2**40)  # No image is this large.


def attach_sizing(
    dataset: Any, options: Any, sizing: Sizing, rebuild: Callable[[Sizing], Any]
) -> Any:
    """Return the `tf.data.Dataset` in the form that `match_dataset_sizing` recognizes.

    Args:
        dataset: Batches of images that were scaled by `sizing`.
        options: A new `tf.data.Options`. Unlike attributes, options survive `map`, `take`, etc.
        sizing: The scale of `dataset`.
        rebuild: Creates the same batches for a model with the given sizing.
    """
    options.dataset_name = NAME_PREFIX + _format_sizing(sizing)
    dataset = dataset.with_options(options)
    dataset.rebuild_for_sizing = rebuild
    return dataset


def match_dataset_sizing(data: Any, model_sizing: Sizing) -> Any:
    """Return `data` at `model_sizing` if it is from `tfedge.dataset`, and otherwise unchanged.

    Raises:
        DataError: The model has a `short_side`, and `data` has another scale that is fixed, by
            an argument of `tfedge.dataset` or by a later transformation.
    """
    expected = _format_sizing(model_sizing)
    if _read_sizing(data) not in (None, expected) and hasattr(data, "rebuild_for_sizing"):
        data = data.rebuild_for_sizing(model_sizing)
    if (actual := _read_sizing(data)) not in (None, expected):
        message = (
            f"the dataset scales images with {actual}, but the model's inference uses {expected}; "
            f"pass {expected} to tfedge.dataset"
        )
        if model_sizing.short_side:  # Its anchors are sized for that scale.
            raise DataError(message)
        warnings.warn(message, stacklevel=2)
    return data


def _format_sizing(sizing: Sizing) -> str:
    """Format `sizing` as the argument of `tfedge.dataset` that selects it."""
    if sizing.short_side:
        return f"short_side={sizing.short_side}"
    return f"max_pixels={None if sizing == NO_RESIZING else sizing.max_pixels}"


def _read_sizing(data: Any) -> str | None:
    is_dataset = hasattr(data, "with_options")  # Models do not import TensorFlow.
    name = (data.options().dataset_name if is_dataset else None) or ""
    return name.removeprefix(NAME_PREFIX) if name.startswith(NAME_PREFIX) else None
