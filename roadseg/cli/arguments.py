"""Argument types and options that several commands share."""

import argparse
import math
import re


def parse_meters(text: str) -> float:
    """Parse a positive, finite length in meters."""
    value = _parse_float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive length in meters, such as 0.3; got {text}")
    return value


def parse_probability(text: str) -> float:
    """Parse a number strictly between 0 and 1."""
    value = _parse_float(text)
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"expected a probability between 0 and 1, such as 0.4; got {text}")
    return value


def _parse_float(text: str) -> float:
    """Return NaN, which is outside every range, if `text` is not a number."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_bands(text: str) -> list[int]:
    """Parse three comma-separated band indices, counted from 1."""
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != 3 or not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"expected three bands counted from 1, such as 3,2,1; got {text}")
    return list(map(int, parts))


def parse_label_values(text: str) -> list[float | str]:
    """Parse comma-separated class indices, hexadecimal colors or class names."""
    parts = [part.strip() for part in text.split(",")]
    return [float(part) if re.fullmatch(r"-?\d*\.?\d+", part) else part for part in parts]


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--pixel-size` and `--overwrite`."""
    parser.add_argument("--pixel-size", type=parse_meters, metavar="M", help="meters per pixel, if not georeferenced")
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")


def add_road_value_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--road-value`."""
    parser.add_argument("--road-value", type=parse_label_values, metavar="V", help="which class of a mask is road")


def add_bridge_argument(parser: argparse.ArgumentParser, default: bool) -> None:
    """Add `--bridge` and `--no-bridge`."""
    description = "join the road graph across short gaps (default: %(default)s)"
    parser.add_argument("--bridge", action=argparse.BooleanOptionalAction, default=default, help=description)
