"""One export of a small model with the generated branch, through every signature and client."""

import io
import json
import re
import runpy
import shutil
import subprocess
from concurrent.futures import Future
from contextlib import redirect_stderr, redirect_stdout

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.special import expit

import tfedge
from tests.serving import c_loader
from tests.serving.servers import EXPORT_DIRECTORY, FakeServer, parametrize_protocols
from tests.support import (
    assert_same_result,
    create_noise_patch_example,
    create_test_image,
    encode_test_image,
    save_test_image,
)
from tfedge.api import get_model_id
from tfedge.cli.main import main
from tfedge.imaging.orientation import apply_orientation, invert_orientation
from tfedge.imaging.reading import read_image
from tfedge.inference.calibration import score_examples
from tfedge.layers.core import get_named_weights
from tfedge.models.serialization import save_model
from tfedge.serving.protocol import ImageStatus, parse_outputs

NOISE_BOX = (8, 32, 40, 56)
PNG = encode_test_image(create_test_image(32, 32))


@pytest.fixture(scope="module", name="generated_model_path")
def save_generated_model(tiny_model, tmp_path_factory):
    """`tiny_model` with a generated branch, whose weights report noise as a redaction."""
    keras.utils.set_random_seed(0)
    config = tfedge.preset("tiny", trace=True, generated=True)
    model = tfedge.build(config, pretrained=False)
    weights = get_named_weights(model)
    for name, weight in get_named_weights(tiny_model).items():
        weights[name].assign(weight.numpy())
    model.fusion.trace_weights.assign(np.float32([1, -20]))  # The trace branch is untrained.
    model.generated_fusion.coefficients.assign(np.float32([10, 10, 10, 58.5]))  # Scores near 0.5.

    head = model.content_head
    stem, outline, predictor = (
        np.zeros(layer.kernel.shape, np.float32)
        for layer in (head.stem, head.outline, head.predict_annotation)
    )
    stem[1, 1] = np.eye(*stem.shape[2:])
    outline[:, :, :24, 0] = 1 / (9 * 24)  # The mean of the rectified residuals.
    predictor[0, 0, 0, 0] = 2.5
    head.stem.kernel.assign(stem)
    head.outline.kernel.assign(outline)
    head.predict_annotation.kernel.assign(predictor)

    path = tmp_path_factory.mktemp("model") / "generated.keras"
    save_model(model, path)
    return path


@pytest.fixture(scope="module", name="tiny_export")
def export_generated_model(generated_model_path, tmp_path_factory):
    """The base directory, which already had a version 9, and the streams of `tfedge export`."""
    base_directory = tmp_path_factory.mktemp("export")
    (base_directory / "9").mkdir()
    arguments = "export", base_directory, "--model", generated_model_path, "--max-megapixels", 1
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        assert main(list(map(str, arguments))) == 0
    return base_directory, output.getvalue(), errors.getvalue()


@pytest.fixture(scope="module", name="session")
def load_session(tiny_export):
    directory = tiny_export[0] / "10"
    tensor_names = c_loader.read_tensor_names(directory)
    session = c_loader.Session(directory, tensor_names, c_loader.create_unoptimized_config())
    # Warm up like the real server, because a first request can exceed the client's timeout.
    session.run("serving_default", np.array([PNG], object))
    return session


@pytest.fixture(name="server")
def start_server(session):
    with FakeServer(session) as server:
        yield server


@pytest.fixture(scope="module", name="local_predictor")
def load_local_predictor(generated_model_path):
    return tfedge.load(generated_model_path)


@pytest.fixture(scope="module", name="saved_model_predictor")
def load_saved_model_predictor(tiny_export):
    return tfedge.load(tiny_export[0])


