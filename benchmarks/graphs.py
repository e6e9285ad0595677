"""APLS and tracing: python benchmarks/graphs.py DATA, where DATA holds apls/ and spacenet/ from CosmiQ."""

import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import rasterio
import shapely
from graph_targets import read_lines
from measure import measure

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.evaluation.apls import compute_apls

PUBLISHED = {"toy": (50, 5, 0.6309), "vegas": (200, 4, 0.7598)}  # spacing, snapping distance and score


def time_apls(*graphs: np.ndarray) -> str:
    start = time.perf_counter()
    return f"APLS {compute_apls(*graphs):.3f} in {time.perf_counter() - start:.2f} s"


def main(data_directory: Path) -> None:
    for name, (spacing, snap, published) in PUBLISHED.items():
        proposal, truth = (read_lines(data_directory / f"apls/{name}_{side}.geojson") for side in ("proposal", "truth"))
        segment_counts = Counter(tuple(sorted(step)) for line in truth for step in pairwise(line.coords))
        unique_segments = shapely.linestrings([step for step, count in segment_counts.items() if count == 1])
        score, deduplicated_score = (compute_apls(proposal, lines, spacing, snap) for lines in (truth, unique_segments))
        print(
            f"{name}: published {published}, ours {score:.4f}, ours without doubled segments {deduplicated_score:.4f}"
        )
    print("A SpaceNet tile:", time_apls(proposal, truth))

    rng = np.random.default_rng(0)
    corners = 90 * np.indices((160, 160)).transpose(1, 2, 0) + rng.uniform(-9, 9, (160, 160, 2))
    ends = np.vstack(
        [np.stack([grid[1:], grid[:-1]], 2).reshape(-1, 2, 2) for grid in (corners, corners.transpose(1, 0, 2))]
    )
    town = shapely.segmentize(shapely.linestrings(ends), 20)
    print(f"A town of {len(town):,} edges:", time_apls(town[rng.random(len(town)) > 0.03], town))

    with tempfile.TemporaryDirectory() as directory:
        roadseg.vectorize(data_directory / "spacenet/vegas_pan16_expected_4m.tif", f"{directory}/vegas.geojson")
        print(
            "Vegas, traced:",
            roadseg.evaluate(f"{directory}/vegas.geojson", data_directory / "spacenet/vegas_pan16.geojson"),
        )
        mask = np.block([[generate_scene((row + 3 * k) % 7, 1600, 1600)[1] for k in range(8)] for row in range(8)])
        with rasterio.open(
            f"{directory}/mask.tif", "w", "GTiff", *mask.shape, 1, dtype="uint8", compress="deflate"
        ) as raster:
            raster.write(mask, 1)
        result = measure("vectorize", "mask.tif", "-o", "roads.geojson", cwd=directory)
        print(f"164 MP: {result.seconds:.1f} s, {result.peak_mb:.0f} MB;", result.output.splitlines()[0])
        for side_px in (1000, 3200):
            filled = np.pad(np.ones((side_px * 8 // 10,) * 2, bool), side_px // 10)
            start = time.process_time()
            roadseg.vectorize(filled)
            print(f"A filled region in {side_px}x{side_px} pixels: {time.process_time() - start:.1f} s of CPU time")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
