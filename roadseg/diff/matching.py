"""Finding the parts of the predicted lines that run along no mapped way. Coordinates are in meters."""

from dataclasses import dataclass

import numpy as np
import shapely

from roadseg.diff.inputs import PredictedRoads

MIN_PARALLEL_COSINE = np.cos(np.radians(40))  # a way that crosses a road at a larger angle does not map it
STEP_BUFFERS = 0.25  # the length of the pieces that are matched
MAX_OVERSHOOT_BUFFERS = 0.5  # how far a way maps a road beyond its own end
BATCH_LINE_COUNT = 1000  # bounds the memory of the pieces
NODE_DECIMALS = 2
EPSILON_M = 1e-9

Node = tuple[float, float]


@dataclass
class Section:
    """A part of one predicted line that the map lacks.

    Attributes:
        points: The (N, 2) vertices.
        confidence: The confidence of the line.
        unmapped_m: The length, before its ends were connected to the map.
        bridged_m: At most this length was added across gaps in the prediction.
    """

    points: np.ndarray
    confidence: float
    unmapped_m: float
    bridged_m: float


def get_node(point: np.ndarray) -> Node:
    """Return the key that is equal for the coincident ends of lines."""
    x, y = point.tolist()
    return round(x, NODE_DECIMALS), round(y, NODE_DECIMALS)


def split_segments(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2, 2) segments of lines, in order and without empty ones, and the index of each one's line."""
    points, indices = shapely.get_coordinates(geometries, return_index=True)
    is_segment = (np.diff(indices) == 0) & (points[1:] != points[:-1]).any(axis=1)
    return np.stack([points[:-1], points[1:]], axis=1)[is_segment], indices[1:][is_segment]


class _WayIndex:
    """A spatial index of the mapped lines and road surfaces."""

    def __init__(self, geometries: np.ndarray) -> None:
        is_polygon = shapely.get_dimensions(geometries) == 2
        self._polygon_tree = shapely.STRtree(geometries[is_polygon])
        self._segments, _ = split_segments(geometries[~is_polygon])
        self._segment_tree = shapely.STRtree(shapely.linestrings(self._segments))

    def match_pieces(self, pieces: np.ndarray, buffers_m: np.ndarray) -> np.ndarray:
        """Return whether each of the (N, 2, 2) `pieces` is near a parallel line, or near a road surface."""
        centers = pieces.mean(axis=1)
        points = shapely.points(centers)
        piece_indices, segment_indices = self._segment_tree.query(points, "dwithin", buffers_m)
        segments = self._segments[segment_indices]
        directions, lengths_m = _measure_segments(segments)
        cosines = (directions * _measure_segments(pieces)[0][piece_indices]).sum(axis=1)
        along_m = ((centers[piece_indices] - segments.mean(axis=1)) * directions).sum(axis=1)
        is_alongside = np.abs(along_m) <= lengths_m / 2 + MAX_OVERSHOOT_BUFFERS * buffers_m[piece_indices]
        is_matched = np.zeros(len(pieces), bool)
        is_matched[piece_indices[is_alongside & (np.abs(cosines) >= MIN_PARALLEL_COSINE)]] = True
        is_matched[self._polygon_tree.query(points, "dwithin", MAX_OVERSHOOT_BUFFERS * buffers_m)[0]] = True
        return is_matched


def _measure_segments(segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    vectors = segments[:, 1] - segments[:, 0]
    lengths_m = np.hypot(*vectors.T)
    return vectors / np.maximum(lengths_m, EPSILON_M)[:, None], lengths_m


def find_unmapped_sections(
    predicted: PredictedRoads, ways: np.ndarray, buffer_m: float
) -> tuple[list[Section], set[Node]]:
    """Cut the predicted lines into their mapped and unmapped parts.

    Args:
        predicted: The predicted roads.
        ways: The mapped lines and polygons.
        buffer_m: The distance within which a parallel way maps a road. A wider road is mapped by any way on it.

    Returns:
        The unmapped sections, and the nodes at which the prediction continues along a mapped way.
    """
    index = _WayIndex(ways)
    sections = []
    mapped_nodes: set[Node] = set()
    for first_line in range(0, len(predicted.lines), BATCH_LINE_COUNT):
        lines = predicted.lines[first_line : first_line + BATCH_LINE_COUNT]
        pieces, line_indices = split_segments(shapely.segmentize(lines, STEP_BUFFERS * buffer_m))
        if not len(pieces):
            continue
        line_indices += first_line
        is_matched = index.match_pieces(pieces, np.maximum(buffer_m, predicted.width_m[line_indices] / 2))
        starts = np.flatnonzero(np.diff(2 * line_indices + is_matched, prepend=-1))
        stops = np.append(starts[1:], len(pieces))
        lengths_m = np.add.reduceat(_measure_segments(pieces)[1], starts)
        is_whole_line = np.bincount(line_indices[starts])[line_indices[starts]] == 1
        # A mapped road often has a short bend at a junction, which is parallel to nothing.
        is_mapped = is_matched[starts] | (~is_whole_line & (lengths_m < MAX_OVERSHOOT_BUFFERS * buffer_m))
        mapped_nodes.update(map(get_node, np.vstack([pieces[starts[is_mapped], 0], pieces[stops[is_mapped] - 1, 1]])))
        for start, stop, length_m in zip(starts[~is_mapped], stops[~is_mapped], lengths_m[~is_mapped], strict=True):
            line_index = line_indices[start]
            points = np.vstack([pieces[start:stop, 0], pieces[stop - 1, 1]])
            bridged_m = min(length_m, predicted.bridged_m[line_index])
            sections.append(Section(points, predicted.confidence[line_index], length_m, bridged_m))
    return sections, mapped_nodes
