"""Removal of thinning artifacts: spurs, split junctions, and endpoints that stop before the image border.

Lengths are multiples of the local road radius plus a few pixels, so they hold at any resolution.
"""

import networkx as nx
import numpy as np

from roadseg.graph.points import RADIUS, XY, add_road, compute_median_radius, get_oriented_points, normalize_vector
from roadseg.graph.skeleton import MaskSource

MAX_SPUR_RADII = 2  # half a road width past the side of the road
SPUR_MARGIN_PX = 2
MIN_EXIT_RADIUS_FRACTION = 0.5  # of the junction's radius, for a short road that leaves the mask
MIN_LOOP_RADII = 4  # a shorter loop cannot enclose a hole
MIN_LOOP_LENGTH_PX = 8
MAX_CROSSING_RADII = 12  # the longest edge that can be the overlap of two crossing roads
MIN_CROSSING_SINE = 0.2  # of half the angle between crossing roads
MAX_CLUSTER_EXTENT = 1.5  # times the merge distance; without a limit, a parking lot would collapse to a point
BRANCH_SAMPLE_RADII = 8  # the length of a branch that determines its direction and width
ENDPOINT_SAMPLE_RADII = 4  # the same at an endpoint
SAMPLE_MARGIN_PX = 4
ENDPOINT_POINT_COUNT = 8
HOOK_RADII = 2  # the length over which thinning bends an endpoint toward a corner of the road
BORDER_RADII = 1.5  # a point this close to the border is on it
BORDER_MARGIN_PX = 1.5
CORNER_RADII = 2  # the distance from the border within which thinning bends a road toward a corner
MAX_CORNER_RADII = 8  # the length of that bend
MAX_EXTENSION_RADII = 4  # an endpoint this close to the border may be extended to it
MIN_EXTENSION_PROBABILITY = 0.5


def dissolve_pass_through_nodes(graph: nx.MultiGraph) -> None:
    """Merge the two edges at each node of degree 2, and remove isolated nodes, in place."""
    for node, neighbors in list(graph.adjacency()):  # these dictionaries are many times faster than `graph.edges`
        edges = [(neighbor, edge) for neighbor, edges_by_key in neighbors.items() for edge in edges_by_key.values()]
        if not edges:
            graph.remove_node(node)
        elif len(edges) == 2 and node not in neighbors:
            (start_node, incoming), (end_node, outgoing) = edges
            points = np.concatenate(
                [get_oriented_points(start_node, incoming), get_oriented_points(node, outgoing)[1:]]
            )
            add_road(graph, start_node, end_node, points)
            graph.remove_node(node)


def prune_spurs(graph: nx.MultiGraph, mask_size: np.ndarray) -> None:
    """Remove short dead ends and loops without a hole, in place, until none remains.

    Args:
        graph: The graph.
        mask_size: The mask's width and height. A road that leaves the mask is not a dead end.
    """
    while True:
        spur_endpoints = _find_spur_endpoints(graph, mask_size)
        loops = [
            (node, node, key)
            for node, _, key, length in nx.selfloop_edges(graph, data="length", keys=True)
            if length < max(MIN_LOOP_LENGTH_PX, MIN_LOOP_RADII * graph.nodes[node]["point"][RADIUS])
        ]
        if not spur_endpoints and not loops:
            return
        graph.remove_edges_from(loops)
        graph.remove_nodes_from(spur_endpoints)
        dissolve_pass_through_nodes(graph)


def _find_spur_endpoints(graph: nx.MultiGraph, mask_size: np.ndarray) -> list[int]:
    endpoints = []
    for node, neighbors in graph.adjacency():
        if len(neighbors) != 1:
            continue
        ((junction, edges),) = neighbors.items()
        edge, *parallel_edges = edges.values()
        max_length = MAX_SPUR_RADII * graph.nodes[junction]["point"][RADIUS] + SPUR_MARGIN_PX
        if edge["length"] >= max_length or junction == node or parallel_edges or graph.degree(junction) <= 2:
            continue
        if not _leaves_mask(graph.nodes[node]["point"], graph.nodes[junction]["point"], mask_size):
            endpoints.append(node)
    return endpoints


