"""A picklable description of a scene, from which each process opens its own reader."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from roadseg.geo.rasters import open_mosaic, open_raster
from roadseg.geo.reader import NodataRules, RasterReader
from roadseg.geo.stretch import Stretch

if TYPE_CHECKING:
    from roadseg.geo.pixel_area import PixelArea


@dataclass(frozen=True)
class RasterSource:
    """A scene, and the decisions that every reader of it must share.

    Attributes:
        path: The path as GDAL accepts it.
        bands: Three 1-based band indices, or None for red, green and blue.
        stretch: The conversion to 8 bits, or None to compute it from the scene.
        nodata_rules: The undeclared nodata, or None to detect it in the scene.
        area: The only part of the scene that is of interest, or None for all of it.
        overview_factor: The reduction of the overview to read, or 1 for the full resolution.
        mosaic_name: The name in messages if `path` is a VRT from `write_mosaic`, and otherwise None.
        has_remote_images: Whether that mosaic reads URLs.
    """

    path: str
    bands: list[int] | None = None
    stretch: Stretch | None = None
    nodata_rules: NodataRules | None = None
    area: "PixelArea | None" = None
    overview_factor: int = 1
    mosaic_name: str | None = None
    has_remote_images: bool = False

    def open(self) -> RasterReader:
        """Open the scene. The caller closes the reader by using it as a context manager.

        Raises:
            DataError: The file cannot be read, or `bands` does not fit it.
        """
        if self.mosaic_name:
            raster = open_mosaic(self.path, self.mosaic_name, self.has_remote_images)
        else:
            raster = open_raster(self.path)
        raster.overview_factor = self.overview_factor
        try:
            reader = RasterReader(raster, self.bands, self.area)
        except BaseException:
            raster.close()
            raise
        if self.stretch:
            reader.stretch = self.stretch
        if self.nodata_rules:
            reader.nodata_rules = self.nodata_rules
        return reader
