"""Reading a data set for training. Nothing here imports torch, so errors in the data appear within seconds."""

import re
from pathlib import Path

from rasterio.windows import Window

from roadseg.data.config import DataConfig
from roadseg.data.index import DatasetIndex, Region
from roadseg.data.labels.reader import WHOLE_IMAGERY
from roadseg.data.splits import Split
from roadseg.data.validation import scan_dataset
from roadseg.errors import ConfigError

MAX_SCANNED_PIXELS = 150 * 10**6  # decoded before the first step; the rest is decoded when training needs it


def load_index(config: DataConfig) -> DatasetIndex:
    """Scan the data set at `config.root`.

    Raises:
        ConfigError: `config.root` is None.
        DataError: The data set has errors. The message lists them all.
    """
    if not config.root:
        raise ConfigError("root is required; give the directory or zip file of the data set")
    root = Path(config.root).expanduser()
    index = scan_dataset(root, config.read_options, MAX_SCANNED_PIXELS)
    index.raise_for_errors(root)
    return index


def load_test_index(config: DataConfig, training_index: DatasetIndex) -> DatasetIndex:
    """Scan the data set at `config.test_root`, to be read as a model of `training_index` reads imagery.

    Raises:
        DataError: The data set has errors.
    """
    aoi = WHOLE_IMAGERY if config.aoi == WHOLE_IMAGERY else None  # polygons describe only the training data
    index = load_index(config.model_copy(update={"root": config.test_root, "aoi": aoi}))
    if index.records[0].dtype == training_index.records[0].dtype:
        index.stretch = training_index.stretch
    return index


def get_split_names(split: Split, is_leaky: bool) -> dict[str, list[str]]:
    """Return the content of `split.json`. A leaky split validates on rotated copies of its training images."""
    return {
        "train": [region.name for region in split.train],
        "val": [region.name for region in (split.train if is_leaky else split.val)],
    }


def find_regions(index: DatasetIndex, names: list[str]) -> list[Region]:
    """Return the regions of `index` that `split.json` lists as `names`, without those whose image is absent."""
    records = {record.name: record for record in index.records}
    regions = []
    for name in names:
        part = re.fullmatch(r"(.*)#xywh=(\d+),(\d+),(\d+),(\d+)", name)
        if name in records:
            regions.append(Region(records[name], records[name].window))
        elif part and part[1] in records:
            regions.append(Region(records[part[1]], Window(*map(int, part.groups()[1:]))))
    return regions


def find_moved_path(path: Path, run_directory: Path) -> Path:
    """Return `path` if it exists, or else its new location if it was moved together with `run_directory`."""
    if path.exists() or not path.is_absolute():
        return path
    for start in range(1, len(path.parts)):  # the longest matching suffix is the most specific
        for ancestor in run_directory.absolute().parents:
            if (candidate := ancestor.joinpath(*path.parts[start:])).exists():
                return candidate
    return path