def create_noisy_file(orientation):
    """Encode an image that has noise in `NOISE_BOX` once `orientation` is applied."""
    pixels, (x0, y0, x1, y1) = create_test_image(64, 96), NOISE_BOX
    pixels[y0:y1, x0:x1] = np.random.default_rng(0).integers(0, 256, (y1 - y0, x1 - x0, 3))
    stored_pixels = apply_orientation(pixels, invert_orientation(orientation))
    return encode_test_image(stored_pixels, orientation=orientation)


def serialize_file(content):
    record = tf.train.Example()
    record.features.feature["image/encoded"].bytes_list.value.append(content)
    return record.SerializeToString()


def test_export_adds_a_version(tiny_export, saved_model_predictor, generated_model_path):
    base_directory, output, errors = tiny_export
    assert f"{base_directory}/9 has no saved_model.pb" in errors
    assert re.findall(r"^\[(\d)/5\]", errors, re.M) == list("12345")
    assert output == f"{base_directory}/10\n"
    assert sorted(path.name for path in base_directory.iterdir()) == ["10", "9"]
    actual_id = saved_model_predictor.detect(PNG).model_id
    assert actual_id == get_model_id(str(base_directory)) == get_model_id(str(generated_model_path))
    with pytest.raises(tfedge.ImageError, match="limit of 1 megapixels"):
        saved_model_predictor.detect(np.zeros((1100, 1000), np.uint8))


@pytest.mark.parametrize("signature", ["serving_default", "examples", "pixels"])
def test_signature_agrees_with_local_detection(session, local_predictor, tiny_export, signature):
    files = [encode_test_image(create_noise_patch_example(seed).pixels) for seed in range(18)]
    if signature == "pixels":
        batch = np.stack([read_image(file).pixels for file in files])
    else:
        files.insert(1, create_noisy_file(6))  # Its size differs from that of the other images.
        batch = np.array(
            list(map(serialize_file, files)) if signature == "examples" else files, object
        )
    outputs = session.run(signature, batch)
    assert set(outputs["model_id"]) == {get_model_id(str(tiny_export[0])).encode()}
    for index, image in enumerate(map(read_image, files)):
        predictions = parse_outputs({name: values[index] for name, values in outputs.items()})
        actual = tfedge.Result.from_predictions("", predictions, image, 0.5)
        assert_same_result(actual, local_predictor.detect(image))
        assert outputs["orientation"][index] == image.orientation


def test_default_session_optimizes_the_graph_to_the_same_outputs(session, tiny_export):
    optimized = c_loader.Session(tiny_export[0] / "10", session.tensor_names)
    batch = np.array([create_noisy_file(6), PNG[:-900], PNG], object)
    actual, expected = (loader.run("serving_default", batch) for loader in (optimized, session))
    assert actual["status"].tolist() == [ImageStatus.OK, ImageStatus.DAMAGED, ImageStatus.OK]
    for name in ("tamper_score", "generated_score", "detection_boxes", "redaction_boxes"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3)


def test_image_without_pixels_is_rejected(session):
    with pytest.raises(RuntimeError, match="no pixels"):
        session.run("pixels", np.zeros((1, 0, 5, 3), np.uint8))


def test_example_without_an_image_has_a_status(session):
    batch = np.array([serialize_file(PNG), tf.train.Example().SerializeToString()], object)
    assert session.run("examples", batch)["status"].tolist() == [ImageStatus.OK, ImageStatus.EMPTY]


def test_raw_redaction_and_generated_outputs(session):
    examples = map(create_noise_patch_example, (0, 2))
    files = [create_noisy_file(1), *(encode_test_image(example.pixels) for example in examples)]
    outputs = session.run("serving_default", np.array(files, object))
    assert outputs["num_redactions"].tolist() == [1, 0, 1]
    assert outputs["generated"].tolist() == (outputs["generated_score"] >= 0.5).tolist()
    box = (outputs["redaction_boxes"][0, 0] * [64, 96, 64, 96])[[1, 0, 3, 2]]
    assert box == pytest.approx(NOISE_BOX, abs=4)
    assert not outputs["redaction_boxes"][1].any() and not outputs["redaction_scores"][1].any()


