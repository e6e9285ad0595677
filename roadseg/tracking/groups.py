"""Grouping runs by their data and their settings, and the paired difference between two groups."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TypeVar

from scipy.special import stdtrit

from roadseg.data import FOLD_COUNT
from roadseg.data.config import DataConfig

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

# These distinguish repeats, or select the data and the split, which `partition_by_data` separates.
NON_SETTING_KEYS = {"seed", "data.fold", "data.root", "data.val_fraction", "data.split_seed", "data.road_width_m"}
CHOICE_KEYS = ("model", "experiment")  # Hydra's config groups
# A run lacks the keys that were added after its release, so these values are equivalent to an absent key.
DATA_DEFAULTS = {(f"data.{key}", str(field.default)) for key, field in DataConfig.model_fields.items()}
DIRECT_FIT_TARGET = "roadseg.networks.logistic.Logistic"
CONFIDENCE_QUANTILE = 0.975  # of a two-sided 95% interval


@dataclass(frozen=True)
class RunRecord:
    """The id, status, parameters, latest metrics and tags of an MLflow run."""

    run_id: str
    status: str
    params: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]

    @property
    def name(self) -> str:
        """The name of the run."""
        return self.tags["mlflow.runName"]

    @property
    def settings(self) -> dict[str, str]:
        """The parameters that determine the result, without those that are equivalent to an absent key."""
        return {
            key: value
            for key, value in self.params.items()
            if value != "None"
            and key not in NON_SETTING_KEYS
            and (key, value) not in DATA_DEFAULTS
            and self.uses_setting(key)
        }

    def uses_setting(self, key: str) -> bool:
        """Return False if the run's other settings leave the setting `key` without effect."""
        if self.params.get("model._target_") == DIRECT_FIT_TARGET and key.startswith(("trainer.", "optimizer.")):
            return False
        if key == "trainer.epoch_samples":
            return self.params.get("augment.rotation") != "every"
        if key == "trainer.max_epochs":
            return self.params.get("minutes", "None") == "None"
        return True


@dataclass(frozen=True)
class Group:
    """Runs whose settings are equal, apart from the fold and the seed.

    Attributes:
        label: The model, and the settings that differ from those of other groups.
        implied_settings: Further settings that differ, but that follow from the model or the experiment in `label`.
        runs: The members.
    """

    label: str
    implied_settings: dict[str, str]
    runs: list[RunRecord]

    def get_values(self, metric: str) -> list[float]:
        """Return `metric` of each run that has it."""
        return [run.metrics[metric] for run in self.runs if metric in run.metrics]

    def compute_means(self, metric: str, keys: Sequence[str]) -> dict[tuple[str | None, ...], float]:
        """Return the mean of `metric` for each combination of values of the parameters `keys`."""
        cells = group_by(self.runs, lambda run: tuple(run.params.get(key) for key in keys))
        return {cell: fmean(run.metrics[metric] for run in runs) for cell, runs in cells.items()}


@dataclass(frozen=True)
class PairedDifference:
    """The `mean` of `pair_count` differences, and the half-width `margin` of its 95% interval.

    `unit` is what was paired: "folds" or "seeds".
    """

    mean: float
    margin: float
    pair_count: int
    unit: str


def group_by(items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` by their key, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def partition_by_data(runs: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """Partition `runs` into those that share a data set and a way of splitting it.

    The tag `roadseg.data` covers only samples of large files, and `roadseg.content` covers every byte. Runs of format
    version 1 lack the latter. They join the others unless those have several values of it.
    """
    partitions: list[list[RunRecord]] = []
    for members in group_by(runs, lambda run: (run.tags["roadseg.data"], run.tags["roadseg.split"])).values():
        by_content = group_by(members, lambda run: run.tags.get("roadseg.content"))
        partitions += by_content.values() if len(by_content.keys() - {None}) > 1 else [members]
    return partitions


def find_varying_keys(runs: Sequence[RunRecord]) -> list[str]:
    """Return the sorted keys of the settings that have several values among the runs that use them."""
    settings = [run.settings for run in runs]

    def count_values(key: str) -> int:
        return len({values.get(key) for run, values in zip(runs, settings, strict=True) if run.uses_setting(key)})

    return [key for key in sorted(set().union(*settings)) if count_values(key) > 1]


def group_runs(runs: Sequence[RunRecord], metric: str) -> list[Group]:
    """Group `runs` by their settings, and return the groups in descending order of their mean `metric`."""
    member_lists = list(group_by(runs, lambda run: frozenset(run.settings.items())).values())
    representatives = [members[0] for members in member_lists]
    varying_keys = find_varying_keys(representatives)
    by_choices = group_by(representatives, lambda run: tuple(run.settings.get(key) for key in CHOICE_KEYS))
    overridden_keys = {key for members in by_choices.values() for key in find_varying_keys(members)}
    implied_keys = [
        key
        for key in varying_keys
        if key not in (*CHOICE_KEYS, *overridden_keys) and (key.startswith("model.") or "experiment" in varying_keys)
    ]
    label_keys = [key for key in varying_keys if key not in ("model", *implied_keys)]
    groups = []
    for members in member_lists:
        settings = members[0].settings
        words = [f"{key}={_shorten_float(settings[key])}" for key in label_keys if key in settings]
        implied_settings = {key: settings[key] for key in implied_keys if key in settings}
        groups.append(Group(" ".join([settings["model"], *words]), implied_settings, members))
    return sorted(groups, key=lambda group: -fmean(group.get_values(metric)))


def compute_paired_difference(first: Group, second: Group, metric: str) -> PairedDifference | None:
    """Subtract `metric` of `second` from that of `first`.

    Runs are paired by fold, after averaging each fold's seeds. On a single validation set, they are paired by seed.

    Returns:
        The difference, or None if the groups share fewer than two folds and fewer than two seeds.
    """
    # Folds share training images, which makes a plain t interval too narrow. This is Nadeau and Bengio's correction.
    pairings = (("folds", ["data.fold"], 1 / (FOLD_COUNT - 1)), ("seeds", ["data.fold", "seed"], 0))
    for unit, keys, correction in pairings:
        first_means, second_means = first.compute_means(metric, keys), second.compute_means(metric, keys)
        differences = [first_means[cell] - second_means[cell] for cell in first_means if cell in second_means]
        pair_count = len(differences)
        if pair_count > 1:
            standard_error = stdev(differences) * (1 / pair_count + correction) ** 0.5
            margin = float(stdtrit(pair_count - 1, CONFIDENCE_QUANTILE)) * standard_error
            return PairedDifference(fmean(differences), margin, pair_count, unit)
    return None


def _shorten_float(value: str) -> str:
    """Round a float that a search drew to four significant digits. Return any other value unchanged."""
    try:
        return f"{float(value):.4g}" if len(value.partition(".")[2]) > 8 else value
    except ValueError:
        return value
