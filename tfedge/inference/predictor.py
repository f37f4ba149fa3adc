"""The interface of every detection method, whether local or remote."""

import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tfedge.errors import ImageError, TfedgeError
from tfedge.imaging.pages import read_pages
from tfedge.imaging.provenance.fields import DEFAULT_PROVENANCE, ProvenanceOptions
from tfedge.imaging.reading import ImageSource, StoredImage, read_file, read_image
from tfedge.structures import DEFAULT_THRESHOLD, Predictions, Result
from tfedge.utils.paths import BucketPath

PATH_PATTERN = re.compile(rb"[^\0\n]{1,4096}")  # Every image file has a NUL or a newline.


class Predictor(ABC):
    """A detection method. Subclasses set `name` and implement `predict_image`."""

    name: str
    predicts_label = True  # False for a method that predicts only a heatmap.
    concurrency = 2  # Threads of `detect_many`: one decodes an image while another runs the model.

    @abstractmethod
    def predict_image(self, image: StoredImage) -> Predictions:
        """Predict on the stored pixels of `image`. Implementations must be thread-safe."""

    def detect(
        self,
        image: ImageSource,
        threshold: float = DEFAULT_THRESHOLD,
        *,
        provenance: ProvenanceOptions = DEFAULT_PROVENANCE,
    ) -> Result:
        """Detect manipulations in one image.

        Args:
            image: A path, a file's bytes, a Pillow image, or an RGB array or tensor (H, W, 3).
                A scalar string tensor holds a path or a file's bytes.
            threshold: The minimum score for `tampered` and `regions`, in (0, 1].
            provenance: The trust list for Content Credentials, and whether to report `gps`.

        Returns:
            The result; for a file with several pages, the one with the highest `priority`.

        Raises:
            ImageError: If `image` cannot be read.
        """
        if not 0 < threshold <= 1:
            raise ValueError(f"threshold must be in (0, 1]; received {threshold}")
        image = _convert_string_tensor(image)
        if not isinstance(image, str | os.PathLike | BucketPath | bytes):
            image = read_image(image)
            predictions = self.predict_image(image)
            return Result.from_predictions(self.name, predictions, image, threshold, provenance)
        results = (
            replace(self.detect(page.read(), threshold, provenance=provenance), page=page.number)
            for page in read_pages(read_file(image))
        )
        return max(results, key=lambda result: result.priority)

    def detect_many(
        self,
        images: Iterable[ImageSource],
        threshold: float = DEFAULT_THRESHOLD,
        *,
        provenance: ProvenanceOptions = DEFAULT_PROVENANCE,
    ) -> Iterator[Result | ImageError]:
        """Run `detect` concurrently. Yield each image's result, or its `ImageError`, in order."""
        _validate_eager(images)

        def try_detect(image: ImageSource) -> Result | ImageError:
            try:
                return self.detect(image, threshold, provenance=provenance)
            except ImageError as error:
                return error

        def generate_results() -> Iterator[Result | ImageError]:
            with ThreadPoolExecutor(self.concurrency) as executor:
                yield from executor.map(try_detect, images, buffersize=2 * self.concurrency - 1)

        return generate_results()


def _is_tensor(value: object) -> bool:
    """Whether `value` is a `tf.Tensor`, without importing TensorFlow in the REST client."""
    return isinstance(value, getattr(sys.modules.get("tensorflow"), "Tensor", ()))


def _validate_eager(value: object) -> None:
    if _is_tensor(value) and not hasattr(value, "numpy"):
        raise TfedgeError(
            "`detect` and `detect_many` cannot run in a graph, such as `Dataset.map` or "
            "`tf.function`; use `tfedge.GraphDetector` there, or call `detect_many(dataset)`"
        )


def _convert_string_tensor(image: Any) -> ImageSource:
    """Convert a scalar string tensor to a path or to a file's bytes. Return other values as is."""
    _validate_eager(image)
    if not (_is_tensor(image) and image.dtype == "string" and image.shape == ()):
        return image
    content = image.numpy()
    return os.fsdecode(content) if PATH_PATTERN.fullmatch(content) else content
