"""Masks agree with the predicted label and the regions. No model runs here."""

import numpy as np
import pytest

from tests.support import create_box_mask
from tfedge.imaging.reading import StoredImage
from tfedge.structures import EMPTY_HEATMAP, Predictions, Result

HEIGHT, WIDTH = 200, 300
# Regions with high, low and zero heatmap values, and one that is smaller than a pixel.
BOXES = np.array(
    [[0.1, 0.1, 0.3, 0.4], [0.6, 0.1, 0.9, 0.4], [0.1, 0.6, 0.3, 0.9], [0.5, 0.5, 0.501, 0.501]]
)
SCORES = np.array([0.8, 0.3, 0.01, 0.001])
HEATMAP = np.zeros((20, 30), np.uint8)
HEATMAP[3:7, 4:10], HEATMAP[3:6, 20:24] = 240, 20
HEATMAP[14:18, 20:26] = 255  # Outside every box.
PREDICTIONS = Predictions(0.8, BOXES, SCORES, HEATMAP, np.zeros(4, int), 0 * BOXES, EMPTY_HEATMAP)


def create_result(threshold, orientation=1, predictions=PREDICTIONS):
    image = StoredImage(np.zeros((HEIGHT, WIDTH, 3), np.uint8), orientation)
    return Result.from_predictions("fake", predictions, image, threshold)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("threshold", "region_count"), [(0.9, 0), (0.5, 1), (0.2, 2), (1e-6, 4)])
def test_mask_is_positive_in_every_region_and_zero_elsewhere(threshold, region_count, orientation):
    result = create_result(threshold, orientation)
    assert len(result.regions) == region_count
    outside = np.ones((result.height, result.width), bool)
    for region in result.regions:
        inside = create_box_mask(region.box, result.height, result.width)
        assert result.mask[inside].max() > 0.5
        outside &= ~inside
    assert not result.mask[outside].any()


def test_mask_keeps_the_shape_of_the_heatmap():
    result = create_result(0.2)
    np.testing.assert_array_equal(result.mask[20:80, 30:90], result.heatmap[20:80, 30:90])
    assert result.mask[45, 220] > 0.5 > result.heatmap[45, 220]
    assert result.mask[75, 265] == 0


def test_heatmap_is_independent_of_the_threshold():
    negative, tampered = create_result(0.9), create_result(0.2)
    assert (negative.heatmap.dtype, negative.heatmap.shape) == (np.float32, (HEIGHT, WIDTH))
    assert negative.heatmap[160, 230] == 1
    np.testing.assert_array_equal(negative.heatmap_uint8, tampered.heatmap_uint8)
    np.testing.assert_array_equal(negative.raw_heatmap, HEATMAP)


def test_map_only_method_keeps_its_map():
    result = create_result(0.5, predictions=Predictions.from_heatmap(HEATMAP))
    assert result.mask[160, 230] == 1
    np.testing.assert_array_equal(result.mask, result.heatmap)


def test_downscaled_mask_keeps_the_smallest_region():
    assert create_result(1e-6).render_mask(30, 20)[10, 15] > 127
