"""Average path length similarity (APLS), as SpaceNet defines it. Lines are arrays of Shapely LineStrings in meters."""

from dataclasses import dataclass
from math import ceil
from statistics import harmonic_mean

import numpy as np
import shapely
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra

MIN_COMPONENT_LENGTH_M = 5.0
CONTROL_POINT_SPACING_M = 50.0
MIN_MIDPOINT_SPACINGS = 0.75  # an edge at least this many spacings long gets a control point
SNAP_DISTANCE_M = 4.0
VERTEX_DECIMALS = 3
TOLERANCE = 1e-9
MAX_PAIR_COUNT = 4 * 10**6  # above this, paths start from a seeded sample of the control points
MIN_ORIGIN_COUNT = 100
BATCH_PAIR_COUNT = 10**6  # bounds the memory of the distance matrices


@dataclass(frozen=True)
class RoutingGraph:
    """An undirected graph with one edge between each pair of adjacent junctions or endpoints.

    Attributes:
        lines: Each edge's LineString.
        nodes: The ids of each edge's first and last point, of shape (N, 2).
        lengths_m: Each edge's length.
    """

    lines: np.ndarray
    nodes: np.ndarray
    lengths_m: np.ndarray

    @classmethod
    def from_lines(cls, lines: np.ndarray) -> "RoutingGraph":
        """Join `lines` where they share a vertex, to the millimeter. Lines that only cross stay unconnected."""
        vertices, segments = _extract_segments(lines)
        if len(segments):
            segments = _remove_short_components(vertices, segments)
        if not len(segments):
            return cls(np.empty(0, object), np.empty((0, 2), int), np.empty(0))
        coordinates = np.column_stack([vertices.real, vertices.imag])
        edges = shapely.get_parts(
            shapely.line_merge(shapely.multilinestrings(shapely.linestrings(coordinates[segments])))
        )
        endpoints = [_encode_as_complex(shapely.get_coordinates(shapely.get_point(edges, end))) for end in (0, -1)]
        _, nodes = np.unique(np.column_stack(endpoints), return_inverse=True)
        return cls(edges, nodes.reshape(-1, 2), shapely.length(edges))

    def compute_control_points(self, spacing_m: float) -> tuple[np.ndarray, np.ndarray]:
        """Locate the nodes, and the points that divide each edge into equal parts of at most `spacing_m`.

        Returns:
            Each point's edge index, and its distance along that edge.
        """
        _, first_occurrences = np.unique(self.nodes, return_index=True)
        node_edges, node_fractions = np.divmod(first_occurrences, 2)
        part_counts = np.maximum(2, np.ceil(self.lengths_m / spacing_m - TOLERANCE)).astype(int)
        part_counts[self.lengths_m < MIN_MIDPOINT_SPACINGS * spacing_m] = 1
        inner_edges = np.repeat(np.arange(len(part_counts)), part_counts - 1)
        ranks_on_edge = np.arange(len(inner_edges)) - np.searchsorted(inner_edges, inner_edges) + 1
        edge_indices = np.concatenate([node_edges, inner_edges])
        fractions = np.concatenate([node_fractions, ranks_on_edge / part_counts[inner_edges]])
        return edge_indices, fractions * self.lengths_m[edge_indices]

    def build_adjacency_matrix(self, edge_indices: np.ndarray, offsets_m: np.ndarray) -> csr_array:
        """Return the distances between adjacent vertices, after inserting points into the edges.

        Args:
            edge_indices: The edge of each inserted point. These points become the vertices 0, 1, 2 and so on.
            offsets_m: The distance of each inserted point along its edge.
        """
        point_count = len(edge_indices)
        all_edges = np.arange(len(self.lines))
        start_nodes, end_nodes = self.nodes.T + point_count
        vertices = np.concatenate([start_nodes, np.arange(point_count), end_nodes])
        edges = np.concatenate([all_edges, edge_indices, all_edges])
        offsets_m = np.concatenate([np.zeros(len(all_edges)), offsets_m, self.lengths_m])
        offsets_m = offsets_m.clip(0, self.lengths_m[edges])

        order = np.lexsort((offsets_m, edges))
        is_adjacent = np.diff(edges[order]) == 0
        rows = vertices[order][:-1][is_adjacent]
        columns = vertices[order][1:][is_adjacent]
        distances_m = np.diff(offsets_m[order])[is_adjacent]

        # A sparse matrix would sum parallel edges, so keep only the shortest.
        size = int(vertices.max()) + 1
        by_distance = np.argsort(distances_m)
        _, first_occurrences = np.unique((rows * size + columns)[by_distance], return_index=True)
        kept = by_distance[first_occurrences]
        return csr_array((distances_m[kept], (rows[kept], columns[kept])), shape=(size, size))


def _encode_as_complex(coordinates: np.ndarray) -> np.ndarray:
    """Return x + iy, on which `np.unique` is much faster than on rows."""
    return np.asarray(coordinates @ np.array([1, 1j]))


