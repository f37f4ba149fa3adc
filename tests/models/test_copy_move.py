import cv2
import numpy as np
import pytest
from keras import ops

from tfedge.data.synthesis import camera
from tfedge.inference.local import create_graph_function
from tfedge.models.copy_move import branch as copy_move
from tfedge.models.copy_move.alignment import compute_detail_bands, refine_hypotheses
from tfedge.models.copy_move.arithmetic import INTENSITY_STEP, quantize_kernels
from tfedge.models.copy_move.branch import MASK_SIZE, PADDING_LOGIT, PAIR_COUNT, CopyMoveBranch
from tfedge.models.copy_move.keypoints import find_keypoints
from tfedge.models.copy_move.verifier import swap_sides
from tfedge.models.copy_move.voting import Hypotheses
from tfedge.models.serialization import use_dtype_policy

SOURCE, COPY, RADIUS = np.array([90, 100]), np.array([290, 190]), 36


def create_texture(seed=0, contrast=25.0, size=(300, 400)):
    rng = np.random.default_rng(seed)
    octaves = sum(s * camera.blur_image(rng.normal(size=(*size, 3)), s) for s in (0.7, 1.5, 3, 6))
    return (128 + contrast * octaves / octaves.std()).clip(0, 255).astype(np.uint8)


def copy_disc(pixels, linear=((1, 0), (0, 1)), source=SOURCE, copy=COPY, gain=1.0):
    """Copy a disc from `source` to `copy`, both measured between pixel edges."""
    matrix = np.column_stack([linear, copy - 0.5 - linear @ (source - 0.5)])
    disc = cv2.circle(np.zeros(pixels.shape[:2], np.uint8), source.tolist(), RADIUS, 1, -1)
    warped, mask = (cv2.warpAffine(array, matrix, disc.shape[::-1]) for array in (pixels, disc))
    return np.where(mask[..., None], cv2.convertScaleAbs(warped, alpha=gain), pixels)


def create_rotation(degrees, scale=1.0):
    return cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2]


@pytest.fixture(scope="module", name="branch")
def create_branch():
    """An untrained branch that marks every cell of every window."""
    with use_dtype_policy("mixed_bfloat16"):
        branch = CopyMoveBranch()
    branch.verifier.mask.bias.assign([20.0])
    return branch


@pytest.fixture(scope="module", name="run_search")
def trace_search(branch):
    """A function from images to the fields of the proposals and of the evidence."""

    def compute_fields(pixels):
        proposals = copy_move.propose_pairs(pixels)
        with pytest.MonkeyPatch.context() as patch:  # Avoids a second search.
            patch.setattr(copy_move, "propose_pairs", lambda _: proposals)
            fields = proposals._asdict() | proposals.hypotheses._asdict()
            del fields["hypotheses"]
            return branch(pixels)._asdict() | fields

    graph = create_graph_function(compute_fields)
    return lambda *images: {key: value.numpy() for key, value in graph(np.stack(images)).items()}


def compute_transform_error(outputs, linear, source=SOURCE, copy=COPY):
    """Return the error in pixels of the best hypothesis, in either direction."""
    offsets = np.array([(-20, -20), (20, -20), (0, 20)])
    points = source + offsets, copy + offsets @ np.transpose(linear)
    fields = (outputs[key][0] for key in ("centers", "matched_centers", "linear"))
    return min(
        abs((start - center) @ matrix.T + matched_center - end).max()
        for center, matched_center, matrix in zip(*fields, strict=True)
        for start, end in (points, points[::-1])
    )


TRANSFORMS = {
    "translated": create_rotation(0),
    "flipped": create_rotation(0) * (-1, 1),
    "rotated": create_rotation(25),
    "flipped and rotated": create_rotation(160) * (1, -1),
    "downscaled": create_rotation(0, 0.55),
    "upscaled and rotated": create_rotation(-70, 1.9),
}


@pytest.mark.parametrize("linear", TRANSFORMS.values(), ids=TRANSFORMS.keys())
def test_transform_is_recovered_after_gain_and_jpeg(run_search, linear):
    pixels = camera.compress_jpeg(copy_disc(create_texture(), linear, gain=0.8), quality=85)
    assert compute_transform_error(run_search(pixels), linear) < 0.5


def test_low_contrast_copy_is_found_beside_a_high_contrast_one(run_search):
    pixels = np.vstack([create_texture(0, 40)[:150], create_texture(1, 1.5)[150:]])
    moves = np.array([[(60, 70), (300, 80)], [(100, 220), (250, 230)]])
    for source, copy in moves:
        pixels = copy_disc(pixels, source=source, copy=copy)
    outputs = run_search(pixels)
    assert all(compute_transform_error(outputs, np.eye(2), *move) < 0.3 for move in moves)


def test_only_a_copy_has_high_agreement(run_search):
    agreement = run_search(copy_disc(create_texture()), create_texture())["agreement"]
    assert (agreement[0] > 0.7).sum() == 1
    assert agreement[1].max() < 0.6


def test_boxes_and_masks_cover_both_regions(run_search):
    outputs = run_search(copy_disc(create_texture(), TRANSFORMS["flipped"]))
    best = outputs["agreement"][0].argmax()
    boxes, masks = outputs["boxes"][0, best] * (400, 300, 400, 300), outputs["masks"][0, best]
    order = boxes[:, 0].argsort()
    assert outputs["is_truncated"][0, best]
    for box, mask, center in zip(boxes[order], masks[order], (SOURCE, COPY), strict=True):
        assert (box[:2] < center - RADIUS).all() and (box[2:] > center + RADIUS).all()
        assert (box[2:] - box[:2] < 4.5 * RADIUS).all()
        cells = np.argwhere(mask > 0.5)[:, ::-1] * (400, 300) / MASK_SIZE
        assert np.hstack([cells.min(axis=0), cells.max(axis=0)]) == pytest.approx(box, abs=6)


