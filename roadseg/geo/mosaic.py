"""Joining georeferenced images into one scene, which GDAL's VRT driver reads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
import rasterio.shutil
from affine import Affine
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.vrt import WarpedVRT
from rasterio.warp import transform as transform_coordinates
from rasterio.windows import Window

from roadseg.errors import DataError
from roadseg.geo.gdal import GDAL_ERRORS, allow_missing_georeferencing, open_dataset, wrap_gdal_errors
from roadseg.geo.grid import RasterGrid
from roadseg.geo.nodata import BlankAreas
from roadseg.geo.rasters import MAX_PIXELS, MAX_SIDE_PX, subdivide_window
from roadseg.geo.reader import RasterReader
from roadseg.geo.remote import is_remote
from roadseg.geo.resampling import PIXEL_SIZE_TOLERANCE
from roadseg.geo.source import RasterSource

OUTLINE_POINTS_PER_SIDE = 9  # the edges of an image are curves in another CRS
BLANK_MASK_WINDOW_PX = (2048, 256)
MAX_SHEAR_PX = 0.25  # an image whose rotation moves a corner by more than this is warped


@dataclass(frozen=True)
class MosaicImage:
    """One input of a mosaic, with the decisions of its own reader.

    Attributes:
        path: The path that GDAL opens.
        grid: The image's own grid.
        bands: The 1-based indices of the red, green and blue bands.
        dtype: The data type of the pixels.
        has_palette: Whether the first band holds indices into a color table.
        mask_band: The band whose zeros are nodata, as a VRT names it, or None.
        nodata: The value that marks nodata in an image without a mask band, or None.
        overview_factor: The reduction at which the image may be read.
        blank_mask_path: A raster that is 1 in the image's blank areas, or None if it has none.
    """

    path: str
    grid: RasterGrid
    bands: list[int]
    dtype: str
    has_palette: bool = False
    mask_band: str | None = None
    nodata: float | None = None
    overview_factor: int = 1
    blank_mask_path: Path | None = None

    @classmethod
    def from_reader(cls, path: str, grid: RasterGrid, reader: RasterReader, blank_mask_path: Path) -> Self:
        """Describe the image that `reader` reads. If it has blank areas, write their mask to `blank_mask_path`."""
        raster, rules = reader.raster, reader.nodata_rules
        has_palette = raster.colorinterp[0] == ColorInterp.palette
        image = cls(path, grid, reader.bands, reader.dtype, has_palette, overview_factor=raster.overview_factor)
        if rules.blank_areas:
            _write_blank_mask(blank_mask_path, reader, rules.blank_areas)
            image = replace(image, blank_mask_path=blank_mask_path)
        if raster.mask_flag_enums[0] == [MaskFlags.per_dataset]:
            return replace(image, mask_band="mask,1")
        if rules.alpha_band:
            return replace(image, mask_band=str(rules.alpha_band))
        values = [raster.nodatavals[reader.bands[0] - 1]]
        if not has_palette:
            values += rules.fill_values
        if reader.dtype.startswith("float"):
            values.append(np.nan)
        return replace(image, nodata=next((value for value in values if value is not None), None))


def _write_blank_mask(path: Path, reader: RasterReader, blank_areas: BlankAreas) -> None:
    """Write a sparse raster that is 1 in `blank_areas`. Only the windows that they touch are read."""
    options = {"dtype": "uint8", "tiled": True, "compress": "deflate", "sparse_ok": True}
    with allow_missing_georeferencing():
        mask = rasterio.open(path, "w", "GTiff", reader.width, reader.height, 1, **options)
    with mask:
        for window in subdivide_window(reader.window, *BLANK_MASK_WINDOW_PX):
            if blank_areas.touches_window(window):
                mask.write(blank_areas.match_pixels(reader.decode(window), window).view(np.uint8), 1, window=window)


def create_mosaic_grid(name: str, grids: Sequence[RasterGrid]) -> RasterGrid:
    """Return a grid that covers `grids`, with their most common CRS and, in that CRS, their median pixel size.

    Raises:
        DataError: The images are too far apart.
    """
    ((crs, _),) = Counter(grid.crs for grid in grids).most_common(1)
    candidates = sorted((grid for grid in grids if grid.crs == crs), key=lambda grid: abs(grid.transform.determinant))
    reference = candidates[(len(candidates) - 1) // 2]
    ranges = np.array([locate_grid(grid, reference).toranges() for grid in grids])  # (N, row or column, start or stop)
    top, left = ranges[..., 0].min(axis=0).tolist()
    bottom, right = ranges[..., 1].max(axis=0).tolist()
    width, height = right - left, bottom - top
    if max(width, height) > MAX_SIDE_PX or width * height > MAX_PIXELS:
        raise DataError(
            f"the mosaic {name} would have {width}x{height} pixels; the limits are {MAX_SIDE_PX:,} per side and "
            f"{MAX_PIXELS // 10**9} gigapixels, so make a mosaic of each region, and check that no image is mislocated"
        )
    return RasterGrid(name, crs, reference.transform @ Affine.translation(left, top), width, height)


def locate_grid(grid: RasterGrid, reference: RasterGrid) -> Window:
    """Return the bounding window of `grid` in the pixels of `reference`. Its edges are rounded, so none leaves a gap.

    Raises:
        DataError: `grid` lies outside the valid area of the CRS of `reference`.
    """
    fractions = np.linspace(0, 1, OUTLINE_POINTS_PER_SIDE)
    pixels = np.stack(np.meshgrid(fractions * grid.width, fractions * grid.height), axis=-1).reshape(-1, 2)
    coordinates = grid.project_pixels(pixels)
    if grid.crs != reference.crs:
        try:
            coordinates = np.array(transform_coordinates(grid.crs, reference.crs, *coordinates))
        except GDAL_ERRORS as error:
            raise DataError(f"{grid.name} is too far from {reference.name} for one mosaic; check its CRS") from error
    columns, rows = np.rint(~reference.transform @ coordinates).astype(int)
    return Window(int(columns.min()), int(rows.min()), max(1, int(np.ptp(columns))), max(1, int(np.ptp(rows))))


def write_mosaic(path: Path, grid: RasterGrid, images: Sequence[MosaicImage]) -> RasterSource:
    """Write a VRT of three bands and a mask. Where images overlap, it has the last one that is not nodata.

    Args:
        path: The VRT file. The VRTs of images that must be warped or masked are written beside it.
        grid: The result of `create_mosaic_grid`.
        images: The images, each of which `open_raster` has accepted.

    Raises:
        DataError: The images have different data types.
    """
    names_by_dtype = {image.dtype: image.grid.name for image in images}
    if len(names_by_dtype) > 1:
        listing = " and ".join(f"{name} is {dtype}" for dtype, name in names_by_dtype.items())
        raise DataError(f"the images of a mosaic must have one data type, but {listing}; make a mosaic of each type")
    aligned_images = [
        _align_image(path.with_stem(f"{path.stem}_{index}"), image, grid) for index, image in enumerate(images)
    ]
    _write_vrt(path, grid, aligned_images)
    return RasterSource(
        str(path),
        overview_factor=min(image.overview_factor for image in images),
        mosaic_name=grid.name,
        has_remote_images=any(is_remote(image.path) for image in images),
    )


def write_cropped_vrt(path: Path, window: Window) -> Path:
    """Write a VRT of `window` of the one-band uint8 raster at `path` beside it, and return the VRT's path."""
    root = Element("VRTDataset", rasterXSize=str(window.width), rasterYSize=str(window.height))
    source = SubElement(SubElement(root, "VRTRasterBand", dataType="Byte", band="1"), "SimpleSource")
    SubElement(source, "SourceFilename", relativeToVRT="1").text = path.name
    _add_rectangles(source, window, Window(0, 0, window.width, window.height))
    ElementTree(root).write(path.with_suffix(".vrt"), encoding="utf-8")
    return path.with_suffix(".vrt")


