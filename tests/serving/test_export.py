"""The pretrained model's export, the validation of new exports, and the deployment files."""

import os
import pickle
import shutil
import subprocess
import sys
from functools import cache

import cv2
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.special import expit, logit, logsumexp
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework.kernels import get_registered_kernels_for_op
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import tfedge
from tests.serving import c_loader, op_registry
from tests.serving.servers import EXPORT_DIRECTORY, SERVICES, Deployment, create_fake_outputs
from tests.support import assert_same_result, create_test_image, encode_test_image
from tfedge.api import get_model_id
from tfedge.examples import EXAMPLE
from tfedge.imaging.reading import read_image
from tfedge.serving import export
from tfedge.serving.client.saved_model import ALLOWED_OPS
from tfedge.serving.protocol import parse_outputs
from tfedge.structures import EVIDENCE_TYPES

PIXELS = read_image(EXAMPLE).pixels
PNG = encode_test_image(create_test_image(16, 16))
JPEG = encode_test_image(create_test_image(), "JPEG")
BORDERED_PIXELS = np.pad(PIXELS[120:, 300:], ((30, 9), (0, 0), (0, 0)))
FILES = {
    "example": EXAMPLE.read_bytes(),
    "grayscale": encode_test_image(PIXELS[100:, 300:, 1], "JPEG"),
    "small": PNG,
    # It exceeds every branch's input size, and has the R-CNN input size of the example.
    "large": encode_test_image(cv2.resize(PIXELS, (1500, 1000)), "JPEG"),
    "alpha": encode_test_image(np.dstack([create_test_image(), create_test_image(seed=1)[..., 0]])),
    "palette": encode_test_image(Image.fromarray(create_test_image()).quantize(4), bits=2),
    "rotated": encode_test_image(np.rot90(BORDERED_PIXELS), "JPEG", 6, quality=95),
    "webp": encode_test_image(create_test_image(), "WEBP", 8),
}
INVALID_FILES = [JPEG[:-500], b"GIF89a and so on"]
INVALID_REQUESTS = [
    ([], "1 to 64 images"),
    ([PNG] * 65, "1 to 64 images"),
    ([JPEG[:-500], b""], "the image is damaged or truncated"),
]


@pytest.fixture(scope="module", name="responses")
def run_c_loader(pretrained_export):
    """Run `FILES` and `INVALID_REQUESTS` in a process without tfedge, Keras or TensorFlow."""
    batches = [[*FILES.values(), *INVALID_FILES], *(files for files, _ in INVALID_REQUESTS)]
    requests = [("serving_default", np.array(files, object)) for files in batches]
    library_path = os.environ.get("TFEDGE_TEST_LIBTENSORFLOW")
    # Grappler takes minutes on this graph, so by default only test_tiny_export.py runs with it.
    config = b"" if library_path else c_loader.create_unoptimized_config()
    tensor_names = c_loader.read_tensor_names(pretrained_export)
    arguments = str(pretrained_export), tensor_names, config, library_path, requests
    command = sys.executable, c_loader.__file__
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(arguments)))


@pytest.fixture(scope="module", name="graph")
def read_graph(pretrained_export):
    content = (pretrained_export / "saved_model.pb").read_bytes()
    return SavedModel.FromString(content).meta_graphs[0].graph_def


@pytest.mark.parametrize(("index", "name"), list(enumerate(FILES)))
def test_outputs_agree_with_local_detection(responses, pretrained_detector, index, name):
    outputs = {key: values[index] for key, values in responses[0].items()}
    image = read_image(FILES[name])
    actual = tfedge.Result.from_predictions("", parse_outputs(outputs), image, 1e-9)
    assert_same_result(actual, pretrained_detector.detect(image, 1e-9))
    assert outputs["image_size"].tolist() == list(image.pixels.shape[:2])
    assert outputs["orientation"] == image.orientation
    assert outputs["tampered"] == (actual.score >= 0.5) == (outputs["num_detections"] > 0)
    assert outputs["num_detections"] == outputs["detection_classes"].sum()
    assert len(outputs["mask_bytes"]) < 250_000 and np.isfinite(outputs["detection_boxes"]).all()


