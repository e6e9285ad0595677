"""Fitting polylines to skeleton points, so that a straight road is straight, through its junctions too.

Simplification alone keeps the points that deviate most, and a junction of the skeleton lies beside the through road.
Here simplification only chooses the segments. Each is fitted to its points, and each vertex is moved to the
least-squares intersection of its segments.
"""

import numpy as np
import shapely

from roadseg.graph.points import EPSILON_PX, RADIUS, XY

TOLERANCE_RADII = 0.5
MIN_TOLERANCE_PX = 1
END_RADII = 1.5  # the distance from a node within which the skeleton deviates from the centerline
MIN_LOOP_POINT_COUNT = 4
MIN_FIT_POINT_COUNT = 4
MAX_FIT_WEIGHT_RADII = 8  # the points of a segment beyond this length add no weight, since they are far from a vertex
ANCHOR_WEIGHT = 0.03  # holds a vertex where its segments leave it free, such as along a straight road
MAX_SHIFT_RADII = 1.0
FIT_COUNT = 2  # the first fit makes some vertices redundant


def fit_lines(
    points: np.ndarray, road_indices: np.ndarray, nodes: np.ndarray, radii: np.ndarray, mask_size: np.ndarray
) -> np.ndarray:
    """Fit one LineString to each road. Roads that share a node share its exact coordinates.

    Args:
        points: The points of all the roads, in order, of shape (N, 5).
        road_indices: The road of each point.
        nodes: The ids of each road's first and last point, which count from 0.
        radii: The radius of each road, which scales its tolerance.
        mask_size: The width and height of the mask. Nodes on its border stay on it.

    Returns:
        The lines, in pixels.
    """
    is_kept = _find_reliable_points(points, road_indices, nodes)
    points, road_indices = points[is_kept], road_indices[is_kept]
    # Each point may become a vertex. The ends of roads take the ids of their nodes.
    vertex_ids = np.arange(len(points)) + nodes.max() + 1
    vertex_ids[_find_end_indices(road_indices)] = nodes
    tolerances = np.maximum(TOLERANCE_RADII * radii, MIN_TOLERANCE_PX)
    vertex_indices = np.arange(len(points))
    positions = points[:, XY]
    for _ in range(FIT_COUNT):
        # Simplification keeps the third coordinate, which identifies the remaining points.
        lines = shapely.linestrings(*positions.T, vertex_indices, indices=road_indices[vertex_indices])
        vertex_indices = shapely.get_coordinates(_simplify_lines(lines, tolerances), include_z=True)[:, 2].astype(int)
        positions = _fit_vertices(points, road_indices, vertex_indices, vertex_ids[vertex_indices])
        original_positions = points[vertex_indices, XY]
        is_on_border = (original_positions == 0) | (original_positions == mask_size)
        positions = np.where(is_on_border, original_positions, positions.clip(0, mask_size))
    return np.asarray(shapely.linestrings(positions, indices=road_indices[vertex_indices]))


def _simplify_lines(lines: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Apply the Douglas-Peucker algorithm. Only loops, which could collapse, need its slow topology-preserving form."""
    simplified = shapely.simplify(lines, tolerances, preserve_topology=False)
    is_loop = shapely.is_closed(lines)
    simplified[is_loop] = shapely.simplify(lines[is_loop], tolerances[is_loop])
    return np.asarray(simplified)


def _find_end_indices(road_indices: np.ndarray) -> np.ndarray:
    """Return the index of each road's first and last point, of shape (roads, 2)."""
    starts = np.flatnonzero(np.diff(road_indices, prepend=-1, append=-1))
    return np.column_stack([starts[:-1], starts[1:] - 1])


def _find_reliable_points(points: np.ndarray, road_indices: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return which points are a road's ends, or lie far enough from both."""
    end_indices = _find_end_indices(road_indices)
    point_counts = np.bincount(road_indices)
    x, y = points[:, XY].T
    is_kept = np.ones(len(points), bool)
    for indices in end_indices.T:
        end_x, end_y, radii = (values[indices].repeat(point_counts) for values in (x, y, points[:, RADIUS]))
        is_kept &= (x - end_x) ** 2 + (y - end_y) ** 2 > (END_RADII * radii) ** 2
    is_kept[end_indices] = True
    is_collapsed_loop = (nodes[:, 0] == nodes[:, 1]) & (np.bincount(road_indices, is_kept) < MIN_LOOP_POINT_COUNT)
    return is_kept | is_collapsed_loop[road_indices]


def _fit_vertices(
    points: np.ndarray, road_indices: np.ndarray, vertex_indices: np.ndarray, vertex_ids: np.ndarray
) -> np.ndarray:
    """Return the (V, 2) positions of the vertices. Those with the same id get the same position."""
    normals, centroids, point_counts = _fit_segments(points[:, XY], vertex_indices)
    vertices = points[vertex_indices]
    is_fitted = (np.diff(road_indices[vertex_indices]) == 0) & (point_counts >= MIN_FIT_POINT_COUNT)
    _, first_occurrences, distinct_indices = np.unique(vertex_ids, return_index=True, return_inverse=True)
    distinct_vertices = vertices[first_occurrences]
    # The normal equations of the squared distances from each shifted vertex to the lines of its segments.
    matrices = np.tile(ANCHOR_WEIGHT * np.eye(2), (len(distinct_vertices), 1, 1))
    targets = np.zeros((len(distinct_vertices), 2))
    for end in (slice(None, -1), slice(1, None)):
        weights = is_fitted * np.minimum(1, point_counts / (MAX_FIT_WEIGHT_RADII * vertices[end, RADIUS]))
        weighted_normals = weights[:, None] * normals
        distances = ((centroids - vertices[end, XY]) * normals).sum(axis=1)
        np.add.at(matrices, distinct_indices[end], weighted_normals[:, :, None] * normals[:, None, :])
        np.add.at(targets, distinct_indices[end], weighted_normals * distances[:, None])
    shifts = np.linalg.solve(matrices, targets[..., None])[..., 0]
    scales = np.minimum(1, MAX_SHIFT_RADII * distinct_vertices[:, RADIUS] / np.maximum(np.hypot(*shifts.T), EPSILON_PX))
    return np.asarray((distinct_vertices[:, XY] + scales[:, None] * shifts)[distinct_indices])


def _fit_segments(positions: np.ndarray, vertex_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the normal, the centroid and the count of the points strictly between each two consecutive vertices."""
    point_counts = np.diff(vertex_indices) - 1
    origins = positions[vertex_indices[:-1]]
    x, y = (positions[:-1] - np.repeat(origins, point_counts + 1, axis=0)).T  # a vertex adds 0 to each sum
    divisors = np.maximum(point_counts, 1)
    mean_x, mean_y, mean_xx, mean_xy, mean_yy = (
        np.add.reduceat(values, vertex_indices[:-1]) / divisors for values in (x, y, x * x, x * y, y * y)
    )
    angles = np.arctan2(2 * (mean_xy - mean_x * mean_y), (mean_xx - mean_x**2) - (mean_yy - mean_y**2)) / 2
    normals = np.column_stack([-np.sin(angles), np.cos(angles)])
    return normals, origins + np.column_stack([mean_x, mean_y]), point_counts
