"""Removal of the braids that thinning makes of a dual carriageway whose median is visible only in places.

A short stretch of median is ignored, which leaves one line. Between two long stretches, the carriageways are separated.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, count

import networkx as nx
import numpy as np

from roadseg.graph.points import (
    EPSILON_PX,
    RADIUS,
    XY,
    add_road,
    compute_median_radius,
    get_oriented_points,
    normalize_vector,
)
from roadseg.graph.postprocessing import dissolve_pass_through_nodes

MAX_SEPARATION_WIDTHS = 1.75  # between the centerlines; a wider median does not vanish from a mask by accident
MAX_ISLAND_WIDTHS = 10  # the length of a median that is ignored
FORK_RADII = 2  # the length over which a carriageway bends toward a junction, in radii of the junction
ARM_SAMPLE_RADII = 10  # the length of a carriageway that determines its direction
MIN_MERGED_RADIUS_RATIO = 1.4  # of two merged carriageways to one
MIN_PARALLEL_COSINE = np.cos(np.radians(12))
MIN_MERGED_WIDTH_FRACTION = 0.7  # of the width of both carriageways and the median; a narrower link is a single road


@dataclass(frozen=True)
class _Arm:
    """An edge that leaves a junction, measured beyond the part that bends toward it."""

    far_node: int
    points: np.ndarray  # without that part
    direction: np.ndarray
    radius: float

    @classmethod
    def from_edge(cls, graph: nx.MultiGraph, edge: tuple[int, int, int]) -> "_Arm":
        points = get_oriented_points(edge[0], graph.edges[edge])
        fork_count = min(int(FORK_RADII * points[0, RADIUS]), len(points) // 3)
        samples = points[fork_count : max(len(points) - fork_count, fork_count + 2)]
        radius = compute_median_radius(samples)
        far_point = samples[min(int(ARM_SAMPLE_RADII * radius), len(samples) - 1)]
        return cls(edge[1], points[fork_count:], normalize_vector(far_point[XY] - samples[0, XY]), radius)


def unbraid_carriageways(graph: nx.MultiGraph) -> None:
    """Turn each braided dual carriageway into one line or two, in place."""
    _merge_around_islands(graph)
    forks = {node for node, degree in graph.degree if degree == 3 and len(graph[node]) > 1}
    new_nodes = count(max(graph, default=0) + 1)
    for u in sorted(forks):
        for v in list(graph[u]) if u in graph else []:
            if v > u and v in forks and _separate_carriageways(graph, u, v, new_nodes):
                break
    dissolve_pass_through_nodes(graph)


def _merge_around_islands(graph: nx.MultiGraph) -> None:
    """Replace each two short, adjacent edges between the same junctions by their mean."""
    node_pairs = [
        (u, v) for u, neighbors in graph.adjacency() for v, edges in neighbors.items() if u < v and len(edges) > 1
    ]
    for u, v in node_pairs:
        for keys in combinations(list(graph[u][v]), 2):
            if not all(graph.has_edge(u, v, key) for key in keys):
                continue
            # The longer edge sets the sampling. The few points of a very short one would miss a whole loop road.
            second, first = sorted((get_oriented_points(u, graph[u][v][key]) for key in keys), key=len)
            second = second[np.linspace(0, len(second) - 1, len(first)).round().astype(int)]
            width = compute_median_radius(first) + compute_median_radius(second)
            separations = np.hypot(*(first - second)[:, XY].T)
            if len(first) > MAX_ISLAND_WIDTHS * width or separations.max() > MAX_SEPARATION_WIDTHS * width:
                continue
            points = (first + second) / 2
            points[:, RADIUS] += separations / 2
            graph.remove_edges_from([(u, v, key) for key in keys])
            add_road(graph, u, v, points)
    if node_pairs:
        dissolve_pass_through_nodes(graph)


def _may_join_carriageways(graph: nx.MultiGraph, junction: int, link: dict) -> bool:
    """Return whether `link` is short or wide enough to join two carriageways. Most edges fail this fast test."""
    radii = [_get_middle_radius(edge) for edges in graph[junction].values() for edge in edges.values()]
    is_short = link["length"] < 2 * MAX_SEPARATION_WIDTHS * max(radii)
    return bool(is_short or _get_middle_radius(link) > MIN_MERGED_RADIUS_RATIO * min(radii))


def _get_middle_radius(edge: dict) -> float:
    return float(edge["points"][len(edge["points"]) // 2, RADIUS])


def _separate_carriageways(graph: nx.MultiGraph, u: int, v: int, new_nodes: Iterator[int]) -> bool:
    """If two parallel roads only touch along the edge from `u` to `v`, disconnect them and return True."""
    link_edge, *parallel_edges = graph[u][v].values()
    if parallel_edges or not _may_join_carriageways(graph, u, link_edge):
        return False
    arms: list[_Arm] = []
    for junction in (u, v):
        edges = [edge for edge in graph.edges(junction, keys=True) if edge[1] not in (u, v)]
        if len(edges) != 2:
            return False
        arms += [_Arm.from_edge(graph, edge) for edge in edges]
        if abs(arms[-1].direction @ arms[-2].direction) < MIN_PARALLEL_COSINE:
            return False
    link = get_oriented_points(u, link_edge)
    is_merged = arms[0].direction @ arms[1].direction > 0  # otherwise the link runs across the median
    pairs = _group_arms(arms, is_merged)
    if not pairs:
        return False
    entering, leaving = pairs
    width = sum(arm.radius for arm in arms) / 2
    separations = [_measure_offset(*entering), -_measure_offset(*leaving)]
    if separations[0] * separations[1] < 0:
        leaving.reverse()
    separation = float(np.abs(separations).mean())
    if np.abs(separations).max() > MAX_SEPARATION_WIDTHS * width:
        return False
    if is_merged and 2 * compute_median_radius(link) < MIN_MERGED_WIDTH_FRACTION * (separation + width):
        return False

    first_offset = np.sign(separations[0]) * separation / 2
    for start_arm, end_arm, offset in zip(entering, leaving, (first_offset, -first_offset), strict=True):
        inner_points = _offset_points(link, offset, width / 2) if is_merged else link[:0]
        start_node, end_node = (_copy_arm(graph, arm, next(new_nodes)) for arm in (start_arm, end_arm))
        add_road(graph, start_node, end_node, np.vstack([start_arm.points[0], inner_points, end_arm.points[0]]))
    graph.remove_nodes_from([u, v])
    return True


def _copy_arm(graph: nx.MultiGraph, arm: _Arm, new_node: int) -> int:
    """Add a copy of `arm` that starts at `new_node` instead of its junction, and return that node."""
    graph.add_node(new_node, point=arm.points[0])
    add_road(graph, new_node, arm.far_node, arm.points)
    return new_node


def _group_arms(arms: list[_Arm], is_merged: bool) -> tuple[list[_Arm], list[_Arm]] | None:
    """Return the two arms on either side of the link, or None unless each two are parallel."""
    if is_merged:
        groups = arms[:2], arms[2:]
    elif arms[0].direction @ arms[2].direction > 0:
        groups = arms[::2], arms[1::2]
    else:
        groups = arms[::3], arms[1:3]
    are_parallel = all(first.direction @ second.direction > MIN_PARALLEL_COSINE for first, second in groups)
    return groups if are_parallel else None


def _measure_offset(first: _Arm, second: _Arm) -> float:
    """Return the signed distance of `first` from `second`, along the normal (-y, x) of their reversed direction."""
    direction_x, direction_y = -normalize_vector(first.direction + second.direction)
    return float((first.points[0, XY] - second.points[0, XY]) @ [-direction_y, direction_x])


def _offset_points(points: np.ndarray, offset: float, radius: float) -> np.ndarray:
    """Move `points` by `offset` along their normal (-y, x), and give them `radius`. The ends are omitted."""
    reach = int(2 * radius) + 1
    tangents = points[2 * reach :, XY] - points[: -2 * reach, XY]
    result = points[reach:-reach].copy()
    result[:, XY] += offset * tangents[:, ::-1] * [-1, 1] / np.maximum(np.hypot(*tangents.T), EPSILON_PX)[:, None]
    result[:, RADIUS] = radius
    return result
