"""Mines the verifier's examples: labeled pair proposals from authentic and forged images."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import tensorflow as tf

from tfedge.data.synthesis import camera
from tfedge.data.synthesis.copy_move import CopyMove, add_copy_moves
from tfedge.data.synthesis.documents import create_page
from tfedge.data.synthesis.pool import PhotoPool, SourceImage
from tfedge.data.synthesis.rng import Rng
from tfedge.imaging.reading import read_image
from tfedge.imaging.sizing import Sizing
from tfedge.inference.local import create_graph_function
from tfedge.models.copy_move.alignment import compute_sample_points
from tfedge.models.copy_move.branch import MAX_PIXELS, propose_pairs
from tfedge.models.copy_move.features import FEATURE_LIMIT, WINDOW_CELLS
from tfedge.preprocessing.resizing import resize_to_input_size
from tfedge.utils.files import write_atomically

IMAGES_PER_SHARD = 100
QUANTIZATION_STEP = FEATURE_LIMIT / 127  # Feature maps are stored as int8.
VIEW_AREA_RANGE = (70_000, 1_500_000)  # Of the views that are downscaled before manipulation.
MAX_VIEW_AREA = 3_000_000
COPY_COUNTS = (1, 3, 4, 5, 5)  # Sampled for each forged view.
CROP_COPY_COUNTS = (0, 0, 2, 0, 0, 2, 0)  # For successive crops, while they give hard negatives.
CROP_SEED = 1000
PAGE_PROBABILITY = 0.06
LARGE_IMAGE_AREA = 600_000  # Such images are few, so each is forged twice.
HARD_NEGATIVE_AGREEMENT = 0.7  # An authentic pair above this agreement is a hard negative.
EASY_NEGATIVE_AGREEMENT = 0.5  # Those below this are kept with `EASY_NEGATIVE_PROBABILITY`.
EASY_NEGATIVE_PROBABILITY = 0.15
MAX_TRANSFORM_ERROR = 2.0  # In pixels, between a proposed transform and the ground truth.
MIN_COVERED_CELLS = 12

PairExample = dict[str, np.ndarray]


def mine_examples(pool: PhotoPool, output_directory: Path, pass_count: int) -> list[Path]:
    """Write examples from `pass_count` passes over `pool`, and from one pass of crops.

    Returns:
        The shards' paths; existing shards are reused. Each is an .npz file of `maps` (N, S, S, C)
        in units of `QUANTIZATION_STEP`, scalar features `figures` (N, F), the targets `copy` (N,),
        `mask` (N, S, S) and `side` (N,), and the number of views, `pictures`.
    """
    paths, shard_count = [], -(-len(pool.photos) // IMAGES_PER_SHARD)
    passes = {str(seed): (seed, _mine_full_views) for seed in range(pass_count)}
    for name, (seed, mine_views) in (passes | {"close-ups": (CROP_SEED, _mine_crops)}).items():
        for index in range(shard_count):
            paths.append(output_directory / f"{name}-{index:03d}.npz")
            if not paths[-1].exists():
                rng, images = Rng((seed, index)), pool.photos[index::shard_count]
                views = (mine_views(image, pool, rng) for image in images if image.is_readable())
                _write_shard(list(chain.from_iterable(views)), paths[-1])
    return [path for path in paths if path.exists()]


def synthesize_view(
    image: SourceImage, pixels: np.ndarray, pool: PhotoPool, rng: Rng, max_copy_count: int
) -> tuple[np.ndarray, list[CopyMove]]:
    """Give the `pixels` (H, W, 3) of `image` a random size, processing history and copy-moves."""
    area = MAX_VIEW_AREA if rng.sample_bernoulli(0.4) else rng.sample_log_uniform(*VIEW_AREA_RANGE)
    size = np.array(pixels.shape[1::-1])
    if area < size.prod():
        size = np.maximum(size * np.sqrt(area / size.prod()), 1).astype(int)
        pixels = camera.resize_with_random_kernel(pixels, size[1], size[0], rng)
    if size.prod() < VIEW_AREA_RANGE[1] and rng.sample_bernoulli(0.4):
        pixels = camera.simulate_camera_pipeline(pixels, rng)
    copy_moves: list[CopyMove] = []
    if max_copy_count:
        objects = [tuple(points * size for points in outline) for outline in image.outlines]
        pixels, copy_moves = add_copy_moves(pixels, objects, pool, rng, max_copy_count)
    if size.prod() > 2 * VIEW_AREA_RANGE[0] and rng.sample_bernoulli(0.2):  # As on upload.
        scale = rng.uniform(0.5, 1.0)
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return camera.apply_postprocessing(pixels, rng), copy_moves


def create_targets(coordinates: np.ndarray, copy_moves: Sequence[CopyMove]) -> PairExample | None:
    """Label a pair of windows.

    Args:
        coordinates: (2, S * S, 2), the normalized x and y of both windows' cells.

    Returns:
        `copy`, `mask` (S, S) and `side`, which is true if the first window is the copy. None for
        a pair that overlaps a copy without mapping it to its source, which is in neither class.
    """
    overlap_count = 0
    for copy_move in copy_moves:
        size = np.array(copy_move.mask.shape[::-1])
        points = coordinates * size
        x, y = np.moveaxis(np.clip(points, 0, size - 1).astype(int), -1, 0)
        covered = copy_move.mask[y, x] & ((coordinates > 0) & (coordinates < 1)).all(axis=(0, 2))
        for side in (0, 1):
            if covered[side].sum() >= MIN_COVERED_CELLS:
                copy, source = points[side, covered[side]], points[1 - side, covered[side]]
                errors = copy_move.map_to_source(copy) - source
                tolerance = MAX_TRANSFORM_ERROR * max(1, np.sqrt(size.prod() / MAX_PIXELS))
                if np.median(np.hypot(*errors.T)) < tolerance:
                    return _pack_targets(True, covered[side], side == 0)
                overlap_count += covered[side].sum()
    if overlap_count > WINDOW_CELLS**2 / 12:
        return None
    return _pack_targets(False, np.zeros(WINDOW_CELLS**2, bool), False)


def _pack_targets(is_copy: bool, mask: np.ndarray, side: bool) -> PairExample:
    mask = mask.reshape(WINDOW_CELLS, WINDOW_CELLS)
    return {"copy": np.array(is_copy), "mask": mask, "side": np.array(side)}


def _write_shard(views: list[list[PairExample]], path: Path) -> None:
    if examples := list(chain.from_iterable(views)):
        columns = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
        with write_atomically(path) as partial_path:
            np.savez(partial_path, allow_pickle=False, pictures=len(views), **columns)


def _mine_full_views(image: SourceImage, pool: PhotoPool, rng: Rng) -> Iterator[list[PairExample]]:
    """Yield each view's examples. An image with hard negatives also gives an authentic view."""
    pixels, has_hard_negatives = read_image(image.path).pixels, False
    for _ in range(1 + (pixels[..., 0].size > LARGE_IMAGE_AREA)):
        view = synthesize_view(image, pixels, pool, rng, rng.sample_element(COPY_COUNTS))
        examples = _extract_examples(*view, rng)
        has_hard_negatives |= _has_hard_negatives(examples)
        yield examples
    if has_hard_negatives:
        yield _extract_examples(*synthesize_view(image, pixels, pool, rng, 0), rng)
    if rng.sample_bernoulli(PAGE_PROBABILITY):
        yield _extract_examples(create_page(pixels, rng), [], rng)


