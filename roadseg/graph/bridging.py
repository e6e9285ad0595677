"""Extension of dead ends across short gaps, such as those under trees."""

from collections import defaultdict
from itertools import count, pairwise

import networkx as nx
import numpy as np

from roadseg.graph.points import BRIDGED, EPSILON_PX, PROBABILITY, XY, add_road, get_oriented_points
from roadseg.graph.postprocessing import dissolve_pass_through_nodes, estimate_endpoint_direction, is_near_border
from roadseg.graph.skeleton import MaskSource

MAX_GAP_WIDTHS = 5
MIN_DIRECTION_COSINE = np.cos(np.radians(25))
DIRECTION_PENALTY = 8  # a target's cost is distance * (1 + DIRECTION_PENALTY * (1 - cosine))
ROAD_PROBABILITY = 0.5
MIN_GAP_PROBABILITY = 0.15  # the mean over the bridge's points below ROAD_PROBABILITY
CELL_ROW_STRIDE = 2**31
NEIGHBOR_CELL_RANGES = np.array([[row * CELL_ROW_STRIDE - 1, row * CELL_ROW_STRIDE + 2] for row in (-1, 0, 1)])


class _EdgeIndex:
    """A spatial index of the points on a graph's edges, which collects the points at which to split them."""

    def __init__(self, graph: nx.MultiGraph, road_width_px: float) -> None:
        self._graph = graph
        self._road_width_px = road_width_px
        self._edges = list(graph.edges(keys=True))
        self._edge_points = [get_oriented_points(u, graph.edges[u, v, key]) for u, v, key in self._edges]
        self._edge_starts = np.cumsum([0, *map(len, self._edge_points)])
        self.points = np.concatenate(self._edge_points)
        # Points are indexed by square cells, since importing a k-d tree would take longer than bridging.
        self._max_gap_px = MAX_GAP_WIDTHS * road_width_px
        columns, rows = (self.points[:, XY] / self._max_gap_px).astype(np.int64).T
        cell_ids = rows * CELL_ROW_STRIDE + columns
        self._order = np.argsort(cell_ids, kind="stable")
        self._cell_ids = cell_ids[self._order]
        self._positions = self.points[self._order, XY]
        self._new_nodes = count(max(graph) + 1)
        self._splits: dict[int, dict[int, int]] = defaultdict(dict)  # edge index -> offset on the edge -> new node

    def find_target(self, origin: np.ndarray, direction: np.ndarray) -> int | None:
        """Return the index of the cheapest point ahead of `origin`, or None."""
        column, row = (int(value / self._max_gap_px) for value in origin[XY].tolist())
        bounds = self._cell_ids.searchsorted(row * CELL_ROW_STRIDE + column + NEIGHBOR_CELL_RANGES).tolist()
        candidates = np.concatenate([np.arange(start, stop) for start, stop in bounds])
        offsets = self._positions.take(candidates, axis=0) - origin[XY]
        distances = np.hypot(*offsets.T)
        cosines = offsets @ direction / np.maximum(distances, EPSILON_PX)
        is_ahead = (cosines > MIN_DIRECTION_COSINE) & (distances <= self._max_gap_px)
        if not is_ahead.any():
            return None
        costs = distances * (1 + DIRECTION_PENALTY * (1 - cosines))
        return int(self._order[candidates[is_ahead][costs[is_ahead].argmin()]])

    def find_node(self, point_index: int) -> int | None:
        """Return the node next to a point, or None. Reusing a split makes one junction of two opposite roads."""
        edge_index, offset = self._locate_point(point_index)
        start_node, end_node, _ = self._edges[edge_index]
        if offset <= self._road_width_px / 2:
            return int(start_node)
        if offset >= len(self._edge_points[edge_index]) - 1 - self._road_width_px / 2:
            return int(end_node)
        splits = self._splits[edge_index]
        nearest_offset = min(splits, key=lambda split_offset: abs(split_offset - offset), default=None)
        if nearest_offset is not None and abs(nearest_offset - offset) <= self._road_width_px:
            return splits[nearest_offset]
        return None

    def add_node(self, point_index: int) -> int:
        """Add a node at a point and return it. `split_edges` connects it."""
        edge_index, offset = self._locate_point(point_index)
        node = next(self._new_nodes)
        self._splits[edge_index][offset] = node
        self._graph.add_node(node, point=self.points[point_index])
        return node

    def split_edges(self) -> None:
        """Split the graph's edges at the added nodes."""
        for edge_index, splits in self._splits.items():
            start_node, end_node, key = self._edges[edge_index]
            points = self._edge_points[edge_index]
            self._graph.remove_edge(start_node, end_node, key)
            stops = [(0, start_node), *sorted(splits.items()), (len(points) - 1, end_node)]
            for (first_offset, u), (last_offset, v) in pairwise(stops):
                add_road(self._graph, u, v, points[first_offset : last_offset + 1])

    def _locate_point(self, point_index: int) -> tuple[int, int]:
        edge_index = int(self._edge_starts.searchsorted(point_index, "right")) - 1
        return edge_index, int(point_index - self._edge_starts[edge_index])


def bridge_gaps(graph: nx.MultiGraph, source: MaskSource, road_width_px: float) -> None:
    """Join each dead end to the nearest road ahead of it, in place.

    Args:
        graph: The road graph.
        source: The traced mask. If it has no probabilities, only dead ends that face each other are joined.
        road_width_px: The mean road width, which scales the maximum gap.
    """
    directions = _find_dead_end_directions(graph, source.size)
    if not directions:
        return
    edge_index = _EdgeIndex(graph, road_width_px)
    bridges = []
    joined_nodes = set()
    for dead_end, direction in directions.items():
        origin = graph.nodes[dead_end]["point"]
        target_index = None if dead_end in joined_nodes else edge_index.find_target(origin, direction)
        if target_index is None:
            continue
        node = edge_index.find_node(target_index)
        target = edge_index.points[target_index] if node is None else graph.nodes[node]["point"]
        step_count = int(np.hypot(*(target - origin)[XY])) + 1
        points = origin + np.arange(step_count + 1, dtype=np.float32)[:, None] / step_count * (target - origin)
        points[-1] = target
        points[1:-1, PROBABILITY] = source.sample_probability(points)[1:-1]
        points[1:-1, BRIDGED] = 1
        cosine = directions[node] @ direction if node in directions else 0
        is_supported = _is_probable_road(points) if source.has_probability else cosine < -MIN_DIRECTION_COSINE
        if not is_supported or node == dead_end:
            continue
        if node is None:
            node = edge_index.add_node(target_index)
        bridges.append((dead_end, node, points))
        if cosine < 0:
            joined_nodes.add(node)

    edge_index.split_edges()
    for start_node, end_node, points in bridges:
        add_road(graph, start_node, end_node, points)
    dissolve_pass_through_nodes(graph)


def _find_dead_end_directions(graph: nx.MultiGraph, mask_size: np.ndarray) -> dict[int, np.ndarray]:
    directions = {}
    for node, degree in graph.degree:
        if degree == 1 and not is_near_border(graph.nodes[node]["point"], mask_size):
            ((_, _, edge),) = graph.edges(node, data=True)
            _, directions[node] = estimate_endpoint_direction(get_oriented_points(node, edge))
    return directions


def _is_probable_road(points: np.ndarray) -> bool:
    probabilities = points[:, PROBABILITY]
    gap_probabilities = probabilities[probabilities < ROAD_PROBABILITY]
    return not len(gap_probabilities) or bool(gap_probabilities.mean() >= MIN_GAP_PROBABILITY)
