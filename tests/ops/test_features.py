"""RoI resizing, connected components, pooling and padding, compared with reference versions."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from scipy import ndimage

from tests.support import create_box_mask
from tfedge.imaging.masks import MIN_REGION_FRACTION, compute_mask_boxes
from tfedge.ops.bilinear import bilinear_pool
from tfedge.ops.masks import compute_component_boxes, reduce_components
from tfedge.ops.roi import crop_and_resize, gather_and_resize, resize_rois
from tfedge.ops.tensor import apply_max_filter, average_blocks, pad_to_multiple, top_k_by_blocks

MAPS = np.random.default_rng(0).normal(size=(2, 6, 9, 3)).astype("float32")


@pytest.mark.parametrize("jit_compile", [False, True])
def test_roi_resize_interpolates_at_bin_centers(jit_compile):
    boxes = np.float32([[[10, 20, 100, 70], [-30, -9, 200, 120]], [[0, 0, 0, 0], [33, 5, 41, 90]]])
    resize = tf.function(lambda *inputs: resize_rois(*inputs, 16, 7), jit_compile=jit_compile)
    graph = resize.get_concrete_function(MAPS, boxes).graph
    assert ("CropAndResize" in {op.type for op in graph.get_operations()}) != jit_compile
    actual = np.array(resize(MAPS, boxes))
    for image, region, channel in np.ndindex(2, 2, 3):
        x0, y0, x1, y1 = boxes[image, region] / 16
        xs, ys = np.linspace(x0, x1, 15)[1::2], np.linspace(y0, y1, 15)[1::2]
        rows = np.array(
            [np.interp(xs, np.arange(9) + 0.5, row) for row in MAPS[image, ..., channel]]
        )
        expected = np.array([np.interp(ys, np.arange(6) + 0.5, column) for column in rows.T]).T
        np.testing.assert_allclose(actual[image, region, ..., channel], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 6, 9, 3), (1, 1, 1, 2)])
def test_both_roi_kernels_give_the_same_values_and_gradients(shape):
    rng = np.random.default_rng(0)
    maps = tf.constant(rng.normal(size=shape), tf.float32)
    starts = rng.uniform(-3, 5, (shape[0], 9, 2))
    boxes = tf.constant(np.dstack([starts, starts + rng.uniform(0, 3, starts.shape)]), tf.float32)
    actual = []
    for kernel in (crop_and_resize, gather_and_resize):
        with tf.GradientTape() as tape:
            tape.watch(maps)
            crops = kernel(maps, boxes, 7)
            loss = crops**2
        actual.append((crops, tf.convert_to_tensor(tape.gradient(loss, maps))))
    for kernel_values, gather_values in zip(*actual, strict=True):
        np.testing.assert_allclose(kernel_values, gather_values, rtol=1e-4, atol=1e-4)


def test_component_boxes_are_tight_and_omit_small_components():
    ring = create_box_mask((50, 30, 101, 91)) & ~create_box_mask((53, 33, 98, 88))
    masks = np.float32(
        [ring | create_box_mask((3, 5, 22, 17)) | create_box_mask((120, 0, 121, 1)), 0 * ring]
    )
    boxes, is_complete = compute_component_boxes(ops.array(masks), 3, 0.02)
    assert np.array(boxes)[0].tolist() == [[50, 30, 101, 91], [3, 5, 22, 17], [0, 0, 0, 0]]
    assert not np.any(boxes[1]) and np.all(is_complete)
    assert np.array(compute_component_boxes(ops.array(masks), 1, 0.02)[1]).tolist() == [0, 1]


def test_component_maxima_match_scipy():
    values = np.random.default_rng(0).normal(size=(2, 20, 30)).astype("float32")
    foreground = values > -0.2  # Near the percolation threshold, so components have many bends.
    inputs = ops.array(foreground), ops.array(values[..., None])
    maxima, is_root = map(np.array, reduce_components(*inputs))
    for index in range(2):
        labels, count = ndimage.label(foreground[index])
        expected = ndimage.maximum(values[index], labels, range(1, count + 1))
        assert sorted(maxima[index, is_root[index], 0]) == sorted(expected)
    assert np.sum(reduce_components(*inputs, sweep_count=1)[1]) > is_root.sum()


def test_graph_and_numpy_mask_boxes_agree():
    mask = np.zeros((96, 128), bool)
    # The cells of these diagonals touch only at their corners.
    mask[8:48, 4:44], mask[52:88, 60:96] = np.eye(40), np.eye(36)[::-1]
    mask[20:30, 100:120] = True
    boxes, _ = compute_component_boxes(ops.array(mask[None], "float32"), 3, MIN_REGION_FRACTION)
    assert sorted(np.array(boxes[0]).tolist()) == sorted(compute_mask_boxes(mask).tolist())


def test_bilinear_pooling_is_a_normalized_mean_outer_product():
    first, second = (np.random.default_rng(n).normal(0, 3, (2, 49, n)).astype("f") for n in (4, 5))
    for actual, a, b in zip(bilinear_pool(first, second), first, second, strict=True):
        outer = np.mean([np.outer(u, v) for u, v in zip(a, b, strict=True)], axis=0).ravel()
        roots = np.sign(outer) * np.sqrt(abs(outer))
        np.testing.assert_allclose(actual, roots / np.linalg.norm(roots), atol=2e-4)


def test_bilinear_pooling_has_a_finite_gradient_at_zero():
    zeros = tf.Variable(tf.zeros((1, 49, 4)))
    with tf.GradientTape() as tape:
        pooled = bilinear_pool(zeros + 0, tf.ones((1, 49, 4)))
    assert np.isfinite(tape.gradient(pooled, zeros)).all()


def test_padding_repeats_the_edge_with_static_and_dynamic_shapes():
    expected = np.pad(MAPS, ((0, 0), (0, 2), (0, 3), (0, 0)), "edge")
    dynamic = tf.function(
        lambda x: pad_to_multiple(x, 4, 8), input_signature=[tf.TensorSpec([None] * 4)]
    )
    np.testing.assert_array_equal(pad_to_multiple(MAPS, 4, 8), expected)
    np.testing.assert_array_equal(dynamic(MAPS), expected)


def test_top_k_by_blocks_matches_top_k():
    values = np.random.default_rng(0).normal(size=(7, 90)).astype("f")
    values[0, 10:15] += 9  # All in one block.
    actual = top_k_by_blocks(ops.array(values.reshape(7, 18, 5)), 4)
    np.testing.assert_array_equal(actual, ops.top_k(values, 4))


def test_fast_pooling_matches_keras_pooling():
    np.testing.assert_allclose(average_blocks(MAPS, 3), ops.average_pool(MAPS, 3, 3), atol=1e-6)
    for window in (3, 5):
        expected = ops.max_pool(abs(MAPS), window, 1, "same")[..., 0]
        np.testing.assert_array_equal(apply_max_filter(abs(MAPS[..., 0]), window), expected)