@pytest.mark.parametrize("size", [(1, 1), (2, 700), (700, 3), (33, 47)])
def test_outputs_are_finite_float32_at_any_size(run_search, size):
    outputs = run_search(create_texture(size=size), np.zeros((*size, 3), np.uint8))
    assert outputs["masks"].shape == (2, PAIR_COUNT, 2, MASK_SIZE, MASK_SIZE)
    assert all(np.isfinite(values).all() for values in outputs.values())
    assert outputs["logits"].dtype == np.float32


def test_constant_image_has_no_pairs(run_search):
    assert (run_search(np.full((200, 300, 3), 200, np.uint8))["logits"] == PADDING_LOGIT).all()


def test_keypoints_of_flat_areas_and_symmetric_corners_are_stable_under_rounding():
    gray = np.full((1, 200, 300, 1), 251.3, np.float32)
    for index in range(6):
        gray[0, 60:90, 30 + 40 * index : 47 + 41 * index] -= 11 * index + 5
    keypoints = find_keypoints(np.concatenate([gray, gray * np.float32(1 + 3e-7)]))
    points, is_valid = np.array(keypoints.points), np.any(keypoints.real, axis=-1)
    first, second = points[0, is_valid[0]], points[1, is_valid[1]]
    assert len(first) > 24 and abs(first[:, 1] - 75).max() < 35
    assert abs(first[:, None] - second).max(axis=-1).min(axis=-1).max() < 0.01


def test_refinement_does_not_amplify_rounding_errors():
    bands = compute_detail_bands(create_texture()[None, ..., :1].astype("f"))
    centers, matched = np.random.default_rng(0).uniform(60, 240, (2, 1, 20, 2)).astype("f")
    linear, votes = np.tile(create_rotation(10).astype("f"), (1, 20, 1, 1)), np.ones((1, 20), "f")
    refined_centers = []
    for error in (0, 3e-5):
        pairs = Hypotheses(centers + error, matched - error, linear, centers / 4 + error, votes)
        for _ in range(3):
            pairs, _ = refine_hypotheses(bands, np.float32([400, 300]), pairs)
        refined_centers.append(pairs.centers[0])
    assert (abs(np.subtract(*refined_centers)).max(axis=-1) < 1e-3).sum() >= 18


def assert_same_search(actual, expected):
    """Compare the last image of each batch: hypotheses exactly, and outputs up to rounding."""
    for name in Hypotheses._fields:
        np.testing.assert_array_equal(actual[name][-1], expected[name][-1], name)
    for name in ("logits", "side_logits", "boxes", "masks"):
        np.testing.assert_allclose(actual[name][-1], expected[name][-1], atol=1e-4)


def test_outputs_are_independent_of_the_batch(run_search):
    pixels = copy_disc(create_texture(), create_rotation(40))
    assert_same_search(run_search(create_texture(5), pixels), run_search(pixels))


def test_hypotheses_are_independent_of_summation_order(run_search, monkeypatch):
    # An exact copy in a periodic texture has many ties.
    pixels = copy_disc(np.tile(create_texture(size=(100, 200)), (3, 2, 1)))
    expected, conv, matmul, reduce_sum = run_search(pixels), ops.conv, ops.matmul, ops.sum

    def conv_reversed(maps, kernel, *options):
        return ops.flip(
            conv(ops.flip(maps, (1, 2, 3)), ops.flip(kernel, (0, 1, 2)), *options), (1, 2)
        )

    monkeypatch.setattr(ops, "conv", conv_reversed)
    monkeypatch.setattr(ops, "matmul", lambda a, b: matmul(ops.flip(a, -1), ops.flip(b, -2)))
    monkeypatch.setattr(
        ops, "sum", lambda x, axis, **options: reduce_sum(ops.flip(x, axis), axis, **options)
    )
    actual = copy_move.propose_pairs(ops.convert_to_tensor(pixels[None])).hypotheses
    for name, values in actual._asdict().items():
        np.testing.assert_array_equal(values, expected[name], name)


def test_quantized_kernels_sum_to_zero_and_filter_exactly():
    rng = np.random.default_rng(0)
    kernels = rng.normal(size=(20, 17, 17)) * np.logspace(-2, 2, 20)[:, None, None]
    kernels -= kernels.mean(axis=(1, 2), keepdims=True)
    taps = quantize_kernels(kernels).reshape(20, -1)
    patches = np.where(taps > 0, 255 - INTENSITY_STEP, 0)  # These give the largest sums.
    assert not taps.sum(axis=1).any()
    assert (abs(taps - kernels.reshape(20, -1)).max(axis=1) < 0.03 * taps.max(axis=1)).all()
    np.testing.assert_array_equal(patches.astype("f") @ taps.T.astype("f"), patches @ taps.T)


def test_swapping_the_windows_negates_only_the_side_logit(branch, run_search):
    outputs = run_search(copy_disc(create_texture()))
    original = branch.verifier(outputs["maps"], outputs["features"])
    swapped = branch.verifier(swap_sides(outputs["maps"]), outputs["features"])
    np.testing.assert_allclose(original["copy"], swapped["copy"], atol=1e-4)
    np.testing.assert_allclose(original["side"], -swapped["side"], atol=1e-4)
    assert np.any(original["side"])