def _mine_crops(image: SourceImage, pool: PhotoPool, rng: Rng) -> Iterator[list[PairExample]]:
    """Yield examples from crops, which two similar objects can fill as a copy and its source do."""
    pixels = read_image(image.path).pixels
    size = np.array(pixels.shape[:2])
    for copy_count in CROP_COPY_COUNTS if size.prod() > LARGE_IMAGE_AREA else ():
        crop_size = np.ceil(size.min() * rng.uniform(0.35, 0.8, 2)).astype(int)
        (top, left), (height, width) = rng.integers(size - crop_size + 1), crop_size
        crop = np.ascontiguousarray(pixels[top : top + height, left : left + width])
        view = synthesize_view(SourceImage(image.path), crop, pool, rng, copy_count)
        examples = _extract_examples(*view, rng)
        yield examples
        if not _has_hard_negatives(examples):
            break


def _has_hard_negatives(examples: list[PairExample]) -> bool:
    negatives = (example for example in examples if not example["copy"])
    return any(example["agreement"] > HARD_NEGATIVE_AGREEMENT for example in negatives)


@cache
def _create_proposal_function() -> Callable[[np.ndarray], tuple[tf.Tensor, ...]]:
    def compute_proposals(pixels: tf.Tensor) -> tuple[tf.Tensor, ...]:
        images = resize_to_input_size(pixels, Sizing(MAX_PIXELS))
        pairs, agreement, maps, features = propose_pairs(images)
        size = tf.cast(tf.shape(images)[2:0:-1], tf.float32)
        coordinates = tf.stack(compute_sample_points(pairs, WINDOW_CELLS), axis=2)[0] / size
        return pairs.votes[0], agreement[0], maps, features, coordinates

    return create_graph_function(compute_proposals)


def _extract_examples(
    pixels: np.ndarray, copy_moves: list[CopyMove], rng: Rng
) -> list[PairExample]:
    examples, columns = [], map(np.asarray, _create_proposal_function()(pixels[None]))
    for votes, agreement, maps, features, coordinates in zip(*columns, strict=True):
        if not (votes > 0 and (targets := create_targets(coordinates, copy_moves))):
            continue
        is_easy_negative = not targets["copy"] and agreement <= EASY_NEGATIVE_AGREEMENT
        if not is_easy_negative or rng.sample_bernoulli(EASY_NEGATIVE_PROBABILITY):
            maps = np.round(maps / QUANTIZATION_STEP).astype(np.int8)
            examples.append({"maps": maps, "figures": features, "agreement": agreement, **targets})
    return examples
