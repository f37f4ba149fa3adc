"""`tf.data` input for `fit`, from TFRecords, on-the-fly synthesis or a weighted mix.

Records pass only through TensorFlow ops, so they scale over cores and the tf.data service.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import tensorflow as tf

from tfedge.data.pipeline import augment
from tfedge.data.pipeline.targets import MIN_BOX_ROWS
from tfedge.data.records.parsing import parse_record
from tfedge.data.records.reading import RecordSet
from tfedge.data.records.sample import Sample
from tfedge.data.records.scanning import RecordMetadata, scan_records
from tfedge.data.synthesis import ExampleGenerator, PhotoPool, synthesize_example
from tfedge.data.synthesis.rng import Rng
from tfedge.errors import DataError
from tfedge.imaging.sizing import JPEG_MCU_SIZE, NO_RESIZING, Sizing, attach_sizing
from tfedge.preprocessing.resizing import compute_input_size
from tfedge.utils.paths import PathLike

SHUFFLE_BUFFER_SIZE = 256  # Serialized records. `convert_dataset` has shuffled across shards.
# A caller's stream can be infinite, so only this many records are scanned. The targets reserve
# space for the others, as `UNSCANNED_RECORD` describes them.
STREAM_SCAN_COUNT = 512
UNSCANNED_RECORD = RecordMetadata(b"", 0, True, box_count=64, has_ignored=True)
DEFAULT_SIZING = Sizing()
# Takes a record, the side length of the crop (None for the entire image), and a seed.
type Reader = Callable[[tf.Tensor, tf.Tensor | None, tf.Tensor], Sample]


def dataset(
    path: PathLike | Sequence[PathLike] | tf.data.Dataset,
    split: str | None = "train",
    batch_size: int = 16,
    size: int | None = 256,
    degrade: bool = False,
    seed: int = 0,
    max_pixels: int | Literal["auto"] | None = "auto",
    short_side: int | None = None,
) -> tf.data.Dataset:
    """Read one epoch of records as (images, targets) batches.

    A model's `fit` and `evaluate` supply its own `max_pixels` and `short_side` where they are not
    given here. Elsewhere, and after a transformation such as `map`, the scale is that of `default`.

    Args:
        path: A directory, a glob pattern or a list of files, uncompressed or GZIP; or a
            `tf.data.Dataset` of serialized records, all of which are used.
        split: Selects files by name; None selects all. Only "train" is shuffled, flipped and
            cropped differently in every epoch.
        batch_size: The number of images per batch.
        size: The side length of the crops. None gives entire images, one per batch.
        degrade: Whether to apply random blur, noise and JPEG compression.
        seed: Determines the order and the augmentation.
        max_pixels: Larger images are downscaled to this area. None crops the stored pixels on
            their JPEG grid, as the `trace` preset does.
        short_side: If given, images are scaled to this short side instead.

    Returns:
        Images, uint8 (B, size, size, 3), with the targets that `Sample.encode_targets` describes.
    """
    is_training, batch_size = split == "train", batch_size if size else 1
    if is_stream := isinstance(path, tf.data.Dataset):
        if path.element_spec != tf.TensorSpec((), tf.string):
            raise DataError(f"a Dataset must yield string scalars; received {path.element_spec}")
        stream, (metadata, is_parsable) = path, scan_records(path.take(STREAM_SCAN_COUNT))
        if not is_parsable:
            raise DataError("these records require conversion; pass their files, not a Dataset")
    else:
        records = RecordSet.open(path, *filter(None, [split]))
        stream = records.read_serialized(seed if is_training else None, converted=True)
        metadata = records.metadata
    if is_training:
        stream = stream.shuffle(SHUFFLE_BUFFER_SIZE, seed)

    def create_batches(model_sizing: Sizing) -> tf.data.Dataset:
        pixel_limit = model_sizing.max_pixels if max_pixels == "auto" else max_pixels
        sizing = NO_RESIZING
        if pixel_limit is not None:
            sizing = Sizing(pixel_limit, short_side or model_sizing.short_side)
        reader = _create_record_reader(metadata, sizing, is_training, is_scanned=not is_stream)
        seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=is_training)
        tasks = tf.data.Dataset.zip(stream.map(lambda record: (0, record)), seeds)
        bounds = [*metadata, UNSCANNED_RECORD] if is_stream else metadata
        batches = _load_batches(tasks, [reader], [size], bounds, batch_size, degrade)
        batches = attach_sizing(batches, tf.data.Options(), sizing, create_batches)
        if not is_stream:
            # For Keras's progress bar. `assert_cardinality` would fail on a sharded service.
            batches.cardinality = partial(tf.constant, -(-len(metadata) // batch_size), tf.int64)
        return batches

    return create_batches(DEFAULT_SIZING)


def create_mixed_batches(
    sources: Sequence[RecordSet | PhotoPool],
    weights: Sequence[float] = (),
    batch_size: int = 16,
    sizes: Sequence[int] = (256,),
    flip: bool = True,
    degrade: bool = False,
    seed: int | Sequence[int] = 0,
    sizing: Sizing = DEFAULT_SIZING,
    recipe: ExampleGenerator = synthesize_example,
) -> tf.data.Dataset:
    """Create an infinite dataset of batches, like those of `dataset`, from several sources.

    Args:
        sources: Records to read, and source images to synthesize examples from.
        weights: The sampling weight of every source; equal by default.
        batch_size: The number of images per batch.
        sizes: The side lengths that batches cycle through. If empty, images are not cropped.
        flip: Whether to flip records at random.
        degrade: Whether to apply random blur, noise and JPEG compression.
        seed: Determines all sampling; it must differ between workers.
        sizing: The scale of the model's input.
        recipe: The generator for every `PhotoPool`.
    """
    seed, metadata = int(Rng(seed).integers(2**31)), list[RecordMetadata]()
    streams, readers = [], []
    for index, source in enumerate(sources):
        if isinstance(source, RecordSet):
            records = source.read_serialized(seed, converted=True).repeat()
            records = records.shuffle(SHUFFLE_BUFFER_SIZE, seed)
            readers.append(_create_record_reader(source.metadata, sizing, flip, is_scanned=True))
            metadata += source.metadata
        else:
            records = tf.data.Dataset.from_tensors(b"").repeat()
            readers.append(_create_synthetic_reader(source, recipe, sizing))
        streams.append(tf.data.Dataset.zip(tf.data.Dataset.from_tensors(index).repeat(), records))
    stream = tf.data.Dataset.sample_from_datasets(streams, list(map(float, weights)) or None, seed)
    tasks = tf.data.Dataset.zip(stream, tf.data.Dataset.random(seed + 1))
    batches = _load_batches(tasks, readers, sizes or [None], metadata, batch_size, degrade, True)
    # Workers differ by seed. Sharding would make every worker decode the others' examples too.
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return batches.with_options(options)


def _create_record_reader(
    metadata: Sequence[RecordMetadata], sizing: Sizing, flip: bool, is_scanned: bool
) -> Reader:
    # Of downscaling an authentic image: the fraction of tampered records that have no boxes.
    probability = np.mean([not item.box_count for item in metadata if item.tampered] or 0)

    def read_record(record: tf.Tensor, side: tf.Tensor | None, seed: tf.Tensor) -> Sample:
        uniforms = tf.random.stateless_uniform((7,), [seed, 0])
        sample = parse_record(record, is_scanned)
        height, width = tf.unstack(augment.get_size(sample))
        size = compute_input_size(height, width, sizing)
        sample = augment.resize_sample(sample, size, bool(sizing.short_side))
        if side is not None:
            if probability or not is_scanned:
                sample = augment.downscale_label_only(sample, side, uniforms[5] < probability)
            alignment = JPEG_MCU_SIZE if sizing == NO_RESIZING else 1
            sample = augment.crop_sample(sample, side, uniforms, alignment)
        if flip:
            flip_sample = partial(augment.flip_sample, sample)
            sample = augment.apply_if(uniforms[6] < 0.5, flip_sample, sample)
        return sample if side is None else augment.pad_sample(sample, side)

    return read_record


def _create_synthetic_reader(pool: PhotoPool, recipe: ExampleGenerator, sizing: Sizing) -> Reader:
    """Synthesis uses OpenCV, so unlike record parsing it runs in Python."""

    def synthesize_arrays(side: int, seed: int) -> tuple:
        return Sample.from_example(recipe(pool, int(seed), int(side)))[:3]

    def synthesize_sample(_: tf.Tensor, side: tf.Tensor | None, seed: tf.Tensor) -> Sample:
        inputs = [sizing.square_side if side is None else side, seed]
        dtypes = tf.uint8, tf.uint8, tf.float32
        shapes = (None, None, 3), (None, None), (None, 4)
        arrays = tf.numpy_function(synthesize_arrays, inputs, dtypes, stateful=False)
        image, mask, boxes = map(tf.ensure_shape, arrays, shapes, strict=True)
        return Sample(image, mask, boxes, tf.size(boxes) > 0, tf.constant(True), tf.constant(True))

    return synthesize_sample


def _load_batches(
    tasks: tf.data.Dataset,
    readers: Sequence[Reader],
    sizes: Sequence[int | None],
    metadata: Sequence[RecordMetadata],
    batch_size: int,
    degrade: bool,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Load `tasks`, whose elements are ((index into `readers`, record), seed)."""
    box_rows = max([MIN_BOX_ROWS, *(record.box_count for record in metadata)])
    has_ignored = any(record.has_ignored for record in metadata)
    static_size = sizes[0] if len(set(sizes)) == 1 else None

    @tf.autograph.experimental.do_not_convert
    def load_sample(index: tf.Tensor, task: tuple) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        (reader_index, record), seed = task
        side = sizes[0] and tf.gather(sizes, 0 if static_size else index // batch_size % len(sizes))
        branches = [partial(reader, record, side, seed) for reader in readers]
        sample = tf.switch_case(reader_index, branches) if len(branches) > 1 else branches[0]()
        image = augment.degrade_image(sample.image, seed) if degrade else sample.image
        sample = sample._replace(mask=tf.ensure_shape(sample.mask, (static_size, static_size)))
        targets = sample.encode_targets(box_rows, has_ignored, tf.experimental.numpy)
        targets["boxes"] = tf.ensure_shape(targets["boxes"], (box_rows, 4))
        return tf.ensure_shape(image, (static_size, static_size, 3)), targets

    # Samples already run concurrently, and this executor has less overhead per small op.
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        samples = tasks.enumerate().map(load_sample, tf.data.AUTOTUNE)
    # Without autotuning, `map` uses every core; the tuner can use one for most of a short epoch.
    options = tf.data.Options()
    options.autotune.enabled = False
    return samples.batch(batch_size, drop_remainder).prefetch(2).with_options(options)
