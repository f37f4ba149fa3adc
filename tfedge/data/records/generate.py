"""Writes synthetic examples to disk, as TFRecords or as images and masks."""

from contextlib import nullcontext

from tfedge.data.records import writing
from tfedge.data.records.schema import serialize_example
from tfedge.data.records.writing import DatasetSummary, Progress, Shard
from tfedge.data.synthesis import ExampleGenerator, PhotoPool, synthesize_example
from tfedge.errors import DataError
from tfedge.imaging.encoding import encode_png
from tfedge.imaging.sizing import MIN_SIDE_LENGTH
from tfedge.structures import Example
from tfedge.utils.executors import TaskRunner
from tfedge.utils.paths import AnyPath, PathLike, parse_path

MAX_SIDE_LENGTH = 2048


def generate_dataset(
    pool: PhotoPool,
    output_directory: PathLike,
    count: int = 2000,
    size: int = 256,
    seed: int = 0,
    validation_fraction: float = 0.15,
    recipe: ExampleGenerator = synthesize_example,
    as_images: bool = False,
    runner: TaskRunner | None = None,
    progress: Progress | None = None,
) -> DatasetSummary:
    """Synthesize a dataset whose train and validation splits have disjoint source images.

    Args:
        pool: The source images. `pool.split()` selects the held-out ones, so they do not depend
            on `validation_fraction`, and on-the-fly training holds out the same.
        output_directory: Must be absent or empty.
        count: The number of examples in both splits together.
        size: The side length of every example, in pixels.
        seed: With its index, determines every example.
        validation_fraction: The fraction of the examples that are made from held-out images.
        recipe: The generator, as `--recipe` selects it.
        as_images: Whether to write PNG images and masks instead of TFRecords.
        runner: Runs the shards; by default, on all local cores.
        progress: Displays the progress.
    """
    sizes = range(MIN_SIDE_LENGTH, MAX_SIDE_LENGTH + 1)
    if count < 1 or seed < 0 or size not in sizes or not 0 <= validation_fraction < 1:
        raise DataError(
            f"expected count >= 1, seed >= 0, size in [{sizes[0]}, {sizes[-1]}] and validation "
            f"in [0, 1); received {count=}, {seed=}, {size=}, validation={validation_fraction}"
        )
    held_out_count = round(count * validation_fraction)
    training, held_out = pool.split() if held_out_count or len(pool.photos) > 1 else (pool, pool)

    def write_shard(directory: AnyPath, shard: Shard) -> DatasetSummary:
        summary, path = DatasetSummary(), directory / shard.file_name
        shard_pool = training if shard.split == "train" else held_out
        with nullcontext() if as_images else writing.open_record_writer(path) as write_record:
            for index in shard.items:
                example = recipe(shard_pool, (seed, index), size)
                name = f"{index:07}_{example.manipulation_type}.png"
                file = encode_png(example.pixels)
                if write_record:
                    write_record(serialize_example(example, file, name, index))
                else:
                    _write_image_and_mask(directory / shard.split, name, file, example)
                summary.count_example(shard.split, example)
        return summary

    shards = writing.create_shards("train", range(held_out_count, count))
    shards += writing.create_shards("validation", range(held_out_count))
    root, summary, is_local = parse_path(output_directory), DatasetSummary(), not pool.in_bucket
    return writing.write_dataset(root, write_shard, shards, summary, runner, progress, is_local)


def _write_image_and_mask(directory: AnyPath, name: str, file: bytes, example: Example) -> None:
    assert example.mask is not None
    mask_file = encode_png(example.mask.astype("uint8") * 255)
    for subdirectory, content in ("images", file), ("masks", mask_file):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        (directory / subdirectory / name).write_bytes(content)
