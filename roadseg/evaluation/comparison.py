"""Scoring one prediction against its ground truth. Each is a mask or a vector file."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from rasterio.windows import Window, union

from roadseg.data.index import MAX_REGION_SIDE_PX, open_vector_labels
from roadseg.data.labels.reader import LabelReader
from roadseg.data.masks import MaskEncoding, read_mask
from roadseg.evaluation.apls import SNAP_DISTANCE_M
from roadseg.evaluation.centerlines import (
    CLIP_MARGIN_M,
    clip_centerlines,
    count_apls,
    polygonize_nodata,
    trace_centerlines,
)
from roadseg.evaluation.matching import EvaluationPair, is_vector
from roadseg.evaluation.metrics import count_all
from roadseg.evaluation.report import Example
from roadseg.evaluation.truth import TruthSample
from roadseg.files import FileInfo
from roadseg.geo.bands import select_preview_bands
from roadseg.geo.grid import PixelGrid
from roadseg.geo.rasters import expand_window, get_relative_slices, open_raster, subdivide_window
from roadseg.geo.reader import RasterReader
from roadseg.geo.writer import ORIGIN_TAG
from roadseg.graph.features import read_mask_provenance
from roadseg.graph.skeleton import MaskSource

if TYPE_CHECKING:
    from roadseg.geo.vector import VectorLabels

HALO_PX = 128  # context for thinning and dilation around each window; a multiple of the patch size
BACKGROUND_GRAY = 235
MIN_GRAPH_AGREEMENT = 0.75  # the fraction of a road graph that must be near its mask's centerlines, and conversely

Masks = tuple[np.ndarray, np.ndarray, np.ndarray]  # the predicted road, the true road and the valid pixels


@dataclass(frozen=True)
class EvaluationOptions:
    """How the files of every pair are read and scored. The encodings are indexed by path."""

    predicted_encodings: dict[str, MaskEncoding]
    truth_encodings: dict[str, MaskEncoding]
    truth_samples: dict[EvaluationPair, TruthSample]
    label_reader: LabelReader
    snap_distance_m: float


@dataclass
class PairResult:
    """The outcome of scoring one pair.

    Attributes:
        worst_window: The window with the most misclassified pixels.
        counts: The input of `compute_metrics`.
        excluded_pixel_count: The number of nodata pixels, which no metric includes.
        is_graph_stale: Whether the vector file next to the predicted mask describes another mask, and was ignored.
    """

    worst_window: Window
    counts: Counter[str] = field(default_factory=Counter)
    excluded_pixel_count: int = 0
    is_graph_stale: bool = False


class Comparison(ExitStack):
    """The open files of a pair, on a common grid. Use it as a context manager.

    Raises:
        DataError: A file is unreadable.
    """

    def __init__(self, pair: EvaluationPair, options: EvaluationOptions) -> None:
        super().__init__()
        self.pair = pair
        self.options = options
        files = [file for file in (pair.predicted, pair.image) if file]
        self._rasters = {file: self.enter_context(open_raster(file.path)) for file in files if not is_vector(file)}
        self._image_reader = None
        if pair.image:
            image = self._rasters[pair.image]
            self._image_reader = RasterReader(image, select_preview_bands(image))
        self._truth = options.truth_samples[pair]
        self.window = self._truth.window
        pixel_size_m = self._truth.pixel_size_m
        self.grid = self._truth.grid or PixelGrid.from_size(
            self.window.width, self.window.height, pixel_size_m[0] if pixel_size_m else None
        )
        self._provenance = None if is_vector(pair.predicted) else self._rasters[pair.predicted].tags().get(ORIGIN_TAG)
        self._nodata_polygons: list[shapely.Polygon] = []
        self._cached_masks: tuple[Window, Masks] | None = None

    def compute_counts(self) -> PairResult:
        """Compute the counts of every metric that the files allow."""
        result = PairResult(self.window)
        if not is_vector(self.pair.predicted) or not self.pair.labels.has_vector_label:
            self._count_pixels(result)
        elif area := self.options.label_reader.get_area(self._truth):
            width_m, height_m = np.multiply(self.grid.pixel_size_m, (self.window.width, self.window.height))
            outside = shapely.box(0, 0, width_m, height_m).difference(
                area.clip(self.grid, self.window).buffer(CLIP_MARGIN_M)
            )
            self._nodata_polygons.append(outside)
        if self._truth.pixel_size_m:
            predicted_lines, result.is_graph_stale = self._read_predicted_centerlines()
            true_lines = self._read_true_centerlines()
            result.counts.update(count_apls(predicted_lines, true_lines, self.options.snap_distance_m))
        return result

    def build_example(self, window: Window, caption: str) -> Example:
        """Return `window` as an example for the report."""
        predicted, truth, valid = self._read_masks(window)
        if self._image_reader:
            pixels, _ = self._image_reader.read(window)
        else:
            pixels = np.full((*valid.shape, 3), BACKGROUND_GRAY, np.uint8)
        return Example(self.pair.name, caption, pixels, predicted, truth, valid, has_imagery=bool(self._image_reader))

    def _count_pixels(self, result: PairResult) -> None:
        max_error_count = -1
        for window in subdivide_window(self.window, MAX_REGION_SIDE_PX, MAX_REGION_SIDE_PX):
            padded_window = expand_window(window, HALO_PX, self.window)
            predicted, truth, valid = self._read_masks(padded_window)
            counts = count_all(predicted, truth, valid, core=get_relative_slices(window, padded_window))
            self._nodata_polygons += polygonize_nodata(valid, padded_window, self.grid.pixel_size_m)
            result.counts.update(counts)
            result.excluded_pixel_count += window.width * window.height - counts["pixels"]
            error_count = counts["predicted"] + counts["true"] - 2 * counts["both"]
            if error_count > max_error_count:
                max_error_count = error_count
                result.worst_window = window

    def _read_masks(self, window: Window) -> Masks:
        """Return the masks of `window`. The last decoded window is cached, because tracing reads it four more times."""
        if not self._cached_masks or union(self._cached_masks[0], window) != self._cached_masks[0]:
            self._cached_masks = window, self._decode_masks(window)
        cached_window, (predicted, truth, valid) = self._cached_masks
        slices = get_relative_slices(window, cached_window)
        return predicted[slices], truth[slices], valid[slices]

    def _decode_masks(self, window: Window) -> Masks:
        predicted, predicted_valid = self._read_prediction(window)
        if self._image_reader:
            _, valid = self._image_reader.read_raw(window)
        else:
            # Our own predictions carry their image's nodata. In any other prediction, nodata could hide missed road.
            valid = predicted_valid if self._provenance else np.ones_like(predicted)
        encoding = self.options.truth_encodings.get(self.pair.truth.path)
        truth, valid = self.options.label_reader.read(self._truth, window, valid, encoding)
        return predicted & valid, truth, valid

    def _read_prediction(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        file = self.pair.predicted
        if is_vector(file):
            road = open_vector_labels(file).rasterize(self.grid, window, self.options.label_reader.options.road_width_m)
            return road, np.ones_like(road)
        return read_mask(self._rasters[file], self.options.predicted_encodings[file.path], window)

    def _read_predicted_road(self, window: Window) -> np.ndarray:
        predicted, _, _ = self._read_masks(window)
        return predicted * np.uint8(255)

    def _read_true_road(self, window: Window) -> np.ndarray:
        _, truth, _ = self._read_masks(window)
        return truth * np.uint8(255)

    def _read_true_centerlines(self) -> np.ndarray:
        vectors = self.options.label_reader.vectors
        roads = vectors.files.get(self.pair.truth) if vectors else None
        return self._extract_centerlines(self.pair.truth, roads, self._read_true_road)

    def _read_centerlines(self, predicted_file: FileInfo) -> np.ndarray:
        roads = open_vector_labels(predicted_file) if is_vector(predicted_file) else None
        return self._extract_centerlines(predicted_file, roads, self._read_predicted_road)

    def _extract_centerlines(
        self, file: FileInfo, roads: "VectorLabels | None", read_road: Callable[[Window], np.ndarray]
    ) -> np.ndarray:
        lines = clip_centerlines(roads, self.grid, self.window, self._nodata_polygons) if roads else None
        if lines is not None:
            return lines
        return trace_centerlines(MaskSource(file.path, self.window, read_road), self.grid.pixel_size_m)

    def _read_predicted_centerlines(self) -> tuple[np.ndarray, bool]:
        """Return the predicted lines, and whether the mask was traced because its road graph describes another mask."""
        mask, graph = self.pair.predicted, self.pair.predicted_graph
        if not graph:
            return self._read_centerlines(mask), False
        graph_lines = self._read_centerlines(graph)
        recorded_provenance = read_mask_provenance(Path(graph.path)) if self._provenance else None
        if recorded_provenance and recorded_provenance == self._provenance:
            return graph_lines, False
        mask_lines = self._read_centerlines(mask)
        agreement = min(_measure_agreement(graph_lines, mask_lines), _measure_agreement(mask_lines, graph_lines))
        if recorded_provenance or agreement < MIN_GRAPH_AGREEMENT:
            return mask_lines, True
        return graph_lines, False


def _measure_agreement(lines: np.ndarray, reference_lines: np.ndarray) -> float:
    """Return the fraction of `lines` within the snap distance of `reference_lines`."""
    points = shapely.points(shapely.get_coordinates(shapely.segmentize(lines, SNAP_DISTANCE_M)))
    if not len(points):
        return 1.0
    near_points, _ = shapely.STRtree(reference_lines).query_nearest(points, SNAP_DISTANCE_M, all_matches=False)
    return len(near_points) / len(points)
