"""Helpers that the training tests share."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np

import tfedge
from tests.support import write_test_records
from tfedge.data.records.schema import serialize_example
from tfedge.imaging.encoding import encode_png
from tfedge.layers.core import get_named_weights
from tfedge.structures import Example


def read_arrays(model):
    return {name: weight.numpy() for name, weight in get_named_weights(model).items()}


def read_json(directory, name):
    return json.loads(Path(directory, name).read_text())


def read_history(run_directory):
    with open(run_directory / "history.csv") as file:
        return list(csv.DictReader(file))


def read_iteration_count(checkpoint_path):
    with h5py.File(checkpoint_path) as file:
        return int(file["optimizer/vars/0"][()])


def create_config(directory, intensities, **settings):
    """Create a run with one constant, authentic validation image for each of `intensities`."""
    for split, values in (("train", [255]), ("validation", intensities)):
        images = {f"{value}.png": np.full((64, 64, 3), value, np.uint8) for value in values}
        records = [
            serialize_example(Example.create_authentic(pixels, name), encode_png(pixels), name, 0)
            for name, pixels in images.items()
        ]
        write_test_records(directory / f"{split}.tfrecord", records)
    return tfedge.TrainConfig(str(directory / "run"), (str(directory),), **settings)