def _align_image(path: Path, image: MosaicImage, reference: RasterGrid) -> MosaicImage:
    """Return `image` as a source without a blank mask on the axes of `reference`, if necessary as a VRT at `path`."""
    if not _is_aligned(image.grid, reference):
        return _warp_image(path, image, reference)
    if not image.blank_mask_path:
        return image
    _write_vrt(path, image.grid, [image])
    return MosaicImage(str(path), image.grid, [1, 2, 3], image.dtype, mask_band="mask,1")


def _is_aligned(grid: RasterGrid, reference: RasterGrid) -> bool:
    relative = ~reference.transform @ grid.transform
    shear_px = max(abs(relative.b) * grid.height, abs(relative.d) * grid.width)
    return grid.crs == reference.crs and relative.a > 0 and relative.e > 0 and shear_px <= MAX_SHEAR_PX


def _warp_image(path: Path, image: MosaicImage, reference: RasterGrid) -> MosaicImage:
    """Write a VRT of `image` on the pixels of `reference`. The warper keeps valid pixels off the nodata value 0."""
    source_path = path.with_stem(f"{path.stem}_source")
    _write_vrt(source_path, image.grid, [image])
    window = locate_grid(image.grid, reference)
    transform = reference.transform @ Affine.translation(window.col_off, window.row_off)
    grid = RasterGrid(image.grid.name, reference.crs, transform, window.width, window.height)
    profile = {"crs": grid.crs, "transform": transform, "width": grid.width, "height": grid.height}
    with (
        wrap_gdal_errors(grid.name, is_remote(image.path)),
        open_dataset(str(source_path), ["VRT"]) as source,
        WarpedVRT(source, nodata=0, resampling=Resampling.bilinear, **profile) as warped,
    ):
        rasterio.shutil.copy(warped, path, driver="VRT")
    return MosaicImage(str(path), grid, [1, 2, 3], image.dtype, nodata=0)


