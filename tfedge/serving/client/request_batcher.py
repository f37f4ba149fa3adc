"""Client-side batching: combines the images of concurrent callers into fewer requests."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from tfedge.errors import ImageError

MAX_REQUEST_IMAGES = 4
MAX_REQUEST_BYTES = 32 * 2**20  # A larger image is sent alone.


class RequestBatcher[T]:
    """Batches the images that are submitted while all requests are in flight.

    Args:
        send: Returns a response or an `ImageError` for each encoded image, or raises `ImageError`
            if the server rejects the request because of an image that it does not identify.
        concurrency: The maximum number of concurrent calls of `send`.
    """

    def __init__(
        self, send: Callable[[list[bytes]], list[T | ImageError]], concurrency: int
    ) -> None:
        self._send, self._request_slots = send, threading.Semaphore(concurrency)
        self._pending, self._lock = deque[tuple[bytes, Future[T]]](), threading.Lock()

    def submit(self, content: bytes) -> T:
        """Block until the response for `content` arrives.

        Each caller sends the next pending batch, which may consist of other callers' images.
        """
        self._pending.append((content, future := Future[T]()))
        with self._request_slots:
            if batch := self._dequeue_batch():
                self._resolve_batch(batch)
        return future.result()

    def _dequeue_batch(self) -> list[tuple[bytes, Future[T]]]:
        batch, byte_count = list[tuple[bytes, Future[T]]](), 0
        with self._lock:
            while self._pending and len(batch) < MAX_REQUEST_IMAGES:
                byte_count += len(self._pending[0][0])
                if batch and byte_count > MAX_REQUEST_BYTES:
                    break
                batch.append(self._pending.popleft())
        return batch

    def _resolve_batch(self, batch: list[tuple[bytes, Future[T]]]) -> None:
        try:
            responses = self._send([content for content, _ in batch])
            for (_, future), response in list(zip(batch, responses, strict=True)):
                if isinstance(response, ImageError):
                    future.set_exception(response)
                else:
                    future.set_result(response)
        except BaseException as error:
            if isinstance(error, ImageError) and len(batch) > 1:
                # Exports before format version 5 reject a request for one invalid image: bisect.
                self._resolve_batch(batch[: len(batch) // 2])
                self._resolve_batch(batch[len(batch) // 2 :])
            else:
                for _, future in batch:
                    future.set_exception(error)
