"""Inferring which imagery a vector file labels. Elsewhere, a missing line does not mean that there is no road."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil

import numpy as np
import shapely
from affine import Affine
from rasterio.windows import Window

from roadseg.data.pairing.naming import get_stem
from roadseg.data.pairs import Pair, Sample
from roadseg.geo.vector import Area, VectorLabels

MAX_TILE_SIDE_M = 500  # a tile's own label file covers it by convention, as in SpaceNet
TILE_STEM = re.compile(r"(img|chip|tile)[\d_-]*\d$")
OVERSHOOT_FRACTION = 0.05  # of an image's side; lines may reach this far into an image that they do not label
# A straight edge on which roads end is where the labels were clipped.
MIN_CLIPPED_END_COUNT = 3
MIN_CLIPPED_FRACTION = 0.05  # of the imagery
MIN_EDGE_TOLERANCE_M = 0.1
EDGE_TOLERANCE_FRACTION = 2e-4  # of the labels' diameter, because an edge that is straight in one CRS curves in another
JUNCTION_TOLERANCE_M = 0.5
DIRECTION_LENGTH_M = 5
MIN_CROSSING_SINE = 0.25  # a road that runs along the edge was not clipped by it
# Without such an edge, an empty area is suspicious if a road ends at it, or if many roads all miss it.
MIN_EMPTY_DEPTH_M = 100  # about one city block
MIN_DEPTH_FRACTION = 1 / 3  # of the imagery's width or height
MIN_SUSPICIOUS_FRACTION = 0.25
# One line alone is weak evidence, and so is an empty part of a tile, which one field can fill.
MIN_NETWORK_ROAD_COUNT = 1.2
MIN_WEAK_EVIDENCE_FRACTION = 0.5
MIN_ROAD_COUNT = 4
SIGNIFICANCE_LEVEL = 0.05
PROBE_COUNT = 400  # of the pixels that are tested for nodata

ValidityReader = Callable[[Sample, Sequence[Window]], list[bool]]  # whether each window of the image has any imagery


@dataclass
class Coverage:
    """The imagery that a vector file labels.

    Attributes:
        area: The labeled area, where it is known and leaves out some imagery.
        outside_pairs: The pairs whose image lies outside the extent of the labels.
        suspicious_area_m2: The area of the other imagery that may be unlabeled.
    """

    area: Area | None = None
    outside_pairs: set[Pair] = field(default_factory=set)
    suspicious_area_m2: float = 0


def infer_coverage(
    labels: VectorLabels, samples: Sequence[Sample], read_validity: ValidityReader, has_sibling_files: bool
) -> Coverage:
    """Compare the extent of all features of a file, roads or not, with the imagery that it labels.

    Args:
        labels: The file.
        samples: The georeferenced samples that it labels.
        read_validity: Tests the imagery for nodata.
        has_sibling_files: Whether the data set has other vector label files.
    """
    features = labels.all_features
    first_grid = samples[0].grid
    assert first_grid
    if not len(features.geometries):
        return Coverage()
    if labels.declared_extent is not None:
        return Coverage(Area(labels.path, labels.crs, np.array([labels.declared_extent])))
    to_meters = features.compute_meter_transform(first_grid)
    geometries = _apply_transform(features.geometries, to_meters)
    hull = shapely.convex_hull(shapely.multipoints(shapely.get_coordinates(geometries)))
    outlines = _apply_transform(
        [features.project_outline(item.grid, item.window) for item in samples if item.grid], to_meters
    )
    if (shapely.get_num_geometries(outlines) != 1).any():  # across the antimeridian, a hull has no meaning
        return Coverage()

    is_inside = shapely.intersects(
        hull, shapely.buffer(outlines, -OVERSHOOT_FRACTION * np.sqrt(shapely.area(outlines)))
    )
    if not is_inside.any():
        is_inside = shapely.intersects(hull, outlines) | (len(samples) == 1)
    coverage = Coverage(
        outside_pairs={item.pair for item, inside in zip(samples, is_inside, strict=True) if not inside}
    )
    imagery = shapely.union_all(shapely.make_valid(outlines[is_inside]))
    if imagery.difference(hull).area <= MIN_CLIPPED_FRACTION * imagery.area:
        return coverage

    labeled = _clip_at_road_ends(imagery, geometries, hull)
    if labeled is not imagery:
        polygons = shapely.get_parts(_apply_transform([labeled], ~to_meters))
        coverage.area = Area(labels.path, labels.crs, polygons[shapely.area(polygons) > 0])
    elif not _is_tile_label(samples, has_sibling_files):
        empty = _find_suspicious_area(imagery, geometries, hull, _is_tile(samples))
        if not empty.is_empty:
            coverage.suspicious_area_m2 = _measure_valid_area(empty, labels, samples, to_meters, read_validity)
    return coverage


def _apply_transform(geometries: Sequence[shapely.Geometry] | np.ndarray, transform: Affine) -> np.ndarray:
    return np.asarray(shapely.transform(np.asarray(geometries), lambda points: np.column_stack(transform @ points.T)))


def _is_tile(samples: Sequence[Sample]) -> bool:
    """Return whether `samples` are a single image of at most `MAX_TILE_SIDE_M` a side."""
    sample = samples[0]
    assert sample.grid
    side_m = np.multiply(sample.grid.pixel_size_m, (sample.window.width, sample.window.height)).max()
    return len(samples) == 1 and bool(side_m <= MAX_TILE_SIDE_M)


def _is_tile_label(samples: Sequence[Sample], has_sibling_files: bool) -> bool:
    """Return whether a file labels one tile of a series, as other files or a name such as `img7` show."""
    pair = samples[0].pair
    is_in_series = has_sibling_files or bool(TILE_STEM.search(get_stem(pair.label)))
    return is_in_series and not pair.is_area_label and _is_tile(samples)


def _get_diameter(geometry: shapely.Geometry) -> float:
    return 2 * float(shapely.minimum_bounding_radius(geometry))


def _clip_at_road_ends(imagery: shapely.Geometry, geometries: np.ndarray, hull: shapely.Geometry) -> shapely.Geometry:
    """Return `imagery` without what lies beyond each edge of `hull` at which the lines were clipped."""
    if not isinstance(hull, shapely.Polygon):
        return imagery
    tolerance_m = max(MIN_EDGE_TOLERANCE_M, EDGE_TOLERANCE_FRACTION * _get_diameter(hull))
    ends, directions = _find_dead_ends(geometries, hull.exterior.intersection(imagery), tolerance_m)
    extent_m = _get_diameter(shapely.envelope(shapely.geometrycollections([imagery, hull])))
    labeled = imagery
    corners = shapely.get_coordinates(shapely.orient_polygons(hull.simplify(tolerance_m)))
    for start, stop in pairwise(corners):
        direction = (stop - start) / np.linalg.norm(stop - start)
        outward = np.array([direction[1], -direction[0]])
        is_on_edge = np.abs((ends - start) @ outward) <= tolerance_m
        end_count = np.count_nonzero(is_on_edge & (directions @ outward >= MIN_CROSSING_SINE))
        if end_count < MIN_CLIPPED_END_COUNT:
            continue
        along, across = extent_m * direction, extent_m * outward
        beyond = shapely.Polygon([start - along, start + along, start + along + across, start - along + across])
        if imagery.intersection(beyond).area >= MIN_CLIPPED_FRACTION * imagery.area:
            labeled = labeled.difference(beyond)
    return labeled


def _find_dead_ends(
    geometries: np.ndarray, outline: shapely.Geometry, tolerance_m: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) line ends near `outline` that touch no other geometry, and their unit directions."""
    lines = geometries[(shapely.get_dimensions(geometries) == 1) & ~shapely.is_closed(geometries)]
    lines = np.concatenate([lines, shapely.reverse(lines)])
    lines = lines[shapely.dwithin(outline, shapely.get_point(lines, 0), 2 * tolerance_m)]
    end_indices, _ = shapely.STRtree(geometries).query(shapely.get_point(lines, 0), "dwithin", JUNCTION_TOLERANCE_M)
    lines = lines[np.bincount(end_indices, minlength=len(lines)) == 1]
    ends = shapely.get_coordinates(shapely.get_point(lines, 0))
    directions = ends - shapely.get_coordinates(shapely.line_interpolate_point(lines, DIRECTION_LENGTH_M))
    return ends, directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _find_suspicious_area(
    imagery: shapely.Geometry, geometries: np.ndarray, hull: shapely.Geometry, is_tile: bool
) -> shapely.Geometry:
    """Return the imagery beyond the labels if it is too large to be empty by chance, or else an empty polygon."""
    is_line = shapely.get_dimensions(geometries) == 1
    length_m = float(np.sum(shapely.length(geometries) * np.where(is_line, 1, 0.5)))  # a polygon has two sides
    spacing_m = 2 * hull.area / length_m  # that of a square grid of the same density
    empty = imagery.difference(hull.buffer(spacing_m).intersection(hull.envelope))
    fraction = empty.area / imagery.area
    if fraction < MIN_SUSPICIOUS_FRACTION:
        return shapely.Polygon()
    road_count = length_m / _get_diameter(hull)
    is_significant = road_count >= MIN_ROAD_COUNT and (1 - fraction) ** road_count < SIGNIFICANCE_LEVEL
    if is_significant and (not is_tile or fraction >= MIN_WEAK_EVIDENCE_FRACTION):
        return empty
    min_fraction = MIN_DEPTH_FRACTION if road_count >= MIN_NETWORK_ROAD_COUNT else MIN_WEAK_EVIDENCE_FRACTION
    imagery_size_m = np.ptp(np.reshape(imagery.bounds, (2, 2)), axis=0)
    min_depths_m = np.maximum(MIN_EMPTY_DEPTH_M, min_fraction * imagery_size_m)
    return empty if (_measure_gap_depths(imagery, geometries, hull) >= min_depths_m).any() else shapely.Polygon()


