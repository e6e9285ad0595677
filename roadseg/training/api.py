"""Starting or resuming a run from Hydra overrides. `roadseg.train` and the command line both come here."""

import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from roadseg.errors import ConfigError
from roadseg.overrides import TEXT_KEYS, compose_values, normalize_override, parse_overrides
from roadseg.training.pipeline import WorkerInitializer, resume_run, start_run
from roadseg.training.run_directory import RunDirectory, generate_run_path

RECORDED_GROUPS = ("model", "experiment")


def train(*overrides: str) -> dict[str, Any]:
    """Train a road model, as `roadseg train` does, and track it in MLflow.

    Args:
        *overrides: Settings as on the command line, such as "model=segnet_gate" or "data.root=training/".
            `minutes` counts from this call.

    Returns:
        The content of the run's `metrics.json`.

    Raises:
        RoadsegError: The settings, the data or the network are unusable, or training failed.
    """
    start_time = time.time()
    values, choices = compose_values(overrides)
    parsed_overrides = parse_overrides([normalize_override(override) for override in overrides])
    validate_settings_are_used(values, parsed_overrides)
    return run_single_job(values, choices, parsed_overrides, start_time)


def run_single_job(
    values: dict[str, Any],
    choices: dict[str, str],
    overrides: Sequence[Override],
    start_time: float,
    initialize_worker: WorkerInitializer = None,
) -> dict[str, Any]:
    """Start or resume a run that is not part of a sweep, and return the content of its `metrics.json`.

    Args:
        values: The composed settings.
        choices: The choice in each config group.
        overrides: What the user typed.
        start_time: The wall time from which `minutes` counts.
        initialize_worker: Called in each of DDP's processes.
    """
    if choices["search"] != "None":
        raise ConfigError(f"search={choices['search']} is a sweep; run roadseg train with -m")
    if values["resume"]:
        other_keys = sorted({override.key_or_group for override in overrides} - {"resume"})
        if other_keys:
            raise ConfigError(f"a run resumes with the settings that it began with; drop {', '.join(other_keys)}")
        return resume_run(Path(values["resume"]).expanduser(), start_time, initialize_worker)
    path = Path(values["run_dir"]).expanduser() if values["run_dir"] else generate_run_path()
    run = create_named_run(path, choices, overrides, omitted_keys=TEXT_KEYS - {"init"})
    return start_run(run, values, start_time, initialize_worker)


def validate_settings_are_used(values: dict[str, Any], overrides: Sequence[Override]) -> None:
    """Raise a `ConfigError` if one of the typed `overrides` has no effect, given the composed settings `values`."""
    causes = {
        "trainer.epoch_samples": ("augment.rotation=every", values["augment"]["rotation"] == "every"),
        "model.road_px": (
            "a fixed model.scale or init",
            values["init"] or values["model"].get("scale", "auto") != "auto",
        ),
        "optimizer.name": ("optimizer._target_", values["optimizer"]["_target_"]),
        "optimizer.schedule": ("scheduler._target_", values["scheduler"]["_target_"]),
        "optimizer.dice_weight": ("loss._target_", values["loss"]["_target_"]),
    }
    for override in overrides:
        cause, is_ignored = causes.get(override.key_or_group, ("", False))
        if is_ignored:
            raise ConfigError(f"{override.key_or_group} has no effect together with {cause}; drop it")


def create_named_run(
    path: Path,
    choices: dict[str, str],
    overrides: Sequence[Override],
    omitted_keys: Collection[str],
    sweep: str | None = None,
) -> RunDirectory:
    """Return a new run in `path`, named for its model and for those `overrides` whose key is not in `omitted_keys`."""
    words = [choices["model"]]
    for override in overrides:
        key, value = override.key_or_group, override.value()
        if key in omitted_keys or key in ("model", "run_dir"):
            continue
        if isinstance(value, float):
            value = f"{value:.3g}"
        elif key in ("data.root", "init"):
            value = Path(str(value)).name
        elif key.endswith("._target_"):
            key, value = key.removesuffix("._target_"), str(value).rpartition(".")[2]
        words.append(f"{key.rpartition('.')[2]}={value}")
    return RunDirectory(path, " ".join(words), {group: choices[group] for group in RECORDED_GROUPS}, sweep)