def _extract_segments(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct vertices as complex numbers, and the distinct segments as (N, 2) vertex indices."""
    coordinates, line_indices = shapely.get_coordinates(lines, return_index=True)
    vertices, vertex_ids = np.unique(_encode_as_complex(coordinates.round(VERTEX_DECIMALS)), return_inverse=True)
    is_segment = (np.diff(line_indices) == 0) & (np.diff(vertex_ids) != 0)
    low_ids, high_ids = np.sort([vertex_ids[:-1][is_segment], vertex_ids[1:][is_segment]], axis=0)
    keys = np.unique(low_ids * len(vertices) + high_ids)
    return vertices, np.column_stack(np.divmod(keys, max(1, len(vertices))))


def _remove_short_components(vertices: np.ndarray, segments: np.ndarray) -> np.ndarray:
    starts, ends = segments.T
    adjacency = csr_array((np.ones(len(segments)), (starts, ends)), shape=(len(vertices), len(vertices)))
    _, components = connected_components(adjacency, directed=False)
    component_lengths_m = np.bincount(components[starts], np.abs(vertices[ends] - vertices[starts]))
    return np.asarray(segments[component_lengths_m[components[starts]] >= MIN_COMPONENT_LENGTH_M])


def compute_directed_apls(
    source: RoutingGraph,
    target: RoutingGraph,
    spacing_m: float = CONTROL_POINT_SPACING_M,
    snap_distance_m: float = SNAP_DISTANCE_M,
) -> float:
    """Score how well `target` reproduces the shortest paths of `source`.

    Args:
        source: The graph that supplies the control points.
        target: The graph onto which they snap.
        spacing_m: The maximum distance between control points on an edge.
        snap_distance_m: The maximum distance from a control point to `target`.

    Returns:
        One minus the mean penalty. If a graph is empty, it is 1 if both are, and otherwise 0.
    """
    if not len(source.lines) or not len(target.lines):
        return float(len(source.lines) == len(target.lines))
    edge_indices, offsets_m = source.compute_control_points(spacing_m)
    points = shapely.line_interpolate_point(source.lines[edge_indices], offsets_m)
    tree = shapely.STRtree(target.lines)
    snapped_points, target_edges = tree.query_nearest(points, snap_distance_m + TOLERANCE, all_matches=False)
    target_offsets_m = shapely.line_locate_point(target.lines[target_edges], points[snapped_points])
    source_matrix = source.build_adjacency_matrix(edge_indices, offsets_m)
    target_matrix = target.build_adjacency_matrix(target_edges, target_offsets_m)
    target_vertices = np.full(len(points), -1)
    target_vertices[snapped_points] = np.arange(len(snapped_points))

    origin_count = max(MIN_ORIGIN_COUNT, MAX_PAIR_COUNT // len(points))
    origins = np.random.default_rng(0).permutation(len(points))[:origin_count]
    total_penalty = 0.0
    pair_count = 0
    for batch in np.array_split(origins, ceil(len(origins) * len(points) / BATCH_PAIR_COUNT)):
        expected_m = dijkstra(source_matrix, directed=False, indices=batch)[:, : len(points)]
        actual_m = np.full(expected_m.shape, np.inf)
        is_snapped = target_vertices[batch] >= 0
        if is_snapped.any():
            distances_m = dijkstra(target_matrix, directed=False, indices=target_vertices[batch[is_snapped]])
            actual_m[np.ix_(is_snapped, snapped_points)] = distances_m[:, : len(snapped_points)]
        is_connected = np.isfinite(expected_m) & (expected_m > 0)
        relative_errors = np.abs(expected_m[is_connected] - actual_m[is_connected]) / expected_m[is_connected]
        total_penalty += np.minimum(1, relative_errors).sum()
        pair_count += int(is_connected.sum())
    return float(1 - total_penalty / pair_count) if pair_count else 1.0


def compute_apls(
    predicted: np.ndarray,
    truth: np.ndarray,
    spacing_m: float = CONTROL_POINT_SPACING_M,
    snap_distance_m: float = SNAP_DISTANCE_M,
) -> float:
    """Compute APLS.

    Args:
        predicted: The predicted centerlines.
        truth: The true centerlines.
        spacing_m: The maximum distance between control points on an edge.
        snap_distance_m: The maximum distance from a control point to the other graph.

    Returns:
        The harmonic mean of `compute_directed_apls` in both directions.
    """
    true_graph = RoutingGraph.from_lines(truth)
    predicted_graph = RoutingGraph.from_lines(predicted)
    forward = compute_directed_apls(true_graph, predicted_graph, spacing_m, snap_distance_m)
    backward = compute_directed_apls(predicted_graph, true_graph, spacing_m, snap_distance_m)
    return float(harmonic_mean([forward, backward]))