def _measure_gap_depths(imagery: shapely.Geometry, geometries: np.ndarray, hull: shapely.Geometry) -> np.ndarray:
    """Return, for x and y, the meters of imagery beyond the sides of the labels' bounding box on which a road ends."""
    box = hull.buffer(MIN_EDGE_TOLERANCE_M).envelope  # the envelope of one straight line may have no area
    ends, directions = _find_dead_ends(geometries, box.boundary.intersection(imagery), JUNCTION_TOLERANCE_M)
    label_corners, imagery_corners = np.reshape(hull.bounds, (2, 2)), np.reshape(imagery.bounds, (2, 2))
    depths_m = np.zeros(2)
    for sign, label_corner, imagery_corner in zip((-1, 1), label_corners, imagery_corners, strict=True):
        is_on_side = np.abs(ends - label_corner) <= 2 * JUNCTION_TOLERANCE_M
        has_road_end = (is_on_side & (sign * directions >= MIN_CROSSING_SINE)).any(axis=0)
        depths_m += np.where(has_road_end, np.maximum(0, sign * (imagery_corner - label_corner)), 0)
    return depths_m


def _measure_valid_area(
    area: shapely.Geometry,
    labels: VectorLabels,
    samples: Sequence[Sample],
    to_meters: Affine,
    read_validity: ValidityReader,
) -> float:
    """Estimate from random pixels how many square meters of `area` have imagery, and are not nodata."""
    polygons = shapely.get_parts(_apply_transform([area], ~to_meters))
    located_area = Area(labels.path, labels.crs, polygons[shapely.area(polygons) > 0])
    rng = np.random.default_rng(0)
    has_imagery = []
    for sample in samples[:: ceil(len(samples) / PROBE_COUNT)]:
        assert sample.grid
        pixels = rng.integers(
            (sample.window.width, sample.window.height), size=(max(1, PROBE_COUNT // len(samples)), 2)
        )
        is_in_area = shapely.contains_xy(
            located_area.clip(sample.grid, sample.window), (pixels + 0.5) * sample.grid.pixel_size_m
        )
        windows = [
            Window(column, row, 1, 1) for column, row in sorted(pixels[is_in_area].tolist(), key=lambda pixel: pixel[1])
        ]
        has_imagery += read_validity(sample, windows) if windows else []
    return float(area.area * np.mean(has_imagery or [True]))
