"""The MLflow run of a sweep, below which the runs of its jobs are nested."""

import json
import re
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from roadseg import atomic
from roadseg.tracking.client import DESCRIPTION_TAG, MAX_TAG_LENGTH, PARENT_TAG, get_tracking_uri, use_store
from roadseg.tracking.experiments import format_ui_instructions
from roadseg.tracking.lineage import get_source_tags

if TYPE_CHECKING:
    from mlflow import MlflowClient

STATE_FILE_NAME = "sweep.json"  # in the sweep's directory; it holds the id of the parent run
RANKING_METRIC = "f1"


def get_or_create_parent_run(client: "MlflowClient", experiment_id: str, sweep_directory: Path) -> str:
    """Return the id of the parent run of the sweep in `sweep_directory`. Its first job creates it."""
    with FileLock(sweep_directory / f".{STATE_FILE_NAME}.lock"):  # jobs may start at once
        run_id = read_parent_run_id(sweep_directory)
        if not run_id:
            tags = get_source_tags() | {"sweep": sweep_directory.name, "run_dir": str(sweep_directory)}
            run_id = client.create_run(experiment_id, tags=tags, run_name=f"sweep {sweep_directory.name}").info.run_id
            atomic.write_file(sweep_directory / STATE_FILE_NAME, json.dumps({"mlflow_run_id": run_id}) + "\n")
        return str(run_id)


def read_parent_run_id(sweep_directory: Path) -> str | None:
    """Return the id of the parent run, or None if no job of a sweep in `sweep_directory` has reached MLflow."""
    try:
        run_id = json.loads((sweep_directory / STATE_FILE_NAME).read_bytes())["mlflow_run_id"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return run_id if re.fullmatch(r"\w+", str(run_id)) else None  # it becomes part of a query


def finish_parent_run(run_id: str, status: str) -> list[str]:
    """Give a parent run the comparison of its jobs and the F1 of the best job, and end it.

    The best job is the one with the highest F1 in the group with the highest mean F1.

    Args:
        run_id: The id of the parent run.
        status: FINISHED, FAILED or KILLED.

    Returns:
        Lines for the user: the best group and its best job, and how to open the runs.

    Raises:
        TrackingError: The store is unreachable, or the run has been deleted.
    """
    from roadseg.tracking import compare  # slow to import

    jobs = compare.search_runs(f"tags.`{PARENT_TAG}` = '{run_id}'")
    tables = compare.build_tables(jobs, RANKING_METRIC)
    uri = get_tracking_uri()
    lines = [line for table in tables for line in compare.describe_best(table, RANKING_METRIC)]
    with use_store(uri) as client:
        experiment_id = client.get_run(run_id).info.experiment_id
        if tables:
            candidates = [table.find_best_run(RANKING_METRIC) for table in tables]
            best_job = max(candidates, key=lambda job: job.metrics[RANKING_METRIC])
            best_f1 = best_job.metrics[RANKING_METRIC]
            url = f"#/experiments/{experiment_id}/runs/{best_job.run_id}?workflowType=machine_learning"
            best_groups = "\n".join(f"Best mean F1: {table.groups[0].label}" for table in tables)
            text = "\n\n".join([best_groups, *(compare.format_table(table, RANKING_METRIC) for table in tables)])
            code_block = textwrap.indent(text, "    ")  # in which Markdown leaves the user's text as it is
            description = f"[The best job]({url}) has F1 {best_f1:.3f}.\n\n{code_block}\n\n{compare.TABLE_NOTE}"
            client.set_tag(run_id, DESCRIPTION_TAG, description[:MAX_TAG_LENGTH])
            client.set_tag(run_id, "best_job", best_job.name)
            client.set_tag(run_id, "best_run_id", best_job.run_id)
            client.log_metric(run_id, RANKING_METRIC, best_f1)
            with tempfile.TemporaryDirectory() as directory:
                atomic.write_file(Path(directory, "summary.csv"), compare.format_tables_as_csv(tables))
                atomic.write_file(Path(directory, "summary.png"), compare.plot_tables(tables, RANKING_METRIC, "png"))
                client.log_artifacts(run_id, directory)
        client.set_terminated(run_id, status)
    return [*lines, f"To browse the jobs, {format_ui_instructions(uri, experiment_id)}"]
