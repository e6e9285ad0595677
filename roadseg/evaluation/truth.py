"""The ground truth of an evaluation, which is read and checked as training labels are."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.windows import Window

from roadseg.data.index import open_vector_labels
from roadseg.data.labels.rasters import locate_label
from roadseg.data.labels.reader import LabelOptions, LabelReader
from roadseg.data.pairing.naming import compute_path_key
from roadseg.data.pairs import Pair
from roadseg.errors import DataError, format_truncated_list
from roadseg.evaluation.matching import EvaluationPair, is_vector
from roadseg.evaluation.report import MAX_IMAGE_SIDE_PX
from roadseg.files import FileInfo
from roadseg.geo.grid import PixelGrid, RasterGrid
from roadseg.geo.rasters import is_same_grid
from roadseg.parallel import Item, Result, map_collecting_errors

if TYPE_CHECKING:
    from roadseg.geo.vector import GeometrySet

CANVAS_MARGIN_M = 10
MAX_CANVAS_SIDE_M = 2e6
MIN_COVERED_FRACTION = 0.999
MIN_MOSAIC_AREA_RATIO = 1.9  # a mosaic holds at least two tiles


@dataclass
class TruthSample:
    """The ground truth of one prediction, on the grid that the pair is scored on.

    Attributes:
        pair: The label, with the image or else the prediction.
        window: The whole grid.
        grid: The georeferencing or, for a vector label, the grid in pixels. Two vector files have none at first.
        pixel_size_m: The width and height of a pixel, if they are known.
        is_covered: Whether the label covers any part of the grid.
    """

    pair: Pair
    window: Window
    grid: RasterGrid | None
    pixel_size_m: tuple[float, float] | None
    is_covered: bool = True

    def assign_canvas(self, layers: Sequence["GeometrySet"], pixel_size_m: float | None) -> None:
        """Give two vector files a grid that covers `layers`. It is a metric frame for APLS, and the report's image.

        Raises:
            DataError: The layers are too far apart, or are in pixels of an unknown size.
        """
        self.grid = _create_canvas_grid([layer for layer in layers if len(layer.geometries)], pixel_size_m)
        self.window = Window(0, 0, self.grid.width, self.grid.height)
        self.pixel_size_m = self.grid.pixel_size_m
        if isinstance(self.grid, PixelGrid) and not pixel_size_m:
            raise DataError(_format_scale_error(self.pair.label))


def read_truth_sample(pair: EvaluationPair, pixel_size_m: float | None) -> TruthSample:
    """Read the headers of the rasters of `pair`. The grid is the image's, or the prediction's, or else the truth's.

    Raises:
        DataError: A raster is unreadable, the grids do not fit, or a vector file has no scale in meters.
    """
    files = [file for file in (pair.image, pair.predicted) if file and not is_vector(file)]
    shape, grid = _read_common_grid(pair, files)
    if not grid and pair.labels.raster_labels:
        if pair.labels.is_area_label:
            raise DataError(f"{pair.predicted.path} has no georeferencing, by which to find it in {pair.truth.path}")
        shape, grid = _read_common_grid(pair, [*files, pair.truth])
    height, width = shape
    given_size_m = (pixel_size_m, pixel_size_m) if pixel_size_m else None
    sample = TruthSample(pair.labels, Window(0, 0, width, height), grid, grid.pixel_size_m if grid else given_size_m)
    if not width:
        return sample
    if not sample.pixel_size_m and (pair.labels.has_vector_label or is_vector(pair.predicted)):
        raise DataError(_format_scale_error(pair.predicted if is_vector(pair.predicted) else pair.truth))
    if not grid and pair.labels.has_vector_label:
        sample.grid = PixelGrid.from_size(width, height, pixel_size_m)

    footprint = locate_label(sample)
    if footprint is not None:
        sample.is_covered = footprint.area > 0
        if grid and not pair.image and not pair.labels.is_area_label:
            _require_matching_extent(pair, grid, footprint.area / (width * height))
    return sample


def _require_matching_extent(pair: EvaluationPair, grid: RasterGrid, covered_fraction: float) -> None:
    """Refuse a shifted or cropped prediction. The truth may differ in resolution, or be a mosaic of a larger area."""
    _, truth_grid = _read_common_grid(pair, [pair.truth])
    assert truth_grid
    truth_area_m2, area_m2 = (each.width * each.height * np.prod(each.pixel_size_m) for each in (truth_grid, grid))
    has_own_name = compute_path_key(pair.truth)[1] != compute_path_key(pair.predicted)[1]
    is_mosaic = has_own_name and truth_area_m2 >= MIN_MOSAIC_AREA_RATIO * area_m2
    if covered_fraction < MIN_COVERED_FRACTION or not (is_mosaic or area_m2 >= MIN_COVERED_FRACTION * truth_area_m2):
        raise DataError(
            f"{pair.predicted.path} and {pair.truth.path} are on different grids with different extents; "
            "export both with one extent"
        )


def _format_scale_error(file: FileInfo) -> str:
    return f"{file.path} needs a scale in meters; use georeferenced files, or set --pixel-size"


def _read_common_grid(pair: EvaluationPair, files: list[FileInfo]) -> tuple[tuple[int, int], RasterGrid | None]:
    """Return the shape and the georeferencing that the rasters share. Without rasters, the shape is (0, 0)."""
    with ExitStack() as stack:
        rasters = [stack.enter_context(pair.labels.open_raster(file)) for file in files]
        for first, second in combinations(rasters, 2):
            if not is_same_grid(first, second):
                names = " and ".join(f"{raster.name} ({raster.width}x{raster.height})" for raster in (first, second))
                raise DataError(f"{names} are on different grids; export both with one size, extent and CRS")
        shape = rasters[0].shape if rasters else (0, 0)
        return shape, next(filter(None, map(RasterGrid.from_raster, rasters)), None)


def _create_canvas_grid(layers: list["GeometrySet"], pixel_size_m: float | None) -> RasterGrid:
    if not layers:
        return RasterGrid("canvas", CRS.from_epsg(3857), Affine.scale(1, -1), 1, 1)
    if any(layer.in_pixels for layer in layers):
        _, _, right, bottom = shapely.total_bounds(np.concatenate([layer.geometries for layer in layers]))
        return PixelGrid.from_size(int(right) + 1, int(bottom) + 1, pixel_size_m)
    longitude, latitude = layers[-1].project_coordinates("EPSG:4326")[0]
    if not abs(latitude) <= 90:
        raise DataError(f"{layers[-1].path} has coordinates outside its CRS; check its CRS and axis order")
    crs = CRS.from_dict(proj="aeqd", lon_0=longitude, lat_0=latitude, datum="WGS84")
    points = np.vstack([layer.project_coordinates(crs.to_wkt()) for layer in layers])
    left, bottom = points.min(axis=0) - CANVAS_MARGIN_M
    right, top = points.max(axis=0) + CANVAS_MARGIN_M
    side_m = max(right - left, top - bottom)
    if not side_m < MAX_CANVAS_SIDE_M:  # also if it is NaN
        names = " and ".join(layer.path for layer in layers)
        raise DataError(f"{names} span over {MAX_CANVAS_SIDE_M / 1000:,.0f} km; check their CRS")
    step_m = side_m / MAX_IMAGE_SIDE_PX
    width = int((right - left) / step_m) + 1
    height = int((top - bottom) / step_m) + 1
    return RasterGrid("canvas", crs, Affine(step_m, 0, left, 0, -step_m, top), width, height)


def load_truth(
    pairs: Sequence[EvaluationPair], options: LabelOptions, aoi_file: FileInfo | None, pixel_size_m: float | None
) -> tuple[dict[EvaluationPair, TruthSample], LabelReader]:
    """Load and check the ground truth.

    Args:
        pairs: The pairs to score.
        options: How the ground truth is read.
        aoi_file: The area to score.
        pixel_size_m: The pixel size of files without georeferencing.

    Returns:
        The sample of each pair that has labeled pixels, and the reader of their labels.

    Raises:
        ConfigError: An option is malformed, or does not apply to this ground truth.
        DataError: A file is unreadable or ambiguous, or does not fit its counterpart.
    """
    samples = dict(
        zip(pairs, map_reporting_errors(lambda pair: read_truth_sample(pair, pixel_size_m), pairs), strict=True)
    )
    without_raster = {pair: sample for pair, sample in samples.items() if not sample.window.width}
    if aoi_file and without_raster:  # so that only that area of a large extract is read
        from roadseg.geo.vector import Area

        area = Area.from_file(aoi_file)
        for sample in without_raster.values():
            sample.assign_canvas([area], pixel_size_m)
    reader = LabelReader(list(samples.values()), options, aoi_file)
    for pair, sample in without_raster.items():
        if not sample.grid and reader.vectors:
            sample.assign_canvas([open_vector_labels(pair.predicted), reader.vectors.files[pair.truth]], pixel_size_m)

    areas = {pair: reader.clip_area(sample) for pair, sample in samples.items() if sample.is_covered}
    labeled = {pair: samples[pair] for pair, area in areas.items() if area is None or not area.is_empty}
    if not labeled:
        raise DataError(f"{pairs[0].truth.path} overlaps no prediction; check the georeferencing of both")
    uncovered_names = [pair.name for pair, sample in samples.items() if not sample.is_covered]
    if uncovered_names:
        reader.notes.append(f"not scored, because they lie outside the truth: {format_truncated_list(uncovered_names)}")
    return labeled, reader


def map_reporting_errors(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` in threads, or raise one DataError that lists the errors of all of them."""
    errors: list[str] = []
    results = map_collecting_errors(function, items, errors)
    if errors:
        raise DataError("\n  ".join(sorted(set(errors))))
    return results
