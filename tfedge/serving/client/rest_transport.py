"""A client of TensorFlow Serving's REST API."""

import base64
import json
import time
from typing import Any
from urllib.parse import SplitResult

import urllib3

from tfedge.errors import ServerError
from tfedge.serving.protocol import MODEL_NAME, Outputs, RetryableError

RETRYABLE_STATUSES = (408, 429, 502, 503, 504)


class RestTransport:
    """Accepts `http[s]://HOST:8501`, optionally followed by `/v1/models/NAME[/versions/N]`."""

    def __init__(self, url: SplitResult, concurrency: int) -> None:
        path = url.path.rstrip("/").removesuffix(":predict")
        if "/v1/models/" not in path:
            path += f"/v1/models/{MODEL_NAME}"
        self.url = f"{url.scheme}://{url.netloc}{path}:predict"
        headers = {"Content-Type": "application/json"}
        # `retries=False` also disables redirects, so images go only to the user's URL.
        self.pool = urllib3.PoolManager(maxsize=concurrency, headers=headers, retries=False)

    def predict(self, images: list[bytes], timeout: float) -> list[Outputs]:
        """Send encoded `images` in one request, which may take `timeout` seconds.

        Raises:
            RetryableError: On a transient failure.
            ServerError: On any other failure, with the server's message.
        """
        instances = b",".join(b'{"b64":"%b"}' % base64.b64encode(image) for image in images)
        try:
            status, body = self._post_request(b'{"instances":[%b]}' % instances, timeout)
        except urllib3.exceptions.NewConnectionError as error:
            raise RetryableError(f"cannot connect: {error.__cause__}") from error
        except (urllib3.exceptions.TimeoutError, TimeoutError) as error:
            raise RetryableError(f"no response within {timeout:g} s") from error
        except urllib3.exceptions.HTTPError as error:
            raise RetryableError(f"the connection failed: {error}") from error
        if status != 200:
            error_class = RetryableError if status in RETRYABLE_STATUSES else ServerError
            raise error_class(f"HTTP {status}: {_parse_error_message(body)}")
        rows = json.loads(body)["predictions"]
        return [{name: _decode_output(row[name]) for name in row} for row in rows]

    def _post_request(self, request: bytes, timeout: float) -> tuple[int, bytearray]:
        deadline, body = time.monotonic() + timeout, bytearray()
        response = self.pool.request(
            "POST", self.url, request, preload_content=False, timeout=timeout
        )
        # A socket timeout applies to each read, so a slow stream of bytes would never exceed it.
        while chunk := response.read1(2**16):
            body += chunk
            if time.monotonic() > deadline:
                response.close()
                raise TimeoutError
        response.release_conn()
        return response.status, body


def _decode_output(value: Any) -> Any:
    """Convert a string output, which is either base64 or plain text, to bytes as in gRPC."""
    if isinstance(value, dict):
        return base64.b64decode(value["b64"])
    return value.encode() if isinstance(value, str) else value


def _parse_error_message(body: bytearray) -> str:
    try:
        return str(json.loads(body)["error"])
    except ValueError, LookupError, TypeError:
        return body[:200].decode(errors="replace")  # A proxy's error page is not JSON.
