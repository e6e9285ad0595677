"""Training on a GPU, beside the peer: python benchmarks/gpu_training.py DATA_ROOT -o OUT

Images whose number divides by five are for scoring only. Needs pip install '.[bench]'.
"""

import argparse
import time
from pathlib import Path

import lightning as L
import torch
from measure import measure
from peer import ENCODER_WEIGHTS, GPU_RECIPE, train_peer
from versus_unet import hold_out_images, score_model

import roadseg
from roadseg.training.progress import TimeBudget

CUDA_GRAPHS = "+callbacks.graph._target_=roadseg.training.CudaGraphs"
COMMON_OVERRIDES = [CUDA_GRAPHS, "init=ready", "data.val_fraction=0", "trainer.accelerator=gpu"]


class TimedTraining(TimeBudget):
    """Limits the training loop alone to `seconds`, including its first steps and the capture, and prints its rate."""

    def __init__(self, seconds: float) -> None:
        super().__init__(deadline=0)
        self.seconds = seconds
        self.pixel_count = 0

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.deadline = time.time() + self.seconds

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs, batch, batch_idx) -> None:
        self.pixel_count += batch["mask"].numel()

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        torch.cuda.synchronize()
        elapsed_s = time.time() - self.deadline + self.seconds
        print(f"Trained for {elapsed_s:.1f} s at {self.pixel_count / 1e6 / elapsed_s:.0f} megapixels a second")


def train_for(seconds: float, *overrides: str) -> dict:
    timer = ["+callbacks.timer._target_=gpu_training.TimedTraining", f"+callbacks.timer.seconds={seconds}"]
    return roadseg.train(*timer, "trainer.max_epochs=100000", *overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--peer-weights", default=ENCODER_WEIGHTS, help="a timm name, or local-dir:DIRECTORY")
    parser.add_argument("--ours", nargs="*", default=[], metavar="SETTING=VALUE", help="further overrides")
    args = parser.parse_args()
    out = args.out.absolute()
    hold_out_images(args.root, out)
    overrides = [f"data.root={out / 'trained_on'}", *COMMON_OVERRIDES, *args.ours]
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", flush=True)

    for seed in range(3):
        train_for(8, *overrides, f"seed={seed}", f"run_dir={out / f'seed_{seed}'}")
        print(f"Ours, 8 s, seed {seed}:", score_model(out / f"seed_{seed}", out), flush=True)
    network, rate = train_peer(out / "trained_on", 40, GPU_RECIPE, args.peer_weights)
    network.save_model(out / "peer.onnx", GPU_RECIPE.scale)
    print(f"Peer, 40 s at {rate:.0f} megapixels a second:", score_model(out / "peer.onnx", out), flush=True)
    seconds = measure("train", *overrides, "minutes=2", "run_dir=two_minutes", cwd=out).seconds
    print(f"Ours, minutes=2, {seconds:.0f} s for the whole process:", score_model(out / "two_minutes", out))


if __name__ == "__main__":
    main()
