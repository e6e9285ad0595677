import shutil

import numpy as np
import pytest
from helpers import REPO, read_dataset, write_dataset

from roadseg.errors import DataError
from roadseg.files import list_files


def list_names(root):
    return [file.name for file in list_files(root)]


@pytest.mark.parametrize("as_archive", [False, True])
def test_hidden_files_do_not_change_a_data_set(tmp_path, as_archive):
    root = write_dataset(tmp_path / "é [1], a=b", 2)
    expected = read_dataset(root)
    for name in ("images/.DS_Store", "images/._0.png", "__MACOSX/images/0.png", "masks/Thumbs.db"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("metadata")
    if as_archive:
        root = tmp_path / shutil.make_archive(root, "zip", tmp_path, root.name)
    np.testing.assert_equal(read_dataset(root), expected)


def test_user_directories_that_resemble_outputs_are_listed(tmp_path):
    names = ["checks/a.jpg", "flight/b.png", "flight/run.json"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"flight": 1}')
    assert list_names(tmp_path) == names


def test_run_directory_and_contact_sheet_are_not_listed(cli, tmp_path):
    expected = list_names(write_dataset(tmp_path, 2))
    shutil.copytree(REPO / "tests/stored/1/stopped", tmp_path / "run")
    cli("check", ".")
    assert (tmp_path / f"checks/{tmp_path.name}.jpg").exists()
    assert list_names(tmp_path) == expected


def test_cycle_of_links_is_listed_once(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    assert list_names(tmp_path) == ["a.png"]


def test_truncated_archive_is_refused(tmp_path):
    (tmp_path / "data.zip").write_bytes(b"PK\x03\x04")
    with pytest.raises(DataError, match=r"data\.zip"):
        list_files(tmp_path / "data.zip")
