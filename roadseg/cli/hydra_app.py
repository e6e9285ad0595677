"""The Hydra application behind `roadseg train`."""

import os
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from roadseg.cli.console import configure_training_process
from roadseg.cli.sweeps import end_parent_run, report_sweep, run_sweep_job
from roadseg.config import CONFIG_MODULE
from roadseg.errors import ConfigError, RoadsegError, format_error
from roadseg.overrides import (
    CONFIG_GROUPS,
    HYDRA_VERSION_BASE,
    normalize_override,
    parse_overrides,
    quote_text,
    resolve_values,
    suggest_key,
    wrap_hydra_errors,
)
from roadseg.training.api import create_named_run, run_single_job, validate_settings_are_used
from roadseg.training.pipeline import resume_run
from roadseg.training.run_directory import generate_run_path

DIRECTORY_KEYS = ("run_dir", "hydra.sweep.dir", "hydra.run.dir")
HYDRA_FLAGS = ("--multirun", "--config-", "--cfg", "--resolve", "--package", "--info", "--hydra-help", "--version")
SWEEP_ARGUMENTS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}


@dataclass(frozen=True)
class Invocation:
    """What the jobs of one command share. A launcher pickles it for other processes and machines.

    Attributes:
        directory: The directory of the run or the sweep.
        constant_keys: The keys that the command line gives a single value.
        start_time: The wall time at which the command began.
    """

    directory: Path
    constant_keys: frozenset[str]
    start_time: float

    def run_job(self, config: DictConfig) -> float | None:
        """Run one job, and return its validation F1 for a sweeper."""
        configure_training_process()
        hydra_config = HydraConfig.get()
        values = resolve_values(config)
        choices = {group: str(hydra_config.runtime.choices[group]) for group in CONFIG_GROUPS}
        overrides = parse_overrides(hydra_config.overrides.task)
        try:
            validate_settings_are_used(values, overrides)
        except ConfigError as error:
            sys.exit(format_error(error))
        if hydra_config.mode == RunMode.MULTIRUN:
            path = Path(os.path.relpath(hydra_config.runtime.output_dir))
            run = create_named_run(path, choices, overrides, self.constant_keys, self.directory.absolute().name)
            print(f"\nJob {hydra_config.job.num}: {run.name}", flush=True)
            return run_sweep_job(run, values)
        overrides = [override for override in overrides if override.key_or_group in self.constant_keys]
        is_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0 and (self.directory / "run.json").exists()
        try:
            if is_requeued:
                return resume_run(self.directory, self.start_time, configure_training_process).get("f1")
            return run_single_job(values, choices, overrides, self.start_time, configure_training_process).get("f1")
        except (RoadsegError, OSError) as error:
            sys.exit(format_error(error))  # bypasses Hydra, which would print the overrides first


def run_hydra_app(arguments: list[str], start_time: float) -> None:
    """Run one job or a sweep.

    Args:
        arguments: Hydra's flags, and overrides as the user typed them.
        start_time: The wall time from which `minutes` counts.

    Raises:
        RoadsegError: The arguments are invalid, or a job of the sweep failed.
    """
    _validate_arguments(arguments)
    flags = [argument for argument in arguments if "=" not in argument or argument.startswith("-")]
    splits_commas = bool(SWEEP_ARGUMENTS & set(arguments))
    typed_overrides = [normalize_override(argument, splits_commas) for argument in arguments if argument not in flags]
    with wrap_hydra_errors():
        directory = generate_run_path()
        overrides = []
        for override in parse_overrides(typed_overrides):
            if override.key_or_group not in DIRECTORY_KEYS:
                overrides.append(override)
            elif override.value() is not None:
                directory = Path(str(override.value()).replace("\\${", "${")).expanduser()
        constant_keys = frozenset(override.key_or_group for override in overrides if not override.is_sweep_override())
        lines = [*(str(override.input_line) for override in overrides), f"run_dir={quote_text(str(directory))}"]
        with end_parent_run(directory):
            _call_hydra_main(Invocation(directory, constant_keys, start_time), [*lines, *flags])
    has_jobs = any(directory.glob("*/run.json")) or any(directory.glob("*/failed.txt"))
    if has_jobs:
        report_sweep(directory)


def _call_hydra_main(invocation: Invocation, arguments: list[str]) -> None:
    """Call `hydra.main`, which takes arguments only from `sys.argv`, and by default exits on an error."""
    application = hydra.main(f"pkg://{CONFIG_MODULE}", "train", HYDRA_VERSION_BASE)
    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        application(lambda config: invocation.run_job(config))()
    except ValueError:
        # Optuna raises this when every trial has failed, and `report_sweep` then lists the failures.
        job_directories = [path for path in invocation.directory.glob("*") if path.is_dir()]
        if not job_directories or not all((path / "failed.txt").exists() for path in job_directories):
            raise


def _validate_arguments(arguments: list[str]) -> None:
    """Explain options and bare paths, which people type because the other commands take them."""
    for previous, argument in pairwise(["", *arguments]):
        if argument.startswith("--") and not argument.startswith(HYDRA_FLAGS):
            key = argument.removeprefix("--").partition("=")[0].replace("-", "_")
            raise ConfigError(f"train takes settings as key=value, not {argument}; {suggest_key(key, '=VALUE')}")
        is_flag_value = previous.startswith("-") and previous not in SWEEP_ARGUMENTS
        if not is_flag_value and os.path.exists(argument):
            raise ConfigError(f"train takes settings as key=value; did you mean data.root={argument}?")
