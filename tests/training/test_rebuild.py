"""The stages of scripts/rebuild.py."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfedge
from rebuild_stages.copy_mining import create_targets
from rebuild_stages.finish import collect_held_out_outputs
from rebuild_stages.sources import read_sources, split_images
from tests.support import REPOSITORY_ROOT, create_test_image, save_test_image
from tfedge.data.synthesis.copy_move import add_copy_moves
from tfedge.data.synthesis.pool import PhotoPool, SourceImage
from tfedge.data.synthesis.rng import Rng
from tfedge.errors import DataError
from tfedge.inference.local import LocalDetector
from tfedge.models.copy_move.features import WINDOW_CELLS


@pytest.fixture(name="licence_table")
def create_data_directory(tmp_path):
    licences = {f"train/{index}0.png": "CC BY 2.0" for index in range(60)}
    licences |= {f"train/nc{index}.png": "CC BY-NC-SA 2.0" for index in range(5)}
    for source, count in (("small", 2), ("large", 12)):
        licences |= {f"train-generated/{source}/{index}.png": "MIT" for index in range(count)}
    for seed, path in enumerate([*licences, "untouched/0.png"]):
        save_test_image(tmp_path / path, create_test_image(8, 8, seed))
    rows = ["path\tlicence", *map("\t".join, licences.items())]
    (tmp_path / "licences.tsv").write_text("\n".join(rows))
    return tmp_path / "licences.tsv"


def test_sources_are_commercial_and_partitioned_once(licence_table):
    sources = read_sources(licence_table.parent, licence_table)
    names = [image.path.name for split in sources.authentic for image in split]
    assert all(sources.authentic) and sorted(names) == sorted(f"{n}0.png" for n in range(60))
    assert {image.path.parent.name for image in sources.generated_held_out} == {"small"}
    assert {image.path.parent.name for image in sources.generated_training} == {"large"}


def test_image_without_a_licence_is_an_error(licence_table):
    save_test_image(licence_table.parent / "train/unlisted.png", create_test_image(8, 8, 999))
    with pytest.raises(DataError, match=r"no licence for .*unlisted\.png"):
        read_sources(licence_table.parent, licence_table)


def test_splits_keep_the_members_and_order_of_release_0_5():
    names = [f"{index}{digit}" for index in range(20, 0, -1) for digit in (0, 1)]
    names += ["0123abcd_harbour_1", "harbour_2"]
    splits = split_images([SourceImage(Path(f"{name}.jpg")) for name in names])
    fusion, test = ([image.path.stem for image in split] for split in splits[1:])
    assert (fusion, test) == (["90", "91"], ["80", "81"])


def test_cached_outputs_require_equal_weights_and_images(image_directory, tmp_path, monkeypatch):
    scored_images = []

    def compute_outputs(detector, image):
        scored_images.append(image)
        return {"seam_logit": [detector.model.operating_point.numpy()]}

    def collect_logits(images):
        scored_images.clear()
        authentic, _ = collect_held_out_outputs(model, tmp_path, images, images[:1], images[:1])
        return authentic.logits["seam"].tolist(), len(scored_images)

    monkeypatch.setattr(LocalDetector, "compute_outputs", compute_outputs)
    model = tfedge.build("trace", pretrained=False)
    images = PhotoPool.from_folder(image_directory).photos
    assert collect_logits(images[:2]) == ([0, 0], 4)
    assert collect_logits(images[:2]) == ([0, 0], 0)
    assert collect_logits(images[:3]) == ([0, 0, 0], 3)
    model.operating_point.assign(1)
    assert collect_logits(images[:3]) == ([1, 1, 1], 5)


@pytest.mark.parametrize("seed", range(4))
def test_pair_is_labeled_by_the_true_transform(tmp_path, seed):
    pool = PhotoPool([SourceImage(tmp_path / "unread.png")])
    pixels = np.random.default_rng(seed).integers(0, 256, (300, 400, 3), np.uint8)
    _, copy_moves = add_copy_moves(pixels, [], pool, Rng(seed), 1)
    points = np.argwhere(copy_moves[0].mask)[:, ::-1] + 0.5
    axes = np.linspace(points.min(axis=0), points.max(axis=0), WINDOW_CELLS).T
    window = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    coordinates = np.stack([window, copy_moves[0].map_to_source(window)]) / (400, 300)

    forward, backward = (create_targets(coordinates[::step], copy_moves) for step in (1, -1))
    assert forward["copy"] and forward["side"] and backward["copy"] and not backward["side"]
    assert create_targets(coordinates + np.array([0, 0.02])[:, None, None], copy_moves) is None
    assert not create_targets(coordinates, [])["copy"]


# The buffer forks, which is unsafe once another test has started TensorFlow's threads.
REPLAY_SCRIPT = """
import sys
sys.path.insert(0, "..")
from itertools import islice
import numpy as np
from tfedge.imaging.masks import compute_mask_boxes
from tfedge.data.synthesis import PhotoPool, synthesize_example
from rebuild_stages.replay import ReplayBuffer, SynthesisPlan

plan = SynthesisPlan(synthesize_example, PhotoPool.from_folder(sys.argv[1]), {"splice":
1}, {64: 8, 80: 4})
with ReplayBuffer(plan, 2, max_reuse=2, seed=0) as buffer:
    batches = list(islice(buffer.generate_batches(), 16))
    assert buffer.sampled_count[0] <= 2 * buffer.count_written() + 2
assert [images.shape[:2] for images, _ in batches[:2]] == [(8, 64), (4, 80)]
for _, targets in batches:
    for mask, boxes in zip(targets["mask"], targets["boxes"]):
        expected = compute_mask_boxes(mask > 0)
        assert sorted(boxes[: len(expected)].tolist()) == sorted(expected.tolist())
"""


def test_replayed_boxes_match_their_masks(image_directory):
    subprocess.run(
        [sys.executable, "-c", REPLAY_SCRIPT, image_directory],
        cwd=REPOSITORY_ROOT / "scripts",
        check=True,
        timeout=120,
    )
