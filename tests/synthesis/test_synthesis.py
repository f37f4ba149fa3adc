"""The example generators, the manipulations and the image pool."""

import json
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from tests.support import create_test_image, save_test_image
from tfedge.data.pipeline.on_the_fly import ForgeryBatches
from tfedge.data.synthesis import (
    PhotoPool,
    annotations,
    camera,
    edits,
    generate_authentic_views,
    generators,
    hosts,
    synthesize_example,
    synthesize_paper_example,
    synthesize_stored_example,
)
from tfedge.data.synthesis.compositing import paste_selection
from tfedge.data.synthesis.pool import CachedSourceImage
from tfedge.data.synthesis.rng import Rng
from tfedge.data.synthesis.scene import Scene, compute_bounds, crop_random_view
from tfedge.errors import DataError


@pytest.fixture(scope="module", name="coco_pool")
def create_coco_pool(tmp_path_factory):
    """Constant images of distinct intensities, each with a white square annotated as an object."""
    directory, coco = tmp_path_factory.mktemp("coco"), {"images": [], "annotations": []}
    for index in range(4):
        pixels = np.full((200, 300, 3), 40 * index, np.uint8)
        pixels[40:100, 60:120] = 255 - index
        name = save_test_image(directory / f"images/{index}.png", pixels).name
        coco["images"].append({"id": index, "file_name": name, "width": 300, "height": 200})
        square = [[60, 40, 120, 40, 120, 100, 60, 100]]
        annotation = {"image_id": index, "category_id": index % 2, "segmentation": square}
        coco["annotations"].append(annotation)
    (directory / "instances.json").write_text(json.dumps(coco))
    return PhotoPool.from_folder(directory)


