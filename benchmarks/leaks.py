"""The leak check's time and groups: python benchmarks/leaks.py DATA_ROOT, or a number of synthetic images."""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from roadseg.data.config import DataConfig
from roadseg.data.fingerprints import find_known_regions, serialize_fingerprints
from roadseg.data.synthetic import generate_scene
from roadseg.data.validation import scan_dataset
from roadseg.parallel import thread_map

SIDE_PX = 256
COPY_INTERVAL = 10
SCANNED_PIXELS = 10**7


def write_synthetic_set(root: Path, image_count: int) -> None:
    def write_pair(index: int) -> None:
        is_copy = index % COPY_INTERVAL == 1
        image, mask = generate_scene(index - is_copy, SIDE_PX, SIDE_PX)
        if is_copy:
            image, mask = np.rot90(image), np.rot90(mask)
        cv2.imwrite(str(root / f"{index}.jpg"), image)
        cv2.imwrite(str(root / f"{index}_mask.png"), mask)

    list(thread_map(write_pair, range(image_count)))
    print(f"Expected groups: {len(range(1, image_count, COPY_INTERVAL))}")


def measure_leak_check(root: Path) -> None:
    config = DataConfig()
    index = scan_dataset(root, config.read_options, SCANNED_PIXELS)
    start, cpu_start = time.perf_counter(), time.process_time()
    split = config.create_split(index)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(f"{len(index.records):,} images: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU time")
    print(f"Groups: {index.summary['groups']}\nSplit: {split}")

    stored = serialize_fingerprints(index, split.train)
    start = time.perf_counter()
    known_records = {region.record for region in find_known_regions(index, stored)}
    seconds = time.perf_counter() - start
    print(f"Fingerprints: {len(stored) / 1000:.0f} kB, which identify {len(known_records):,} images in {seconds:.1f} s")


if __name__ == "__main__":
    if sys.argv[1].isdecimal():
        with tempfile.TemporaryDirectory() as directory:
            write_synthetic_set(Path(directory), int(sys.argv[1]))
            measure_leak_check(Path(directory))
    else:
        measure_leak_check(Path(sys.argv[1]))