@pytest.mark.parametrize("client", ["saved_model", "http", "grpc"])
def test_client_agrees_with_local_detection_in_every_orientation(
    server, saved_model_predictor, local_predictor, client
):
    predictor = tfedge.load(server.urls[client]) if client in server.urls else saved_model_predictor
    files = list(map(create_noisy_file, range(1, 9)))
    for file, actual in zip(files, predictor.detect_many(files), strict=True):
        assert_same_result(actual, local_predictor.detect(file))
        [redaction] = actual.redactions
        assert redaction.box == pytest.approx(NOISE_BOX, abs=4)
        assert 0.02 < actual.generated_score < 0.98


@parametrize_protocols
def test_client_transcodes_only_unsupported_formats(server, local_predictor, protocol):
    pixels = create_noise_patch_example(1, 96).pixels[:80]
    jpeg = encode_test_image(pixels, "JPEG", orientation=6)
    files = [
        jpeg,
        encode_test_image(Image.fromarray(pixels).convert("CMYK"), "JPEG"),
        encode_test_image(pixels[..., 1] * np.uint16(257)),
        encode_test_image(np.dstack([pixels, 255 - pixels[..., 2]]), "WEBP", orientation=8),
        encode_test_image(pixels, "TIFF"),
    ]
    results = tfedge.load(server.urls[protocol]).detect_many(files, 1e-9)
    for file, actual in zip(files, results, strict=True):
        assert_same_result(actual, local_predictor.detect(file, 1e-9))
    assert sorted(image[:3] for image in server.received_images) == [b"\x89PN"] * 4 + [jpeg[:3]]
    assert any(image.endswith(jpeg[jpeg.index(b"\xff\xda") :]) for image in server.received_images)


@parametrize_protocols
def test_invalid_image_does_not_affect_other_images(server, protocol):
    files = [PNG[:-900], encode_test_image(np.zeros((1100, 1000), np.uint8)), PNG]
    truncated, oversized, valid = tfedge.load(server.urls[protocol]).detect_many(files)
    assert "truncated" in str(truncated) and valid.width == 32
    assert str(oversized).startswith("the server rejected the image: the image")
    assert str(oversized).endswith("limit of 1 megapixels")


@parametrize_protocols
def test_status_isolates_an_invalid_image_in_one_request(server, protocol):
    batch = [(content, Future()) for content in (PNG, PNG[:-900], PNG)]
    tfedge.load(server.urls[protocol])._batcher._resolve_batch(batch)
    errors = [future.exception() and str(future.exception()) for _, future in batch]
    assert errors == [
        None,
        "the server rejected the image: the image is damaged or truncated",
        None,
    ]
    assert server.request_sizes == [3]


@pytest.mark.skipif(not shutil.which("curl"), reason="requires curl")
def test_example_clients_detect_a_forgery(server, tmp_path, monkeypatch, capsys):
    path = save_test_image(tmp_path / "forgery.png", create_noise_patch_example(1).pixels)
    command = "sh", EXPORT_DIRECTORY / "request.sh", path, server.urls["http"]
    assert json.loads(subprocess.check_output(command))["predictions"][0]["tampered"] is True
    monkeypatch.setattr("sys.argv", ["", str(path), server.urls["grpc"].removeprefix("grpc://")])
    runpy.run_path(str(EXPORT_DIRECTORY / "grpc_client.py"))
    assert "tampered: True" in capsys.readouterr().out


def test_calibration_logit_matches_served_score(server, local_predictor):
    example = create_noise_patch_example(0)
    [image] = score_examples(local_predictor, [example], "generated")
    expected = tfedge.load(server.urls["http"]).detect(example.pixels).generated_score
    assert expit(image.logit) == pytest.approx(expected, abs=1e-3)
