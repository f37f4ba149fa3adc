"""Loopback servers that implement TensorFlow Serving's REST and gRPC APIs around a session."""

import base64
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
import yaml
from google.protobuf import text_format
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from tests.support import REPOSITORY_ROOT, encode_test_image

EXPORT_DIRECTORY = REPOSITORY_ROOT / "export"
SERVICES = yaml.safe_load((EXPORT_DIRECTORY / "compose.yaml").read_text())["services"]
GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
INVALID_MARKER = b"rejected by FakeSession"
FAKE_SCORES = {"old": 0.25, "new": 0.75}
parametrize_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


class RequestError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Deployment:
    """The behavior of a service in export/compose.yaml, according to its flags and config files."""

    def __init__(self, service):
        flags = dict(flag[2:].partition("=")[::2] for flag in SERVICES[service]["command"])
        config = (EXPORT_DIRECTORY / Path(flags["model_config_file"]).name).read_text()
        server_config = text_format.Parse(config, ModelServerConfig())
        [self.model] = server_config.model_config_list.config
        self.rest_timeout = int(flags.get("rest_api_timeout_in_ms", 30_000)) / 1000
        self.is_batching = "enable_batching" in flags

    def select_versions(self, versions):
        policy = self.model.model_version_policy
        if policy.HasField("specific"):
            return set(versions) & set(policy.specific.versions)
        count = len(versions) if policy.HasField("all") else policy.latest.num_versions or 1
        return set(sorted(versions)[-count:])


class FakeSession:
    """Replaces `c_loader.Session` with constant outputs, so that no model runs.

    Attributes:
        version: The key of `FAKE_SCORES` that serves the next request.
        next_version: If set, replaces `version` after the next request that contains a JPEG.
        versions_with_id: The versions that have a `model_id` output.
    """

    def __init__(self):
        self.version, self.next_version, self.versions_with_id = "old", None, {"old", "new"}

    def run(self, signature, images):
        if INVALID_MARKER in b"".join(images):  # Before format version 5, this fails the request.
            raise RuntimeError("Invalid PNG data, size 1")
        # As in a real export, an image that shares its batch is rounded differently.
        score = FAKE_SCORES[self.version] + 1e-6 * (len(images) - len(set(images)))
        outputs = create_fake_outputs(score)
        if self.version in self.versions_with_id:
            outputs["model_id"] = np.array(self.version.encode(), object)
        if self.next_version and any(image.startswith(b"\xff\xd8") for image in images):
            self.version = self.next_version
        return {name: np.stack([value] * len(images)) for name, value in outputs.items()}


def create_fake_outputs(score):
    """Create the outputs of one image, as in an export of format version 1."""
    return {
        "tamper_score": np.float32(score),
        "detection_scores": np.float32([score]),
        "detection_boxes": np.float32([[0, 0, 1, 1]]),
        "mask_bytes": np.array(encode_test_image(np.ones((4, 4), bool)), object),
    }


class FakeServer:
    """Serves `session` as every one of `versions`.

    Attributes:
        failures: For each of the next requests, an HTTP status to return or seconds to stall.
        rest_duration: The simulated duration of a REST request, in seconds.
        barrier: If set, each request waits on it.
    """

    def __init__(self, session):
        self.session, self._lock = session, threading.Lock()
        self.failures, self.barrier, self.rest_duration = [], None, 0
        self.deployment, self.versions = Deployment("cpu"), [1]
        self.received_images, self.request_sizes = [], []
        self._rest_server = ThreadingHTTPServer(("127.0.0.1", 0), RestHandler)
        self._rest_server.owner = self
        self._grpc_server = grpc.server(
            ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", -1)]
        )
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(
            GrpcServicer(self), self._grpc_server
        )
        self.urls = {
            "http": f"http://127.0.0.1:{self._rest_server.server_port}",
            "grpc": f"grpc://127.0.0.1:{self._grpc_server.add_insecure_port('127.0.0.1:0')}",
        }

    def __enter__(self):
        self._grpc_server.start()
        threading.Thread(target=self._rest_server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._rest_server.shutdown()
        self._rest_server.server_close()
        self._grpc_server.stop(0)

    def predict(self, model_name, version, images):
        self.received_images += images
        self.request_sizes.append(len(images))
        failure = self.failures.pop(0) if self.failures else None
        if isinstance(failure, float):
            time.sleep(failure)
            raise RequestError(500, "injected delay")
        if failure:
            raise RequestError(failure, "injected failure")
        versions = self.deployment.select_versions(self.versions)
        if model_name != self.deployment.model.name or version not in {None, *versions}:
            raise RequestError(404, f"Servable not found: {model_name}")
        if self.barrier:
            self.barrier.wait(20)
        try:
            with self._lock:
                return self.session.run("serving_default", np.array(images, object))
        except RuntimeError as error:
            raise RequestError(400, str(error)) from error


class RestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        images = [base64.b64decode(instance["b64"]) for instance in request["instances"]]
        server = self.server.owner
        path = re.fullmatch(r"/v1/models/(\w+)(?:/versions/(\d+))?:predict", self.path)
        try:
            outputs = server.predict(path[1], path[2] and int(path[2]), images)
            if server.rest_duration > server.deployment.rest_timeout:
                raise RequestError(408, "Timed out waiting for notification")
            rows = [
                {name: encode_json_value(name, values[index]) for name, values in outputs.items()}
                for index in range(len(images))
            ]
            status, response = 200, {"predictions": rows}
        except RequestError as error:
            status, response = error.status, {"error": str(error)}
        body = json.dumps(response, allow_nan=False).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def encode_json_value(name, value):
    if name.endswith("_bytes"):
        return {"b64": base64.b64encode(value).decode()}
    return value.decode() if isinstance(value, bytes) else value.tolist()


class GrpcServicer(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, owner):
        self.owner = owner

    def Predict(self, request, context):
        spec, images = request.model_spec, list(request.inputs["image_bytes"].string_val)
        version = spec.version.value if spec.HasField("version") else None
        try:
            outputs = self.owner.predict(spec.name, version, images)
        except RequestError as error:
            context.abort(GRPC_CODES[error.status], str(error))
        return predict_pb2.PredictResponse(
            outputs={name: tf.make_tensor_proto(values) for name, values in outputs.items()}
        )
