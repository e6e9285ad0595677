"""The relative positions of a data set's images, from which follows which regions show the same location."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product

import numpy as np
import shapely
from affine import Affine
from rasterio.windows import Window
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from roadseg.data.index import Region, SampleRecord
from roadseg.geo.grid import RasterGrid

# A frame is a coordinate system in which footprints are comparable. Other frames are the pixels of one image.
EARTH_FRAME = -2
WORLD_FILE_FRAME = -1
INSET_PX = 1.5  # footprints shrink by this much, so that adjacent tiles do not intersect
MATCH_INSET_FRACTION = 0.01  # of the image's side, for the error of a position that was estimated from pixels


@dataclass(frozen=True)
class ImageMatch:
    """Two images whose content shows the same location. `transform` maps pixels of `second` to pixels of `first`."""

    first: SampleRecord
    second: SampleRecord
    transform: Affine


@dataclass(frozen=True)
class _Placement:
    frame: int
    transform: Affine  # from the image's pixels to those of `grid`, or without a grid to the frame's coordinates
    grid: RasterGrid | None = None
    inset_px: float = INSET_PX


@dataclass(frozen=True)
class OverlapGraph:
    """Which of a list of regions show the same location.

    Attributes:
        nodes: Each region's node. Regions with identical pixels share one, which keeps the number of edges linear.
        edges: The pairs of nodes that overlap, of shape (N, 2).
    """

    nodes: np.ndarray
    edges: np.ndarray

    def find_groups(self) -> list[list[int]]:
        """Return the region indices of each connected component, ordered by their first index."""
        size = len(self.nodes)
        _, components = connected_components(coo_array((np.ones(len(self.edges)), self.edges.T), (size, size)), False)
        groups = defaultdict(list)
        for index, component in enumerate(components[self.nodes].tolist()):
            groups[component].append(index)
        return list(groups.values())

    def expand_selection(self, is_selected: np.ndarray) -> np.ndarray:
        """Return which regions are selected in the boolean array `is_selected`, or overlap a selected region."""
        selected_nodes = self.nodes[is_selected]
        incident_edges = self.edges[np.isin(self.edges, selected_nodes).any(axis=1)]
        return np.isin(self.nodes, np.concatenate([selected_nodes, incident_edges.ravel()]))


class Layout:
    """Positions each image in a frame, by its georeferencing or else relative to the images that it matches.

    Chaining matches also finds the overlaps that are too small to match, such as the corners of a grid of chips.

    Args:
        records: The images.
        matches: The pairs that share content.
        world_transforms: The geotransforms of images without a CRS, which are assumed to share one.
    """

    def __init__(
        self,
        records: Sequence[SampleRecord],
        matches: Sequence[ImageMatch] = (),
        world_transforms: Mapping[SampleRecord, Affine] | None = None,
    ) -> None:
        self._placements = {
            record: _Placement(WORLD_FILE_FRAME, transform) for record, transform in (world_transforms or {}).items()
        }
        for record in records:
            if record.grid:
                self._placements[record] = _Placement(EARTH_FRAME, Affine.identity(), record.grid)
        self._matches = [match for match in matches if not self._is_explained(match)]
        self._neighbors = defaultdict(list)
        for match in self._matches:
            self._neighbors[match.first].append((match.second, match.transform))
            self._neighbors[match.second].append((match.first, ~match.transform))
        self._position_neighbors(list(self._placements))
        for index, record in enumerate(records):
            if record not in self._placements:
                self._placements[record] = _Placement(index, Affine.identity())
                self._position_neighbors([record])

    def compute_footprints(self, regions: Sequence[Region]) -> tuple[np.ndarray, np.ndarray]:
        """Return each region's frame, and its slightly inset outline in that frame as a Shapely polygon."""
        parts = []
        for record, members in groupby(regions, lambda region: region.record):  # each projection call is slow
            placement = self._placements[record]
            pixels = np.concatenate([compute_inset_corners(region.window, placement.inset_px) for region in members])
            corners = np.column_stack(placement.transform @ pixels.T)
            parts.append(project_to_mercator(placement.grid, corners) if placement.grid else corners)
        outlines = np.concatenate(parts).reshape(-1, 4, 2)
        frames = np.array([self._placements[region.record].frame for region in regions])
        is_on_earth = frames == EARTH_FRAME
        outlines[is_on_earth, :, 0] = _unwrap_longitudes(outlines[is_on_earth, :, 0])
        return frames, np.asarray(shapely.polygons(outlines))

    def build_overlap_graph(self, regions: Sequence[Region]) -> OverlapGraph:
        """Link the `regions` that have identical pixels, intersecting footprints or matching content."""
        node_ids: dict[tuple[str, Window], int] = {}
        nodes = np.array([node_ids.setdefault((each.record.content, each.window), len(node_ids)) for each in regions])
        frames, footprints = self.compute_footprints(regions)
        frame_members: dict[int, dict[tuple[int, bytes], int]] = defaultdict(dict)
        for index, outline in enumerate(shapely.to_wkb(footprints)):
            frame_members[frames[index]][nodes[index], outline] = index  # one of each set of copies
        edges = [np.array(self._link_matches(regions), int).reshape(-1, 2)]
        for members in frame_members.values():
            if len(members) > 1:
                indices = np.array(list(members.values()))
                intersections = shapely.STRtree(footprints[indices]).query(footprints[indices], "intersects")
                edges.append(indices[intersections].T)
        return OverlapGraph(nodes, nodes[np.concatenate(edges)])

    def _is_explained(self, match: ImageMatch) -> bool:
        """Return whether the georeferencing of both images already states that they overlap."""
        if match.first not in self._placements or match.second not in self._placements:
            return False
        frames, footprints = self.compute_footprints([each.whole_region for each in (match.first, match.second)])
        return bool(frames[0] == frames[1] and shapely.intersects(*footprints))

    def _position_neighbors(self, positioned_records: list[SampleRecord]) -> None:
        queue = deque(positioned_records)  # breadth first, because the error grows with each match
        while queue:
            record = queue.popleft()
            placement = self._placements[record]
            for neighbor, transform in self._neighbors[record]:
                if neighbor not in self._placements:
                    inset_px = INSET_PX + MATCH_INSET_FRACTION * max(neighbor.window.width, neighbor.window.height)
                    self._placements[neighbor] = replace(
                        placement, transform=placement.transform @ transform, inset_px=inset_px
                    )
                    queue.append(neighbor)

    def _link_matches(self, regions: Sequence[Region]) -> list[tuple[int, int]]:
        """Link the regions of matching images directly, because their footprints may be imprecise or unrelated."""
        indices = defaultdict(list)
        for index, region in enumerate(regions):
            indices[region.record].append(index)
        links = []
        for match in self._matches:
            for first, second in product(indices[match.first], indices[match.second]):
                windows = regions[first].window, regions[second].window
                are_whole_images = windows == (match.first.window, match.second.window)
                if are_whole_images or _do_windows_overlap(*windows, match.transform):
                    links.append((first, second))
        return links


