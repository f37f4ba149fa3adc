"""`fit` and `evaluate` read a `tfedge.dataset` at the scale of the model's inference."""

import keras
import pytest

import tfedge
from tests.support import create_small_config, create_test_image, write_test_records
from tfedge.imaging.sizing import NO_RESIZING, Sizing, match_dataset_sizing
from tfedge.structures import Example


@pytest.fixture(scope="module", name="record_file")
def write_record_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sizing") / "a.tfrecord"
    return write_test_records(path, [Example.create_authentic(create_test_image(400, 600))])


@pytest.fixture(scope="module", name="default_dataset")
def create_default_dataset(record_file):
    return tfedge.dataset(record_file, None, size=None)


def get_image_size(dataset):
    [(images, _)] = dataset
    return tuple(images.shape[1:3])


def test_fit_and_evaluate_use_the_short_side_of_the_model(default_dataset, monkeypatch):
    def get_image_sizes(model, x, **options):
        return [get_image_size(dataset) for dataset in (x, *options.values())]

    for name in ("fit", "evaluate"):
        monkeypatch.setattr(keras.Model, name, get_image_sizes)
    model = tfedge.build(create_small_config("faster-rcnn"))
    assert model.fit(default_dataset, validation_data=default_dataset) == [(64, 96)] * 2
    assert model.evaluate(x=default_dataset) == [(64, 96)]


def test_max_pixels_defaults_to_that_of_the_model(default_dataset):
    matched = match_dataset_sizing(default_dataset, NO_RESIZING)
    assert (get_image_size(matched), len(matched)) == ((400, 600), 1)
    assert match_dataset_sizing(default_dataset, Sizing()) is default_dataset


def test_fixed_scale_must_equal_that_of_the_model(record_file, default_dataset):
    explicit = tfedge.dataset(record_file, None, size=None, short_side=64)
    transformed = explicit.take(1)
    assert match_dataset_sizing(transformed, Sizing(short_side=64)) is transformed
    for dataset in (explicit, default_dataset.repeat().map(lambda *batch: batch)):
        with pytest.raises(tfedge.DataError, match="pass short_side=600"):
            match_dataset_sizing(dataset, Sizing(short_side=600))
    with pytest.warns(UserWarning, match="pass max_pixels=None"):
        match_dataset_sizing(default_dataset.take(1), NO_RESIZING)
