"""The tracing pipeline: thin a mask, build a graph, remove artifacts and fit the lines."""

from dataclasses import dataclass

import networkx as nx
import numpy as np

from roadseg.graph.bridging import bridge_gaps
from roadseg.graph.builder import build_graph
from roadseg.graph.carriageways import unbraid_carriageways
from roadseg.graph.fitting import fit_lines
from roadseg.graph.points import BRIDGED, EPSILON_PX, PROBABILITY, XY, compute_median_radius, get_oriented_points
from roadseg.graph.postprocessing import extend_to_border, merge_junctions, prune_spurs, remove_small_components
from roadseg.graph.skeleton import MaskSource, extract_skeleton_points

MIN_COMPONENT_WIDTHS = 1.5
COMPONENT_MARGIN_PX = 2


@dataclass(frozen=True)
class RoadGraph:
    """The roads between junctions and endpoints. Each array has one entry for each road.

    Attributes:
        lines: LineStrings in pixels, with x to the right and y down from the mask's top left corner.
        nodes: The ids of each line's first and last point, of shape (N, 2).
        width_px: The median width.
        bridged_fraction: The fraction of the length that was added across gaps.
        confidence: The mean road probability, or None if the mask is binary.
    """

    lines: np.ndarray
    nodes: np.ndarray
    width_px: np.ndarray
    bridged_fraction: np.ndarray
    confidence: np.ndarray | None


def trace_road_graph(source: MaskSource, bridge: bool = False) -> RoadGraph:
    """Trace the centerlines of a mask.

    Args:
        source: The mask.
        bridge: Whether to extend dead ends across short gaps.

    Returns:
        The road graph in pixel coordinates.

    Raises:
        DataError: The skeleton exceeds the limit on its pixels or nodes.
    """
    points, road_width_px = extract_skeleton_points(source)
    graph = build_graph(points, source.window.width, source.name)
    prune_spurs(graph, source.size)
    unbraid_carriageways(graph)
    merge_junctions(graph)
    prune_spurs(graph, source.size)
    extend_to_border(graph, source)
    min_length_px = MIN_COMPONENT_WIDTHS * road_width_px + COMPONENT_MARGIN_PX
    remove_small_components(graph, min(min_length_px, source.size.max()))
    if bridge:
        bridge_gaps(graph, source, road_width_px)
    return _convert_graph(graph, source, road_width_px)


def _convert_graph(graph: nx.MultiGraph, source: MaskSource, road_width_px: float) -> RoadGraph:
    node_ids = {node: index for index, node in enumerate(graph)}
    edges = list(graph.edges(data=True))
    nodes = np.array([(node_ids[u], node_ids[v]) for u, v, _ in edges], int).reshape(-1, 2)
    if not edges:
        return RoadGraph(np.empty(0, object), nodes, np.empty(0), np.empty(0), None)
    roads = [get_oriented_points(u, edge) for u, _, edge in edges]
    radii = np.array([compute_median_radius(points) for points in roads])
    points = np.concatenate(roads).astype(float)
    point_counts = np.array([len(road) for road in roads])
    road_indices = np.repeat(np.arange(len(roads)), point_counts)

    steps = np.hypot(*np.diff(points[:, XY], axis=0).T) * (np.diff(road_indices) == 0)
    is_bridged = np.maximum(points[1:, BRIDGED], points[:-1, BRIDGED])
    lengths = np.bincount(road_indices[1:], steps)
    bridged_fraction = np.bincount(road_indices[1:], steps * is_bridged) / np.maximum(lengths, EPSILON_PX)
    confidence = np.bincount(road_indices, points[:, PROBABILITY]) / point_counts if source.has_probability else None
    lines = fit_lines(points, road_indices, nodes, np.minimum(radii, road_width_px), source.size)
    return RoadGraph(lines, nodes, 2 * radii, bridged_fraction, confidence)
