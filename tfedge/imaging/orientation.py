"""Applies an EXIF orientation, which maps stored pixels to the upright image that viewers show.

`tfedge.preprocessing.orientation` does the same in the graph, from the same table.
"""

import numpy as np

# EXIF orientation -> (transpose, then flip x, then flip y).
ORIENTATION_TRANSFORMS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def invert_orientation(orientation: int) -> int:
    """Return the orientation that maps the upright image back to the stored one."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def orient_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    """Return the (height, width) after `apply_orientation`."""
    return (width, height) if ORIENTATION_TRANSFORMS[orientation][0] else (height, width)


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return a transposed and flipped view of `array` (H, W, ...)."""
    transposes, flips_x, flips_y = ORIENTATION_TRANSFORMS[orientation]
    array = array.swapaxes(0, 1) if transposes else array
    return array[:: -1 if flips_y else 1, :: -1 if flips_x else 1]


def orient_boxes(boxes: np.ndarray, orientation: int) -> np.ndarray:
    """Transform normalized `boxes` (N, 4) as `apply_orientation` transforms their image."""
    transposes, *flips = ORIENTATION_TRANSFORMS[orientation]
    corners = boxes.reshape(-1, 2, 2)[..., :: -1 if transposes else 1]
    return np.sort(np.where(flips, 1 - corners, corners), axis=1).reshape(-1, 4)
