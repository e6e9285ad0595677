"""Validation APLS with and without bridging: python benchmarks/bridging.py PIXEL_SIZE_M RUN_DIR..."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from measure import measure

import roadseg
from roadseg.data.index import ReadOptions
from roadseg.data.validation import scan_dataset


def main(pixel_size_m: float, runs: list[Path]) -> None:
    scores: dict[str, list[float]] = {}
    for run in runs:
        root = Path(yaml.safe_load((run / "config.yaml").read_bytes())["data"]["root"])
        labels = {record.name: record.pair.label.path for record in scan_dataset(root, ReadOptions()).records}
        names = json.loads((run / "split.json").read_bytes())["val"]
        with tempfile.TemporaryDirectory() as directory:
            for variant, option in {"plain": "--no-bridge", "bridged": "--bridge"}.items():
                measure(
                    "predict",
                    *(root / name for name in names),
                    "-o",
                    variant,
                    "--model",
                    run.absolute(),
                    "--graph",
                    option,
                    cwd=directory,
                )
            for name in names:
                stem = Path(name).stem
                for variant, bridge in {"plain": False, "bridged": True}.items():
                    roadseg.vectorize(
                        f"{directory}/{variant}/{stem}_mask.png", f"{directory}/{variant}/{stem}.geojson", bridge=bridge
                    )
                    for command, file in {"predict --graph": f"{stem}_roads", "vectorize": stem}.items():
                        metrics = roadseg.evaluate(
                            f"{directory}/{variant}/{file}.geojson", labels[name], pixel_size_m=pixel_size_m
                        )
                        scores.setdefault(f"{command} {variant}", []).append(metrics["apls"])
    for command in ("predict --graph", "vectorize"):
        plain, bridged = (np.array(scores[f"{command} {variant}"]) for variant in ("plain", "bridged"))
        margin = 1.96 * np.std(bridged - plain, ddof=1) / np.sqrt(len(plain))
        print(f"{command}: {plain.mean():.3f} plain, {bridged.mean():.3f} bridged (±{margin:.3f}, {len(plain)} images)")


if __name__ == "__main__":
    main(float(sys.argv[1]), list(map(Path, sys.argv[2:])))
