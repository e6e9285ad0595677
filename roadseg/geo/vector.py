"""Vector labels and areas of interest, and their rasterization on an image's grid."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import shapely
from affine import Affine
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError
from rasterio.features import rasterize
from rasterio.windows import Window

from roadseg.errors import DataError
from roadseg.files import FileInfo
from roadseg.geo.class_names import split_name
from roadseg.geo.geojson import PIXEL_CRS_PREFIXES
from roadseg.geo.grid import RasterGrid
from roadseg.geo.selection import select_road_layer, select_roads
from roadseg.geo.vector_formats import ROAD_WIDTH_M
from roadseg.geo.vector_io import read_features

OUTLINE_SEGMENT_COUNT = 32  # a window's edges are curves in another CRS
READ_MARGIN_M = 1000  # features around the imagery show whether the labels extend beyond it
AREA_LAYER_WORDS = {"aoi", "area", "extent", "boundary", "footprint"}

_get_transformer = lru_cache(maxsize=64)(Transformer.from_crs)
Projection = Callable[..., tuple[np.ndarray, np.ndarray]]


def _get_projection(path: str, crs: str, grid_crs: str) -> Projection:
    """Return the function from `crs`, that of the file at `path`, to `grid_crs`."""
    in_pixels = crs.startswith(PIXEL_CRS_PREFIXES)
    if in_pixels != grid_crs.startswith(PIXEL_CRS_PREFIXES):
        units, state = ("pixels", "georeferenced") if in_pixels else ("map coordinates", "not georeferenced")
        raise DataError(f"{path} is in {units}, but its counterpart is {state}; export both alike")
    if in_pixels:
        return lambda x, y, **_: (x, y)
    try:
        return _get_transformer(crs, grid_crs, always_xy=True).transform
    except ProjError as error:
        raise DataError(f"{path} has a CRS that is not on the Earth; assign the correct CRS") from error


def _get_meter_transform(grid: RasterGrid, window: Window) -> Affine:
    """Return the transform from the grid's CRS to meters right of and below the window's top left corner."""
    return Affine.scale(*grid.pixel_size_m) @ Affine.translation(-window.col_off, -window.row_off) @ ~grid.transform


def _get_meter_box(grid: RasterGrid, window: Window, margin_m: float) -> shapely.Polygon:
    width_m, height_m = np.multiply(grid.pixel_size_m, (window.width, window.height))
    return shapely.box(-margin_m, -margin_m, width_m + margin_m, height_m + margin_m)


def _project_outline(path: str, crs: str, grid: RasterGrid, window: Window, margin_m: float) -> shapely.Geometry:
    """Return a window with a margin as a polygon in `crs`, as two across the antimeridian, or empty if undefined."""
    box = _get_meter_box(grid, window, margin_m)
    outline = shapely.get_coordinates(shapely.segmentize(box, box.length / OUTLINE_SEGMENT_COUNT))
    project = _get_projection(path, crs, grid.crs.to_wkt())
    points = np.column_stack(project(*(~_get_meter_transform(grid, window) @ outline.T), direction="INVERSE"))
    if not np.isfinite(points).all():
        return shapely.Polygon()
    longitudes = points[:, 0]
    if (np.ptp(longitudes) > 180 or np.abs(longitudes).max() > 180) and _is_geographic(crs):
        longitudes %= 360
        return shapely.MultiPolygon([shapely.Polygon(points), shapely.Polygon(points - (360, 0))])
    return shapely.Polygon(points)


@lru_cache(maxsize=64)
def _is_geographic(crs: str) -> bool:
    return not crs.startswith(PIXEL_CRS_PREFIXES) and CRS.from_user_input(crs).is_geographic


def compute_read_extent(crs: str, path: str, grids: Sequence[RasterGrid]) -> shapely.Geometry | None:
    """Return the area within `READ_MARGIN_M` of `grids` in `crs`, that of the file at `path`, or None for all."""
    outlines = [
        _project_outline(path, crs, grid, Window(0, 0, grid.width, grid.height), READ_MARGIN_M) for grid in grids
    ]
    extent = shapely.union_all(shapely.envelope(shapely.get_parts(outlines)))
    return None if extent.is_empty else extent


class GeometrySet:
    """Single-part lines and polygons with a spatial index.

    Attributes:
        path: The file that they come from.
        crs: Their CRS.
        geometries: An array of the geometries.
    """

    def __init__(self, path: str, crs: str | None, geometries: np.ndarray) -> None:
        if len(geometries) and not crs:
            raise DataError(f"{path} has no CRS; put its .prj file beside it, or export it again")
        self.path = path
        self.crs = crs or ""
        self.geometries = geometries
        self._tree = shapely.STRtree(geometries)

    @property
    def in_pixels(self) -> bool:
        """Whether the coordinates are the pixels of an image without georeferencing."""
        return self.crs.startswith(PIXEL_CRS_PREFIXES)

    def project_coordinates(self, crs: str) -> np.ndarray:
        """Return the (N, 2) coordinates of all vertices in `crs`."""
        x, y = shapely.get_coordinates(self.geometries).T
        return np.column_stack(_get_projection(self.path, self.crs, crs)(x, y))

    def project_outline(self, grid: RasterGrid, window: Window, margin_m: float = 0) -> shapely.Geometry:
        """Return a window of `grid`, with a margin that may be negative, as a polygon in this set's CRS."""
        return _project_outline(self.path, self.crs, grid, window, margin_m)

    def compute_meter_transform(self, grid: RasterGrid) -> Affine:
        """Return an affine approximation of the map from this set's CRS to meters from the corner of `grid`."""
        window = Window(0, 0, grid.width, grid.height)
        _, _, width_m, height_m = _get_meter_box(grid, window, 0).bounds
        corners = ~_get_meter_transform(grid, window) @ np.array([[0, width_m, 0], [0, 0, height_m]])
        project = _get_projection(self.path, self.crs, grid.crs.to_wkt())
        origin, right, below = np.column_stack(project(*corners, direction="INVERSE"))
        (a, d), (b, e) = (right - origin) / width_m, (below - origin) / height_m
        return ~Affine(a, b, origin[0], d, e, origin[1])

    def query(self, grid: RasterGrid, window: Window, margin_m: float = 0) -> np.ndarray:
        """Return the geometries within `margin_m` of a window, in meters right of and below its top left corner."""
        return self._query_with_indices(grid, window, margin_m)[0]

    def _query_with_indices(self, grid: RasterGrid, window: Window, margin_m: float) -> tuple[np.ndarray, np.ndarray]:
        if not len(self.geometries):
            return self.geometries, np.array([], int)
        indices = np.unique(self._tree.query(shapely.get_parts(self.project_outline(grid, window, margin_m)))[1])
        to_meters = _get_meter_transform(grid, window)
        project = _get_projection(self.path, self.crs, grid.crs.to_wkt())
        candidates = shapely.transform(
            self.geometries[indices], lambda points: np.column_stack(to_meters @ np.array(project(*points.T)))
        )
        intersects = shapely.intersects(candidates, _get_meter_box(grid, window, margin_m))
        return candidates[intersects], indices[intersects]