def _write_vrt(path: Path, grid: RasterGrid, images: Sequence[MosaicImage]) -> None:
    root = Element("VRTDataset", rasterXSize=str(grid.width), rasterYSize=str(grid.height))
    SubElement(root, "SRS").text = grid.crs.to_wkt()
    SubElement(root, "GeoTransform").text = ",".join(map(str, grid.transform.to_gdal()))
    windows = [locate_grid(image.grid, grid) for image in images]
    data_type = typename_fwd[dtype_rev[images[0].dtype]]
    for band_index in range(3):
        band = SubElement(root, "VRTRasterBand", dataType=data_type, band=str(band_index + 1))
        band.extend(_create_pixel_sources(images, windows, band_index))
    mask = SubElement(SubElement(root, "MaskBand"), "VRTRasterBand", dataType="Byte")
    for image, window in zip(images, windows, strict=True):
        # A pixel is valid if any of its bands differs from the nodata value.
        bands = [image.mask_band] if image.mask_band else image.bands[: 1 if image.nodata is None else 3]
        nodata = 0 if image.mask_band else image.nodata
        mask.extend(_create_source(image, window, band, NODATA=nodata, ScaleOffset=255, ScaleRatio=0) for band in bands)
        if image.blank_mask_path:  # it would also erase the images below, so such an image has a VRT of its own
            blank_mask = replace(image, path=str(image.blank_mask_path))
            mask.append(_create_source(blank_mask, window, 1, NODATA=0, ScaleOffset=0, ScaleRatio=0))
    ElementTree(root).write(path, encoding="utf-8")


def _create_pixel_sources(images: Sequence[MosaicImage], windows: Sequence[Window], index: int) -> Iterator[Element]:
    """Yield the sources of the band with the 0-based `index`, from the bottom to the top."""
    layers = [(image, window, image.nodata) for image, window in zip(images, windows, strict=True)]
    # GDAL skips nodata band by band, so a valid pixel with that value in one band needs a complete copy below it.
    layers[:0] = [(image, window, None) for image, window, nodata in layers if nodata and not np.isnan(nodata)]
    for image, window, nodata in layers:
        yield _create_source(
            image,
            window,
            image.bands[index],
            NODATA=nodata,
            UseMaskBand="true" if image.mask_band else None,
            ColorTableComponent=index + 1 if image.has_palette else None,
        )


def _create_source(image: MosaicImage, window: Window, band: int | str | None, **settings: object) -> Element:
    settings = {tag: value for tag, value in settings.items() if value is not None}
    source = Element("ComplexSource" if settings else "SimpleSource")
    if abs(window.width / image.grid.width - 1) > PIXEL_SIZE_TOLERANCE:
        source.set("resampling", "bilinear")
    for tag, value in {"SourceFilename": image.path, "SourceBand": band, **settings}.items():
        SubElement(source, tag).text = str(value)
    _add_rectangles(source, Window(0, 0, image.grid.width, image.grid.height), window)
    return source


def _add_rectangles(source: Element, source_window: Window, target_window: Window) -> None:
    for tag, window in (("SrcRect", source_window), ("DstRect", target_window)):
        SubElement(source, tag, dict(zip(("xOff", "yOff", "xSize", "ySize"), map(str, window.flatten()), strict=True)))
