"""Time `roadseg predict` on a synthetic gigapixel GeoTIFF, by stage: python benchmarks/gpu_prediction.py

It runs on whichever device `roadseg predict` chooses, and needs 3 bytes of disk per pixel. With --no-network, inference
is replaced by a threshold, which shows what the other stages cost and how much of that is serial.
"""

import argparse
import json
import re
import tempfile
import time
from itertools import product
from math import ceil
from pathlib import Path

import numpy as np
import rasterio
import tifffile
from measure import measure
from prediction import WITHOUT_NETWORK
from rasterio.transform import from_origin

from roadseg.data.synthetic import generate_scene
from roadseg.geo.gdal import allow_missing_georeferencing

BLOCK_PX = 256
PATTERN_BLOCK_COUNTS = (4, 6)
STAGES = {
    "Load the model": "roadseg.prediction.model.Model.__init__",
    "Plan": "roadseg.prediction.batch._plan_batch",
    "Predict the scene": "roadseg.prediction.batch.predict_scene",
    "- prepare random access": "roadseg.geo.reader.RasterReader.ensure_random_access",
    "- find blank areas": "roadseg.geo.reader.find_blank_areas",
    "- read and resample tiles": "roadseg.prediction.tiling._read_tile",
    "- inference, with its queue": "roadseg.prediction.predictors.OnnxPredictor.predict_tiles",
    "- - ONNX Runtime": "onnxruntime.InferenceSession.run",
    "- blend (serial)": "roadseg.prediction.tiling._blend_strip",
    "- resample to the scene": "roadseg.prediction.tiling._create_block",
    "- threshold and compress": "roadseg.prediction.scene.write_block",
    "- assemble the file (serial)": "roadseg.geo.writer.RasterWriter.finish",
}
PROBE = """
import atexit, json, pkgutil, time
start_time = time.perf_counter()
from roadseg.telemetry import disable_telemetry
disable_telemetry()
calls = {{}}

def instrument(label, target):
    owner_name, _, attribute = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, attribute)

    def record_call(*args, **kwargs):
        start, cpu_start = time.perf_counter(), time.thread_time()
        try:
            return original(*args, **kwargs)
        finally:
            record = (start - start_time, time.perf_counter() - start_time, time.thread_time() - cpu_start)
            calls.setdefault(label, []).append(record)

    setattr(owner, attribute, record_call)

for label, target in {stages!r}.items():
    instrument(label, target)
atexit.register(lambda: print("STAGES", json.dumps(calls), "CPU", time.process_time(), time.thread_time()))
"""


def write_tiled_scene(path: Path, side_px: int) -> None:
    """Write an uncompressed GeoTIFF of 0.5 m pixels. Repeating encoded blocks is several times faster than GDAL."""
    row_count, column_count = PATTERN_BLOCK_COUNTS
    pattern = generate_scene(0, row_count * BLOCK_PX, column_count * BLOCK_PX)[0].clip(1, 254)
    blocks = [[block.tobytes() for block in np.hsplit(strip, column_count)] for strip in np.vsplit(pattern, row_count)]
    positions = product(range(ceil(side_px / BLOCK_PX)), repeat=2)
    content = (blocks[row % row_count][column % column_count] for row, column in positions)
    layout = {"shape": (side_px, side_px, 3), "dtype": "uint8", "tile": (BLOCK_PX, BLOCK_PX), "photometric": "rgb"}
    tifffile.imwrite(path, content, bigtiff=True, metadata=None, **layout)
    with allow_missing_georeferencing(), rasterio.open(path, "r+") as raster:
        raster.crs = "EPSG:32632"
        raster.transform = from_origin(400_000, 5_200_000, 0.5, 0.5)


def print_breakdown(output: str) -> None:
    text, process_cpu_s, main_cpu_s = re.findall(r"STAGES (.*) CPU (\S+) (\S+)", output)[0]
    calls_by_stage = json.loads(text)
    print("| Stage | Calls | First start | Last end | Sum of wall seconds | Longest | CPU seconds of the callers |")
    print("|---|---|---|---|---|---|---|")
    for label in filter(calls_by_stage.get, STAGES):
        starts, ends, cpu_times = zip(*calls_by_stage[label], strict=True)
        durations = [end - start for start, end in zip(starts, ends, strict=True)]
        values = (min(starts), max(ends), sum(durations), max(durations), sum(cpu_times))
        print(f"| {label} | {len(starts)} | {' | '.join(f'{value:.2f}' for value in values)} |")
    print(f"CPU time: {float(process_cpu_s):.1f} s, of which {float(main_cpu_s):.1f} s in the main thread")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=32_000, help="the side of the scene in pixels")
    parser.add_argument("--model", type=Path, help="default: the ready model")
    parser.add_argument("--repeats", type=int, default=2, help="the first run also fills the file system's cache")
    parser.add_argument("--no-network", action="store_true")
    args = parser.parse_args()
    command = ["predict", "scene.tif", "-o", "out", "--overwrite"]
    if args.model:
        command += ["--model", args.model.absolute()]
    probe = PROBE.format(stages=STAGES) + (WITHOUT_NETWORK if args.no_network else "")
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        write_tiled_scene(Path(directory, "scene.tif"), args.side)
        print(f"Wrote {args.side**2 / 1e6:,.0f} megapixels in {time.perf_counter() - start_time:.1f} s", flush=True)
        for _ in range(args.repeats):
            result = measure(*command, cwd=directory, prepare=probe)
            print(*re.findall(r"^(?:Predicting|scene\.tif|warning).*", result.output, re.MULTILINE), sep="\n")
            print(f"Whole process: {result.seconds:.2f} s, peak memory {result.peak_mb:.0f} MB")
            print_breakdown(result.output)


if __name__ == "__main__":
    main()
