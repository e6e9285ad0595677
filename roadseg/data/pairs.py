"""An image with its label, and what the label readers need to know about the image."""

from dataclasses import dataclass, field
from typing import Protocol

from rasterio.windows import Window

from roadseg.data.labels.annotations import Annotation
from roadseg.files import FileInfo
from roadseg.geo.gdal import open_dataset
from roadseg.geo.georeferencing import Georeferencing
from roadseg.geo.grid import RasterGrid
from roadseg.geo.orientation import Orientation
from roadseg.geo.rasters import Raster, open_raster
from roadseg.geo.vector_formats import VECTOR_SUFFIXES


@dataclass(frozen=True)
class Pair:
    """An image file and its label.

    Attributes:
        image: The image.
        label: A raster, a georeferenced vector file, or the file that `annotation` comes from.
        in_val_directory: Whether the data set assigns the image to validation.
        extra_labels: Further rasters, whose roads are added to those of `label`.
        is_area_label: Whether `label` covers an area, and is not named after the image.
        annotation: The image's shapes in pixel coordinates, from a labeling tool.
    """

    image: FileInfo
    label: FileInfo
    in_val_directory: bool = False
    extra_labels: tuple[FileInfo, ...] = ()
    is_area_label: bool = False
    annotation: Annotation | None = None
    _headers: dict[str, tuple[str, Georeferencing, Orientation]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def has_vector_label(self) -> bool:
        """Whether the label is a georeferenced vector file."""
        return self.label.suffix in VECTOR_SUFFIXES and not self.annotation

    @property
    def raster_labels(self) -> tuple[FileInfo, ...]:
        """The label rasters, of which there are none for a vector label or an annotation."""
        return () if self.has_vector_label or self.annotation else (self.label, *self.extra_labels)

    def open_raster(self, file: FileInfo) -> Raster:
        """Open the image or a label raster. Its sidecars and EXIF tags, which are slow to read, are cached.

        Raises:
            DataError: The file is unreadable, exceeds a size limit, or refers to a remote resource.
        """
        if file.path in self._headers:
            driver, georeferencing, orientation = self._headers[file.path]
            return Raster(open_dataset(file.path, [driver]), file.path, georeferencing, orientation, [])
        raster = open_raster(file.path)
        if not raster.source_paths:
            self._headers[file.path] = raster.driver, raster.georeferencing, raster.orientation
        return raster


@dataclass
class Pairing:
    """The pairs of a data set, the errors that prevent training, and notes on the files that were skipped."""

    pairs: list[Pair] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Sample(Protocol):
    """A pair, with the extent, the georeferencing and the pixel size of its image."""

    pair: Pair
    window: Window
    grid: RasterGrid | None
    pixel_size_m: tuple[float, float] | None
