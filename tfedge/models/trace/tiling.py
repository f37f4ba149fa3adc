"""Runs the trace branch tile by tile, so that memory use does not grow with the image."""

from collections.abc import Callable

from keras import ops

from tfedge.imaging.sizing import MIN_SIDE_LENGTH
from tfedge.models.trace.quantization import BLOCK_SIZE
from tfedge.ops.backend import map_rows
from tfedge.ops.tensor import Tensor, max_size, min_size, pad_to_multiple

MAX_TILE_CELLS = 160  # A tile's maximum side length,
OVERLAP = 6  # of which this many cells at each inner edge are only context.


def count_cells(pixels: Tensor) -> list[Tensor]:
    """Count the complete rows and columns of cells. Padding the rest would resemble inpainting."""
    return [max_size(side, MIN_SIDE_LENGTH) // BLOCK_SIZE for side in ops.shape(pixels)[1:3]]


def crop_cells(pixels: Tensor, rows: Tensor, columns: Tensor, origin: tuple = (0, 0)) -> Tensor:
    """Crop cells of `pixels` (B, H, W, C) from `origin` (row, column). Small images are padded."""
    batch, height, width, channels = ops.shape(pixels)
    size = min_size(rows * BLOCK_SIZE, height), min_size(columns * BLOCK_SIZE, width)
    start = (0, origin[0] * BLOCK_SIZE, origin[1] * BLOCK_SIZE, 0)
    crop = ops.slice(pixels, start, (batch, *size, channels))
    return pad_to_multiple(crop, BLOCK_SIZE, MIN_SIDE_LENGTH)


def apply_tiled(function: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
    """Apply `function` to tiles of `pixels` (B, H, W, 3), and stitch its maps: (B, h, w, C)."""
    batch, (rows, columns) = ops.shape(pixels)[0], count_cells(pixels)
    (count_y, height), (count_x, width) = _plan_tiles(rows), _plan_tiles(columns)

    def process_tile(index: Tensor) -> Tensor:
        top = _get_tile_start(index // count_x, rows, height)
        left = _get_tile_start(index % count_x, columns, width)
        return function(crop_cells(pixels, height, width, (top, left)))

    tiles = map_rows(process_tile, ops.arange(count_y * count_x, dtype="int32"))
    mosaic = ops.reshape(tiles, (count_y, count_x, batch, height, -1))
    shape = batch, count_y * height, count_x * width, tiles.shape[4]
    mosaic = ops.reshape(ops.transpose(mosaic, (2, 0, 3, 1, 4)), shape)
    mosaic = ops.take(mosaic, _get_mosaic_indices(count_y, rows, height), axis=1)
    return ops.take(mosaic, _get_mosaic_indices(count_x, columns, width), axis=2)


def _plan_tiles(cell_count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of equal tiles along an axis, and their length."""
    inner = cell_count - 2 * OVERLAP
    tile_count = max_size((inner - 1) // (MAX_TILE_CELLS - 2 * OVERLAP) + 1, 1)
    return tile_count, (inner + tile_count - 1) // tile_count + 2 * OVERLAP


def _get_tile_start(index: Tensor, cell_count: Tensor, length: Tensor) -> Tensor:
    return ops.minimum(index * (length - 2 * OVERLAP), cell_count - length)


def _get_mosaic_indices(tile_count: Tensor, cell_count: Tensor, length: Tensor) -> Tensor:
    """Index each cell in the concatenated tiles: in the last that has it beyond its margin."""
    cells = ops.arange(cell_count, dtype="int32")
    starts = _get_tile_start(ops.arange(1, tile_count, dtype="int32"), cell_count, length)
    tiles = ops.sum(ops.cast(cells[:, None] >= starts + OVERLAP, "int32"), axis=1)
    return tiles * length + cells - _get_tile_start(tiles, cell_count, length)
