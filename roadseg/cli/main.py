"""The entry point. Each command is a module that imports its dependencies only when it runs."""

import argparse
import sys

from roadseg import __version__
from roadseg.cli import check, compare, diff, evaluate, predict, train, vectorize
from roadseg.cli.console import configure_process
from roadseg.errors import RoadsegError, format_error

COMMANDS = (predict, vectorize, diff, evaluate, check, compare)
EXIT_CODE_INTERRUPTED = 130
CLUSTER_MODULES = ("dask", "distributed")


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parse the `arguments` of any command but `train`. Options may come between its positional arguments."""
    args, unparsed_arguments = build_parser().parse_known_args(arguments)
    if unparsed_arguments:  # argparse cannot intermix them in a parser that has subparsers
        command_parser: argparse.ArgumentParser = args.command_parser
        command_arguments = list(arguments)
        command_arguments.remove(args.command)
        return command_parser.parse_intermixed_args(command_arguments)
    return args


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of every command. Hydra parses the arguments of `train`, which is only listed here."""
    parser = argparse.ArgumentParser("roadseg", description="Find roads in aerial and satellite images.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers.add_parser("train", help="Train a road model.")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        epilog = f"example: roadseg {name} {command.EXAMPLE}"
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY, epilog=epilog)
        subparser.set_defaults(run_command=command.run_command, command_parser=subparser)
        command.add_arguments(subparser)
    return parser


def describe_missing_module(error: ModuleNotFoundError) -> str:
    """Return the message for a command that needs more than the prediction-only installation has."""
    if error.name in CLUSTER_MODULES:
        return "error: a cluster needs Dask; in a clone of roadseg, run: pip install './packaging/predict[cluster]'"
    return (
        f"error: the module {error.name} is not installed; training, check, compare and MLflow need the complete "
        "installation, so in a clone of roadseg, run: pip install ."
    )


def main(command: str | None = None) -> None:
    """Run the command in `sys.argv`, or run `command` with the arguments in `sys.argv`."""
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    configure_process()
    try:
        if arguments[:1] == ["train"]:
            train.run_command(arguments[1:])
        else:
            args = parse_arguments(arguments)
            args.run_command(args)
    except (RoadsegError, OSError) as error:
        sys.exit(format_error(error))
    except ModuleNotFoundError as error:
        sys.exit(describe_missing_module(error))
    except KeyboardInterrupt:
        sys.exit(EXIT_CODE_INTERRUPTED)
