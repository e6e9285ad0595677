import csv
import json
from pathlib import Path

import pytest
from mlflow.entities import Metric, Param
from PIL import Image

from roadseg.tracking.client import PARENT_TAG
from roadseg.tracking.compare import CSV_METRICS, build_tables, describe_implied_settings
from roadseg.tracking.groups import RunRecord, compute_paired_difference, group_runs
from roadseg.tracking.parent_run import STATE_FILE_NAME, finish_parent_run

TAGS = {"data": "=cmd()", "roadseg.key": "k", "roadseg.data": "aaaaaa", "roadseg.split": "5 folds"}
FOLD_SCORES = [0.6, 0.7, 0.8, 0.9, 0.75]


def create_record(params=None, f1=0.5, tags=None):
    params = {"model": "fpn", "data.fold": None, "seed": 0} | (params or {})
    params = {key: str(value) for key, value in params.items()}
    return RunRecord("id", "FINISHED", params, dict.fromkeys(CSV_METRICS, f1), TAGS | (tags or {}))


def log_run(client, params=None, f1=0.5, tags=None, status="FINISHED", start_time=None):
    record = create_record(params, f1, tags)
    run_id = client.create_run("0", start_time, record.tags).info.run_id
    metrics = [Metric(key, value, 0, 0) for key, value in record.metrics.items()]
    client.log_batch(run_id, metrics, [Param(key, value) for key, value in record.params.items()])
    client.set_terminated(run_id, status)
    return run_id


def test_command_writes_the_table_the_csv_file_and_the_plot(cli, mlflow):
    for fold, gain in enumerate([0.01, 0.02, 0.03, 0.02, 0.02]):
        log_run(mlflow, {"model": "plain", "data.fold": fold}, FOLD_SCORES[fold])
        log_run(mlflow, {"model": "gated", "data.fold": fold}, FOLD_SCORES[fold] + gain)
    log_run(mlflow, {"model": "gated", "data.fold": 0}, 0.1, status="FAILED")
    output = cli("compare", "--csv", "table.csv", "--plot", "plot.png")
    assert "gated minus plain: +0.020 (+0.007 to +0.033, 5 folds), significant" in output
    assert "Left out: 1 of 11 runs" in output
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert [(row["group"], row["runs"]) for row in rows] == [("gated", "5"), ("plain", "5")]
    assert (float(rows[1]["f1_mean"]), float(rows[1]["f1_std"])) == pytest.approx((0.75, 0.1118), abs=1e-4)
    assert rows[0]["data"].startswith("'=")
    assert Image.open("plot.png").width > 500


@pytest.mark.parametrize(("key", "unit", "variance_factor"), [("data.fold", "folds", 0.45), ("seed", "seeds", 0.2)])
def test_paired_interval_is_wider_for_folds_than_for_seeds(key, unit, variance_factor):
    gains = [0.05, -0.05, 0.03, -0.03, 0.01]
    runs = [create_record({"model": "a", key: index}, FOLD_SCORES[index] + gains[index]) for index in range(5)]
    runs += [create_record({"model": "b", key: index}, FOLD_SCORES[index]) for index in range(5)]
    difference = compute_paired_difference(*group_runs(runs, "f1"), "f1")
    assert (difference.pair_count, difference.unit) == (5, unit)
    expected_margin = 2.776 * 0.04147 * variance_factor**0.5
    assert (difference.mean, difference.margin) == pytest.approx((0.002, expected_margin), abs=1e-4)


@pytest.mark.parametrize(
    ("tag_sets", "expected_run_counts"),
    [
        ([{}, {"roadseg.data": "bbbbbb"}], [1, 1]),
        ([{}, {"roadseg.split": "LEAKS"}], [1, 1]),
        ([{}, {"roadseg.content": "a"}], [2]),
        ([{}, {"roadseg.content": "a"}, {"roadseg.content": "a"}, {"roadseg.content": "b"}], [1, 2, 1]),
    ],
)
def test_other_data_and_other_splits_are_never_mixed(tag_sets, expected_run_counts):
    tables = build_tables([create_record(tags=tags) for tags in tag_sets], "f1")
    assert [len(table.groups[0].runs) for table in tables] == expected_run_counts
    assert len({table.title for table in tables}) == len(tables)


