"""`roadseg train`."""

import sys
import textwrap
import time
from importlib import resources

USAGE = """usage: roadseg train [-m] [--config-dir DIRECTORY] [SETTING=VALUE ...]

Train a road model, and track it in MLflow. With -m, values separated by commas make a sweep.
--config-dir adds a directory of your own YAML files, such as model/mine.yaml.

examples:
  roadseg train init=ready data.root=training/ minutes=3
  roadseg train -m model=logistic,segnet_gate data.fold=0,1,2,3,4 data.root=training/
  roadseg train resume=RUN_DIR

The settings and their defaults follow. An indented key is written with its section, as in trainer.max_epochs=20.
"""


def run_command(arguments: list[str]) -> None:
    """Run the command. Hydra parses `arguments`."""
    start_time = time.time()  # `minutes` includes the imports
    if {"-h", "--help"} & set(arguments):
        print_help()
        return
    if sys.stderr.isatty():  # the imports and the scan of the data precede any other output
        print("Loading the libraries and reading the data", file=sys.stderr, flush=True)
    from roadseg.cli.hydra_app import run_hydra_app

    run_hydra_app(arguments, start_time)


def print_help() -> None:
    """Print the usage, the config groups, and every setting with its default and its comment."""
    config_directory = resources.files("roadseg.conf")
    print(USAGE)
    for group in ("model", "experiment", "search"):
        names = sorted(path.name.removesuffix(".yaml") for path in (config_directory / group).iterdir())
        print(f"{group}: {', '.join(names)}")
    _, _, settings = (config_directory / "train.yaml").read_text().partition("\n\n")  # after the defaults list
    print("\n" + settings.partition("hydra:")[0], end="")
    for heading, name in (("data:", "data/default.yaml"), ("model:  # of fpn, the default", "model/fpn.yaml")):
        print(heading, textwrap.indent((config_directory / name).read_text(), "  "), sep="\n")
