"""Mapping a whole area with the ready model: python benchmarks/area.py [url] [workers] [stages] [district]

All four take about six minutes on two cores, and need 3 GB of disk.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import rasterio.shutil
import shapely
from measure import measure
from prediction import write_scene

import roadseg
from roadseg.data.synthetic import generate_scene
from roadseg.parallel import run_single_threaded
from roadseg.prediction import scene
from roadseg.prediction.batch import predict_files
from roadseg.prediction.executors import ThreadExecutor
from roadseg.prediction.jobs import OutputKind, PredictionOptions

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import UTM
from prediction_scenes import save_crop, write_area
from raster_server import serve_directory
from vector_files import write_osm_pbf

PIXEL_SIZE_M = 0.5
URL_SIDE_PX = 8192
WORKER_SIDES_PX = (8192, 16_384)
STAGE_SIDE_PX = 12_288
DISTRICT_SIDE_COUNT, DISTRICT_TILE_PX = 20, 1024
PROJECTED_WORKER_COUNT = 100
EMPTY_TASK_COUNT = 300
STAGE_NAMES = {
    "_apply_to_pixels": "Workers: scan for blank areas",
    "predict_tile": "Workers: read, resample, run the network",
    "encode_window": "Workers: blend, resample back, compress",
}
WORKER_MEMORY_PROBE = """
import psutil, threading, time
def record_peak(peak=[0]):
    atexit.register(lambda: print("WORKER_PEAK", peak[0]))
    while True:
        time.sleep(0.2)
        try:
            peak[0] = max([peak[0], *(child.memory_info().rss for child in psutil.Process().children())])
        except psutil.Error:
            pass
