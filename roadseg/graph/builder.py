"""Conversion of skeleton points to a graph whose edges are the pixel chains between junctions and endpoints."""

import networkx as nx
import numpy as np

from roadseg.errors import DataError
from roadseg.graph.points import XY, add_road

MAX_NODE_COUNT = 500_000
MAX_NEIGHBOR_COUNT = 4
ORTHOGONAL_OFFSETS = [(1, 0), (0, 1), (-1, 0), (0, -1)]
DIAGONAL_OFFSETS = [(1, 1), (1, -1), (-1, 1), (-1, -1)]


def build_graph(points: np.ndarray, mask_width_px: int, mask_name: str) -> nx.MultiGraph:
    """Link adjacent skeleton points into edges.

    Args:
        points: One point for each skeleton pixel, in row-major order.
        mask_width_px: The width of the mask.
        mask_name: The mask's name in error messages.

    Returns:
        A graph whose nodes have the attribute `point`, and whose edges have the attributes of `add_road`.

    Raises:
        DataError: The skeleton has more than `MAX_NODE_COUNT` junctions and endpoints.
    """
    graph = nx.MultiGraph()
    if not len(points):
        return graph
    neighbors = _find_neighbors(points, mask_width_px)
    node_flags = (neighbors >= 0).sum(axis=1) != 2
    if node_flags.sum() > MAX_NODE_COUNT:
        raise DataError(
            f"{mask_name} has {node_flags.sum():,} junctions and endpoints, and the limit is {MAX_NODE_COUNT:,}; "
            "if it is a road mask, trace it in parts"
        )
    # Indexing a memoryview is several times faster than indexing an array.
    first_neighbor = np.ascontiguousarray(neighbors[:, 0]).data
    second_neighbor = np.ascontiguousarray(neighbors[:, 1]).data
    is_node = node_flags.data
    is_visited = bytearray(node_flags.tobytes())

    def add_edges_from(node: int) -> None:
        graph.add_node(node, point=points[node])
        for index in neighbors[node].tolist():
            if index < 0:
                continue
            is_added = index < node if is_node[index] else is_visited[index]
            if is_added:
                continue
            chain = [node, index]
            while not is_node[index]:
                is_visited[index] = True
                index = second_neighbor[index] if first_neighbor[index] == chain[-2] else first_neighbor[index]
                chain.append(index)
            add_road(graph, node, index, points[chain])

    for node in np.flatnonzero(node_flags).tolist():
        add_edges_from(node)
    # The unvisited points lie on isolated cycles, which get a node at their first point.
    cycle_start = is_visited.find(0)
    while cycle_start >= 0:
        is_node[cycle_start] = is_visited[cycle_start] = True
        add_edges_from(cycle_start)
        cycle_start = is_visited.find(0, cycle_start + 1)
    return graph


def _find_neighbors(points: np.ndarray, mask_width_px: int) -> np.ndarray:
    """Return each point's neighbors as (N, 4) indices in descending order, padded with -1.

    A diagonal neighbor counts only if no path of two orthogonal steps reaches it.
    """
    stride = mask_width_px + 2
    columns, rows = points[:, XY].astype(np.int64).T
    positions = rows * stride + columns

    def find_neighbor(dx: int, dy: int) -> np.ndarray:
        expected_positions = positions + dy * stride + dx
        indices = np.searchsorted(positions, expected_positions).clip(max=len(positions) - 1)
        return np.where(positions[indices] == expected_positions, indices, -1).astype(np.int32)

    neighbors = {offset: find_neighbor(*offset) for offset in ORTHOGONAL_OFFSETS}
    for dx, dy in DIAGONAL_OFFSETS:
        is_only_path = (neighbors[dx, 0] < 0) & (neighbors[0, dy] < 0)
        neighbors[dx, dy] = np.where(is_only_path, find_neighbor(dx, dy), -1)
    ascending = np.sort(np.column_stack(list(neighbors.values())), axis=1)
    return ascending[:, ::-1][:, :MAX_NEIGHBOR_COUNT]
