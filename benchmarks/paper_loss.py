"""Where the validation loss is lowest in the run behind the paper's loss curve: python benchmarks/paper_loss.py EPFL

That run has 320 training and 80 validation images, batches of 20, 20 steps an epoch and nine epochs. Here the 400
images are the four quarter turns of EPFL's 100, split at random after rotating, as the paper splits.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from roadseg.cli.console import keep_freed_memory
from roadseg.data.index import ReadOptions, Region
from roadseg.data.validation import scan_dataset
from roadseg.overrides import compose_config
from roadseg.training.devices import select_precision
from roadseg.training.export import convert_to_input
from roadseg.training.fitting import build_module
from roadseg.training.optim import build_optimizer

SIDE_PX = 224
TRAIN_COUNT = 320
BATCH_SIZE = 20
STEPS_PER_EPOCH = 20
EPOCH_COUNT = 9
SEED_COUNT = 5


def load_samples(root: Path) -> torch.Tensor:
    """Return (400, 224, 224, 4) uint8: red, green, blue and the label of each quarter turn of each image."""
    index = scan_dataset(root, ReadOptions())
    samples = []
    for record in index.records:
        pixels, road, _ = index.read(Region(record, record.window))
        layers = cv2.resize(np.dstack([pixels, road * np.uint8(255)]), (SIDE_PX, SIDE_PX), interpolation=cv2.INTER_AREA)
        samples += [np.rot90(layers, turn_count) for turn_count in range(4)]
    return torch.from_numpy(np.stack(samples))


def compute_loss(network: torch.nn.Module, samples: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", enabled=network.training and select_precision("cpu") == "bf16-mixed"):
        logits = network(convert_to_input(samples[..., :3].contiguous())).float()
    return F.binary_cross_entropy_with_logits(logits[:, 0], (samples[..., 3] > 127).float())


def train_network(samples: torch.Tensor, seed: int) -> dict[str, list[float]]:
    """Return the validation loss after each epoch's first step: of one batch, as the paper has it, and of all 80."""
    config = compose_config(["experiment=paper", f"seed={seed}"])
    network = build_module(config, will_load_weights=False).network
    optimizer = build_optimizer(network, config.optimizer_spec)
    train_samples, val_samples = samples[torch.randperm(len(samples))].tensor_split([TRAIN_COUNT])
    step_count = (EPOCH_COUNT - 1) * STEPS_PER_EPOCH + 1  # later steps would not change the curve
    batches = torch.cat([torch.randperm(TRAIN_COUNT) for _ in range(step_count)]).split(BATCH_SIZE)
    curves = {"one batch": [], "all images": []}
    for step, batch in enumerate(batches[:step_count]):
        optimizer.zero_grad()
        compute_loss(network.train(), train_samples[batch]).backward()
        optimizer.step()
        if step % STEPS_PER_EPOCH == 0:
            with torch.no_grad():
                val_batches = val_samples[torch.randperm(len(val_samples))].split(BATCH_SIZE)
                losses = [compute_loss(network.eval(), val_batch).item() for val_batch in val_batches]
            curves["one batch"].append(losses[0])
            curves["all images"].append(float(np.mean(losses)))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="EPFL's training directory")
    parser.add_argument("--out", type=Path, default=Path("paper_loss.json"), help="the file for the curves")
    args = parser.parse_args()
    keep_freed_memory()
    samples = load_samples(args.root)
    results = []
    for seed in range(SEED_COUNT):
        results.append(train_network(samples, seed))
        args.out.write_text(json.dumps(results))
        for name, curve in results[-1].items():
            values = " ".join(f"{loss:.3f}" for loss in curve)
            print(f"seed {seed}, {name}: {values}; lowest at epoch {np.argmin(curve)}", flush=True)


if __name__ == "__main__":
    main()
