"""Sliding-window inference over a scene of any size.

Threads read, resample and predict overlapping tiles. The calling thread blends a narrow strip at each seam, in order.
Other threads then resample the result to the scene's pixels, and pass it on in blocks.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import ceil, lcm

import numpy as np
from rasterio.windows import Window, intersect

from roadseg.geo.rasters import align_window, expand_window, get_relative_slices, subdivide_window
from roadseg.geo.reader import RasterReader
from roadseg.geo.resampling import CELL_PX, Resampler, fill_nodata
from roadseg.parallel import Result
from roadseg.prediction.executors import map_with_prefetch
from roadseg.prediction.predictors import Predictor
from roadseg.prediction.tiles import MARGIN_PX, STRIP_PX, TAPER_PX, Span, Tile, plan_tiles

CHUNK_PX = 1024  # the side of an array of scene pixels; each thread holds several, so it bounds memory
REMOTE_CHUNK_PX = 2048  # each read of a URL waits for a response
AREA_CONTEXT_PX = 80  # the working pixels around an area of interest that the network sees, as at a seam

_TAPER_POSITIONS = ((np.arange(STRIP_PX) + 0.5 - MARGIN_PX) / TAPER_PX).clip(0, 1)
_EARLIER_TILE_WEIGHTS = (np.cos(_TAPER_POSITIONS * np.pi / 2) ** 2).astype(np.float32)


@dataclass(frozen=True)
class PredictedTile:
    """A tile with its probability in working pixels, and whether any of its scene pixels is nodata."""

    tile: Tile
    probability: np.ndarray
    has_nodata: bool


@dataclass(frozen=True)
class Block:
    """A finished part of a prediction, in scene pixels.

    Attributes:
        window: The position in the scene.
        probability: (H, W) float32, which is 0 for nodata.
        valid: (H, W) bool, or None if every pixel is valid.
    """

    window: Window
    probability: np.ndarray
    valid: np.ndarray | None


def map_blocks(
    function: Callable[[Block], Result], scene: RasterReader, window: Window, resampler: Resampler, predictor: Predictor
) -> Generator[Result, None, None]:
    """Predict `window`, and yield `function(block)` for blocks that partition it.

    The probabilities do not depend on `window`, so separate processes can predict parts of one scene.

    Args:
        function: Consumes a block. Several threads call it at once.
        scene: The scene to read.
        window: The scene pixels to predict.
        resampler: The conversion between scene and working pixels.
        predictor: The network.
    """
    tiles = plan_tiles(scene, window, resampler, predictor)
    batch_size = predictor.batch_size
    batches = [tiles[start : start + batch_size] for start in range(0, len(tiles), batch_size)]
    with closing(map_with_prefetch(partial(predict_batch, scene, resampler, predictor), batches)) as predicted_batches:
        yield from map_predicted_tiles(function, chain.from_iterable(predicted_batches), scene, window, resampler)


def map_predicted_tiles(
    function: Callable[[Block], Result],
    predicted_tiles: Iterable[PredictedTile],
    scene: RasterReader,
    window: Window,
    resampler: Resampler,
) -> Generator[Result, None, None]:
    """Like `map_blocks`, for the tiles of `plan_tiles` after `predict_batch`. Their seams are blended in place."""

    def process_chunk(item: tuple[PredictedTile, Window]) -> Result:
        return function(_create_block(*item, scene, resampler))

    chunks = (
        (predicted, chunk)
        for predicted in _blend_seams(predicted_tiles)
        if intersect(predicted.tile.output_window, window)
        for chunk in _list_chunks(predicted.tile.output_window.intersection(window))
    )
    return map_with_prefetch(process_chunk, chunks)


def _list_chunks(window: Window) -> list[Window]:
    """Cut `window` along one grid for the whole scene, because the rounding in resampling depends on the offset."""
    cells = subdivide_window(align_window(window, CHUNK_PX, CHUNK_PX), CHUNK_PX, CHUNK_PX)
    return [cell.intersection(window) for cell in cells]


def assemble_window(scene: RasterReader, window: Window, resampler: Resampler, predictor: Predictor) -> np.ndarray:
    """Return the (H, W) float32 probability of `window` as one array. The arguments are those of `map_blocks`."""
    probability = np.empty((window.height, window.width), np.float32)

    def copy_block(block: Block) -> None:
        np.clip(block.probability, 0, 1, out=probability[get_relative_slices(block.window, window)])

    list(map_blocks(copy_block, scene, window, resampler, predictor))
    return probability


def predict_batch(
    scene: RasterReader, resampler: Resampler, predictor: Predictor, tiles: Sequence[Tile]
) -> list[PredictedTile]:
    """Read `tiles` and run the network on them."""
    if scene.area:
        return [_predict_near_area(scene, resampler, predictor, tile) for tile in tiles]
    inputs = [_read_tile(scene, tile.input_window, resampler, tile.shape) for tile in tiles]
    probabilities = iter(predictor.predict_tiles([pixels for pixels, _ in inputs if pixels is not None]))
    predicted_tiles = []
    for tile, (pixels, has_nodata) in zip(tiles, inputs, strict=True):
        probability = np.zeros(tile.shape, np.float32) if pixels is None else next(probabilities)
        predicted_tiles.append(PredictedTile(tile, probability, has_nodata))
    return predicted_tiles


def _predict_near_area(scene: RasterReader, resampler: Resampler, predictor: Predictor, tile: Tile) -> PredictedTile:
    """Run the network on the part of `tile` that the scene's area needs. The rest has the probability 0."""
    probability = np.zeros(tile.shape, np.float32)
    margin_px = _convert_to_scene_length(AREA_CONTEXT_PX, resampler)  # it also exceeds the strip after the output
    bounds = scene.get_area_window(
        expand_window(tile.output_window, margin_px, tile.input_window.intersection(scene.window))
    )
    if bounds:
        cell_count = lcm(CELL_PX, predictor.stride) // CELL_PX
        slices = get_relative_slices(expand_window(bounds, margin_px, tile.input_window), tile.input_window)
        periods = cell_count * resampler.cell_width, cell_count * resampler.cell_height
        column, row, width, height = align_window(Window.from_slices(*slices), *periods).flatten()
        window = Window(tile.input_window.col_off + column, tile.input_window.row_off + row, width, height)
        window = window.intersection(tile.input_window)
        (top, bottom), (left, right) = (
            (part.start, part.stop) for part in get_relative_slices(window, tile.input_window)
        )
        (top, left), (bottom, right) = (
            resampler.get_working_shape(top, left),
            resampler.get_working_shape(bottom, right),
        )
        target = probability[top:bottom, left:right]
        pixels, _ = _read_tile(scene, window, resampler, target.shape)
        if pixels is not None:
            target[:] = predictor.predict_tiles([pixels])[0]
    return PredictedTile(tile, probability, has_nodata=True)


