"""Training on generated sets of 1024x1024 pairs: python benchmarks/large_sets.py 1000 10000 (0.2 GB a thousand)"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from measure import measure, timed, timer

from roadseg.data.synthetic import generate_scene

PROBES = {
    "Checks": ("roadseg.training.pipeline", "load_index"),
    "Split": ("roadseg.data.config", "DataConfig.create_split"),
    "Reading": ("roadseg.training.regions", "RegionReader.read_channels"),
    "Validation by epoch": ("lightning.pytorch.loops.evaluation_loop", "_EvaluationLoop.run"),
    "Final validation": ("roadseg.training.results", "evaluate_model"),
}


def main() -> None:
    scenes = [generate_scene(seed, 1536, 1536) for seed in range(8)]
    print(f"| Pairs | Seconds | Peak MB | {' | '.join(PROBES)} | F1 |\n{'|---' * (len(PROBES) + 4)}|")
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "data")
        root.mkdir()

        def write_pair(i: int) -> None:
            top, left = divmod(i // 8 * 197 % 512**2, 512)
            image, mask = (np.ascontiguousarray(a[top : top + 1024, left : left + 1024]) for a in scenes[i % 8])
            cv2.imwrite(str(root / f"{i}_sat.jpg"), image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])
            cv2.imwrite(str(root / f"{i}_mask.png"), mask)

        written_count = 0
        for count in sorted(map(int, sys.argv[1:])):
            with ThreadPoolExecutor() as pool:
                list(pool.map(write_pair, range(written_count, count)))
            written_count = count
            probes = "import roadseg\n" + "".join(timer(*probe) for probe in PROBES.values())
            result = measure(
                "train",
                f"data.root={root}",
                "model=segnet_gate",
                "minutes=2",
                f"run_dir={count}",
                cwd=directory,
                prepare=probes,
            )
            parts = " | ".join(f"{timed(result, name):.0f} s" for _, name in PROBES.values())
            f1 = json.loads(Path(directory, f"{count}/metrics.json").read_text())["f1"]
            print(f"| {count:,} | {result.seconds:.0f} | {result.peak_mb:.0f} | {parts} | {f1:.3f} |", flush=True)


if __name__ == "__main__":
    main()
