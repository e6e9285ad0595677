"""The one reader of labels in every format, which `check`, `train` and `evaluate` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from rasterio.windows import Window

from roadseg.data.labels.annotations import select_classes
from roadseg.data.labels.encoding import LABEL_THRESHOLD
from roadseg.data.labels.rasters import Encoding, RasterLabel
from roadseg.data.labels.values import ValueChoice
from roadseg.data.pairs import Sample
from roadseg.errors import ConfigError, DataError, format_truncated_list
from roadseg.files import FileInfo, get_file_info
from roadseg.geo.bands import select_preview_bands
from roadseg.geo.reader import RasterReader
from roadseg.geo.vector_formats import ROAD_WIDTH_M

if TYPE_CHECKING:  # these are slow to import, and most data sets have no vector files
    from roadseg.data.labels.vectors import VectorLabelSet
    from roadseg.geo.vector import Area

WHOLE_IMAGERY = "all"  # as `aoi`, it states that the labels cover all of the imagery


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """The settings that determine how labels are read. `conf/data/default.yaml` documents them."""

    road_value: ValueChoice = None
    ignore_value: ValueChoice = None
    label_threshold: float = LABEL_THRESHOLD
    road_width_m: float | None = None
    layer: str | None = None
    where: str | None = None
    aoi: str | None = None


def find_aoi_file(aoi: str | None, files: Sequence[FileInfo] = ()) -> FileInfo | None:
    """Return the file that `aoi` names, relative to the working directory or else among a data set's `files`.

    Raises:
        DataError: There is no such file.
    """
    if aoi is None or aoi == WHOLE_IMAGERY:
        return None
    path = Path(aoi).expanduser()
    if path.exists():
        return get_file_info(path)
    file = next((file for file in files if file.name == path.as_posix()), None)
    if file is None:
        raise DataError(
            f"the area of interest {aoi} does not exist; give a vector file of polygons, or '{WHOLE_IMAGERY}'"
        )
    return file


class LabelReader:
    """Reads the road and the labeled pixels of a set of samples. Creating it loads and checks their vector files.

    Args:
        samples: The samples.
        options: How the labels are read.
        aoi_file: The polygons outside which nothing is labeled, from `find_aoi_file`.

    Attributes:
        vectors: The vector labels, if there are any.
        aoi: The area of interest, if there is one.
        road_classes: The classes of the annotations that are road.
        ignored_classes: The classes of the annotations that are unlabeled.
        notes: Messages about what was skipped or repaired.

    Raises:
        ConfigError: An option is malformed, or does not apply to these labels.
        DataError: The labels are corrupt or ambiguous, or no image lies in the labeled area.
    """

    def __init__(self, samples: Sequence[Sample], options: LabelOptions, aoi_file: FileInfo | None = None) -> None:
        self.options = options
        self.aoi_file = aoi_file
        self.vectors: VectorLabelSet | None = None
        self.aoi: Area | None = None
        self.notes: list[str] = []
        annotations = [sample.pair.annotation for sample in samples if sample.pair.annotation]
        self.road_classes, self.ignored_classes = select_classes(annotations, options.road_value, options.ignore_value)
        vector_samples = [sample for sample in samples if sample.pair.has_vector_label]
        if vector_samples:
            self._load_vectors(vector_samples)
        elif samples and (options.layer or options.where):
            raise ConfigError(
                f"layer and where select the features of a vector file, but {samples[0].pair.label.path} is not one; "
                "choose a class with road_value"
            )
        if aoi_file:
            self._load_aoi(aoi_file, samples)
        self._report_unlabeled_imagery(samples)

    def _load_vectors(self, samples: Sequence[Sample]) -> None:
        from roadseg.data.labels.vectors import load_vector_labels

        self.vectors = load_vector_labels(samples, self.options.layer, self.options.where)
        self.notes += self.vectors.notes
        if not self.options.aoi:
            self.vectors.infer_coverage([sample for sample in samples if sample.grid], _read_validity)

    def _load_aoi(self, file: FileInfo, samples: Sequence[Sample]) -> None:
        from roadseg.geo.vector import Area

        self.aoi = Area.from_file(file)
        for sample in samples:
            if not sample.grid and not sample.pair.has_vector_label:
                raise DataError(f"{sample.pair.image.path} has no georeferencing, which the area {file.path} requires")

    def _report_unlabeled_imagery(self, samples: Sequence[Sample]) -> None:
        pixel_counts = np.array([sample.window.width * sample.window.height for sample in samples])
        areas = map(self.clip_area, samples)
        fractions = np.array(
            [1 if area is None else area.area / count for area, count in zip(areas, pixel_counts, strict=True)]
        )
        if (fractions.round(3) == 1).all():
            return
        source = self.aoi.path if self.aoi else "the extent of the vector labels"
        if not fractions.any():
            raise DataError(f"{source} overlaps no image; check its CRS and axis order")
        outside_fraction = 1 - np.average(fractions, weights=pixel_counts)
        note = f"{outside_fraction:.1%} of the imagery lies outside {source}, and is ignored"
        outside_names = [
            sample.pair.image.name for sample, fraction in zip(samples, fractions, strict=True) if not fraction
        ]
        if outside_names:
            note += f", including all of {format_truncated_list(outside_names)}"
        if not self.aoi:
            note += f"; if it is labeled and has no roads, set data.aoi={WHOLE_IMAGERY} (--aoi in evaluate)"
        self.notes.append(note)

    def get_area(self, sample: Sample) -> "Area | None":
        """Return the area outside which `sample` is unlabeled, or None if there is no such limit."""
        return self.aoi or (self.vectors.areas.get(sample.pair.label) if self.vectors else None)

    def clip_area(self, sample: Sample) -> shapely.Geometry | None:
        """Return the labeled part of the image in pixels, which may be empty, or None if there is no limit."""
        if self.vectors and sample.pair in self.vectors.outside_pairs:
            return shapely.Polygon()
        area = self.get_area(sample)
        if not area or not sample.grid:
            return None
        pixel_size_m = np.array(sample.grid.pixel_size_m)
        polygons_px = shapely.transform(area.clip(sample.grid, sample.window), lambda points: points / pixel_size_m)
        return shapely.Polygon() if polygons_px.buffer(-0.5).is_empty else polygons_px  # it may only touch the image

    def limit_to_area(self, sample: Sample, window: Window, valid: np.ndarray) -> np.ndarray:
        """Return the (H, W) array `valid` of a `window`, without the pixels outside the labeled area."""
        area = self.get_area(sample)
        return valid & area.rasterize(sample.grid, window) if area and sample.grid else valid

    def read(
        self, sample: Sample, window: Window, valid: np.ndarray, encoding: Encoding | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read the label of a window.

        Args:
            sample: The sample.
            window: The pixels of the image to read.
            valid: An (H, W) bool array that is False where there is no imagery.
            encoding: The encoding of the sample's label rasters, if it has any.

        Returns:
            Two (H, W) bool arrays: road, and `valid` without the unlabeled pixels.

        Raises:
            DataError: The label is corrupt, or holds an unexpected value.
        """
        pair = sample.pair
        valid = self.limit_to_area(sample, window, valid)
        if pair.has_vector_label:
            assert self.vectors and sample.grid
            road = self.vectors.files[pair.label].rasterize(sample.grid, window, self.options.road_width_m)
        elif pair.annotation:
            width_m = self.options.road_width_m or ROAD_WIDTH_M
            width_px = width_m / float(np.mean(sample.pixel_size_m)) if sample.pixel_size_m else None
            road = pair.annotation.rasterize(self.road_classes, window, width_px)
            valid = valid & ~pair.annotation.rasterize(self.ignored_classes, window, width_px)
        else:
            assert encoding
            road, valid = _read_rasters(sample, window, valid, encoding)
        return road & valid, valid

    def describe_shapes(self) -> list[str]:
        """Return how the vector labels and the annotations are read, for users."""
        descriptions = []
        if self.vectors and self.vectors.has_widths and not self.options.road_width_m:
            descriptions.append("vector, lines rasterized by their width, lanes or OpenStreetMap class")
        elif self.vectors:
            descriptions.append(f"vector, lines rasterized {self.options.road_width_m or ROAD_WIDTH_M:g} m wide")
        if self.road_classes:
            descriptions.append(f"annotations of the class {' and '.join(map(repr, sorted(self.road_classes)))}")
        return descriptions


def _read_rasters(
    sample: Sample, window: Window, valid: np.ndarray, encoding: Encoding
) -> tuple[np.ndarray, np.ndarray]:
    """Return the union of the roads, and of the labeled pixels, of the sample's label rasters."""
    road, is_labeled = np.zeros_like(valid), np.zeros_like(valid)
    for file in sample.pair.raster_labels:
        with sample.pair.open_raster(file) as raster:
            file_road, file_is_labeled = RasterLabel(raster, sample).read(window, valid, encoding)
        road |= file_road
        is_labeled |= file_is_labeled
    return road, is_labeled


def _read_validity(sample: Sample, windows: Sequence[Window]) -> list[bool]:
    raster = sample.pair.open_raster(sample.pair.image)
    if raster.count == 1 and raster.dtypes[0] == "uint8":  # it may be a predicted mask, whose black is not nodata
        with raster:
            return [bool(raster.dataset_mask(window=window).any()) for window in windows]
    with RasterReader(raster, select_preview_bands(raster)) as scene:
        return [bool(scene.read_raw(window)[1].any()) for window in windows]
