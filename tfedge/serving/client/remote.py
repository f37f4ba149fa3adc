"""Detection on a TensorFlow Serving instance, over REST or gRPC."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from urllib.parse import SplitResult, urlsplit

import numpy as np

from tfedge.errors import ImageError, ServerError
from tfedge.examples import EXAMPLE
from tfedge.imaging.encoding import encode_for_upload, encode_png
from tfedge.imaging.reading import StoredImage, read_image
from tfedge.imaging.stripping import strip_metadata
from tfedge.inference.predictor import Predictor
from tfedge.models.identity import hash_contents
from tfedge.serving.client.request_batcher import MAX_REQUEST_IMAGES, RequestBatcher
from tfedge.serving.client.rest_transport import RestTransport
from tfedge.serving.protocol import Outputs, RetryableError, parse_image_error, parse_outputs
from tfedge.structures import TENSOR_FIELDS, Predictions

SERVER_URL_SCHEMES = ("http://", "https://", "grpc://", "grpcs://")
INITIAL_BACKOFF_SECONDS = 0.25  # Doubles with each retry.
MAX_BACKOFF_SECONDS = 8.0
REJECTION_PREFIX = "the server rejected the image: "


class RemotePredictor(Predictor):
    """A client of the export that is served at `url`. `tfedge.load` documents the arguments."""

    def __init__(self, url: str, timeout: float, retries: int, concurrency: int) -> None:
        if not timeout > 0 or retries < 0 or concurrency < 1:
            raise ServerError(
                "timeout and concurrency must be positive, and retries non-negative; "
                f"received {timeout=}, {concurrency=}, {retries=}"
            )
        if (url_parts := _parse_url(url)).scheme.startswith("grpc"):
            from tfedge.serving.client.grpc_transport import GrpcTransport  # Imports TensorFlow.

            self._send_request = GrpcTransport(url_parts).predict
        else:
            self._send_request = RestTransport(url_parts, concurrency).predict
        self.name, self.timeout, self.retries = url, timeout, retries
        self.concurrency = concurrency * MAX_REQUEST_IMAGES
        self._batcher = RequestBatcher(self._predict_batch, concurrency)
        self._requires_model_id = self._sends_probes = False

    def predict_image(self, image: StoredImage) -> Predictions:
        return self._batcher.submit(encode_for_upload(strip_metadata(image)))

    def track_model_id(self) -> str:
        """Return the id of the served weights, and set `model_id` in all later results."""
        self._requires_model_id = True
        try:
            # An image of a probe's size would join its batch and change its outputs' rounding.
            return str(self._batcher.submit(encode_png(np.zeros((32, 32, 3), np.uint8))).model_id)
        except ImageError as error:
            raise ServerError(f"{self.name}: the model_id request failed: {error}") from error

    def _predict_batch(self, images: list[bytes]) -> list[Predictions | ImageError]:
        with self._translate_errors():
            return list(map(_parse_row, self._fetch_identified_rows(images)))

    def _fetch_identified_rows(self, images: list[bytes]) -> list[Outputs]:
        """Fetch the outputs of `images`, with a "model_id" if `track_model_id` requires one."""
        if not self._sends_probes:
            rows = self._fetch_rows(images)
            if "model_id" in rows[0] or not self._requires_model_id:
                return rows
            self._sends_probes = True
        # One version serves an entire request, so the probes identify the weights for `images` too.
        probes = create_probes()
        rows = self._fetch_rows([*probes, *images])
        model_id = compute_fingerprint(list(map(parse_outputs, rows[: len(probes)]))).encode()
        return [{"model_id": model_id, **row} for row in rows[len(probes) :]]

    def _fetch_rows(self, images: list[bytes]) -> list[Outputs]:
        rows = self._send_with_retries(images, self.timeout * len(images))
        return [row for row, _ in zip(rows, images, strict=True)]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RetryableError as error:
            raise ServerError(f"{self.name}: {error} (attempts: {self.retries + 1})") from error
        except ServerError as error:
            if cause := parse_image_error(str(error)):
                raise ImageError(REJECTION_PREFIX + cause) from error
            raise ServerError(f"{self.name}: {error}") from error
        except (LookupError, TypeError, ValueError, OSError) as error:
            raise ServerError(f"{self.name} does not serve a tfedge export: {error!r}") from error

    def _send_with_retries(self, images: list[bytes], timeout: float) -> list[Outputs]:
        for attempt in range(self.retries):
            with suppress(RetryableError):
                return self._send_request(images, timeout)
            # Jitter keeps clients that failed simultaneously from retrying simultaneously.
            delay = min(MAX_BACKOFF_SECONDS, INITIAL_BACKOFF_SECONDS * 2**attempt)
            time.sleep(delay * random.uniform(1, 1.5))
        return self._send_request(images, timeout)


def _parse_row(row: Outputs) -> Predictions | ImageError:
    try:
        return parse_outputs(row)
    except ImageError as error:
        return ImageError(f"{REJECTION_PREFIX}{error}")


def _parse_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        has_address = parts.hostname and parts.port != 0
    except ValueError as error:
        raise ServerError(f"the server URL is malformed: {error}") from error
    if parts.username or parts.query:
        # The URL is printed with every result, so it must contain no secret.
        raise ServerError("the server URL must not contain a user name, password or query")
    if not has_address:
        raise ServerError(f"url must be like http://HOST:8501 or grpc://HOST:8500; received {url}")
    return parts


@cache
def create_probes() -> tuple[bytes, bytes]:
    """Encode two crops of the bundled example, which identify an export without `model_id`.

    The first is authentic, so its score is not saturated and depends on the operating point. The
    second contains a copy and its source. Their unusual sizes keep them in separate batches.
    """
    pixels = read_image(EXAMPLE).pixels
    return encode_png(pixels[100:161, 200:267]), encode_png(pixels[97:380, 319:596])


def compute_fingerprint(probe_predictions: list[Predictions]) -> str:
    """Hash the exact outputs: rounding noise then repeats work, but never hides new weights."""
    return "probe-" + hash_contents(
        np.asarray(getattr(predictions, field), np.float32).tobytes()  # REST widens integers.
        for predictions in probe_predictions
        for field in TENSOR_FIELDS
    )
