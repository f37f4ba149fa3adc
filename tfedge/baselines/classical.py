"""The classical methods behind the `Predictor` interface."""

import numpy as np

from tfedge.baselines import jpeg, sensor
from tfedge.errors import ImageError
from tfedge.imaging.reading import StoredImage
from tfedge.inference.predictor import Predictor
from tfedge.structures import Predictions

# Each method's function, and the side in pixels of the cell that one value of its map covers.
METHODS = {
    "dct": (jpeg.compute_dct_map, 8),
    "noi1": (sensor.compute_noi1_map, 16),
    "blk": (jpeg.compute_blk_map, 8),
    "cfa1": (sensor.compute_cfa1_map, 8),
}
MIN_SIDE_LENGTH = 32
MAX_MEGAPIXELS = 64  # Downscaling would erase the traces, so memory grows with the image.
NORMALIZATION_PERCENTILES = (0.5, 99.5)
MIN_VALUE_RANGE = 1e-3  # A smaller range is rounding error, which normalization would amplify.


class ClassicalMethod(Predictor):
    """A predictor for `name`, a key of `METHODS`.

    Heatmaps are normalized to each image's own range, except CFA1's, which is a probability.
    """

    predicts_label = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.compute_raw_map, self._cell_size = METHODS[name]

    def predict_image(self, image: StoredImage) -> Predictions:
        height, width, _ = image.pixels.shape
        if min(height, width) < MIN_SIDE_LENGTH or height * width > MAX_MEGAPIXELS * 1e6:
            raise ImageError(
                f"{self.name} accepts images from {MIN_SIDE_LENGTH}x{MIN_SIDE_LENGTH} to "
                f"{MAX_MEGAPIXELS} megapixels; received {width}x{height}"
            )
        values = self.compute_raw_map(image)
        if self.name != "cfa1":
            low, high = np.percentile(values, NORMALIZATION_PERCENTILES)
            values = (values - low) / max(high - low, MIN_VALUE_RANGE)
        heatmap = np.round(255 * values.clip(0, 1)).astype(np.uint8)
        # The padding extends the last cells over the strip that is narrower than a cell.
        heatmap = np.pad(heatmap, (0, 1), "edge")
        heatmap = heatmap.repeat(self._cell_size, 1).repeat(self._cell_size, 0)
        return Predictions.from_heatmap(heatmap[:height, :width])
