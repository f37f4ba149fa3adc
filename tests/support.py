"""Generators of test inputs, shared assertions and subprocess helpers."""

import io
import os
import signal
import struct
import subprocess
import sys
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import tensorflow as tf
from filelock import FileLock
from PIL import ExifTags, Image

import tfedge
from tfedge.data.records.schema import serialize_example
from tfedge.models.config import BackboneConfig
from tfedge.structures import Example

REPOSITORY_ROOT = Path(__file__).parent.parent
SHARED_DIRECTORY = Path(os.environ.get("TFEDGE_SHARED", REPOSITORY_ROOT.parent / "shared"))
requires_shared_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="TFEDGE_SHARED is not a directory"
)


def create_test_image(height=96, width=128, seed=0):
    """Create a smooth color image with weak noise: uint8 (height, width, 3)."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(30, 226, (6, 8, 3), dtype=np.uint8)
    smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return cv2.add(smooth, rng.integers(0, 6, smooth.shape, dtype=np.uint8))


def create_box_mask(box, height=96, width=128):
    mask = np.zeros((height, width), bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def create_noise_patch_example(seed, size=64):
    """Create an image with a rectangle of noise, or an authentic one if 4 divides `seed`."""
    rng, pixels = np.random.default_rng(seed), create_test_image(size, size, seed)
    if seed % 4 == 0:
        return Example.create_authentic(pixels)
    extent = rng.integers(20, 36, 2)
    corner = rng.integers(0, size - extent)
    mask = create_box_mask([*corner, *(corner + extent)], size, size)
    pixels[mask] = rng.integers(0, 256, (mask.sum(), 3))
    return Example.from_mask(pixels, mask, "splice")


def encode_test_image(image, file_format="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image * np.uint8(255) if image.dtype == bool else image)
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def save_test_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    file_format = Image.registered_extensions()[path.suffix.lower()]
    path.write_bytes(
        encode_test_image(create_test_image() if image is None else image, file_format, **options)
    )
    return path


def create_once(path, create):
    """Return `path`, after calling `create(path)` unless another worker already has."""
    with FileLock(f"{path}.lock"):
        if not path.exists():
            create(path)
    return path


def build_command(*arguments):
    return [sys.executable, "-m", "tfedge", *map(str, arguments)]


def run_tfedge(*arguments, **options):
    """Run the `tfedge` command in a subprocess."""
    return subprocess.run(
        build_command(*arguments), capture_output=True, text=True, timeout=400, **options
    )


def assert_same_result(actual, expected):
    assert (actual.width, actual.height) == (expected.width, expected.height)
    assert actual.tampered == expected.tampered
    assert actual.score == pytest.approx(expected.score, abs=1e-3)
    for region, expected_region in zip(actual.regions, expected.regions, strict=True):
        assert region.box == pytest.approx(expected_region.box, abs=1)
        assert region.evidence == expected_region.evidence
        assert region.copy_of == (
            expected_region.copy_of and pytest.approx(expected_region.copy_of, abs=1)
        )
        assert region.score == pytest.approx(expected_region.score, abs=1e-3)
    assert actual.generated == expected.generated
    assert actual.generated_score == pytest.approx(expected.generated_score, abs=1e-3)
    for redaction, expected_redaction in zip(actual.redactions, expected.redactions, strict=True):
        assert redaction.box == pytest.approx(expected_redaction.box, abs=1)
        assert redaction.score == pytest.approx(expected_redaction.score, abs=1e-3)
    np.testing.assert_allclose(actual.raw_heatmap.astype(int), expected.raw_heatmap, atol=1)
    np.testing.assert_allclose(actual.source_heatmap.astype(int), expected.source_heatmap, atol=1)


def create_small_config(name, **settings):
    """Scale down one of the paper's presets, or MFCN. It needs no pretrained weights."""
    if name == "mfcn":
        return tfedge.preset(name, rgb=BackboneConfig("vgg", 16, 8), hidden_width=32)
    backbone = BackboneConfig("resnet", 10, 8)
    config = tfedge.preset(name, short_side=64, roi_width=8, rpn_width=32, **settings)
    return replace(config, rgb=backbone, edge=config.edge and backbone)


def create_png_with_header_size(width, height):
    file = bytearray(encode_test_image(create_test_image()))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@contextmanager
def start_tfedge(*arguments):
    """Start the `tfedge` command in a new process group, so that a test can signal the group."""
    process = subprocess.Popen(
        build_command(*arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def write_test_records(path, records, compression=""):
    """Write a TFRecord file. Each of `records` is an `Example` or a serialized record."""
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            if isinstance(record, Example):
                record = serialize_example(record, encode_test_image(record.pixels), "", 0)
            writer.write(record)
    return path