def test_raw_outputs_locate_the_copy_and_its_source(responses, pretrained_export):
    outputs = responses[0]
    for name, x, y in ("detection_boxes", 539, 336), ("detection_copy_of", 367, 286):
        ymin, xmin, ymax, xmax = outputs[name][0, 0]
        assert ymin < y / 400 < ymax and xmin < x / 600 < xmax
    assert outputs["detection_evidence"][0, 0] == 1
    assert set(outputs["model_id"]) == {get_model_id(str(pretrained_export)).encode()}


def test_invalid_files_have_a_status_and_no_prediction(responses):
    outputs = responses[0]
    assert outputs["status"].tolist() == [0] * len(FILES) + [4, 2]
    assert outputs["status_message"][-3:-1].tolist() == [b"", b"the image is damaged or truncated"]
    assert set(outputs["format_version"]) == {5}
    for name in outputs.keys() - {"status", "status_message", "model_id", "format_version"}:
        expected = -1 if name.endswith("_score") else b"" if name.endswith("_bytes") else 0
        assert set(outputs[name][-2:].flat) == {expected}, name


def test_evidence_scores_combine_to_the_tamper_score(responses):
    scores = np.float64([responses[0][f"{name}_score"][: len(FILES)] for name in EVIDENCE_TYPES])
    expected = responses[0]["tamper_score"][: len(FILES)]
    assert expit(logsumexp(logit(scores), axis=0)) == pytest.approx(expected, abs=1e-4)
    assert scores[EVIDENCE_TYPES.index("copy"), 0] > 0.5


def test_invalid_requests_report_their_cause(responses):
    for (_, cause), message in zip(INVALID_REQUESTS, responses[1:], strict=True):
        assert cause in message


def test_graph_has_only_allowed_ops_and_no_xla(graph):
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    saver = {"SaveV2", "RestoreV2", "MergeV2Checkpoints", "ShardedFilename", "StaticRegexFullMatch"}
    assert {node.op for node in nodes} - ALLOWED_OPS == saver
    assert not any(proto.attr["_XlaMustCompile"].b for proto in [*nodes, *functions])


def test_graph_is_compatible_with_the_release_of_the_server(graph):
    assert SERVICES["cpu"]["image"] == f"tensorflow/serving:{op_registry.read_registry()[0]}"
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert {
        reason for node in nodes for reason in op_registry.list_incompatibilities(node)
    } == set()


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("FutureOp", {}, "is unknown"),
        ("Relu", {"T": {"type": "DT_FLOAT"}, "future": {"b": True}}, "attribute future"),
        ("Relu", {}, "attribute T"),
        ("Relu", {"T": {"type": "DT_STRING"}}, "unsupported T"),
        ("CropAndResize", {"T": {"type": "DT_FLOAT"}, "method": {"s": b"x"}}, "unsupported method"),
        ("Conv3D", {"T": {"type": "DT_FLOAT"}}, "attribute padding"),
        ("Rsqrt", {"T": {"type": "DT_INT8"}}, "no CPU kernel"),
    ],
)
def test_incompatible_node_is_reported(op, attributes, expected):
    node = tf.compat.v1.NodeDef(op=op, attr=attributes)
    assert any(expected in reason for reason in op_registry.list_incompatibilities(node))


def test_each_weight_is_stored_once(pretrained_export, pretrained_model):
    variables = tf.train.list_variables(str(pretrained_export / "variables/variables"))
    # The checkpoint has scalars of its own, and batch normalization's scales are folded.
    weights = [weight for weight in pretrained_model.weights if weight.name != "scale"]
    expected = sum(np.prod(weight.shape) for weight in weights if weight.ndim)
    assert sum(np.prod(shape) for _, shape in variables if shape) == expected


