"""Detection through `Predictor`, with the pretrained model and with `tiny`."""

import io

import cv2
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageFilter, ImageOps

import tfedge
from tests.support import (
    SHARED_DIRECTORY,
    assert_same_result,
    create_noise_patch_example,
    create_test_image,
    encode_test_image,
    requires_shared_data,
    save_test_image,
)
from tfedge.data.layouts import read_index
from tfedge.data.layouts.loading import load_entries
from tfedge.data.records.reading import RecordSet
from tfedge.data.synthesis import camera
from tfedge.evaluation.metrics import match_boxes
from tfedge.examples import EXAMPLE
from tfedge.imaging.masks import compute_mask_boxes
from tfedge.imaging.orientation import apply_orientation, invert_orientation
from tfedge.imaging.sizing import Sizing
from tfedge.models.identity import PRETRAINED_MODEL_PATH
from tfedge.preprocessing.resizing import compute_input_size

SPOON_BOXES = np.array([[498, 152, 593, 376]])


def create_textured_image(height, width):
    """Create a test image with a texture that does not repeat."""
    texture = np.random.default_rng(0).integers(0, 60, (height // 6, width // 6, 3), np.uint8)
    return cv2.add(create_test_image(height, width) // 2, cv2.resize(texture, (width, height)))


def test_pretrained_model_detects_the_example_copy_move(pretrained_detector):
    result = pretrained_detector.detect(EXAMPLE)
    assert (result.tampered, result.model, result.mask.shape) == (True, "default", (400, 600))
    assert match_boxes(np.array([result.regions[0].box]), SPOON_BOXES).all()
    assert result.mask[336, 539] > 0.5 > result.mask[286, 367]
    assert result.regions[0].evidence == "copy"
    assert match_boxes(
        np.array([result.regions[0].copy_of]), SPOON_BOXES - [172, 50, 172, 50]
    ).all()
    with_sources = result.include_source_regions()
    assert (
        len(with_sources.regions) == 2 * len(result.regions) and with_sources.mask[286, 367] > 0.5
    )
    assert PRETRAINED_MODEL_PATH.stat().st_size < 60e6


def test_small_copy_move_in_a_large_rotated_image_is_localized(pretrained_detector):
    pixels = create_textured_image(2100, 2800)
    pixels[1500:1740, 400:640] = pixels[300:540, 1900:2140]
    [region] = pretrained_detector.detect(
        encode_test_image(pixels, "JPEG", orientation=6, quality=90)
    ).regions
    # Without a boundary artifact, the source and the copy are interchangeable.
    boxes = sorted([region.box, region.copy_of])
    assert match_boxes(
        np.array(boxes), np.array([[360, 400, 600, 640], [1560, 1900, 1800, 2140]])
    ).all()


def test_authentic_crop_of_the_example_is_negative(pretrained_detector):
    result = pretrained_detector.detect(np.asarray(Image.open(EXAMPLE))[:, :490])
    assert (result.tampered, result.regions, result.redactions) == (False, (), ())
    assert list(result.label_scores) == ["no tampering found"]
    assert not result.mask.any() and result.heatmap.max() < 0.5


def test_all_input_types_give_the_same_result(detector, tmp_path):
    pixels = create_noise_patch_example(1).pixels
    path = save_test_image(tmp_path / "a.png", pixels)
    floats = tf.constant(pixels, tf.float32)
    tensors = tf.constant(pixels), floats, floats / 255, tf.io.read_file(str(path))
    for source in (str(path), path.read_bytes(), pixels, Image.open(path), *tensors):
        assert detector.detect(source) == detector.detect(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_results_are_upright(detector, orientation):
    example = create_noise_patch_example(5)
    pixels, mask = example.pixels[:, :60], example.mask[:, :60]
    mask_image = Image.open(io.BytesIO(encode_test_image(mask, orientation=orientation)))
    upright = np.asarray(ImageOps.exif_transpose(mask_image)) > 0
    result = detector.detect(encode_test_image(pixels, orientation=orientation))
    assert (result.height, result.width) == upright.shape
    np.testing.assert_allclose(result.regions[0].box, compute_mask_boxes(upright)[0], atol=5)
    assert ((result.mask > 0.5) == upright).mean() > 0.95


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_borders_and_orientation_only_translate_the_result(detector, orientation):
    pixels = create_noise_patch_example(5, 96).pixels[:, :80]
    bordered = apply_orientation(
        np.pad(pixels, ((13, 40), (21, 0), (0, 0))), invert_orientation(orientation)
    )
    expected = detector.detect(pixels)
    actual = detector.detect(encode_test_image(bordered, orientation=orientation))
    assert actual.score == pytest.approx(expected.score, abs=1e-5)
    assert actual.regions[0].box == pytest.approx(
        np.add(expected.regions[0].box, [21, 13] * 2), abs=1
    )
    np.testing.assert_allclose(
        actual.heatmap, np.pad(expected.heatmap, ((13, 40), (21, 0))), atol=0.01
    )


def test_trace_branch_detects_a_small_removal_in_a_large_image(pretrained_detector):
    noise = np.random.default_rng(0).integers(0, 16, (1500, 2000, 1), np.uint8)
    pixels = camera.compress_jpeg(create_textured_image(1500, 2000) + noise, quality=85)
    inpainting_mask = cv2.circle(np.zeros((1500, 2000), np.uint8), (1500, 400), 60, 255, -1)
    inpainted = cv2.inpaint(pixels, inpainting_mask, 3, cv2.INPAINT_TELEA)
    before, after = (
        pretrained_detector.detect(encode_test_image(image, "JPEG", 6, quality=92))
        for image in (pixels, inpainted)
    )
    [region] = after.regions
    assert region.evidence == "trace" and not before.tampered
    assert region.box == pytest.approx((1040, 1440, 1160, 1560), abs=20)
    assert after.mask[1500, 1100] > 0.5


@pytest.mark.parametrize("threshold", [1e-6, 0.2, 0.5, 0.999999])
def test_label_regions_and_mask_are_consistent(detector, threshold):
    for result in detector.detect_many(
        [create_noise_patch_example(seed).pixels for seed in range(8)], threshold
    ):
        assert result.tampered == (result.score >= threshold) == bool(result.regions)
        assert not result.regions or result.regions[0].score == result.score
        assert result.heatmap.max() >= min(result.score, 0.9) - 0.01
        assert result.mask.any() == (result.mask.max() > 0.5) == result.tampered


@pytest.mark.parametrize("shape", [(1, 1), (3, 9000), (9000, 20), (3000, 4000)])
def test_any_shape_gives_a_result(detector, shape):
    result = detector.detect(np.full(shape, 90, np.uint8), threshold=1e-12)
    assert result.mask_uint8.shape == shape
    assert 0 <= result.score <= 1
    for x0, y0, x1, y1 in (region.box for region in result.regions):
        assert 0 <= x0 < x1 <= shape[1] and 0 <= y0 < y1 <= shape[0]


def test_only_large_images_are_downscaled():
    assert compute_input_size(301, 433, Sizing()).numpy().tolist() == [301, 433]
    assert compute_input_size(3000, 4000, Sizing()).numpy().tolist() == [336, 448]
    assert compute_input_size(10, 60000, Sizing()).numpy().tolist() == [10, 2304]


def test_detect_many_yields_results_and_errors_in_order(detector):
    images = [create_test_image(70, 90), b"not an image", create_test_image(200, 64)]
    first, error, last = detector.detect_many(images)
    assert isinstance(error, tfedge.ImageError)
    assert_same_result(first, detector.detect(images[0]))
    assert (last.height, last.width) == (200, 64)


@requires_shared_data
def test_edge_case_files(pretrained_detector):
    directory = SHARED_DIRECTORY / "data/awkward"
    expected = pretrained_detector.detect(EXAMPLE)
    for name in ("no-end-marker.jpg", "no-end-marker-with-trailer.jpg"):
        assert pretrained_detector.detect(directory / name) == expected
    result = pretrained_detector.detect(directory / "edit-on-page-2.tif")
    assert (result.page, result.tampered) == (2, True)
    with pytest.raises(tfedge.ImageError, match="camera raw"):
        pretrained_detector.detect(directory / "preview-first.dng")
    [(_, example)] = load_entries(read_index(directory / "ignore-255").entries)
    assert (example.mask.sum(), example.ignored.sum()) == (1600, 576)
    [example] = RecordSet.open(directory / "rotated-records").read_examples()
    assert example.boxes.tolist() == [[10, 39, 40, 59]]


@pytest.mark.parametrize("method", ["blur", "pixelation", "solid"])
def test_redaction_is_reported_without_tampering(pretrained_detector, method):
    image, box = Image.open(EXAMPLE).crop((0, 0, 490, 400)), (330, 220, 430, 320)
    crop = image.crop(box)
    replacements = {
        "blur": crop.filter(ImageFilter.GaussianBlur(14)),
        "pixelation": crop.reduce(14).resize(crop.size, Image.Resampling.NEAREST),
        "solid": Image.new("RGB", crop.size),
    }
    image.paste(replacements[method], box)
    result = pretrained_detector.detect(encode_test_image(np.asarray(image), "JPEG", quality=92))
    assert (result.tampered, result.generated) == (False, False)
    assert [redaction.box for redaction in result.redactions] == [pytest.approx(box, abs=10)]
