"""`roadseg compare`."""

import argparse
from pathlib import Path

from roadseg import atomic
from roadseg.errors import OutputError, TrackingError, format_truncated_list

SUMMARY = "Compare the runs in the MLflow store."
EXAMPLE = "--sweep last --plot f1.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "--sweep", metavar="SWEEP", help="only the sweep with this directory or name; 'last' is the newest"
    )
    parser.add_argument(
        "--score",
        default="f1",
        choices=["f1", "iou", "patch_f1", "accuracy"],
        help="the metric to rank and pair by (default: f1)",
    )
    parser.add_argument("--csv", type=Path, metavar="FILE.csv", help="also write the tables to this file")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also plot each run's score in this file")
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")


def run_command(args: argparse.Namespace) -> None:
    """Run the command with the parsed `args`."""
    _validate_output(args.csv, [".csv"], args.overwrite)
    _validate_output(args.plot, [".png", ".svg", ".pdf"], args.overwrite)
    from roadseg.tracking import compare
    from roadseg.tracking.parent_run import read_parent_run_id

    parent_run_id = read_parent_run_id(Path(args.sweep)) if args.sweep else None
    runs = compare.read_runs(args.sweep, parent_run_id)
    tables = compare.build_tables(runs, args.score)
    if not tables:
        raise TrackingError(f"none of the {len(runs)} runs found has finished with a validation score; train one first")
    for table in tables:
        print(compare.format_table(table, args.score), end="\n\n")
    print(compare.TABLE_NOTE)
    omitted_names = [run.name for run in runs if not compare.is_scored(run, args.score)]
    if omitted_names:
        names = format_truncated_list(omitted_names)
        print(f"Left out: {len(omitted_names)} of {len(runs)} runs, as failed, unfinished or not validated ({names})")
    if args.csv:
        atomic.write_file(args.csv, compare.format_tables_as_csv(tables))
    if args.plot:
        atomic.write_file(args.plot, compare.plot_tables(tables, args.score, args.plot.suffix[1:].lower()))


def _validate_output(path: Path | None, suffixes: list[str], overwrite: bool) -> None:
    if path and path.suffix.lower() not in suffixes:
        raise OutputError(f"{path} must have the suffix {' or '.join(suffixes)}")
    if path and path.exists() and not overwrite:
        raise OutputError(f"{path} exists already; choose another name, or add --overwrite")
