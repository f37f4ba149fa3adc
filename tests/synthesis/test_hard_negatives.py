"""Annotations and generated images, which are labelled but are not tampering."""

import numpy as np
import pytest
from scipy import ndimage

from tests.support import create_test_image, save_test_image
from tfedge.data.synthesis import (
    PhotoPool,
    annotations,
    synthesize_example,
    synthesize_stored_example,
)
from tfedge.data.synthesis.annotations import TAMPERED, add_annotations, add_overlay, add_redaction
from tfedge.data.synthesis.inpainting import sample_autoencoded_view
from tfedge.data.synthesis.pool import SourceImage
from tfedge.data.synthesis.rng import Rng
from tfedge.errors import DataError
from tfedge.structures import Content

NOISE = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)


@pytest.fixture(scope="module", name="pool")
def create_pool(image_directory, tmp_path_factory):
    """A pool with one generated image, and an autoencoder file whose reconstruction is inverted."""
    directory, view = tmp_path_factory.mktemp("pool"), create_test_image(128, 128)
    panels = np.hstack([view, 255 - view, view // 4])
    autoencoded = save_test_image(directory / "a.autoencoded.png", panels)
    generated = save_test_image(directory / "generated.png", create_test_image(128, 128, 1))
    images = PhotoPool.from_folder(image_directory).photos
    return PhotoPool(images, [SourceImage(autoencoded)], [SourceImage(generated)])


def test_redaction_removes_detail_within_its_mask():
    for seed in range(20):
        pixels, mask = add_redaction(NOISE, Rng(seed), 0.4)
        changed = (pixels != NOISE).any(axis=2)
        assert changed[mask].mean() > 0.95
        assert not (changed & ~ndimage.maximum_filter(mask, 61)).any()
        gradients = abs(np.diff(np.array([pixels, NOISE], int), axis=2))[:, mask[:, 1:]]
        assert gradients[0].mean() < 0.6 * gradients[1].mean()


def test_overlay_mask_covers_every_changed_pixel():
    for seed in range(20):
        pixels, mask = add_overlay(NOISE, Rng(seed), 14, is_document=False)
        changed = (pixels != NOISE).any(axis=2)
        assert changed.any() and not (changed & ~mask).any()


def test_annotations_never_replace_tampered_labels(monkeypatch):
    monkeypatch.setattr(annotations, "REDACTION_PROBABILITY", 1)
    monkeypatch.setattr(annotations, "OVERLAY_PROBABILITY", 1)
    labels = np.pad(np.full((40, 40), TAMPERED, np.uint8), 44)
    actual = np.stack([add_annotations(NOISE, labels, Rng(seed))[1] for seed in range(30)])
    assert ((actual == TAMPERED) == (labels > 0)).all()
    assert set(np.unique(actual)) == {0, Content.REDACTION, Content.OVERLAY, TAMPERED}


@pytest.mark.parametrize("generator", [synthesize_example, synthesize_stored_example])
@pytest.mark.parametrize(
    ("image_type", "expected"),
    [
        ("synthesized", Content.DECODED | Content.SYNTHESIZED),
        ("reconstruction", Content.DECODED),
        ("original", 0),
    ],
)
def test_generated_images_are_labelled_but_not_tampered(pool, generator, image_type, expected):
    examples = [generator(pool, seed, 64, {image_type: 1}) for seed in range(8)]
    assert not any(example.tampered for example in examples)
    assert np.median([example.content for example in examples]) == expected


def test_one_seed_gives_aligned_views_of_original_and_reconstruction(pool):
    for seed in range(8):
        original = sample_autoencoded_view(pool, 64, Rng(seed), decoded=False).pixels
        decoded = sample_autoencoded_view(pool, 64, Rng(seed), decoded=True).pixels
        assert np.corrcoef(original.ravel(), decoded.ravel())[0, 1] < -0.99


def test_autoencoder_file_with_two_panels_raises(tmp_path):
    path = save_test_image(tmp_path / "old.autoencoded.png", create_test_image(64, 128))
    with pytest.raises(DataError, match=r"run scripts/autoencode\.py again"):
        SourceImage(path).read_panels()
