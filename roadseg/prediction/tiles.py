"""The positions of the overlapping tiles that cover a scene."""

from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from math import ceil, lcm

import numpy as np
from rasterio.windows import Window

from roadseg.geo.reader import RasterReader
from roadseg.geo.resampling import CELL_PX, Resampler
from roadseg.prediction.predictors import Predictor

# In working pixels. Neighboring tiles overlap by at least OVERLAP_PX, and a cosine taper joins them in the middle of
# the overlap. Outside the taper, each pixel comes from the tile that has more context around it.
OVERLAP_PX = 192
TAPER_PX = 32
# Before the taper lies a margin in which the later tile takes the values of the earlier one. The boundary between
# their outputs is in that margin, so both interpolate the same values.
MARGIN_PX = 32
BOUNDARY_OFFSET_PX = 28
STRIP_PX = MARGIN_PX + TAPER_PX
ORIGIN_ROUNDING_PX = 0.01  # origins often lie on whole or half pixels, where rounding errors must not decide


@dataclass(frozen=True)
class Span:
    """The extent of a tile along one axis.

    Attributes:
        input_range: The scene pixels that the tile reads.
        output_range: The scene pixels that are interpolated from the tile.
        length_px: The length of the tile in working pixels.
        leading_strip: The working pixels of the tile that are blended with the previous tile.
        trailing_strip: The working pixels of the tile that are blended into the next tile.
    """

    input_range: tuple[int, int]
    output_range: tuple[int, int]
    length_px: int
    leading_strip: slice = field(hash=False)
    trailing_strip: slice = field(hash=False)


@dataclass(frozen=True)
class Tile:
    """The position of one network input."""

    row: Span
    column: Span

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width in working pixels."""
        return self.row.length_px, self.column.length_px

    @property
    def input_window(self) -> Window:
        """The scene pixels that the tile reads."""
        return Window.from_slices(self.row.input_range, self.column.input_range, boundless=True)

    @property
    def output_window(self) -> Window:
        """The scene pixels that are interpolated from the tile."""
        return Window.from_slices(self.row.output_range, self.column.output_range)


def plan_spans(scene_length: int, cell_px: int, stride: int, max_tile_px: int) -> list[Span]:
    """Cover one axis with the fewest tiles, and make them as short as the overlap allows.

    Every tile starts on a whole cell and a whole stride, so the network sees the same pixels as in the whole scene.
    All have the same length after padding to the stride, because CUDA is slow to change shapes.

    Args:
        scene_length: The length of the axis in scene pixels.
        cell_px: The length of a resampling cell in scene pixels.
        stride: The network's stride.
        max_tile_px: The approximate upper limit of a tile's length in working pixels.
    """
    working_length = ceil(scene_length * CELL_PX / cell_px)
    padded_length = ceil(working_length / stride) * stride
    alignment = lcm(CELL_PX, stride)
    unit_count, remainder = divmod(padded_length - OVERLAP_PX, alignment)
    max_step_units = max(1, (max_tile_px - OVERLAP_PX) // alignment)
    tile_count = ceil(unit_count / max_step_units)
    if tile_count <= 1:
        return [Span((0, scene_length), (0, scene_length), working_length, slice(0), slice(0))]
    step_units = ceil(unit_count / tile_count)
    tile_px = step_units * alignment + OVERLAP_PX + remainder
    starts = [index * (unit_count - step_units) // (tile_count - 1) * alignment for index in range(tile_count)]
    seam_centers = [(start + tile_px + next_start) // 2 for start, next_start in pairwise(starts)]
    strip_starts = [center - TAPER_PX // 2 - MARGIN_PX for center in seam_centers]
    boundaries = [0, *((start + BOUNDARY_OFFSET_PX) * cell_px // CELL_PX for start in strip_starts), scene_length]

    def get_strip(seam_index: int, tile_start: int) -> slice:
        if seam_index not in range(len(strip_starts)):
            return slice(0)
        offset = strip_starts[seam_index] - tile_start
        return slice(offset, offset + STRIP_PX)

    return [
        Span(
            input_range=(start // CELL_PX * cell_px, min(scene_length, ceil((start + tile_px) / CELL_PX) * cell_px)),
            output_range=(boundaries[index], boundaries[index + 1]),
            length_px=min(tile_px, working_length - start),
            leading_strip=get_strip(index - 1, start),
            trailing_strip=get_strip(index, start),
        )
        for index, start in enumerate(starts)
    ]


def compute_grid_offsets(scene: RasterReader, resampler: Resampler, stride: int) -> tuple[int, int]:
    """Return how many rows and columns before the scene the tiles start, to lie on a grid that is fixed to the CRS.

    A strided network gives other probabilities for an input that is shifted by a pixel. On a fixed grid, it sees the
    same input wherever a scene was cut. Without georeferencing, the grid starts at the scene's corner.
    """
    origin_column, origin_row = ~scene.raster.transform @ (0, 0)
    periods = lcm(CELL_PX, stride) // CELL_PX * np.array([resampler.cell_height, resampler.cell_width])
    row_offset, column_offset = np.floor(ORIGIN_ROUNDING_PX - np.array([origin_row, origin_column])) % periods
    return int(row_offset), int(column_offset)


def _shift_span(span: Span, offset: int) -> Span:
    """Move `span` back by `offset` scene pixels. Its input may then start before the scene."""
    input_start, input_stop = (position - offset for position in span.input_range)
    output_start, output_stop = (max(0, position - offset) for position in span.output_range)
    return replace(span, input_range=(input_start, input_stop), output_range=(output_start, output_stop))


def plan_tiles(scene: RasterReader, window: Window, resampler: Resampler, predictor: Predictor) -> list[Tile]:
    """Return, in row-major order, the tiles of the whole scene that contribute to `window`."""
    axes = []
    lengths, cells_px = (scene.height, scene.width), (resampler.cell_height, resampler.cell_width)
    offsets = compute_grid_offsets(scene, resampler, predictor.stride) if predictor.crs_aligned else (0, 0)
    for length, cell_px, offset, (start, stop) in zip(lengths, cells_px, offsets, window.toranges(), strict=True):
        spans = plan_spans(length + offset, cell_px, predictor.stride, predictor.max_tile_px)
        spans = [_shift_span(span, offset) for span in spans]
        axes.append([span for span in spans if span.input_range[1] > start and span.output_range[0] < stop])
    return [Tile(row, column) for row, column in product(*axes)]
