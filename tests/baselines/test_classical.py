"""The classical methods: agreement with the reference toolbox, localization and edge cases."""

import json
import re
from functools import cache

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.io import loadmat

import tfedge
from tests.support import (
    SHARED_DIRECTORY,
    create_box_mask,
    create_test_image,
    encode_test_image,
    requires_shared_data,
    save_test_image,
)
from tfedge.data.synthesis.camera import compress_jpeg
from tfedge.evaluation.metrics import compute_pixel_metrics
from tfedge.imaging.reading import read_image
from tfedge.models.presets import CLASSICAL_METHODS

MASK = create_box_mask((128, 96, 320, 256), 384, 512)


@cache
def create_noisy_image(sigma, seed=0):
    noise = np.random.default_rng(seed).normal(0, sigma, (384, 512, 3))
    return (create_test_image(384, 512) * 0.8 + 20 + noise).clip(0, 255).astype(np.uint8)


def create_demosaiced_image(bayer_offset):
    pixels = create_noisy_image(12)
    mosaic = pixels[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = pixels[::2, ::2, 0], pixels[1::2, 1::2, 2]
    return np.roll(cv2.cvtColor(mosaic, cv2.COLOR_BayerRGGB2RGB), bayer_offset, (0, 1))


def evaluate_splice(name, host, donor):
    """Return the pixel metrics of method `name` on `donor` spliced into `host` at `MASK`."""
    result = tfedge.load(name).detect(np.where(MASK[..., None], donor, host))
    return compute_pixel_metrics(result.mask_uint8, MASK)


# For each method, a host and a donor that differ in the trace that it analyzes.
SPLICE_INPUTS = {
    "dct": lambda: (compress_jpeg(create_noisy_image(12), quality=75), create_noisy_image(12, 1)),
    "noi1": lambda: (create_noisy_image(2), create_noisy_image(8)),
    "blk": lambda: (
        compress_jpeg(create_noisy_image(4), quality=50),
        np.roll(compress_jpeg(create_noisy_image(4, 1), quality=50), (3, 4), (0, 1)),
    ),
    "cfa1": lambda: (create_demosaiced_image((0, 0)), create_noisy_image(8)),
}


@requires_shared_data
@pytest.mark.parametrize("name", CLASSICAL_METHODS)
def test_raw_map_matches_reference_toolbox(name):
    directory = SHARED_DIRECTORY / "reference/classical"
    expected = loadmat(directory / f"168_{name.upper()}.mat")["OutputMap"]
    actual = tfedge.load(name).compute_raw_map(read_image(directory / "168_image.jpg"))
    assert actual.shape == expected.shape
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] >= 0.99


@pytest.mark.parametrize("name", CLASSICAL_METHODS)
def test_method_localizes_its_trace(name):
    metrics = evaluate_splice(name, *SPLICE_INPUTS[name]())
    assert metrics["best_pixel_f1"] > 0.8 and metrics["pixel_auc"] > 0.9


@pytest.mark.parametrize("bayer_offset", [(0, 1), (1, 0), (1, 1)])
def test_cfa1_supports_every_bayer_layout(bayer_offset):
    metrics = evaluate_splice("cfa1", create_demosaiced_image(bayer_offset), create_noisy_image(8))
    assert metrics["pixel_f1"] > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CLASSICAL_METHODS)
def test_degenerate_image_gives_heatmap_or_image_error(name):
    predictor, constant = tfedge.load(name), np.full((70, 90, 3), 200, np.uint8)
    for pixels in (create_test_image(33, 47), create_test_image(32, 3001), constant):
        for encoded in (encode_test_image(pixels), encode_test_image(pixels[..., 0], "JPEG")):
            assert predictor.detect(encoded).raw_heatmap.shape == pixels.shape[:2]
    assert np.ptp(predictor.detect(constant).raw_heatmap) == 0
    with pytest.raises(tfedge.ImageError, match="from 32x32"):
        predictor.detect(create_test_image(1, 1))


def test_outputs_contain_no_predicted_label(cli, tmp_path):
    path = save_test_image(tmp_path / "in/rotated.jpg", create_test_image(70, 100), orientation=6)
    outputs = "--masks", tmp_path / "masks", "--report", tmp_path / "report.html"
    result = json.loads(cli("detect", "--model", "noi1", path, "--json", *outputs)[1])
    assert (result["tampered"], result["score"], result["regions"]) == (None, None, [])
    assert Image.open(tmp_path / "masks/rotated.png").size == (70, 100)
    # The report's filters list every label, so remove them.
    html = re.sub(r"<select.*?</select>", "", (tmp_path / "report.html").read_text())
    assert "no verdict" in html and "called tampered" not in html and "no tampering" not in html
    assert "map only, no verdict" in cli("detect", "--model", "blk", path)[1]
    assert "classical method" in cli("export", tmp_path / "export", "--model", "dct")[2]
