"""Inputs and results files for the tests of `detect`."""

import csv
import hashlib
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import create_noise_patch_example, encode_test_image, save_test_image
from tfedge.inference.predictor import Predictor
from tfedge.jobs.results_file import VERSION_1_COLUMNS
from tfedge.structures import EMPTY_HEATMAP, Predictions

TAMPERED_PIXELS = create_noise_patch_example(1).pixels
AUTHENTIC_PIXELS = create_noise_patch_example(4).pixels
RAW_VALUES = {"first": 200, "second": 250}
both_formats = pytest.mark.parametrize("results_name", ["rows.csv", "rows.jsonl"])


class FakePredictor(Predictor):
    """Scores an image by its first pixel, with a uniform heatmap and a box on the left half."""

    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def predict_image(self, image):
        self.calls.append(self.name)
        score = float(image.pixels[0, 0, 0] % 100) / 100
        boxes, heatmap = np.array([[0, 0, 0.5, 1]]), np.full((4, 4), RAW_VALUES[self.name], "u1")
        return Predictions(score, boxes, np.array([score]), heatmap, [0], 0 * boxes, EMPTY_HEATMAP)


def save_image(path, score_percent):
    return save_test_image(Path(path), np.full((8, 8, 3), score_percent, np.uint8))


def read_rows(name):
    """Read a results file as another program would: CSV values remain strings."""
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))


def mask_times(text):
    """Replace the digits of each time in a results file or in JSON output with zeros."""
    return re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+Z", lambda time: re.sub(r"\d", "0", time[0]), text)


def read_without_times(name):
    return mask_times(Path(name).read_bytes().decode())


def encode_pages(file_format, *images):
    first_page, *other_pages = map(Image.fromarray, images)
    return encode_test_image(first_page, file_format, save_all=True, append_images=other_pages)


def write_version_1(results_name, rows):
    """Write `rows` as 0.4.2 did: each is a path, the file that it named, and other fields."""
    lines = io.StringIO()
    for name, file, fields in rows:
        score = np.asarray(Image.open(file))[0, 0, 0] / 100
        region = {"box": [0, 0, 4, 8], "score": score, "evidence": "seam", "copy_of": None}
        row = dict.fromkeys(VERSION_1_COLUMNS) | {
            **{"path": name, "sha256": hashlib.sha256(Path(file).read_bytes()).hexdigest()},
            **{"score": score, "tampered": bool(score > 0.5), "width": 8, "height": 8},
            **{"regions": [region] * bool(score > 0.5), "declares_ai": False, "threshold": 0.5},
            **{"model": "first", "model_id": "id-first", "format_version": 1, **fields},
        }
        if results_name.endswith("csv"):
            csv.writer(lines).writerow(map(_encode_version_1_cell, row.values()))
        else:
            lines.write(json.dumps(row) + "\n")
    header = ("\ufeff" + ",".join(VERSION_1_COLUMNS) + "\r\n").encode()
    content = header * results_name.endswith("csv") + lines.getvalue().encode()
    Path(results_name).write_bytes(content)


def _encode_version_1_cell(value):
    if isinstance(value, str):
        return repr(value)[1:-1]
    return "" if value is None else json.dumps(value)
