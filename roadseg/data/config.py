"""The `data.*` settings. `conf/data/default.yaml` documents them."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from roadseg.data import FOLD_COUNT
from roadseg.data.index import DatasetIndex, ReadOptions, Region, SampleRecord
from roadseg.data.leaks.detection import build_layout, describe_groups
from roadseg.data.splits import Split, split_dataset
from roadseg.schema import Fraction, PositiveFloat, PositiveInt, Section, Seed

Text = Annotated[str, Field(min_length=1)]
AsList = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class DataConfig(Section):
    """Where a data set is, how it is read and how it is split.

    A stored run may lack a field that was added later, so each default must mean what that run did.
    """

    root: Text | None = None
    test_root: Text | None = None
    images: str | None = None
    labels: str | None = None
    bands: Annotated[list[PositiveInt], Field(min_length=3, max_length=3)] | None = None
    pixel_size: Annotated[PositiveFloat, Field(lt=1000)] | None = None
    road_value: Annotated[list[float | Text], AsList] | None = None
    ignore_value: Annotated[list[float | Text], AsList] | None = None
    aoi: Text | None = None
    layer: Text | None = None
    where: Text | None = None
    road_width_m: PositiveFloat | None = None
    label_threshold: Annotated[PositiveFloat, Field(ge=1, le=255)] = 191.0
    val_fraction: Fraction | None = None
    fold: Literal[0, 1, 2, 3, 4] | None = None
    split_seed: Seed = 0
    leaky_split: bool = False

    @model_validator(mode="after")
    def _validate_fold(self) -> Self:
        if self.fold is not None and self.val_fraction not in (None, 1 / FOLD_COUNT):
            raise ValueError("a fold is a fifth of the data; set data.fold or data.val_fraction, not both")
        return self

    def create_split(self, index: DatasetIndex, training_only: Collection[SampleRecord | Region] = ()) -> Split:
        """Split a data set so that related images are on one side, and add their groups to its summary.

        With `leaky_split`, all images are training images, and the data module splits their rotated copies.

        Args:
            index: The data set.
            training_only: Images or regions that must not be validated on, nor must anything related to them.

        Returns:
            The split.

        Raises:
            DataError: Nothing is left to train on or to validate on, or one side has no labeled road.
        """
        if self.leaky_split or self.val_fraction == 0:
            return split_dataset(index.records, 0, self.fold, self.split_seed)
        layout = build_layout(index)
        index.summary["groups"] = describe_groups(index.records, layout)
        split = split_dataset(index.records, self.val_fraction, self.fold, self.split_seed, layout, training_only)
        index.require_roads(split.train, "training")
        index.require_roads(split.val, "validation")
        return split

    @property
    def leaky_val_fraction(self) -> float:
        """The fraction of the rotated copies that `leaky_split` validates on."""
        return self.val_fraction or 1 / FOLD_COUNT

    @property
    def read_options(self) -> ReadOptions:
        """The settings that determine how files are read."""
        return ReadOptions(**self.model_dump(include=set(ReadOptions.__dataclass_fields__)))
