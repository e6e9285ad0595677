"""Comparing MLflow runs: a table for each data set and split, as text, CSV or a plot."""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

import pandas as pd

from roadseg.errors import TrackingError, format_truncated_list
from roadseg.history import SELECTION_NOTE
from roadseg.tables import format_csv
from roadseg.tracking.client import PARENT_TAG, get_tracking_uri, use_store
from roadseg.tracking.groups import (
    Group,
    RunRecord,
    compute_paired_difference,
    find_varying_keys,
    group_runs,
    partition_by_data,
)

TABLE_METRICS = ("f1", "iou", "patch_f1", "accuracy", "background_accuracy")
CSV_METRICS = (*TABLE_METRICS, "precision", "recall", "relaxed_f1", "cldice", "apls", "seconds")
TEST_METRIC = "test/f1"  # shown if a run has it
TABLE_NOTE = f"Scores are means, with standard deviations in brackets.\n{SELECTION_NOTE}"
MAX_GROUPS_FOR_ALL_PAIRS = 4  # with more, each group is paired only with the best
MAX_PLOTTED_COUNT = 30  # of tables, and of groups in each
PLOT_LABEL_WIDTH = 60  # characters in a line


@dataclass(frozen=True)
class Table:
    """The groups of runs that share a data set and a way of splitting it, best first."""

    title: str
    groups: list[Group]

    def find_best_run(self, metric: str) -> RunRecord:
        """Return the run with the highest `metric` in the best group. One run of a worse group may score higher."""
        return max(self.groups[0].runs, key=lambda run: run.metrics[metric])

    def to_frame(self) -> pd.DataFrame:
        """Return one row of formatted cells for each group."""
        has_test_metric = any(group.get_values(TEST_METRIC) for group in self.groups)
        metrics = [*TABLE_METRICS, TEST_METRIC] if has_test_metric else TABLE_METRICS
        return pd.DataFrame(
            {
                "settings": group.label,
                "runs": len(group.runs),
                "on folds": _format_folds(group) or "-",
                **{metric: _format_statistics(group.get_values(metric)) for metric in metrics},
                "seconds": f"{fmean(group.get_values('seconds')):.0f}",
            }
            for group in self.groups
        )


def read_runs(sweep: str | None = None, parent_run_id: str | None = None) -> list[RunRecord]:
    """Return the training runs in the user's store, newest first.

    Args:
        sweep: The name or directory of the only sweep to read, or "last" for the newest one.
        parent_run_id: Selects one of several sweeps with the same name. The default is the newest of them.

    Raises:
        TrackingError: The store is unreachable, or has no such sweep.
    """
    runs = search_runs("tags.`roadseg.key` != ''")
    if not sweep:
        return runs
    sweeps = list(dict.fromkeys(run.tags["sweep"] for run in runs if "sweep" in run.tags))
    name = sweeps[0] if sweep == "last" and sweeps else Path(sweep).name
    if name not in sweeps:
        raise TrackingError(f"there is no sweep {sweep}; the store has {format_truncated_list(sweeps) or 'none'}")
    jobs = [run for run in runs if run.tags.get("sweep") == name]
    parent_run_ids = [job.tags[PARENT_TAG] for job in jobs if PARENT_TAG in job.tags]
    if parent_run_id not in parent_run_ids:
        parent_run_id = next(iter(parent_run_ids), None)
    # A job has no parent run if release 0.1 logged it, or if it was resumed after its deletion in MLflow.
    return [job for job in jobs if job.tags.get(PARENT_TAG) in (parent_run_id, None)]


def search_runs(filter_string: str) -> list[RunRecord]:
    """Return the runs of all experiments that match an MLflow `filter_string`, newest first.

    Raises:
        TrackingError: The store is unreachable.
    """
    with use_store(get_tracking_uri()):
        import mlflow

        runs = mlflow.search_runs(filter_string=filter_string, search_all_experiments=True, output_format="list")
    return [
        RunRecord(run.info.run_id, run.info.status, run.data.params, run.data.metrics, run.data.tags) for run in runs
    ]


def is_scored(run: RunRecord, metric: str) -> bool:
    """Return whether `run` has finished with a value of `metric`."""
    return run.status == "FINISHED" and metric in run.metrics


def build_tables(runs: Sequence[RunRecord], metric: str) -> list[Table]:
    """Return the tables of those `runs` that have finished with a value of `metric`, by which groups are ranked."""
    tables = []
    for members in partition_by_data(run for run in runs if is_scored(run, metric)):
        tags = members[0].tags
        digests = ", ".join(tags[key][:6] for key in ("roadseg.data", "roadseg.content") if key in tags)
        tables.append(Table(f"{tags['data']} ({digests}), {tags['roadseg.split']}", group_runs(members, metric)))
    return tables