def _unwrap_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """If an outline crosses the antimeridian, move the discontinuity of the (N, 4) radians into their widest gap."""
    if not (np.abs(longitudes) > np.pi).any():
        return longitudes
    ascending = np.sort(longitudes[:, 0] % math.tau)
    gaps = np.diff(ascending, append=ascending[0] + math.tau)
    discontinuity = ascending[gaps.argmax()] + gaps.max() / 2
    return np.asarray(longitudes - math.tau * np.floor((longitudes[:, :1] - discontinuity) / math.tau))


def _do_windows_overlap(first: Window, second: Window, transform: Affine) -> bool:
    second_corners = np.column_stack(transform @ compute_inset_corners(second).T)
    return bool(shapely.Polygon(compute_inset_corners(first)).intersects(shapely.Polygon(second_corners)))


def compute_inset_corners(window: Window, inset_px: float = INSET_PX) -> np.ndarray:
    """Return the four corners of `window` as rows of (x, y), moved inward by `inset_px`."""
    inset_px = min(inset_px, window.width / 4, window.height / 4)
    left, top = window.col_off + inset_px, window.row_off + inset_px
    right, bottom = window.col_off + window.width - inset_px, window.row_off + window.height - inset_px
    return np.array([(right, top), (right, bottom), (left, bottom), (left, top)])


def project_to_mercator(grid: RasterGrid, pixels: np.ndarray) -> np.ndarray:
    """Convert (N, 2) nearby `pixels` of `grid` to Mercator coordinates on the unit sphere, whatever its CRS."""
    x, y, z = grid.convert_to_geocentric(pixels).T
    return np.column_stack([np.unwrap(np.arctan2(y, x)), np.arcsinh(z / np.hypot(x, y))])
