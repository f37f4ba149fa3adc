from functools import partial

import cv2
import keras
import numpy as np
import pytest
from scipy import fft, ndimage

import tfedge
from tests.support import create_box_mask, create_test_image
from tfedge.data.synthesis import camera
from tfedge.inference.local import create_graph_function
from tfedge.models.regions import find_regions
from tfedge.models.trace import tiling
from tfedge.models.trace.evidence import compute_image_logit, decode_maps
from tfedge.models.trace.quantization import compute_dct_features


def create_noisy_image(height, width, seed=0):
    noise = np.random.default_rng(seed).normal(0, 14, (height, width, 1))
    noise = cv2.GaussianBlur(noise, (0, 0), 0.6)[..., None]
    return (create_test_image(height, width, seed) * 0.6 + 50 + noise).astype(np.uint8)


def pool_cells(pixels):
    """A fake branch whose receptive field is the tiles' overlap."""
    cells = keras.ops.average_pool(keras.ops.cast(pixels, "float32"), 8, 8)
    return keras.ops.average_pool(cells, 2 * tiling.OVERLAP + 1, 1, "same")


def test_block_dct_matches_scipy():
    pixels = create_noisy_image(8, 16).astype("f")
    expected = abs(fft.dctn(pixels[:, 8:] @ [0.299, 0.587, 0.114], norm="ortho"))
    actual = np.exp(2 * np.array(compute_dct_features(pixels[None]))[0, 0, 1, :64]) - 0.3
    np.testing.assert_allclose(np.sort(actual), np.sort(expected, axis=None), atol=1e-2)


def test_edit_between_two_compressions_falls_in_histogram_valleys():
    def compute_valley_depths(first_quality):
        original = create_noisy_image(256, 256)
        pixels = camera.compress_jpeg(original, quality=first_quality).copy()
        pixels[64:128, 64:128] = original[64:128, 64:128]
        features = compute_dct_features(camera.compress_jpeg(pixels, quality=95)[None].astype("f"))
        depths = np.array(features)[0, ..., 128:-2:3].mean(axis=-1)
        return depths[8:16, 8:16].mean(), depths[16:].mean()

    (tampered, background), (control, _) = compute_valley_depths(75), compute_valley_depths(100)
    assert tampered > 5 * background and tampered > 3 * control


@pytest.mark.parametrize("shape", [(20, 30), (261, 130), (403, 700)])
def test_tiled_output_equals_untiled_output(shape, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_TILE_CELLS", 24)
    pixels, tile_sizes = create_noisy_image(*shape)[None], set()

    def process_tile(tile):
        tile_sizes.add(tuple(tile.shape[1:3]))
        return pool_cells(tile)

    actual = tiling.apply_tiled(process_tile, pixels)
    assert len(tile_sizes) == 1 and max(*tile_sizes) <= 24 * 8
    expected = pool_cells(tiling.crop_cells(pixels, *tiling.count_cells(pixels)))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_at_most_two_tiles_run_concurrently():
    function = create_graph_function(partial(tiling.apply_tiled, pool_cells))
    operations = function.get_concrete_function().graph.get_operations()
    assert [op.get_attr("parallel_iterations") for op in operations if "While" in op.type] == [2]


def test_regions_are_sorted_connected_components_within_the_content_box():
    logits = np.full((1, 60, 80), -4, "f")
    logits[0, 10:30, 10:16] = logits[0, 24:30, 10:40] = logits[0, 10:30, 34:40] = 4  # A U shape.
    logits[0, 40:50, 50:70], logits[0, :4] = 6, 9
    maps = np.stack([logits, 2 * logits], axis=-1)
    evidence = decode_maps(maps, np.array([0, 80, 640, 480]), 50, 80, 4)
    boxes = np.array(evidence.boxes[0]) * [80, 50, 80, 50] + [0, 10, 0, 10]
    np.testing.assert_allclose(boxes[:2], [[50, 40, 70, 50], [10, 10, 40, 30]], atol=1e-3)
    assert (boxes[2:, :2] == boxes[2:, 2:]).all()
    assert evidence.logits[0, 0] > evidence.logits[0, 1]
    np.testing.assert_array_equal(evidence.heatmap[0] > 0.5, logits[0, 10:] > 0)
    assert float(evidence.decoded_logit[0]) == pytest.approx(maps[0, 10:, :, 1].mean())


def test_regions_of_a_large_map_keep_exact_boxes_and_peaks():
    scores = np.full((1, 301, 530), -4, "f")
    scores[0, 299:, 527:], scores[0, :1, :1], scores[0, 100:201, 7:12] = 6, 5, 4
    boxes, peaks = find_regions(scores > 0, scores, 4)
    expected = [[527, 299, 530, 301], [0, 0, 1, 1], [7, 100, 12, 201], [0, 0, 0, 0]]
    np.testing.assert_array_equal(boxes[0], expected)
    np.testing.assert_array_equal(peaks[0, :3], [6, 5, 4])


def test_image_logit_of_noise_is_nearly_independent_of_size():
    def compute_mean_logit_and_peak(size):
        noise = np.random.default_rng(0).normal(size=(6, size, size))
        noise = ndimage.gaussian_filter(noise, 1.5, axes=(1, 2))
        maps = (2.8 * noise / noise.std())[:, 4:-4, 4:-4].astype("f")
        return np.mean(compute_image_logit(maps)), maps.max(axis=(1, 2)).mean()

    (small, small_peak), (large, large_peak) = map(compute_mean_logit_and_peak, (72, 500))
    assert abs(large - small) < 0.5 * (large_peak - small_peak)


def test_preset_trains_on_masks_and_detects_on_stored_pixels(tmp_path):
    def create_blurred_patch(seed, size=64):
        pixels = create_noisy_image(size, size, seed)
        left, top = np.random.default_rng(seed).integers(size - 32, size=2)
        mask = create_box_mask((left, top, left + 32, top + 32), size, size) & bool(seed % 4)
        return np.where(mask[..., None], camera.blur_image(pixels, 2), pixels), mask

    keras.utils.set_random_seed(0)
    model = tfedge.build("trace", pretrained=False)
    model.compile(keras.optimizers.AdamW(1e-3))
    images, masks = map(np.stack, zip(*map(create_blurred_patch, range(240)), strict=True))
    model.fit(images, masks.astype(np.uint8), batch_size=4, verbose=0)
    model.save(tmp_path / "trace.keras")

    detector = tfedge.load(tmp_path / "trace.keras")
    pixels, mask = create_blurred_patch(1001, 1400)  # Larger than one tile.
    result = detector.detect(pixels)
    (top, bottom), (left, right) = (np.flatnonzero(mask.any(axis))[[0, -1]] for axis in (1, 0))
    assert result.regions[0].evidence == "trace"
    assert result.regions[0].box == pytest.approx((left, top, right, bottom), abs=12)
    assert result.score > detector.detect(create_noisy_image(1400, 1400, 1001)).score


def test_weights_of_the_trace_preset_fit_a_branch_with_a_decoder_head():
    source, target = (
        tfedge.build(tfedge.preset("trace", generated=has_head), pretrained=False).trace
        for has_head in (False, True)
    )
    expected = [*source.get_weights(), *target.get_weights()[len(source.weights) :]]
    target.set_weights(source.get_weights())
    assert all(map(np.array_equal, target.get_weights(), expected, strict=True))
    with pytest.raises(ValueError, match="weight list"):
        target.set_weights(source.get_weights()[:-1])
