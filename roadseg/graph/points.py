"""The array layout of centerline points, and the graph edges that store them.

A point is a row of five floats, so that interpolating or averaging points covers all their attributes at once.
"""

import math

import networkx as nx
import numpy as np

XY = slice(0, 2)  # pixels to the right of and below the mask's top left corner
RADIUS = 2  # half the road's width, in pixels
PROBABILITY = 3  # road probability, from 0 to 1
BRIDGED = 4  # 1 inside a line that was added across a gap, and otherwise 0
COLUMN_COUNT = 5
EPSILON_PX = 1e-6


def add_road(graph: nx.MultiGraph, start_node: int, end_node: int, points: np.ndarray) -> None:
    """Add an edge whose `points`, of shape (N, 5), run from `start_node` to `end_node`."""
    steps = points[1:, XY] - points[:-1, XY]
    length = float(np.hypot(steps[:, 0], steps[:, 1]).sum())
    graph.add_edge(start_node, end_node, start_node=start_node, points=points, length=length)


def get_oriented_points(node: int, edge: dict) -> np.ndarray:
    """Return the points of the edge with the attributes `edge`, ordered so that they start at `node`."""
    if edge["start_node"] == node:
        return np.asarray(edge["points"])
    return np.asarray(edge["points"][::-1])


def compute_median_radius(points: np.ndarray) -> float:
    """Return the median radius of `points`. On so few values, `np.median` is ten times slower."""
    return float(np.sort(points[:, RADIUS])[len(points) // 2])


def normalize_vector(vector: np.ndarray) -> np.ndarray:
    """Return the 2-D `vector` at unit length. A zero vector stays zero."""
    return vector / max(math.hypot(*vector.tolist()), EPSILON_PX)
