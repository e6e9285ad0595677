"""The index of a validated data set, through which training reads images and labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from rasterio.windows import Window

from roadseg.data.labels.encoding import LabelEncoding, LabelHistogram
from roadseg.data.labels.inference import infer_label_encoding
from roadseg.data.labels.rasters import RasterLabel
from roadseg.data.labels.reader import LabelOptions, LabelReader
from roadseg.data.labels.shapes import MAX_ROAD_FRACTION
from roadseg.data.pairs import Pair
from roadseg.data.patches import PATCH_PX
from roadseg.errors import ConfigError, DataError, format_truncated_list
from roadseg.files import FileInfo
from roadseg.geo.grid import RasterGrid
from roadseg.geo.pixel_area import convert_window_to_box
from roadseg.geo.rasters import subdivide_window
from roadseg.geo.reader import NodataRules, RasterReader
from roadseg.geo.stretch import Stretch

if TYPE_CHECKING:
    from roadseg.geo.vector import VectorLabels

MAX_REGION_SIDE_PX = 2048  # a multiple of PATCH_PX, so that regions score as their whole image would
# `SampleRecord.checksum` samples larger files. Stored digests depend on these two values.
MAX_COMPLETE_IMAGE_BYTES = 2**20
MAX_COMPLETE_LABEL_BYTES = 16 * 2**20


@dataclass(frozen=True)
class ReadOptions(LabelOptions):
    """The `data.*` settings that determine how files are read. `conf/data/default.yaml` documents them."""

    images: str | None = None
    labels: str | None = None
    bands: list[int] | None = None
    pixel_size: float | None = None

    def __post_init__(self) -> None:
        if bool(self.images) != bool(self.labels):
            raise ConfigError(
                "data.images and data.labels require each other; give both, such as 'photos/*.jpg' and 'truth/*.png'"
            )


@dataclass(eq=False)
class SampleRecord:
    """An image and its label, with the facts from their headers.

    Attributes:
        pair: The files.
        window: The whole image.
        band_count: The number of bands in the image file.
        dtype: The image's data type.
        grid: The image's georeferencing, if it has any.
        pixel_size_m: The width and height of a pixel, if they are known.
        checksum: Sampled checksums of the image and the label.
        content: A digest that is equal for images with equal pixels, whatever their file format.
        nodata_rules: The image's nodata rules, cached for a large scene, where detecting them is slow.
        labeled_area: The labeled part of the image in pixel coordinates, or None if all of it is labeled.
    """

    pair: Pair
    window: Window
    band_count: int
    dtype: str
    grid: RasterGrid | None
    pixel_size_m: tuple[float, float] | None
    checksum: str
    content: str
    nodata_rules: NodataRules | None = None
    labeled_area: shapely.Geometry | None = None

    @property
    def name(self) -> str:
        """The image's path relative to the data set's root."""
        return self.pair.image.name

    @property
    def whole_region(self) -> "Region":
        """The region of the whole image."""
        return Region(self, self.window)

    @property
    def labeled_region(self) -> "Region":
        """The smallest region that holds the labeled part of the image."""
        if self.labeled_area is None:
            return self.whole_region
        left, top, right, bottom = map(round, self.labeled_area.bounds)
        return Region(self, Window(left, top, right - left, bottom - top))


@dataclass(frozen=True)
class Region:
    """A whole image, or a window of one."""

    record: SampleRecord
    window: Window

    @property
    def pixel_count(self) -> int:
        """The number of pixels in the window."""
        return int(self.window.width * self.window.height)

    @property
    def labeled_pixel_count(self) -> int:
        """The number of pixels of the window that lie in the labeled area."""
        if self.record.labeled_area is None:
            return self.pixel_count
        return round(self.record.labeled_area.intersection(convert_window_to_box(self.window)).area)

    @property
    def name(self) -> str:
        """The image's name, followed for a part of the image by its column, row, width and height."""
        if self.window == self.record.window:
            return self.record.name
        return f"{self.record.name}#xywh={','.join(map(str, self.window.flatten()))}"

    def subdivide(self, max_side_px: int = MAX_REGION_SIDE_PX) -> list["Region"]:
        """Return equal parts of at most `max_side_px` a side that start on whole patches, except unlabeled ones."""
        width = _compute_part_length(self.window.width, max_side_px)
        height = _compute_part_length(self.window.height, max_side_px)
        parts = [Region(self.record, window) for window in subdivide_window(self.window, width, height)]
        return [part for part in parts if part.labeled_pixel_count] or parts[:1]


def _compute_part_length(length_px: int, max_length_px: int) -> int:
    part_count = ceil(length_px / max_length_px)
    return PATCH_PX * ceil(length_px / part_count / PATCH_PX)


