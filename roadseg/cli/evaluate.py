"""`roadseg evaluate`."""

import argparse
from pathlib import Path

from roadseg.cli.arguments import (
    add_common_arguments,
    add_road_value_argument,
    parse_label_values,
    parse_meters,
)

SUMMARY = "Score masks, probabilities or road graphs against the ground truth."
EXAMPLE = "out/ groundtruth/ -o scores"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "predicted", type=Path, metavar="PREDICTED", help="a mask, a vector file, or a directory of them"
    )
    parser.add_argument(
        "truth", type=Path, metavar="TRUTH", help="a mask, a vector file, a directory of them, or a data set"
    )
    parser.add_argument("-o", "--out", required=True, type=Path, help="the output directory")
    parser.add_argument(
        "--road-width",
        type=parse_meters,
        metavar="M",
        help="the width in meters of roads that are given as lines (default: by road class, or 4)",
    )
    add_road_value_argument(parser)
    parser.add_argument(
        "--predicted-road-value",
        type=parse_label_values,
        metavar="V",
        help="the predictions' road class, if it differs",
    )
    parser.add_argument("--ignore-value", type=parse_label_values, metavar="V", help="the truth's unlabeled class")
    parser.add_argument(
        "--aoi", metavar="FILE", help="the polygons to score, or 'all' (default: what the truth covers)"
    )
    parser.add_argument("--layer", metavar="NAME", help="the layer of vector truth that holds the roads")
    parser.add_argument(
        "--where", metavar="SQL", help="an SQL condition that selects the road features of vector truth"
    )
    parser.add_argument(
        "--snap-distance",
        type=parse_meters,
        metavar="M",
        help="the distance in meters within which APLS matches points (default: 4)",
    )
    add_common_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    """Run the command with the parsed `args`."""
    from roadseg.evaluation.apls import SNAP_DISTANCE_M
    from roadseg.evaluation.evaluate import evaluate

    metrics = evaluate(
        args.predicted,
        args.truth,
        args.out,
        pixel_size_m=args.pixel_size,
        road_value=args.road_value,
        predicted_road_value=args.predicted_road_value,
        ignore_value=args.ignore_value,
        road_width_m=args.road_width,
        aoi=args.aoi,
        layer=args.layer,
        where=args.where,
        snap_distance_m=args.snap_distance or SNAP_DISTANCE_M,
        overwrite=args.overwrite,
    )
    print()
    for name, value in metrics.items():
        print(f"{name:20} {value:.3f}")
    print(f"\nWrote report.html, metrics.json and images.csv to {args.out}")