def _rasterize_polygons(polygons: np.ndarray, grid: RasterGrid, window: Window) -> np.ndarray:
    shape = (window.height, window.width)
    if not len(polygons):
        return np.zeros(shape, bool)
    mask = rasterize(list(polygons), shape, transform=Affine.scale(*grid.pixel_size_m), dtype="uint8")
    return np.asarray(mask > 0)


def split_parts(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """Repair `geometries` and split them into lines and polygons.

    Returns:
        The parts, the index of each part's geometry, and the number of defects by description.
    """
    geometries = geometries.copy()
    with np.errstate(invalid="ignore"):
        is_null = shapely.is_missing(geometries) | shapely.is_empty(geometries)
        is_invalid = ~is_null & ~shapely.is_valid(geometries)
        geometries[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure", keep_collapsed=False)
    parts, indices = geometries, np.arange(len(geometries))
    while True:
        parts, parent_indices = shapely.get_parts(parts, return_index=True)
        indices = indices[parent_indices]
        if (shapely.get_type_id(parts) < shapely.GeometryType.MULTIPOINT).all():
            break
    is_point = shapely.get_dimensions(parts) == 0
    is_kept = ~is_point & ~shapely.is_empty(parts)
    defect_counts = {
        "null geometries skipped": int(is_null.sum()),
        "invalid geometries repaired or skipped": int(is_invalid.sum()),
        "points skipped": int(is_point.sum()),
    }
    return parts[is_kept], indices[is_kept], defect_counts


class VectorLabels(GeometrySet):
    """The roads of one vector file. `roadseg.data.labels.vectors.load_vector_labels` also checks them.

    Args:
        file: The file.
        layer: The layer to read, if the file has layers. By default it is chosen by its name and geometry type.
        where: An SQL condition that selects the features.
        grids: The imagery, far from which nothing is read. By default the whole file is read.

    Attributes:
        selection: Which features were taken for roads, and why.
        all_features: The lines and polygons that were read, whether they are roads or not.
        has_polygons: Whether any road is a polygon.
        unclassified_polygons: The road polygons without a class attribute, if there are road lines too.
        declared_extent: The area that the file says that it covers.
        is_empty_file: Whether the file has no line or polygon anywhere.
        defect_counts: The number of skipped or repaired geometries, by description.

    Raises:
        ConfigError: `where` is malformed.
        DataError: The file is corrupt, has no CRS, or has several layers that may hold the roads.
    """

    def __init__(
        self, file: FileInfo, layer: str | None = None, where: str | None = None, grids: Sequence[RasterGrid] = ()
    ) -> None:
        table = read_features(
            file,
            partial(select_road_layer, path=file.path, layer=layer),
            partial(compute_read_extent, path=file.path, grids=grids),
        )
        self.selection = select_roads(table, where)
        parts, indices, self.defect_counts = split_parts(table.geometries)
        self.defect_counts["label files of zero bytes read as having no road"] = int(not file.size)
        is_road = self.selection.is_road[indices]
        super().__init__(file.path, table.crs, parts[is_road])
        self._widths_m = self.selection.widths_m[indices[is_road]]
        self.all_features = GeometrySet(file.path, table.crs, parts)
        is_polygon = shapely.get_dimensions(self.geometries) == 2
        self.has_polygons = bool(is_polygon.any())
        is_unclassified = is_polygon & ~self.selection.has_class[indices[is_road]] & (not is_polygon.all())
        self.unclassified_polygons = GeometrySet(file.path, table.crs, self.geometries[is_unclassified])
        self.declared_extent = table.declared_extent
        self.is_empty_file = not len(parts) and not table.has_omitted_features

    @property
    def has_widths(self) -> bool:
        """Whether any road has a width from its OpenStreetMap attributes."""
        return not np.isnan(self._widths_m).all()

    def rasterize(self, grid: RasterGrid, window: Window, road_width_m: float | None = None) -> np.ndarray:
        """Return the (H, W) bool road mask of a window, with polygons filled.

        Lines are `road_width_m` wide. By default they have their own width, or else `ROAD_WIDTH_M`.
        """
        margin_m = road_width_m or np.nanmax(self._widths_m, initial=ROAD_WIDTH_M)
        geometries, indices = self._query_with_indices(grid, window, margin_m)
        widths_m = road_width_m or np.nan_to_num(self._widths_m[indices], nan=ROAD_WIDTH_M)
        radii_m = np.maximum(widths_m, max(grid.pixel_size_m)) / 2  # a line narrower than a pixel would break into dots
        is_line = shapely.get_dimensions(geometries) == 1
        return _rasterize_polygons(np.where(is_line, shapely.buffer(geometries, radii_m), geometries), grid, window)


class Area(GeometrySet):
    """Polygons that limit where labels are valid."""

    def __init__(self, path: str, crs: str | None, polygons: np.ndarray) -> None:
        super().__init__(path, crs, shapely.segmentize(polygons, shapely.length(polygons) / OUTLINE_SEGMENT_COUNT))

    @classmethod
    def from_file(cls, file: FileInfo) -> "Area":
        """Read the polygons of a vector file. A closed line, as some editors draw an outline, counts as a polygon.

        Raises:
            DataError: The file is corrupt, has no polygon, or has several layers that may hold the area.
        """
        table = read_features(file, partial(_select_area_layers, path=file.path), lambda _: None)
        parts, _, _ = split_parts(table.geometries)
        polygons = parts[shapely.get_dimensions(parts) == 2]
        if not len(polygons):
            polygons = np.array([shapely.Polygon(line.coords) for line in parts[shapely.is_ring(parts)]], object)
        if not len(polygons):
            raise DataError(f"{file.path} has no polygon; an area of interest must be one or more polygons")
        return cls(file.path, table.crs, polygons)

    def clip(self, grid: RasterGrid, window: Window) -> shapely.Geometry:
        """Return the part of the area inside a window, in meters right of and below its top left corner."""
        polygons = shapely.make_valid(self.query(grid, window))
        return shapely.union_all(polygons).intersection(_get_meter_box(grid, window, 0))

    def rasterize(self, grid: RasterGrid, window: Window) -> np.ndarray:
        """Return an (H, W) bool array that is True for the pixels of a window whose centers lie in the area."""
        return _rasterize_polygons(self.query(grid, window), grid, window)


def _select_area_layers(layers: dict[str, str], path: str) -> list[str]:
    if path.lower().endswith((".kml", ".kmz")) and layers:
        return list(layers)  # KML layers only group features
    candidates = [name for name, kind in layers.items() if "Point" not in kind and "LineString" not in kind]
    candidates = [name for name in candidates if split_name(name) & AREA_LAYER_WORDS] or candidates or list(layers)
    if len(candidates) != 1:
        raise DataError(f"{path} has the layers {', '.join(layers)}; name the area's layer 'aoi', or export it alone")
    return candidates