def format_table(table: Table, metric: str) -> str:
    """Return `table` as text, with the implied settings, the paired differences in `metric`, and the best run."""
    frame = table.to_frame()
    label_width = max(map(len, ["settings", *frame["settings"]]))
    frame["settings"] = frame["settings"].str.ljust(label_width)
    rows = frame.rename(columns={"settings": "settings".ljust(label_width)}).to_string(index=False)
    paragraphs = [describe_implied_settings(table), describe_differences(table, metric), describe_best(table, metric)]
    sections = [rows, *map("\n".join, paragraphs)]
    return f"{table.title}\n" + textwrap.indent("\n\n".join(filter(None, sections)), "  ")


def describe_best(table: Table, metric: str) -> list[str]:
    """Return a line for the group with the highest mean `metric`, and a line with the model URI of its best run."""
    group, run = table.groups[0], table.find_best_run(metric)
    return [
        f"Best mean {metric}: {group.label} ({fmean(group.get_values(metric)):.3f})",
        f"Its best run: {run.name} ({run.metrics[metric]:.3f}), --model runs:/{run.run_id}",
    ]


def describe_implied_settings(table: Table) -> list[str]:
    """Return a line for each model and experiment, with the settings in which it differs from the others."""
    lines = []
    for group in table.groups:
        settings = group.runs[0].settings
        choices = settings["model"] + (f" experiment={settings['experiment']}" if "experiment" in settings else "")
        if group.implied_settings:
            lines.append(
                f"{choices} has " + " ".join(f"{key}={value}" for key, value in group.implied_settings.items())
            )
    return list(dict.fromkeys(lines))


def describe_differences(table: Table, metric: str) -> list[str]:
    """Return a heading and a line for each paired difference in `metric`, or a hint on how to get pairs."""
    best, *others = table.groups
    pairs = [(best, other) for other in others]
    if len(table.groups) <= MAX_GROUPS_FOR_ALL_PAIRS:
        pairs = list(combinations(table.groups, 2))
    lines = []
    for first, second in pairs:
        if difference := compute_paired_difference(first, second, metric):
            mean, margin = difference.mean, difference.margin
            significance = "significant" if abs(mean) > margin else "not significant"
            interval = f"{mean - margin:+.3f} to {mean + margin:+.3f}, {difference.pair_count} {difference.unit}"
            lines.append(f"{first.label} minus {second.label}: {mean:+.3f} ({interval}), {significance}")
    if lines:
        return [f"Paired differences in {metric}, with 95% intervals:", *lines]
    return ["To tell a gain from noise, run the groups on the same folds: -m data.fold=0,1,2,3,4"] if others else []


def format_tables_as_csv(tables: Sequence[Table]) -> str:
    """Return one row for each group: the mean and standard deviation of each metric, and each setting that varies."""
    groups = [(table.title, group) for table in tables for group in table.groups]
    test_metrics = {key for _, group in groups for run in group.runs for key in run.metrics if key.startswith("test/")}
    metrics = [*CSV_METRICS, *sorted(test_metrics)]
    setting_keys = find_varying_keys([group.runs[0] for _, group in groups])
    metric_columns = [f"{metric}_{statistic}" for metric in metrics for statistic in ("mean", "std")]
    rows: list[list[object]] = [["data", "group", "runs", "folds", *metric_columns, *setting_keys]]
    for title, group in groups:
        statistics = [value for metric in metrics for value in _compute_statistics(group.get_values(metric))]
        settings = map(group.runs[0].settings.get, setting_keys)
        rows.append([title, group.label, len(group.runs), _format_folds(group), *statistics, *settings])
    return format_csv(rows)


def plot_tables(tables: Sequence[Table], metric: str, file_format: str) -> bytes:
    """Return a plot of each run's `metric` by group, as a file of the `file_format` "png", "svg" or "pdf"."""
    from matplotlib.figure import Figure  # slow to import

    tables = [Table(table.title, table.groups[:MAX_PLOTTED_COUNT]) for table in tables[:MAX_PLOTTED_COUNT]]
    labels = [[textwrap.fill(group.label, PLOT_LABEL_WIDTH) for group in table.groups] for table in tables]
    heights = [1.1 + len(texts) * (0.35 + 0.15 * max(text.count("\n") for text in texts)) for texts in labels]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, table, texts in zip(panels, tables, labels, strict=True):
        for row, group in enumerate(table.groups):
            values = group.get_values(metric)
            axes.plot(values, [row] * len(values), "o", color="tab:blue", alpha=0.5)
            axes.plot(fmean(values), row, "|", color="black", markersize=18, markeredgewidth=2)
        axes.set_yticks(range(len(texts)), texts, parse_math=False)
        axes.set_title(table.title, parse_math=False)
        axes.set(xlabel=f"validation {metric} of each run's best epoch, and the mean", ylim=(len(texts) - 0.5, -0.5))
        axes.grid(axis="x", alpha=0.25)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=120)
    return buffer.getvalue()


def _format_folds(group: Group) -> str:
    return " ".join(sorted({run.params.get("data.fold", "None") for run in group.runs} - {"None"}))


def _compute_statistics(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and the standard deviation, each None if there are too few `values`."""
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def _format_statistics(values: Sequence[float]) -> str:
    mean, deviation = _compute_statistics(values)
    if mean is None:
        return "-"
    return f"{mean:.3f}" if deviation is None else f"{mean:.3f} ({deviation:.3f})"