def test_rcnn_is_batched_without_loops_or_cpu_only_ops(graph):
    [rcnn] = [
        function
        for function in graph.library.function
        if any(node.op == "CropAndResize" for node in function.node_def)
    ]
    image_shape = rcnn.attr["_input_shapes"].list.shape[0]
    assert [axis.size for axis in image_shape.dim] == [-1, -1, -1, 3]
    assert sum(node.op == "Softmax" for node in rcnn.node_def) >= 12
    assert not any(value.HasField("func") for node in rcnn.node_def for value in node.attr.values())
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow build lists no GPU kernels")
    get_kernels = cache(get_registered_kernels_for_op)

    def has_gpu_kernel(node):
        return any(
            kernel.device_type in ("GPU", "DEFAULT")
            and all(
                node.attr[constraint.name].type in constraint.allowed_values.list.type
                for constraint in kernel.constraint
                if constraint.name in node.attr
            )
            for kernel in get_kernels(node.op).kernel
        )

    assert [(node.op, node.name) for node in rcnn.node_def if not has_gpu_kernel(node)] == []


def test_warmup_requests_cover_every_signature(pretrained_export):
    records = tf.data.TFRecordDataset(str(pretrained_export / export.WARMUP_FILE))
    requests = [PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert {request.model_spec.signature_name: list(request.inputs) for request in requests} == {
        "serving_default": ["image_bytes"],
        "pixels": ["pixels"],
        "examples": ["examples"],
    }
    assert requests[0].inputs["image_bytes"].string_val == [FILES["example"]]


@pytest.mark.parametrize(("exported_score", "keras_score"), [(0.25, 0.252), (np.nan, np.nan)])
def test_export_that_fails_validation_leaves_no_files(
    tiny_model, tmp_path, monkeypatch, exported_score, keras_score
):
    def serve_constants(batch):
        outputs = create_fake_outputs(exported_score)
        return {name: tf.constant(value[None]) for name, value in outputs.items()}

    signatures = dict.fromkeys(export.INPUT_SPECS, serve_constants)
    keras_outputs = {name: value[()] for name, value in create_fake_outputs(keras_score).items()}
    monkeypatch.setattr(export, "build_signatures", lambda *_: signatures)
    monkeypatch.setattr(export, "_predict_example", lambda _: parse_outputs(keras_outputs))
    with pytest.raises(tfedge.ModelError, match=r"nothing was exported: .* disagree on score"):
        export.export_saved_model(tiny_model, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_model_config_points_to_the_mounted_volume():
    assert f":{Deployment('cpu').model.base_path}:" in SERVICES["cpu"]["volumes"][0]


@pytest.mark.parametrize(("flags", "expected"), [("avx2 avx_vnni", "0"), ("avx2 avx512f", "unset")])
def test_containers_disable_onednn_without_avx512(tmp_path, flags, expected):
    (tmp_path / "cpuinfo").write_text(f"flags: {flags}")
    script_path = tmp_path / "tf_serving_entrypoint.sh"
    script_path.write_text('#!/bin/sh\necho "${TF_ENABLE_ONEDNN_OPTS-unset}" "$@"')
    script_path.chmod(0o755)
    for service in SERVICES.values():
        entrypoint = [
            argument.replace("$$", "$").replace("/proc", str(tmp_path))
            for argument in service["entrypoint"]
        ]
        output = subprocess.check_output(
            entrypoint + service["command"], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, text=True
        )
        assert output.split() == [expected, *service["command"]]


def has_docker_engine():
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


@pytest.mark.skipif(not has_docker_engine(), reason="requires a Docker engine")
def test_tensorflow_serving_agrees_with_local_detection(pretrained_export, pretrained_detector):
    compose = ["docker", "compose", "-p", "tfedge-test", "-f", EXPORT_DIRECTORY / "compose.yaml"]
    variables = {"MODELS": str(pretrained_export.parent), "REST_PORT": "0", "GRPC_PORT": "0"}

    def run_compose(*arguments):
        return subprocess.check_output(
            [*compose, *arguments], env=os.environ | variables, text=True
        )

    try:
        run_compose("up", "--detach", "cpu")
        for protocol, port in ("http", "8501"), ("grpc", "8500"):
            address = run_compose("port", "cpu", port).strip()
            client = tfedge.load(f"{protocol}://{address}", retries=12)
            assert_same_result(client.detect(EXAMPLE), pretrained_detector.detect(EXAMPLE))
    finally:
        run_compose("down", "cpu")
