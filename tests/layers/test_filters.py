import keras
import numpy as np
import pytest

from tests.support import create_test_image
from tfedge.layers import filters
from tfedge.layers.filters import FixedFilter
from tfedge.ops.tensor import depth_to_space


def test_edge_kernels_match_the_paper():
    log, prewitt_x, prewitt_y = np.moveaxis(filters.edge_kernels(), -1, 0)
    np.testing.assert_allclose(prewitt_x, np.pad([[-1] * 3, [0] * 3, [1] * 3], 1) / 3)
    np.testing.assert_allclose(prewitt_y, prewitt_x.T)
    np.testing.assert_allclose(log, np.rot90(log))
    assert log.argmin() == 12 and abs(log.sum()) < 1e-9


def test_edge_filter_responds_to_gradients_but_not_to_brightness():
    ramp = np.broadcast_to(np.arange(12, dtype="f")[:, None, None] * 8 + 50, (1, 12, 12, 3))
    np.testing.assert_allclose(FixedFilter()(ramp)[0, 5, 5], [0, 1, 0], atol=1e-5)


def test_omitted_edge_filters_give_zeros():
    pixels = create_test_image().astype("float32")[None]
    np.testing.assert_allclose(FixedFilter(["py"])(pixels), FixedFilter()(pixels) * [0, 0, 1])


def test_srm_filter_ignores_linear_gradients():
    assert filters.create_srm_kernels()[2, 2].tolist() == [-1, -1, -1]
    ramp = np.indices((10, 10, 3)).sum(axis=0, dtype="float32")[None]
    np.testing.assert_allclose(FixedFilter(["srm"])(ramp)[0, 2:-2, 2:-2], 0, atol=1e-5)


@pytest.mark.parametrize(("kernel_size", "block"), [(5, 2), (9, 4)])
def test_blockwise_convolution_equals_plain_convolution(kernel_size, block):
    rng, shapes = np.random.default_rng(0), ((2, 16, 20, 3), (kernel_size, kernel_size, 3, 2))
    pixels, kernel = (rng.normal(size=shape).astype("f") for shape in shapes)
    cells = filters.apply_blockwise_conv(pixels, kernel, block)
    expected = keras.ops.conv(pixels, kernel)
    np.testing.assert_allclose(depth_to_space(cells, block), expected, atol=1e-4)
    by_filter = filters.apply_blockwise_conv(pixels, kernel, block, by_filter=True)
    np.testing.assert_allclose(by_filter[..., block**2 :], cells[..., 1::2], atol=1e-4)