@pytest.fixture(scope="module", name="autoencoded_pool")
def create_autoencoded_pool(tmp_path_factory):
    """Noisy images, and a fake autoencoder file whose reconstructions are darker."""
    directory, view = tmp_path_factory.mktemp("autoencoded"), create_test_image(192, 192)
    for seed in range(3):
        save_test_image(directory / f"{seed}.jpg", create_test_image(200, 250, seed), quality=95)
    save_test_image(directory / "0.autoencoded.png", np.hstack([view, view // 2, view // 4]))
    pool = PhotoPool.from_folder(directory)
    assert (len(pool.photos), len(pool.autoencoded)) == (3, 1)
    images = [CachedSourceImage(image.path) for image in pool.photos]
    return PhotoPool(images, [CachedSourceImage(pool.autoencoded[0].path)])


def test_examples_follow_default_mix_and_are_deterministic(image_directory):
    pool = PhotoPool.from_folder(image_directory)
    examples = [synthesize_example(pool, seed, 64) for seed in range(100)]
    counts = Counter(example.manipulation_type for example in examples)
    assert counts.keys() >= {"untouched", "splice", "copy-move", "healing", "smooth-fill"}
    assert 22 < counts["untouched"] < 45
    for example in examples:
        assert example.tampered == example.mask.any() == (example.manipulation_type != "untouched")
    np.testing.assert_array_equal(synthesize_example(pool, 7, 64).pixels, examples[7].pixels)


@pytest.mark.parametrize("name", edits.EDITS)
def test_manipulation_changes_only_pixels_near_its_mask(autoencoded_pool, name):
    size = 256 if name in edits.DOCUMENT_TYPES else 128  # A small receipt has few complete words.
    success_count = 0
    for rng in map(Rng, range(10)):
        _, host = edits.sample_host(
            {name: 1}, hosts.sample_stored_host, autoencoded_pool, size, rng
        )
        pixels, mask = edits.apply_edits(name, host, autoencoded_pool, rng, 1)
        changed = (pixels != host.pixels).any(axis=2)
        assert not (changed & ~ndimage.maximum_filter(mask, 33)).any()
        success_count += mask.any() and changed[mask].mean() > 0.2
    assert success_count >= 7


def test_stored_examples_preserve_jpeg_grid(tmp_path, monkeypatch):
    cells = np.random.default_rng(0).integers(0, 256, (30, 30, 1), np.uint8)
    save_test_image(tmp_path / "blocks.png", np.kron(cells, np.ones((16, 16, 3), np.uint8)))
    monkeypatch.setattr(generators, "EXPORT_WEIGHTS", {"lossless": 1})
    for name in ("GRAPHIC_PROBABILITY", "COLLAGE_PROBABILITY"):
        monkeypatch.setattr(edits, name, 0)
    for name in ("REDACTION_PROBABILITY", "OVERLAY_PROBABILITY"):
        monkeypatch.setattr(annotations, name, 0)
    pool, aligned_count = PhotoPool.from_folder(tmp_path), 0
    for seed in range(40):
        pixels = synthesize_stored_example(pool, seed, 64, {"untouched": 1}).pixels
        aligned_count += np.ptp(pixels.reshape(4, 16, 4, 16, 3), axis=(1, 3)).max() <= 2
    assert 12 < aligned_count < 32  # The others are downscaled, and have new camera traces.


@pytest.mark.parametrize(("size", "count"), [(64, 46), (100, 15), (300, 3)])
def test_stored_examples_have_requested_size_and_are_deterministic(autoencoded_pool, size, count):
    for seed in range(count):
        example = synthesize_stored_example(autoencoded_pool, seed, size)
        assert example.pixels.shape == (size, size, 3) and example.mask.shape == (size, size)
    repeated = synthesize_stored_example(autoencoded_pool, count - 1, size)
    np.testing.assert_array_equal(repeated.pixels, example.pixels)


def test_mix_option_sets_weights_and_is_validated(cli, image_directory, tmp_path):
    options = "--images", "--count", 6, "--size", 96, "--workers", 1, "--recipe", "stored", "--mix"
    assert cli("synth", image_directory, tmp_path / "a", *options, "healing=1")[0] == 0
    assert {path.stem[8:] for path in tmp_path.glob("a/*/images/*")} == {"healing"}
    messages = {"heal=1": "received 'heal'", "splice=0": "not all 0", "generated=1": "autoencode"}
    for mix, expected in messages.items():
        assert expected in cli("synth", image_directory, tmp_path / "b", *options, mix)[2]


def test_paste_mask_matches_donor_pixels():
    host, selection = np.zeros((64, 64, 3), np.uint8), np.pad(np.full((20, 20), 255, np.uint8), 22)
    transform = np.float64([[1, 0, 9], [0, 1, -7]])
    for seed in range(20):
        pixels, mask = paste_selection(host, host + 200, selection, transform, Rng(seed))
        assert mask[25, 41] and pixels[25, 41, 0] > 70
        assert ((pixels[..., 0] > pixels.max() / 2) == mask).mean() > 0.98


def test_mask_follows_rotation_and_resizing(coco_pool, monkeypatch):
    def create_black_host(_pool, size, _rng):
        return Scene(np.zeros((size, size, 3), np.uint8), [])

    monkeypatch.setattr(hosts, "sample_downscaled_host", create_black_host)
    monkeypatch.setattr(edits, "COLLAGE_PROBABILITY", 0)
    monkeypatch.setattr(camera, "simulate_camera_pipeline", lambda pixels, _: pixels | 255)
    monkeypatch.setattr(camera, "apply_postprocessing", lambda pixels, _: pixels)
    monkeypatch.setattr(annotations, "add_annotations", lambda pixels, labels, *_: (pixels, labels))
    for seed in range(30):
        example = synthesize_example(coco_pool, seed, 128, {"splice": 1})
        assert ((example.pixels[..., 0] > 50) == example.mask).mean() > 0.93


def test_outlines_follow_objects_into_view(coco_pool):
    image = coco_pool.photos[0]
    for seed in range(30):
        scene = crop_random_view(image, 96, 128, Rng(seed), image.outlines[0])
        x, y = compute_bounds(scene.objects[0])[0].astype(int)
        assert scene.pixels[y, x, 0] == 255


def test_paper_generator_pastes_within_one_category(coco_pool):
    examples = [synthesize_paper_example(coco_pool, seed, 100) for seed in range(20)]
    forgeries = [example.pixels for example in examples if example.tampered]
    assert len(forgeries) > 10
    for pixels in forgeries:
        donor_index, host_index = 255 - int(pixels[35, 30, 0]), pixels[90, 90, 0] // 40
        assert donor_index != host_index and donor_index % 2 == host_index % 2


def test_pool_skips_corrupt_images_and_requires_a_readable_one(tmp_path):
    with pytest.raises(DataError, match="directory that contains images"):
        PhotoPool.from_folder(tmp_path)
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(DataError, match="no image in the pool is readable"):
        synthesize_example(PhotoPool.from_folder(tmp_path), 0)
    save_test_image(tmp_path / "valid.jpg", create_test_image(20, 30))
    pool = PhotoPool.from_folder(tmp_path)
    assert {synthesize_example(pool, seed, 64).pixels.shape for seed in range(20)} == {(64, 64, 3)}
    assert len({example.pixels.shape for example in generate_authentic_views(pool, 8)}) == 4


def test_batches_differ_between_epochs_and_interleave_sizes(image_directory):
    pool = PhotoPool.from_folder(image_directory)
    batches = ForgeryBatches(pool, 3, 2, sizes=(64, 64, 80), workers=1)
    assert [batches[index][0].shape[1] for index in range(3)] == [64, 80, 64]
    first_images = batches[0][0]
    batches.on_epoch_end()
    assert not np.array_equal(first_images, batches[0][0])


def test_holdout_ignores_other_images_and_duplicates(tmp_path):
    def add_images(prefix, indices):
        """Write more images, and return the names of all held-out ones."""
        for index in indices:
            save_test_image(tmp_path / f"{prefix}{index}.png", np.full((8, 8, 3), index, np.uint8))
        return {image.path.stem for image in PhotoPool.from_folder(tmp_path).split()[1].photos}

    first_half, held_out = add_images("", range(60)), add_images("", range(60, 120))
    assert first_half == {name for name in held_out if int(name) < 60}
    assert 6 < len(held_out) < 24
    assert add_images("copy of ", range(120)) == held_out
    assert len(PhotoPool.from_folder(tmp_path).photos) == 120
