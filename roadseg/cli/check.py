"""`roadseg check`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roadseg.errors import ConfigError, OutputError, RoadsegError
from roadseg.files import CONTACT_SHEET_DIRECTORY_NAME

if TYPE_CHECKING:
    from roadseg.data.config import DataConfig
    from roadseg.data.index import DatasetIndex
    from roadseg.data.splits import Split

HEADING_WIDTH = 11
SUMMARY = "Show a data set as training would see it."
EXAMPLE = "training/ data.road_value=2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("root", metavar="DATA_ROOT", help="a directory or a zip, or data.root=DIRECTORY")
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="SETTING=VALUE", help="as for train; data.* and init apply"
    )
    parser.add_argument("-o", "--out", type=Path, metavar="FILE.jpg", help="the contact sheet (checks/NAME.jpg)")


def run_command(args: argparse.Namespace) -> None:
    """Print the summary of a data set and write its contact sheet.

    Raises:
        RoadsegError: Training would refuse the settings or the data set, or `args.out` is unusable.
    """
    from roadseg import atomic
    from roadseg.data.contact_sheet import render_contact_sheet
    from roadseg.data.validation import scan_dataset
    from roadseg.training.summary import describe_split

    if args.out and args.out.suffix.lower() not in (".jpg", ".jpeg"):
        raise ConfigError(f"--out must have the suffix .jpg or .jpeg; got '{args.out}'")
    if args.out and args.out.exists():
        raise OutputError(f"{args.out} exists already; choose another --out")
    config, initial_fingerprints = _load_data_config(_compose_settings(args.root, args.settings))
    root = Path(str(config.root)).expanduser()
    index = scan_dataset(root, config.read_options)
    if not index.errors:
        try:
            index.summary["split"] = describe_split(config, _create_split(index, config, initial_fingerprints))
        except RoadsegError as error:
            index.errors.append(str(error))
    sheet = render_contact_sheet(index)
    if sheet is not None:
        sheet_path = args.out or Path(CONTACT_SHEET_DIRECTORY_NAME, f"{root.resolve().name}.jpg")
        atomic.write_file(sheet_path, sheet)
        index.summary["sheet"] = f"{sheet_path} (road in red, nodata and unlabeled pixels in blue)"
    for heading, text in index.summary.items():
        print(f"{heading.capitalize():{HEADING_WIDTH}} {text}", flush=True)
    index.raise_for_errors(root)  # its message includes the notes
    for note in index.notes:
        print(f"{'Note':{HEADING_WIDTH}} {note}")


def _compose_settings(first_argument: str, other_arguments: list[str]) -> dict[str, Any]:
    """Return the settings, with `data.root`. The first argument is the root, or a setting as `train` takes it."""
    from roadseg.overrides import compose_values

    is_root = "=" not in first_argument or Path(first_argument).exists()
    values = compose_values(other_arguments if is_root else [first_argument, *other_arguments])[0]
    root_setting = values["data"]["root"]
    if is_root and root_setting:
        raise ConfigError(f"check takes one data set; got {first_argument} and data.root={root_setting}")
    if not is_root and not root_setting:
        raise ConfigError("check needs a data set; give its directory as the first argument, or set data.root")
    values["data"]["root"] = root_setting or first_argument
    return values


def _load_data_config(values: dict[str, Any]) -> tuple["DataConfig", bytes | None]:
    """Return the `data.*` settings that training would use, and the fingerprints of any `init` model."""
    from roadseg.config import parse_config

    config = parse_config(values)
    if not config.init:
        return config.data, None
    from roadseg.training.initial_model import InitialModel

    initial = InitialModel.from_source(config.init, config.data)
    return parse_config(initial.apply_to_settings(values)).data, initial.provenance.fingerprints


def _create_split(index: "DatasetIndex", config: "DataConfig", initial_fingerprints: bytes | None) -> "Split":
    """Return the split of a run, and check its test set."""
    if not initial_fingerprints and not config.test_root:  # `RunData` would compute fingerprints that nothing reads
        return config.create_split(index)
    from roadseg.training.run_data import RunData

    return RunData.from_index(index, config, initial_fingerprints).split
