"""`roadseg predict`."""

import argparse
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

from roadseg import READY_MODEL
from roadseg.cli.arguments import add_bridge_argument, add_common_arguments, parse_bands, parse_probability

SUMMARY = "Turn images into road masks."
EXAMPLE = "town.tif -o out --overlay --graph"
MAX_WORKER_COUNT = 256
PROGRESS_LINE_INTERVAL_S = 10
PROGRESS_LINE_FORMAT = "{percentage:3.0f}%, {rate_fmt}, {remaining} left"


def parse_worker_count(text: str) -> int:
    """Parse the number of local workers."""
    if not text.isdecimal() or not 1 <= int(text) <= MAX_WORKER_COUNT:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {MAX_WORKER_COUNT}; got {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="image files, directories of them, or URLs of GeoTIFFs"
    )
    parser.add_argument("-o", "--out", required=True, type=Path, help="the output directory")
    parser.add_argument(
        "--model",
        action="append",
        help="a run directory, a .onnx file, runs:/ID or models:/NAME@ALIAS; repeat it, or give a sweep's directory, "
        "to average several (default: the ready model)",
    )
    parser.add_argument(
        "--threshold", type=parse_probability, metavar="P", help="a probability above this is road (default: 0.5)"
    )
    parser.add_argument("--overlay", action="store_true", help="also write each image with its roads in red")
    parser.add_argument("--probability", action="store_true", help="also write the road probability, as 0 to 255")
    parser.add_argument("--tta", action="store_true", help="average eight flipped and rotated predictions (slower)")
    parser.add_argument("--submission", type=Path, metavar="FILE.csv", help="also write the AIcrowd submission file")
    parser.add_argument("--graph", action="store_true", help="also write the road centerlines, as GeoJSON")
    parser.add_argument("--bands", type=parse_bands, metavar="1,2,3", help="the bands to use as red, green and blue")
    parser.add_argument(
        "--mosaic", metavar="NAME", help="join the georeferenced inputs into one scene; writes NAME_mask.tif"
    )
    parser.add_argument("--aoi", type=Path, metavar="FILE", help="predict only inside the polygons of this vector file")
    cluster = parser.add_mutually_exclusive_group()
    cluster.add_argument("--workers", type=parse_worker_count, metavar="N", help="start N single-threaded Dask workers")
    cluster.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask cluster, such as tcp://host:8786")
    add_bridge_argument(parser, default=True)
    add_common_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    """Run the command with the parsed `args`."""
    import cv2

    from roadseg.prediction.batch import predict_files
    from roadseg.prediction.ensemble import load_models
    from roadseg.prediction.executors import Executor, ThreadExecutor
    from roadseg.prediction.jobs import OutputKind, PredictionOptions
    from roadseg.prediction.predictors import import_onnxruntime

    cv2.setNumThreads(0)  # tiles already occupy every CPU, and OpenCV's idle threads would spin
    import_onnxruntime().set_default_logger_severity(4)  # we report an unusable GPU ourselves, in one line
    model = load_models(args.model or [READY_MODEL])
    if args.model is None:
        print("Using the ready model; --model selects your own")
    if model.metadata.license_notice:
        print(model.metadata.license_notice)
    is_requested = {
        OutputKind.MASK: True,
        OutputKind.OVERLAY: args.overlay,
        OutputKind.PROBABILITY: args.probability,
        OutputKind.ROADS: args.graph,
    }
    kinds = tuple(kind for kind in OutputKind if is_requested[kind])
    options = PredictionOptions(
        kinds, args.tta, args.pixel_size, args.bands, args.bridge, args.overwrite, args.threshold, args.aoi, args.mosaic
    )
    with ExitStack() as stack:
        executor: Executor = ThreadExecutor(model)
        if args.workers or args.scheduler:
            from roadseg.prediction.cluster import open_cluster  # slow to import

            executor = stack.enter_context(open_cluster(model, args.workers, args.scheduler))
        progress = stack.enter_context(closing(ProgressDisplay()))
        predict_files(executor, args.inputs, args.out, options, args.submission, progress.advance)


class ProgressDisplay:
    """A thread-safe progress bar on a terminal, and a periodic line anywhere else."""

    def __init__(self) -> None:
        from tqdm import tqdm

        self._bar = tqdm(unit="px", unit_scale=True, leave=False, disable=None)  # None disables it off a terminal
        self._pixel_count = 0
        self._start_time = self._last_line_time = time.monotonic()

    def advance(self, pixel_count: int, total_pixel_count: int) -> None:
        """Add `pixel_count` finished pixels, out of `total_pixel_count`."""
        with self._bar.get_lock():
            self._pixel_count += pixel_count
            self._bar.total = total_pixel_count
            self._bar.update(pixel_count)
            now = time.monotonic()
            if self._bar.disable and now - self._last_line_time >= PROGRESS_LINE_INTERVAL_S:
                self._last_line_time = now
                progress = (self._pixel_count, total_pixel_count, now - self._start_time)
                line = self._bar.format_meter(*progress, unit="px", unit_scale=True, bar_format=PROGRESS_LINE_FORMAT)
                print(line, file=sys.stderr)

    def close(self) -> None:
        """Remove the bar."""
        self._bar.close()
