"""Runs each page's commands and Python in order, on synthetic scenes with short training, and checks the results."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import shapely
from helpers import FAST_TRAIN_OVERRIDES, REPO, UTM, load_image, read_json, save_image, write_dataset
from prediction_scenes import save_crop, write_area
from vector_files import write_features

import roadseg
from roadseg.data.synthetic import generate_scene

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
REPLACEMENTS = {
    r"minutes=\d+": "minutes=0.01",
    "fold=0,1,2,3,4": "fold=0",
    "experiment=best": r"\g<0> model.encoder=null",
    "PYTHONPATH=. ": "",
    "python train.py": "roadseg train",
    "python predict.py": "roadseg predict",
}
SET_UP_PROGRAMS = ("git", "cd", "pip", "source", "make", "docker", "mlflow", "dask")


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_command(cli, arguments):
    """Run `roadseg ARGUMENTS`, and check what it wrote."""
    command = arguments[0]
    is_new_run = command == "train" and not arguments[1].startswith("resume")
    overrides = FAST_TRAIN_OVERRIDES if is_new_run else []
    if "experiment=paper" in arguments:
        overrides = [override for override in overrides if "epoch_samples" not in override]
    earlier_files = set(Path().rglob("*"))
    output = cli(*arguments, *overrides)
    new_files = set(Path().rglob("*")) - earlier_files
    if is_new_run:
        run_directories = [path.parent for path in new_files if path.name == "run.json"]
        assert run_directories
        assert all("best_epoch" in read_json(directory / "metrics.json") for directory in run_directories)
    elif command == "predict":
        masks = [load_image(path) for path in new_files if path.stem.endswith("_mask")]
        assert masks
        assert all(set(mask.ravel()) <= {0, 255} for mask in masks)
    elif command == "evaluate":
        (metrics_path,) = (path for path in new_files if path.name == "metrics.json")
        assert all(0 <= value <= 1 for value in read_json(metrics_path).values() if isinstance(value, float))
    elif command == "compare":
        assert re.search(r"\d\.\d{3}", output)
    else:
        assert any(path.is_file() and path.stat().st_size for path in new_files) or "Pairs" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(cli, mlflow, monkeypatch, page):
    write_dataset(Path("training"), 5, image="images/satImage_00{}.png", label="groundtruth/satImage_00{}.png")
    save_image(Path("test_set_images/test_1/test_1.png"), generate_scene(7, 96, 96)[0])
    save_image(Path("town.tif"), generate_scene(8, 120, 150)[0], **UTM)
    for left in (0, 150):
        save_crop(f"tiles/{left}.tif", generate_scene(left, 120, 150)[0], left)
    shutil.copytree("tiles", "labeled")
    write_features(Path("labeled/roads.geojson"), [(shapely.LineString([(0, 30), (150, 30)]), {})])
    write_area("district.geojson", shapely.box(20, 20, 250, 100))
    Path("map.geojson").write_text('{"features": []}')
    text = page.read_text()
    for name, content in re.findall(r"is `([\w/.]+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    original_train = roadseg.train
    monkeypatch.setattr(roadseg, "train", lambda *overrides: original_train(*overrides, *FAST_TRAIN_OVERRIDES), False)
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if "RUN_DIR" in block and not Path("RUN_DIR").exists():
            roadseg.train("data.root=training", "run_dir=RUN_DIR")
        if language == "python":
            exec(block, {})
            continue
        for pattern, replacement in REPLACEMENTS.items():
            block = re.sub(pattern, replacement, block)
        for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in block.splitlines())):
            if program == "roadseg":
                run_command(cli, arguments)
            else:
                assert program in SET_UP_PROGRAMS or (REPO / arguments[0]).is_file()