def _leaves_mask(endpoint: np.ndarray, junction: np.ndarray, mask_size: np.ndarray) -> bool:
    """Return whether a short branch is a road to the border, as opposed to a fork into the corners of one."""
    is_wide = endpoint[RADIUS] >= MIN_EXIT_RADIUS_FRACTION * junction[RADIUS]
    return is_wide and is_near_border(endpoint, mask_size) and not is_near_border(junction, mask_size, CORNER_RADII)


def merge_junctions(graph: nx.MultiGraph) -> None:
    """Merge, in place, the junctions whose inscribed circles overlap or that lie within one crossing."""
    points = dict(graph.nodes(data="point"))
    clusters = {node: [node] for node, degree in graph.degree if degree > 2}
    links = sorted(
        (length, u, v, key)
        for u, v, key, length in graph.edges(keys=True, data="length")
        if u in clusters and v in clusters
    )
    crossing_nodes = {
        node for length, u, v, _ in links for node in (u, v) if length < MAX_CROSSING_RADII * points[node][RADIUS]
    }
    overlaps = {node: _estimate_crossing_overlap(graph, node) for node in crossing_nodes}
    for length, u, v, key in links:
        overlap = min(overlaps.get(u, 0), overlaps.get(v, 0))
        merge_distance = max(points[u][RADIUS] + points[v][RADIUS], overlap) + 1
        if length >= merge_distance:
            continue
        cluster = clusters[u] if clusters[u] is clusters[v] else clusters[u] + clusters[v]
        extent = np.ptp([points[node][XY] for node in cluster], axis=0).max()
        if extent < MAX_CLUSTER_EXTENT * merge_distance:
            graph.remove_edge(u, v, key)
            clusters.update(dict.fromkeys(cluster, cluster))

    distinct_clusters = {cluster[0]: cluster for cluster in clusters.values() if len(cluster) > 1}
    for cluster in distinct_clusters.values():
        _contract_nodes(graph, cluster)
    dissolve_pass_through_nodes(graph)


