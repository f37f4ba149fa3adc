"""A client of TensorFlow Serving's gRPC API."""

import re
from urllib.parse import SplitResult

import grpc
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from tfedge.errors import ServerError
from tfedge.serving.protocol import MODEL_NAME, Outputs, RetryableError

RETRYABLE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
OPTIONS = [
    ("grpc.max_receive_message_length", 64 * 2**20),
    # gRPC's default reconnect backoff would outlast all retries.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcTransport:
    """Accepts `grpc[s]://HOST:8500`, optionally followed by `/NAME[/VERSION]`."""

    def __init__(self, url: SplitResult) -> None:
        if not (match := re.fullmatch(r"(?:/([^/]+)(?:/(\d+))?)?/?", url.path)):
            raise ServerError(f"the URL's path must be /NAME[/VERSION]; received {url.geturl()}")
        self.model_spec = {"name": match[1] or MODEL_NAME, "signature_name": "serving_default"}
        if match[2]:
            self.model_spec["version"] = {"value": int(match[2])}
        if url.scheme == "grpcs":
            channel = grpc.secure_channel(url.netloc, grpc.ssl_channel_credentials(), OPTIONS)
        else:
            channel = grpc.insecure_channel(url.netloc, OPTIONS)
        self.stub = PredictionServiceStub(channel)

    def predict(self, images: list[bytes], timeout: float) -> list[Outputs]:
        """Send encoded `images` in one request. Raises the errors of `RestTransport.predict`."""
        inputs = {"image_bytes": tf.make_tensor_proto(images)}
        request = PredictRequest(model_spec=self.model_spec, inputs=inputs)
        try:
            outputs = dict(self.stub.Predict(request, timeout).outputs)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise RetryableError(f"no response within {timeout:g} s") from error
            error_class = RetryableError if error.code() in RETRYABLE_CODES else ServerError
            raise error_class(f"{error.code().name}: {error.details()}") from error
        columns = map(tf.make_ndarray, outputs.values())
        return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
