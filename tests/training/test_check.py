"""`roadseg check` takes the settings of `roadseg train`, and reaches the same decisions."""

import shutil
from pathlib import Path

import pytest
from helpers import FAST_TRAIN_OVERRIDES, write_dataset

import roadseg


@pytest.mark.parametrize(
    "arguments",
    [
        "data data.val_fraction=0.3 -o sheet.jpg",
        "data -o sheet.jpg data.val_fraction=0.3",
        "minutes=2 data.root=data data.val_fraction=0.3 -o sheet.jpg",
    ],
)
def test_arguments_are_accepted_in_any_order(cli, data, arguments):
    assert "7 to train on and 3 to validate on" in cli("check", *arguments.split())
    assert Path("sheet.jpg").is_file()


def test_existing_path_with_an_equals_sign_is_the_root(cli, data):
    shutil.move(data, "zoom=18")
    assert "8 to train on" in cli("check", "zoom=18")


@pytest.mark.parametrize("arguments", ["data data.root=other", "minutes=2"])
def test_exactly_one_data_set_is_required(cli, data, arguments):
    cli("check", *arguments.split(), fails="data.root")


def test_unknown_option_is_refused(cli, data):
    cli("check", "data", "--fold", "1", fails="--fold")


def test_leaky_split_is_marked(cli, data):
    assert "LEAKS" in cli("check", "data", "experiment=paper", "data.leaky_split=true")


def test_test_set_that_repeats_training_images_is_refused(cli, data):
    write_dataset(Path("held_out"), 2)
    cli("check", "data", "data.test_root=held_out", fails="data.test_root=held_out has 2 images")


@pytest.mark.slow
def test_images_of_the_initial_model_are_not_validated_on(cli, mlflow, data):
    roadseg.train("data.root=data", "run_dir=run", "data.val_fraction=0", *FAST_TRAIN_OVERRIDES)
    cli("check", "data", "init=run", fails="trained on every image")