def _estimate_crossing_overlap(graph: nx.MultiGraph, junction: int) -> float:
    """Return width / sin(angle / 2), the length over which two roads that cross at `junction` overlap.

    Thinning turns such a crossing into two junctions of degree 3. The shortest edge is the overlap itself.
    """
    edges = sorted((edge for *_, edge in graph.edges(junction, data=True)), key=lambda edge: edge["length"])
    if len(edges) != 3:
        return 0
    overlap, *branches = (get_oriented_points(junction, edge) for edge in edges)
    sample_count = int(BRANCH_SAMPLE_RADII * overlap[0, RADIUS]) + SAMPLE_MARGIN_PX
    directions = []
    for branch in branches:
        near_point = branch[min(sample_count // 3, len(branch) // 2)]
        far_point = branch[min(sample_count, len(branch) - 1)]
        directions.append(normalize_vector(far_point[XY] - near_point[XY]))
    width = sum(compute_median_radius(branch[:sample_count]) for branch in branches)
    half_angle_sine = np.hypot(*(directions[0] - directions[1])) / 2
    return float(width / max(half_angle_sine, MIN_CROSSING_SINE))


def _contract_nodes(graph: nx.MultiGraph, nodes: list[int]) -> None:
    """Replace `nodes` by one node at their centroid."""
    centroid = np.mean([graph.nodes[node]["point"] for node in nodes], axis=0)
    merged_node = nodes[0]
    edges = list(graph.edges(nodes, data=True))
    graph.remove_nodes_from(nodes)
    graph.add_node(merged_node, point=centroid)
    for start_node, end_node, edge in edges:
        points = get_oriented_points(start_node, edge).copy()
        points[0] = centroid
        if end_node in nodes:
            points[-1] = centroid
            end_node = merged_node
        add_road(graph, merged_node, end_node, points)


def estimate_endpoint_direction(points: np.ndarray, has_hook: bool = True) -> tuple[int, np.ndarray]:
    """Estimate the direction in which a road would continue past its endpoint.

    Args:
        points: The road's points, starting at the endpoint.
        has_hook: Whether `points` still begin with the part that thinning has bent aside.

    Returns:
        The number of leading points that thinning has bent aside, and the outward unit vector.
    """
    max_radius = points[:ENDPOINT_POINT_COUNT, RADIUS].max()
    radius = compute_median_radius(points[: ENDPOINT_POINT_COUNT + int(ENDPOINT_SAMPLE_RADII * max_radius)])
    hook_count = min(int(HOOK_RADII * radius), (len(points) - 1) // 2) if has_hook else 0
    inner_index = min(len(points) - 1, hook_count + int(ENDPOINT_SAMPLE_RADII * radius) + SAMPLE_MARGIN_PX)
    return hook_count, normalize_vector(points[hook_count, XY] - points[inner_index, XY])


def is_near_border(point: np.ndarray, mask_size: np.ndarray, radius_count: float = BORDER_RADII) -> bool:
    """Return whether `point` is within `radius_count` road radii of the border of a mask of (width, height)."""
    x, y = point[XY].tolist()
    width, height = mask_size.tolist()
    distance = min(x, y, width - x, height - y)
    return bool(distance <= radius_count * point[RADIUS] + BORDER_MARGIN_PX)


def extend_to_border(graph: nx.MultiGraph, source: MaskSource) -> None:
    """Extend, in place, the roads that leave the mask. Thinning ends them a radius or more before the border."""
    size = source.size
    node_points = dict(graph.nodes(data="point"))
    for endpoint in [node for node, degree in graph.degree if degree == 1]:
        old_point = node_points[endpoint]
        if not is_near_border(old_point, size, MAX_EXTENSION_RADII):
            continue
        ((_, other_node, key, edge),) = graph.edges(endpoint, keys=True, data=True)
        points = get_oriented_points(endpoint, edge)
        corner_count = _count_corner_points(points, size)
        hook_count, direction = estimate_endpoint_direction(points[corner_count:], has_hook=not corner_count)
        hook_count += corner_count
        new_point = points[hook_count].copy()
        border_offsets = np.where(direction > 0, size - new_point[XY], new_point[XY])
        with np.errstate(divide="ignore"):
            distance = float((border_offsets / np.abs(direction)).min())
        max_distance = BORDER_RADII * (hook_count + 2 * new_point[RADIUS]) + 2 * BORDER_MARGIN_PX
        if distance > max_distance:  # the road is parallel to the border
            continue
        new_point[XY] = (new_point[XY] + distance * direction).round(3).clip(0, size)
        if not is_near_border(old_point, size):
            probabilities = source.sample_probability(np.linspace(old_point, new_point))
            if probabilities.min() <= MIN_EXTENSION_PROBABILITY:
                continue
        graph.remove_edge(endpoint, other_node, key)
        graph.nodes[endpoint]["point"] = new_point
        add_road(graph, endpoint, other_node, np.vstack([new_point, points[hook_count:]]))


def _count_corner_points(points: np.ndarray, mask_size: np.ndarray) -> int:
    """Return the number of leading points that run into the acute corner between an oblique road and the border.

    The result is 0 for a road that runs along the border.
    """
    radius = compute_median_radius(points)
    positions = points[: min((len(points) + 1) // 2, int(MAX_CORNER_RADII * radius) + 1), XY]
    border_distances = np.minimum(positions, mask_size - positions).min(axis=1)
    return int((border_distances > CORNER_RADII * radius).argmax())


def remove_small_components(graph: nx.MultiGraph, min_length_px: float) -> None:
    """Remove, in place, the connected components whose total length is below `min_length_px`."""
    for nodes in list(nx.connected_components(graph)):
        if sum(length for *_, length in graph.edges(nodes, data="length")) < min_length_px:
            graph.remove_nodes_from(nodes)