@lru_cache(maxsize=8)
def open_vector_labels(file: FileInfo) -> "VectorLabels":
    """Read a vector file through a cache. Each command clears the cache first, because the file may have changed."""
    from roadseg.geo.vector import VectorLabels  # slow to import, and most data sets have no vector labels

    return VectorLabels(file)


@dataclass
class DatasetIndex:
    """The samples of a data set, and the decisions that hold for all of them. `scan_dataset` creates it.

    Attributes:
        read_options: How the files are read.
        records: The samples, sorted by name.
        encoding: The encoding of the raster labels, if there are any.
        stretch: The value range of each band, unless the images are 8-bit.
        pixel_size_m: The median pixel size, if it is known.
        summary: Facts about the data set, by heading, for users to read.
        notes: Messages about files and features that were skipped or repaired.
        errors: Messages about problems that prevent training.
        label_reader: The reader of the labels, unless they have errors.
        sampled_histograms: What `encoding` was inferred from, if that was only a sample of the labels.
    """

    read_options: ReadOptions
    records: list[SampleRecord]
    encoding: LabelEncoding | None = None
    stretch: Stretch | None = None
    pixel_size_m: float | None = None
    summary: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    label_reader: LabelReader | None = None
    sampled_histograms: list[LabelHistogram] = field(default_factory=list)

    def raise_for_errors(self, root: Path) -> None:
        """Raise a DataError that lists the errors of the data set at `root`, if there are any."""
        if not self.errors:
            return
        count = f"{len(self.errors)} errors" if len(self.errors) > 1 else "an error"
        notes = [f"({note})" for note in self.notes]  # a skipped file is often the cause
        raise DataError("\n  ".join([f"{root} has {count}:", *self.errors, *notes]))

    def require_roads(self, regions: list[Region], purpose: str) -> None:
        """Raise a DataError if `regions`, which are used for `purpose`, are not empty and have no labeled road."""
        parts = (part for region in regions for part in region.subdivide())
        if not regions or any(self.read(part)[1].any() for part in parts):
            return
        names = format_truncated_list([region.name for region in regions], 3)
        raise DataError(
            f"the {purpose} area has no labeled road ({names}); give the labeled polygons with data.aoi, "
            "or choose another data.fold, data.split_seed or data.val_fraction"
        )

    @contextmanager
    def open(self, record: SampleRecord) -> Iterator[RasterReader]:
        """Open the image of `record` with the data set's bands and stretch."""
        with RasterReader(record.pair.open_raster(record.pair.image), self.read_options.bands) as scene:
            if self.stretch:
                scene.stretch = self.stretch
            if not scene.is_small:
                scene.nodata_rules = record.nodata_rules = record.nodata_rules or scene.nodata_rules
            yield scene

    def get_vector_labels(self, record: SampleRecord) -> "VectorLabels":
        """Return the road geometries of a record whose label is a vector file."""
        assert self.label_reader and self.label_reader.vectors
        return self.label_reader.vectors.files[record.pair.label]

    def read(self, region: Region) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read the image and the label of `region`.

        Returns:
            The (H, W, 3) uint8 pixels, and the two arrays that `read_label` returns.

        Raises:
            DataError: A file is corrupt, or the label holds an unexpected value.
        """
        with self.open(region.record) as scene:
            pixels, valid = scene.read(region.window)
        road, valid = self.read_label(region, valid)
        return pixels, road, valid

    def read_label(self, region: Region, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read the label of `region`.

        Args:
            region: The pixels to read.
            valid: An (H, W) bool array that is False where there is no imagery.

        Returns:
            Two (H, W) bool arrays: road, and `valid` without the unlabeled pixels.

        Raises:
            DataError: The label is corrupt, or holds an unexpected value.
        """
        assert self.label_reader
        road, valid = self.label_reader.read(region.record, region.window, valid, self.encoding)
        if self.sampled_histograms and region.window == region.record.window:
            self._verify_encoding(region, road, valid)
        return road, valid

    def _verify_encoding(self, region: Region, road: np.ndarray, valid: np.ndarray) -> None:
        """Raise the DataError that a complete scan would, if a mask is inverted or is a 0/1 mask among soft ones."""
        assert self.encoding
        road_count = np.count_nonzero(road)
        may_be_dim = self.encoding.threshold is not None and not road_count
        if not may_be_dim and road_count <= MAX_ROAD_FRACTION * np.count_nonzero(valid):
            return
        histograms = list(self.sampled_histograms)
        sampled_paths = {histogram.name for histogram in histograms}
        for file in region.record.pair.raster_labels:
            if file.path not in sampled_paths:
                with region.record.pair.open_raster(file) as raster:
                    histograms += RasterLabel(raster, region.record).compute_histograms(region.window, valid)
        infer_label_encoding(histograms, None, self.read_options.label_threshold, self.encoding.ignored_values)
