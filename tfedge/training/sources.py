"""The data of a run: training batches, and examples for validation and calibration."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Any

from tfedge.data.pipeline.on_the_fly import ForgeryBatches
from tfedge.data.synthesis import (
    ExampleGenerator,
    PhotoPool,
    generate_authentic_views,
    get_generator,
    synthesize_example,
)
from tfedge.errors import TrainingError
from tfedge.imaging.sizing import NO_RESIZING, Sizing
from tfedge.ops.backend import IS_TENSORFLOW_BACKEND
from tfedge.structures import Example
from tfedge.training.config import TrainConfig
from tfedge.utils.paths import parse_path

if TYPE_CHECKING:
    from tfedge.data.records.reading import RecordSet

VALIDATION_SEED = 2**31
log = logging.getLogger(__name__)


class DataSources:
    """Opens the data of `config`. On-the-fly synthesis alone does not import TensorFlow.

    Attributes:
        pools: The training and held-out images of `config.photos`, or empty.
        training: The record sets to train on.
        held_out: The record sets to validate on, without the images that `training` contains.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.uses_tf_data = bool(config.records or config.degrade or config.strategy != "none")
        if (self.uses_tf_data or config.validation) and not IS_TENSORFLOW_BACKEND:
            raise TrainingError("records, degrade and strategy require KERAS_BACKEND=tensorflow")
        self.pools = PhotoPool.from_folder(config.photos).split() if config.photos else ()
        self._get_generator(NO_RESIZING)  # Validates `config.mix` before any model is built.
        self.training: list[RecordSet] = []
        self.held_out: list[RecordSet] = []
        if config.records or config.validation:
            self._open_records()
            self._exclude_training_images()

    def create_batches(self, first_epoch: int, worker_index: int, sizing: Sizing) -> Any:
        """Create the input of `fit`. A resumed run and each worker receive different examples."""
        config, generator = self.config, self._get_generator(sizing)
        if self.pools and not self.uses_tf_data:
            sizes = config.sizes or [sizing.square_side]
            return ForgeryBatches(
                self.pools[0], config.steps, config.batch_size, sizes, config.seed, recipe=generator
            )
        from tfedge.data.pipeline.batches import create_mixed_batches

        return create_mixed_batches(
            [*self.training, *self.pools[:1]],
            weights=config.weights,
            batch_size=config.batch_size,
            sizes=config.sizes,
            flip=config.flip,
            degrade=config.degrade,
            seed=(config.seed, first_epoch, worker_index),
            sizing=sizing,
            recipe=generator,
        )

    def read_validation_examples(self, sizing: Sizing) -> list[Example]:
        """Read up to `validation_size` examples at the input size, interleaving the sources."""
        count, size = self.config.validation_size, (self.config.sizes or [sizing.square_side])[0]
        streams = [_resize_examples(records.read_examples(), sizing) for records in self.held_out]
        if self.pools and not self.config.validation:
            generator, pool = self._get_generator(sizing), self.pools[1]
            streams.append(generator(pool, (VALIDATION_SEED, i), size) for i in range(count))
        return list(islice(_interleave(streams), count))

    def read_authentic_examples(self) -> Iterator[Example]:
        """Read the held-out authentic images. Records take priority, as they match deployment."""
        examples = _interleave(records.read_examples() for records in self.held_out)
        authentic = (example for example in examples if not example.tampered)
        if first := next(authentic, None):
            return chain([first], authentic)
        if not self.pools:
            return authentic
        count = max(self.config.validation_size, len(self.pools[1].photos))
        return generate_authentic_views(self.pools[1], count)

    def _open_records(self) -> None:
        from tfedge.data.records.reading import RecordSet

        if validation := self.config.validation:
            self.training = [RecordSet.open(path, "train") for path in self.config.records]
            # A test split selects the model only if its files were named explicitly.
            test_split = () if parse_path(validation).is_dir() else ("test",)
            self.held_out = [RecordSet.open(validation, "validation", "train", *test_split)]
        else:
            pairs = map(RecordSet.open_with_validation, self.config.records)
            self.training, self.held_out = map(list, zip(*pairs, strict=True))

    def _exclude_training_images(self) -> None:
        digests = {record.digest for records in self.training for record in records.metadata}
        for records in self.held_out:
            duplicates = [record.digest for record in records.metadata if record.digest in digests]
            if len(duplicates) == len(records.metadata):
                raise TrainingError("the validation records are among the training records")
            if duplicates:
                log.warning("Excluded %d validation images that are trained on.", len(duplicates))
            records.excluded_digests = set(duplicates)

    def _get_generator(self, sizing: Sizing) -> ExampleGenerator:
        if not self.pools:
            return synthesize_example
        name = "paper" if self.config.plain else "stored" if sizing == NO_RESIZING else "full"
        return get_generator(name, self.pools[0], self.config.mix)


def _resize_examples(examples: Iterator[Example], sizing: Sizing) -> Iterator[Example]:
    from tfedge.preprocessing.resizing import resize_example

    if sizing == NO_RESIZING:  # Uncropped images would exhaust the memory.
        return (example.crop_window(sizing.square_side) for example in examples)
    return (resize_example(example, sizing) for example in examples)


def _interleave(streams: Iterable[Iterator[Example]]) -> Iterator[Example]:
    return filter(None, chain.from_iterable(zip_longest(*streams)))
