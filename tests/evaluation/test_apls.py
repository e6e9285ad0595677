from itertools import combinations, pairwise
from math import ceil
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import shapely
from helpers import read_json, save_image
from hypothesis import given, settings
from hypothesis import strategies as st

from roadseg.evaluation.apls import RoutingGraph, compute_apls, compute_directed_apls


def build_lines(*coordinates):
    return np.array([shapely.LineString(line) for line in coordinates], object)


def test_a_gap_in_one_road_halves_the_score():
    truth, proposal = build_lines([(0, 0), (90, 0)]), build_lines([(0, 0), (20, 0)], [(30, 0), (90, 0)])
    assert compute_directed_apls(RoutingGraph.from_lines(truth), RoutingGraph.from_lines(proposal)) == pytest.approx(
        1 / 3
    )
    assert compute_apls(proposal, truth) == pytest.approx(0.5)


def test_lines_join_at_shared_vertices_only():
    joined = build_lines([(0, 30), (30, 30), (60, 30)], [(30, 0), (30, 30), (30, 60)])
    bridge = build_lines([(0, 30), (60, 30)], [(30, 0), (30, 60)])
    assert (len(RoutingGraph.from_lines(joined).lines), len(RoutingGraph.from_lines(bridge).lines)) == (4, 2)
    assert compute_apls(bridge, joined) < 0.7


def test_empty_graphs_and_short_components():
    ring, short_line = build_lines([(0, 0), (80, 0), (80, 70), (0, 70), (0, 0)]), build_lines([(500, 0), (504, 0)])
    assert [
        compute_apls(build_lines(), build_lines()),
        compute_apls(short_line, build_lines()),
        compute_apls(build_lines(), ring),
        compute_apls(ring, build_lines()),
    ] == [1, 1, 0, 0]
    assert compute_apls(np.concatenate([ring, ring, short_line]), ring) == pytest.approx(1)


def generate_street_grid(rng, side):
    """A jittered grid with streets missing, on which no two streets continue each other."""
    corners = 70 * np.indices((side, side)).transpose(1, 2, 0) + rng.uniform(-3, 3, (side, side, 2))
    streets = [(corners[a], corners[b]) for a, b in nx.grid_2d_graph(side, side).edges if rng.random() < 0.8]
    return shapely.get_parts(shapely.line_merge(shapely.multilinestrings(shapely.linestrings(np.round(streets, 2)))))


def compute_reference_score(source, target):
    def compute_path_lengths(roads, stops):
        graph = nx.MultiGraph()
        for i, road in enumerate(roads):
            vertices = [
                (0, road.coords[0]),
                *sorted(stops[i], key=lambda stop: stop[0]),
                (road.length, road.coords[-1]),
            ]
            graph.add_weighted_edges_from((a, b, end - start) for (start, a), (end, b) in pairwise(vertices))
        return dict(nx.all_pairs_dijkstra_path_length(graph))

    points = {end: shapely.Point(end) for road in source for end in (road.coords[0], road.coords[-1])}
    source_stops, target_stops = [[] for _ in source], [[] for _ in target]
    for i, road in enumerate(source):
        parts = max(2, ceil(road.length / 50))
        for k in range(1, parts):
            source_stops[i].append((road.length * k / parts, (i, k, "inner")))
            points[i, k, "inner"] = road.interpolate(k / parts, normalized=True)
    for name, point in points.items():
        nearest = shapely.distance(target, point).argmin()
        if target[nearest].distance(point) <= 4:
            target_stops[nearest].append((target[nearest].project(point), ("snapped", name)))
    source_lengths, target_lengths = (
        compute_path_lengths(source, source_stops),
        compute_path_lengths(target, target_stops),
    )
    paths = [
        (source_lengths[a][b], target_lengths.get(("snapped", a), {}).get(("snapped", b), np.inf))
        for a, b in combinations(points, 2)
        if b in source_lengths[a]
    ]
    return 1 - np.mean([min(1, abs(expected - actual) / expected) for expected, actual in paths])


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_score_matches_a_networkx_reference(seed):
    rng = np.random.default_rng(seed)
    source, target = generate_street_grid(rng, 4), generate_street_grid(rng, 4)
    assert compute_directed_apls(RoutingGraph.from_lines(source), RoutingGraph.from_lines(target)) == pytest.approx(
        compute_reference_score(source, target), abs=1e-6
    )


def test_sampling_is_seeded_and_close(monkeypatch):
    truth = generate_street_grid(np.random.default_rng(0), 15)
    proposal = truth[np.arange(len(truth)) % 9 > 0]
    exact = compute_apls(proposal, truth)
    monkeypatch.setattr("roadseg.evaluation.apls.MAX_PAIR_COUNT", 1)
    assert compute_apls(proposal, truth) == compute_apls(proposal, truth) != exact
    assert compute_apls(proposal, truth) == pytest.approx(exact, abs=0.04)


@pytest.mark.parametrize(("options", "expected"), [([], 0), (["--snap-distance", "7"], 1)])
def test_snap_distance_sets_the_tolerance(cli, options, expected):
    for name, row in (("predicted.png", 40), ("truth.png", 46)):
        mask = np.zeros((100, 200), np.uint8)
        mask[row : row + 5] = 255
        save_image(Path(name), mask)
    cli("evaluate", "predicted.png", "truth.png", "-o", "scores", "--pixel-size", "1", *options)
    assert read_json("scores/metrics.json")["apls"] == pytest.approx(expected, abs=0.01)
