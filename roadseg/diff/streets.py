"""Joining unmapped sections into streets, which continue straight through junctions as OpenStreetMap's ways do."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import shapely

from roadseg.diff.connecting import End, compute_outward_direction, group_ends
from roadseg.diff.matching import Node, Section

MIN_STRAIGHT_COSINE = np.cos(np.radians(30))
SIMPLIFY_TOLERANCE_M = 0.05  # removes the vertices that matching inserted
MIN_UNMAPPED_FRACTION = 0.5  # of the minimum length; the rest may come from connecting the ends


@dataclass(frozen=True)
class Street:
    """A missing road. `line` is in meters, and `confidence` is the mean over its predicted length."""

    line: shapely.LineString
    confidence: float
    bridged_m: float


def build_streets(sections: list[Section], connected_nodes: set[Node], min_length_m: float) -> list[Street]:
    """Join `sections` into streets.

    Args:
        sections: The unmapped sections.
        connected_nodes: The nodes that lie on the map, and so are junctions even between only two sections.
        min_length_m: The length below which a street is omitted.

    Returns:
        The streets, longest first. Those that meet share a vertex.
    """
    continuations = _pair_ends(sections, connected_nodes)
    all_ends = [(index, step) for index in range(len(sections)) for step in (1, -1)]
    visited_indices: set[int] = set()
    streets = []
    for first_end in sorted(all_ends, key=continuations.__contains__):  # the ends of rings come last
        chain = []
        end: End | None = first_end
        while end and end[0] not in visited_indices:
            index, step = end
            visited_indices.add(index)
            chain.append(end)
            end = continuations.get((index, -step))
        unmapped_lengths_m = [sections[index].unmapped_m for index, _ in chain]
        if not chain or sum(unmapped_lengths_m) < MIN_UNMAPPED_FRACTION * min_length_m:
            continue
        parts = [_simplify_points(sections[index].points[::step]) for index, step in chain]
        line = shapely.LineString(np.vstack([parts[0][:1], *(part[1:] for part in parts)]))
        if line.length and line.length >= min_length_m:
            confidence = np.average([sections[index].confidence for index, _ in chain], weights=unmapped_lengths_m)
            streets.append(Street(line, float(confidence), float(sum(sections[index].bridged_m for index, _ in chain))))
    return sorted(streets, key=lambda street: -street.line.length)


def _simplify_points(points: np.ndarray) -> np.ndarray:
    return shapely.get_coordinates(shapely.simplify(shapely.LineString(points), SIMPLIFY_TOLERANCE_M))


def _pair_ends(sections: list[Section], connected_nodes: set[Node]) -> dict[End, End]:
    """Return the end that continues each end. At a junction, the straightest pairs are chosen first."""
    continuations: dict[End, End] = {}
    for node, ends in group_ends(sections).items():
        if len(ends) < 2:
            continue
        is_junction = len(ends) > 2 or node in connected_nodes
        directions = {(index, step): compute_outward_direction(sections[index].points[::step]) for index, step in ends}
        cosines = {(first, second): -directions[first] @ directions[second] for first, second in combinations(ends, 2)}
        for (first, second), cosine in sorted(cosines.items(), key=lambda item: -item[1]):
            is_free = first not in continuations and second not in continuations
            if is_free and (cosine >= MIN_STRAIGHT_COSINE or not is_junction):
                continuations[first], continuations[second] = second, first
    return continuations
