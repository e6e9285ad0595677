"""`roadseg diff`."""

import argparse
from pathlib import Path

from roadseg.cli.arguments import parse_meters
from roadseg.diff.defaults import BUFFER_M, MIN_LENGTH_M

SUMMARY = "List the predicted roads that a map lacks."
EXAMPLE = "out/town_roads.geojson extract.osm.pbf -o missing.osm"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("predicted", type=Path, metavar="PREDICTED", help="a georeferenced road graph or mask")
    parser.add_argument(
        "reference", type=Path, metavar="REFERENCE", help="the map: a vector file or an OpenStreetMap extract"
    )
    parser.add_argument("-o", "--out", required=True, type=Path, help="a .geojson, .gpkg or .osm file")
    parser.add_argument(
        "--buffer",
        type=parse_meters,
        default=BUFFER_M,
        metavar="M",
        help="a road within M meters of a parallel line of the map counts as mapped (default: %(default)g)",
    )
    parser.add_argument(
        "--min-length",
        type=float,
        default=MIN_LENGTH_M,
        metavar="M",
        help="omit missing roads that are shorter than M meters (default: %(default)g)",
    )
    parser.add_argument("--layer", metavar="NAME", help="the layer of the map that holds the roads")
    parser.add_argument(
        "--where", metavar="SQL", help="an SQL condition that selects the features that count as mapped"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def run_command(args: argparse.Namespace) -> None:
    """Run the command with the parsed `args`."""
    from roadseg.diff.pipeline import find_missing_roads

    features = find_missing_roads(
        args.predicted,
        args.reference,
        args.out,
        buffer_m=args.buffer,
        min_length_m=args.min_length,
        layer=args.layer,
        where=args.where,
        overwrite=args.overwrite,
    )["features"]
    length_km = sum(feature["properties"]["length_m"] for feature in features) / 1000
    print(f"Wrote {len(features):,} missing roads, {length_km:,.2f} km in all, to {args.out}")