@pytest.mark.parametrize(
    ("first_params", "second_params", "expected_group_count"),
    [
        ({}, {"init": None}, 1),
        ({}, {"data.leaky_split": False}, 1),
        ({"data.road_width_m": 4.0}, {"data.road_width_m": None}, 1),
        ({"minutes": 1, "trainer.max_epochs": 6}, {"minutes": 1, "trainer.max_epochs": 12}, 1),
        ({"augment.rotation": "every", "trainer.epoch_samples": 1600}, {"augment.rotation": "every"}, 1),
        ({"data.label_threshold": 128.0}, {"data.label_threshold": 191.0}, 2),
        ({"trainer.max_epochs": 6}, {"trainer.max_epochs": 12}, 2),
    ],
)
def test_runs_share_a_group_if_their_settings_are_equivalent(first_params, second_params, expected_group_count):
    assert len(group_runs([create_record(first_params), create_record(second_params)], "f1")) == expected_group_count


def test_labels_show_every_setting_that_varies():
    runs = [
        create_record({"augment.colour": 0.1, "optimizer.lr": 0.0123456789012, "augment.flip": True}, 0.9),
        create_record({"augment.colour": 0.2, "optimizer.lr": 0.02, "augment.flip": True, "trainer.patience": 3}),
    ]
    assert [group.label for group in group_runs(runs, "f1")] == [
        "fpn augment.colour=0.1 optimizer.lr=0.01235",
        "fpn augment.colour=0.2 optimizer.lr=0.02 trainer.patience=3",
    ]


def test_settings_that_follow_from_the_model_are_listed_below_the_table():
    runs = [
        create_record({"model": "a", "model.skips": "gate", "optimizer.lr": 0.1}, 0.9),
        create_record({"model": "b", "model.skips": "none", "optimizer.lr": 0.2}),
    ]
    (table,) = build_tables(runs, "f1")
    assert [group.label for group in table.groups] == ["a optimizer.lr=0.1", "b optimizer.lr=0.2"]
    assert describe_implied_settings(table) == ["a has model.skips=gate", "b has model.skips=none"]


def test_sweep_option_selects_one_sweep(cli, mlflow):
    log_run(mlflow, {"model": "in_sweep"}, tags={"sweep": "first"})
    log_run(mlflow, {"model": "alone"})
    output = cli("compare", "--sweep", "first")
    assert ("in_sweep" in output, "alone" in output) == (True, False)
    cli("compare", "--sweep", "second", fails="the store has first")


@pytest.mark.parametrize(
    ("sweep", "expected_model"), [("last", "newer"), ("three", "newer"), ("monday/three", "older")]
)
def test_sweeps_with_the_same_name_are_not_mixed(cli, mlflow, sweep, expected_model):
    for start_time, model in enumerate(["older", "newer"], 1):
        log_run(
            mlflow, {"model": model}, tags={"sweep": "three", PARENT_TAG: f"parent{start_time}"}, start_time=start_time
        )
    Path("monday/three").mkdir(parents=True)
    Path("monday/three", STATE_FILE_NAME).write_text(json.dumps({"mlflow_run_id": "parent1"}))
    output = cli("compare", "--sweep", sweep)
    assert [model for model in ("older", "newer") if model in output] == [expected_model]


def test_best_job_belongs_to_the_group_with_the_best_mean(cli, mlflow):
    parent_run_id = mlflow.create_run("0").info.run_id
    run_ids = {
        f1: log_run(mlflow, {"model": model, "data.fold": fold}, f1, {PARENT_TAG: parent_run_id})
        for model, scores in {"low_variance": [0.7, 0.8], "high_variance": [0.2, 0.9]}.items()
        for fold, f1 in enumerate(scores)
    }
    lines = finish_parent_run(parent_run_id, "FINISHED")
    parent = mlflow.get_run(parent_run_id).data
    assert (parent.tags["best_run_id"], parent.metrics["f1"]) == (run_ids[0.8], 0.8)
    assert f"runs:/{run_ids[0.8]}" in "\n".join(lines)
    assert f"runs:/{run_ids[0.8]}" in cli("compare")


@pytest.mark.parametrize(("option", "name"), [("--csv", "table.csv"), ("--plot", "plot.svg")])
def test_existing_output_is_replaced_only_with_overwrite(cli, mlflow, option, name):
    log_run(mlflow)
    Path(name).write_text("notes")
    cli("compare", option, name, fails="--overwrite")
    assert Path(name).read_text() == "notes"
    cli("compare", option, name, "--overwrite")
    assert "fpn" in Path(name).read_text()


def test_missing_store_is_not_created(cli, tmp_path):
    cli("compare", fails="mlflow.db does not exist")
    assert not list(tmp_path.iterdir())
