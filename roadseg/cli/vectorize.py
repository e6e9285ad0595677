"""`roadseg vectorize`."""

import argparse
from pathlib import Path

from roadseg.cli.arguments import (
    add_bridge_argument,
    add_common_arguments,
    add_road_value_argument,
)

SUMMARY = "Trace a mask's road graph."
EXAMPLE = "town_mask.tif -o roads.geojson"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("mask", type=Path, metavar="MASK", help="a mask or a probability raster")
    parser.add_argument("-o", "--out", required=True, type=Path, help="a .geojson or .gpkg file")
    add_bridge_argument(parser, default=False)
    add_road_value_argument(parser)
    add_common_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    """Run the command with the parsed `args`."""
    from roadseg.graph.vectorize import vectorize

    collection = vectorize(
        args.mask,
        args.out,
        pixel_size_m=args.pixel_size,
        road_value=args.road_value,
        bridge=args.bridge,
        overwrite=args.overwrite,
    )
    units = collection.get("units", "longitude and latitude")
    print(f"Wrote {len(collection['features']):,} roads to {args.out}, in {units}")