def _convert_to_scene_length(working_length_px: int, resampler: Resampler) -> int:
    return ceil(working_length_px * max(resampler.cell_width, resampler.cell_height) / CELL_PX)


def _read_tile(
    scene: RasterReader, window: Window, resampler: Resampler, shape: tuple[int, ...]
) -> tuple[np.ndarray | None, bool]:
    """Return the working pixels with nodata filled, or None if all are nodata, and whether any is nodata."""
    window_shape = resampler.get_working_shape(window.height, window.width)
    pixels, valid = np.zeros((*window_shape, 3), np.uint8), np.zeros(window_shape, bool)
    has_nodata = False
    chunk_px = REMOTE_CHUNK_PX if scene.raster.is_remote and not scene.area else CHUNK_PX
    margin_px = _convert_to_scene_length(AREA_CONTEXT_PX, resampler)
    # Upsampling interpolates across cell boundaries, so an upsampled axis is read in one piece.
    chunk_width, chunk_height = (
        length if cell_px < CELL_PX else max(1, chunk_px // cell_px) * cell_px
        for length, cell_px in ((window.width, resampler.cell_width), (window.height, resampler.cell_height))
    )
    for chunk in subdivide_window(window, chunk_width, chunk_height):
        if not scene.get_area_window(expand_window(chunk, margin_px, scene.window)):
            continue
        top, left = resampler.get_working_shape(chunk.row_off - window.row_off, chunk.col_off - window.col_off)
        height, width = resampler.get_working_shape(chunk.height, chunk.width)
        chunk_pixels, chunk_valid = _read_reflected(scene, chunk)
        target = np.s_[top : top + height, left : left + width]
        pixels[target], valid[target] = resampler.resample_valid_to_working(chunk_pixels, chunk_valid)
        has_nodata = has_nodata or not chunk_valid.all()
    crop = np.s_[: shape[0], : shape[1]]
    if not valid[crop].any():
        return None, has_nodata
    return fill_nodata(pixels[crop], valid[crop]), has_nodata


def _read_reflected(scene: RasterReader, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Read `window`, reflecting the scene into any part of it that lies above or to the left."""
    padding = [(max(0, -window.row_off), 0), (max(0, -window.col_off), 0)]
    pixels, valid = scene.read(window.intersection(scene.window))
    if valid.shape == (window.height, window.width):
        return pixels, valid
    return np.pad(pixels, [*padding, (0, 0)], "symmetric"), np.pad(valid, padding, "symmetric")


def _blend_seams(predicted_tiles: Iterable[PredictedTile]) -> Iterator[PredictedTile]:
    """Blend each tile in place with its left neighbor, and then with the one above. Only their strips are retained."""
    left_strips: dict[tuple[int, int], np.ndarray] = {}  # by the input range of the row
    upper_strips: dict[tuple[int, int], np.ndarray] = {}  # by the input range of the column
    for predicted in predicted_tiles:
        row, column = predicted.tile.row, predicted.tile.column
        _blend_strip(predicted.probability.T, column, left_strips, row.input_range)
        _blend_strip(predicted.probability, row, upper_strips, column.input_range)
        yield predicted


def _blend_strip(
    probability: np.ndarray, span: Span, strips: dict[tuple[int, int], np.ndarray], key: tuple[int, int]
) -> None:
    """Blend `strips[key]` into `probability` along its first axis, and replace it with the strip for the next tile."""
    if key in strips:
        own_strip = probability[span.leading_strip]
        own_strip += (strips[key] - own_strip) * _EARLIER_TILE_WEIGHTS[:, None]
    strips[key] = probability[span.trailing_strip].copy(order="K")


def _create_block(predicted: PredictedTile, window: Window, scene: RasterReader, resampler: Resampler) -> Block:
    relative_window = Window.from_slices(*get_relative_slices(window, predicted.tile.input_window))
    probability = resampler.resample_to_scene(predicted.probability, relative_window)
    if not predicted.has_nodata:
        return Block(window, probability, None)
    _, valid = scene.read_area(window) if scene.area else scene.read_raw(window)
    probability *= valid
    return Block(window, probability, valid)
