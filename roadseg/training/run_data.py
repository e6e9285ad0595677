"""The data of a run, with the checks that keep its training images out of its scores."""

from dataclasses import dataclass, replace
from typing import Self

from roadseg.data.config import DataConfig
from roadseg.data.fingerprints import find_known_regions, merge_fingerprints, serialize_fingerprints
from roadseg.data.index import DatasetIndex
from roadseg.data.splits import Split
from roadseg.errors import DataError, format_truncated_list
from roadseg.training.data_loading import find_regions, load_test_index


@dataclass(frozen=True)
class RunData:
    """A data set, its split and its test set.

    Attributes:
        index: The data set.
        split: Its training and validation regions.
        fingerprints: Those of the training regions, and of the images that the initial model trained on.
        test_index: The data set at `data.test_root`, if there is one.
    """

    index: DatasetIndex
    split: Split
    fingerprints: bytes
    test_index: DatasetIndex | None

    @classmethod
    def from_index(
        cls,
        index: DatasetIndex,
        config: DataConfig,
        initial_fingerprints: bytes | None = None,
        split_names: dict[str, list[str]] | None = None,
    ) -> Self:
        """Split `index`, and load the test set.

        Args:
            index: The data set.
            config: The `data.*` settings.
            initial_fingerprints: The images that the initial model trained on, which must not be scored.
            split_names: The `split.json` of a resumed run. Another release may compute another split.

        Raises:
            DataError: Nothing is left to validate on, or the test set has errors or overlaps the other images.
        """
        has_validation = config.val_fraction != 0
        known_regions = (
            find_known_regions(index, initial_fingerprints) if initial_fingerprints and has_validation else []
        )
        split = config.create_split(index, known_regions)
        if split_names and not config.leaky_split:
            train, val = (find_regions(index, split_names[side]) for side in ("train", "val"))
            split = replace(split, train=train, val=val)
        fingerprints = serialize_fingerprints(index, split.train)
        if initial_fingerprints:
            fingerprints = merge_fingerprints(initial_fingerprints, fingerprints)
        test_index = None
        if config.test_root:
            test_index = load_test_index(config, index)
            # The validation images select the best epoch, so they must not be tested on either.
            used_fingerprints = merge_fingerprints(fingerprints, serialize_fingerprints(index, split.val))
            _validate_unseen(test_index, used_fingerprints, config.test_root)
        return cls(index, split, fingerprints, test_index)


def _validate_unseen(test_index: DatasetIndex, fingerprints: bytes, test_root: str) -> None:
    names = sorted({region.record.name for region in find_known_regions(test_index, fingerprints)})
    if names:
        raise DataError(
            f"data.test_root={test_root} has {len(names)} images that repeat or overlap images in data.root, or images "
            f"that the init= model trained on ({format_truncated_list(names)}); remove them from one of the two"
        )
