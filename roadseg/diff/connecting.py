"""Extending or trimming the ends of unmapped sections, so that they meet the map. Coordinates are in meters."""

from collections import defaultdict

import numpy as np
import shapely

from roadseg.diff.inputs import ReferenceMap
from roadseg.diff.matching import EPSILON_M, Node, Section, get_node, split_segments

MAX_EXTENSION_BUFFERS = 2
MAX_VERTEX_SNAP_BUFFERS = 0.5  # an end moves this far to share a node of the map
DIRECTION_SAMPLE_M = 10
MIN_AHEAD_COSINE = np.cos(np.radians(30))
MAX_DETOUR_FACTOR = 2  # of going straight on, compared with turning toward the nearest way
BLEND_OFFSETS = 15  # the length over which an end bends toward its target, as a multiple of the sideways offset

End = tuple[int, int]  # the index of a section, and the step that orders its points from that end: 1 or -1


def group_ends(sections: list[Section]) -> dict[Node, list[End]]:
    """Return the ends of `sections` at each node."""
    ends = defaultdict(list)
    for index, section in enumerate(sections):
        ends[get_node(section.points[0])].append((index, 1))
        ends[get_node(section.points[-1])].append((index, -1))
    return ends


def compute_outward_direction(points: np.ndarray) -> np.ndarray:
    """Return the unit vector in which a line would continue beyond the first of its (N, 2) `points`."""
    inner_index = min(int(np.searchsorted(_measure_positions(points), DIRECTION_SAMPLE_M)), len(points) - 1)
    vector = points[0] - points[inner_index]
    return np.asarray(vector / max(np.hypot(*vector), EPSILON_M))


def _measure_positions(points: np.ndarray) -> np.ndarray:
    return np.append(0, np.hypot(*np.diff(points, axis=0).T).cumsum())


class _TargetIndex:
    """The parts of some ways that a road can join: any point of a way on the ground, and the ends of the others."""

    def __init__(self, geometries: np.ndarray, is_grade_separated: np.ndarray, buffer_m: float) -> None:
        is_polygon = shapely.get_dimensions(geometries) == 2
        lines = [geometries[~is_polygon & ~is_grade_separated], shapely.get_rings(geometries[is_polygon])]
        segments, _ = split_segments(np.concatenate(lines))
        ends = shapely.get_parts(shapely.boundary(geometries[~is_polygon & is_grade_separated]))
        self._tree = shapely.STRtree(np.concatenate([shapely.linestrings(segments), ends]))
        self._buffer_m = buffer_m

    def find_target(self, origin: np.ndarray, line: np.ndarray | None, is_dead_end: bool) -> np.ndarray | None:
        """Return the point of the map at which a node should lie, or None.

        Args:
            origin: The node.
            line: The points of the section that starts at the node, or None if there are several.
            is_dead_end: Whether the prediction ends at the node. Then only a way straight ahead is joined.
        """
        reach_m = MAX_EXTENSION_BUFFERS * self._buffer_m
        point = shapely.Point(origin)
        ways = self._tree.geometries[self._tree.query(point, "dwithin", reach_m)]
        if not len(ways):
            return None
        candidates = shapely.get_coordinates(shapely.shortest_line(point, ways))[1::2]
        costs = MAX_DETOUR_FACTOR * np.hypot(*(candidates - origin).T)
        if line is not None:
            direction = compute_outward_direction(line)
            if is_dead_end:
                is_ahead = (candidates - origin) @ direction >= MIN_AHEAD_COSINE * costs / MAX_DETOUR_FACTOR
                costs[~is_ahead] = np.inf
            overshoot_m = min(self._buffer_m, _measure_positions(line)[-1] / 2)
            ray = shapely.LineString([origin - overshoot_m * direction, origin + reach_m * direction])
            hits, hit_indices = shapely.get_coordinates(shapely.intersection(ray, ways), return_index=True)
            ways = np.concatenate([ways, ways[hit_indices]])
            candidates = np.vstack([candidates, hits])
            costs = np.append(costs, np.hypot(*(hits - origin).T))
        best_index = costs.argmin()
        if np.isinf(costs[best_index]):
            return None
        vertices = shapely.get_coordinates(ways[best_index])
        distances_m = np.hypot(*(vertices - candidates[best_index]).T)
        is_at_vertex = distances_m.min() <= MAX_VERTEX_SNAP_BUFFERS * self._buffer_m
        return np.asarray(vertices[distances_m.argmin()] if is_at_vertex else candidates[best_index])


def connect_ends(
    sections: list[Section], mapped_nodes: set[Node], reference: ReferenceMap, buffer_m: float
) -> set[Node]:
    """Move the ends of `sections` onto the map, in place. Drivable roads are preferred to paths.

    Args:
        sections: The unmapped sections.
        mapped_nodes: The nodes at which the prediction continues along a mapped way.
        reference: The map.
        buffer_m: The matching distance, which scales the longest extension.

    Returns:
        The nodes that now lie on the map.
    """
    indexes = [
        _TargetIndex(reference.geometries[is_selected], reference.is_grade_separated[is_selected], buffer_m)
        for is_selected in (reference.is_drivable, ~reference.is_drivable)
    ]
    connected_nodes = set()
    for node, ends in group_ends(sections).items():
        is_dead_end = node not in mapped_nodes
        if is_dead_end and len(ends) > 1:
            continue
        first_index, first_step = ends[0]
        points = sections[first_index].points[::first_step]
        targets = (index.find_target(points[0], points if len(ends) == 1 else None, is_dead_end) for index in indexes)
        target = next((target for target in targets if target is not None), None)
        if target is None:
            continue
        connected_nodes.add(get_node(target))
        if is_dead_end:
            sections[first_index].bridged_m += max(0, (target - points[0]) @ compute_outward_direction(points))
        for index, step in ends:
            sections[index].points = _move_start(sections[index].points[::step], target)[::step]
    return connected_nodes


def _move_start(points: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Make a line start at `target`. It is trimmed or extended to pass `target`, and then bent sideways gradually."""
    direction = compute_outward_direction(points)
    ahead_m = (target - points[0]) @ direction
    sideways_offset = target - points[0] - ahead_m * direction
    positions_m = _measure_positions(points) + ahead_m  # from `target`
    blend_m = min(BLEND_OFFSETS * np.hypot(*sideways_offset), positions_m[-1])
    weights = (1 - positions_m / max(blend_m, EPSILON_M)).clip(0, 1)
    inner_points = (points + weights[:, None] * sideways_offset)[:-1][positions_m[:-1] > EPSILON_M]
    return np.vstack([target, inner_points, points[-1]])