threading.Thread(target=record_peak, daemon=True).start()
"""


def report_url(directory: Path) -> None:
    write_scene(directory / "scene.tif", (URL_SIDE_PX, URL_SIDE_PX), {"tiled": True}, PIXEL_SIZE_M)
    with rasterio.open(directory / "scene.tif", "r+") as raster:
        raster.transform = UTM["transform"]  # the grid of write_area
    path = directory / "cog.tif"
    rasterio.shutil.copy(directory / "scene.tif", path, driver="COG", compress="JPEG", resampling="average")
    start, stop = 0.45 * URL_SIDE_PX, 0.55 * URL_SIDE_PX  # across a corner of four blocks
    area_path = write_area(directory / "area.geojson", shapely.box(start, start, stop, stop))
    print("| A JPEG COG of 67 MP | Requests | Fetched | Seconds |\n|---|---|---|---|")
    for name, arguments in (("The whole scene", []), ("An area of 1%", ["--aoi", area_path])):
        with serve_directory(directory) as server:
            result = measure(
                "predict", server.get_url(path.name), "-o", "out", "--overwrite", *arguments, cwd=directory
            )
        fraction = server.count_sent_bytes() / path.stat().st_size
        print(f"| {name} | {len(server.list_requests())} | {fraction:.1%} | {result.seconds:.1f} |", flush=True)


def report_workers(directory: Path) -> None:
    print("| Scene | Workers | Seconds | Client's peak MB | Worker's peak MB |\n|---|---|---|---|---|")
    seconds = {}
    for side_px, worker_counts in zip(WORKER_SIDES_PX, ([2], [1, 2]), strict=True):
        write_scene(directory / "scene.tif", (side_px, side_px), {"tiled": True}, PIXEL_SIZE_M)
        for count in worker_counts:
            command = ("predict", "scene.tif", "-o", f"{side_px}_{count}", "--workers", count)
            result = measure(*command, cwd=directory, prepare=WORKER_MEMORY_PROBE)
            worker_mb = int(re.findall(r"WORKER_PEAK (\d+)", result.output)[0]) / 2**20
            seconds[count] = result.seconds
            row = f"{result.seconds:.1f} | {result.peak_mb:.0f} | {worker_mb:.0f}"
            print(f"| {side_px**2 / 1e6:.0f} MP | {count} | {row} |", flush=True)
    first, second = ((directory / f"{side_px}_{count}/scene_mask.tif").read_bytes() for count in (1, 2))
    print(f"\nTwo workers are {seconds[1] / seconds[2]:.2f} times as fast as one; identical masks: {first == second}")


class TimedExecutor(ThreadExecutor):
    """Runs the tasks of a cluster one after another, and sums their CPU time by function."""

    seconds = Counter()  # noqa: RUF012
    task_counts = Counter()  # noqa: RUF012

    def count_worker_threads(self) -> int:
        return 1

    def map(self, function, items, max_batch_size=1):
        name = getattr(function, "func", function).__name__
        for item in items:
            start_time = time.process_time()
            result = function(self.model, item)
            self.seconds[name] += time.process_time() - start_time
            self.task_counts[name] += 1 / max_batch_size
            yield result


def measure_task_overhead(model) -> float:
    """Return the CPU seconds that the client and the scheduler, which share a process here, spend on one task."""
    from roadseg.prediction.cluster import open_cluster

    with open_cluster(model, 1, None) as executor:
        list(executor.map(isinstance, [int]))
        start_time = time.process_time()
        list(executor.map(isinstance, [int] * EMPTY_TASK_COUNT))
        return (time.process_time() - start_time) / EMPTY_TASK_COUNT


def report_stages(directory: Path) -> None:
    path = directory / "scene.tif"
    write_scene(path, (STAGE_SIDE_PX, STAGE_SIDE_PX), {"tiled": True, "nodata": 0}, PIXEL_SIZE_M)
    with rasterio.open(path, "r+") as raster:
        raster.nodata = None  # the black corner must now be detected
    trace_area, seconds = scene._trace_area, TimedExecutor.seconds

    def trace_with_timer(*arguments):
        import roadseg.prediction.road_graph  # noqa: F401

        start_time = time.process_time()
        graph = trace_area(*arguments)
        graph_seconds.append(time.process_time() - start_time)
        return graph

    cv2.setNumThreads(0)
    graph_seconds = []
    with run_single_threaded(), mock.patch.object(scene, "_trace_area", trace_with_timer):
        model = roadseg.load_model()
        start_time = time.process_time()
        predict_files(TimedExecutor(model), [path], directory / "mask", PredictionOptions())
        rows = {name: seconds[function] for function, name in STAGE_NAMES.items()}
        parallel_seconds = seconds.total()
        serial_seconds = time.process_time() - start_time - parallel_seconds
        task_count = TimedExecutor.task_counts.total()
        options = PredictionOptions((OutputKind.MASK, OutputKind.ROADS))
        predict_files(TimedExecutor(model), [path], directory / "graph", options)
    dask_seconds = task_count * measure_task_overhead(model)
    rows["Client: plan, read the border, assemble the file"] = serial_seconds
    rows["Client and scheduler: Dask"] = dask_seconds
    rows["Client: trace the road graph, with `--graph`"] = graph_seconds[0]
    print("| Stage | CPU ms per megapixel |\n|---|---|")
    for name, stage_seconds in rows.items():
        print(f"| {name} | {1e9 * stage_seconds / STAGE_SIDE_PX**2:.2f} |")
    for name, extra_seconds in (("the mask", 0), ("`--graph`, traced on one core", graph_seconds[0])):
        client_seconds = serial_seconds + dask_seconds + extra_seconds
        speedup = (client_seconds + parallel_seconds) / (client_seconds + parallel_seconds / PROJECTED_WORKER_COUNT)
        print(f"Amdahl's law for {PROJECTED_WORKER_COUNT} workers and {name}: {speedup:.0f} times one")


def report_district(directory: Path) -> None:
    pattern = generate_scene(0, 2 * DISTRICT_TILE_PX, 2 * DISTRICT_TILE_PX)[0].clip(1, 254)
    pattern = np.pad(pattern, [(0, len(pattern))] * 2 + [(0, 0)], "symmetric")  # so that its roads continue
    for row, column in np.ndindex(DISTRICT_SIDE_COUNT, DISTRICT_SIDE_COUNT):
        top, left = row * DISTRICT_TILE_PX, column * DISTRICT_TILE_PX
        pixels = pattern[top % len(pattern) :, left % len(pattern) :][:DISTRICT_TILE_PX, :DISTRICT_TILE_PX]
        options = {"tiled": True, "compress": "JPEG", "photometric": "YCBCR"}
        save_crop(directory / f"tiles/{row}_{column}.tif", pixels, left, top, **options)
    results = {"predict": measure("predict", "tiles", "--mosaic", "town", "--graph", "-o", "out", cwd=directory)}
    features = json.loads((directory / "out/town_roads.geojson").read_text())["features"]
    lines = [shapely.LineString(item["geometry"]["coordinates"]) for index, item in enumerate(features) if index % 10]
    write_osm_pbf(directory / "map.osm.pbf", np.array(lines), [{"highway": "residential"}] * len(lines))
    results["diff"] = measure("diff", "out/town_roads.geojson", "map.osm.pbf", "-o", "missing.osm", cwd=directory)
    print(f"| {DISTRICT_SIDE_COUNT**2} tiles, {len(features):,} roads | Seconds | Peak MB |\n|---|---|---|")
    for name, result in results.items():
        print(f"| `{name}` | {result.seconds:.1f} | {result.peak_mb:.0f} |")


REPORTS = {"url": report_url, "workers": report_workers, "stages": report_stages, "district": report_district}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", metavar="REPORT", help=f"any of {', '.join(REPORTS)} (default: all)")
    for name in parser.parse_args().reports or REPORTS:
        with tempfile.TemporaryDirectory() as directory:
            REPORTS[name](Path(directory))
        print(flush=True)


if __name__ == "__main__":
    main()
