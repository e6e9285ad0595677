"""The schema of the training settings. `conf/` holds their defaults."""

from collections import defaultdict
from copy import deepcopy
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_validator

from roadseg.data.config import DataConfig
from roadseg.errors import ConfigError
from roadseg.prediction.metadata import MAX_SCALE, MIN_SCALE
from roadseg.schema import Fraction, PositiveFloat, PositiveInt, Section, Seed

ComponentSpec = dict[str, Any]  # a `_target_` and its arguments, as Hydra's `instantiate` takes them
SectionType = TypeVar("SectionType", bound=Section)

CONFIG_MODULE = "roadseg.conf"
OPTIMIZER_TARGETS = {
    "shampoo": "roadseg.training.shampoo.Shampoo",
    "adamw": "torch.optim.AdamW",
    "adam": "torch.optim.Adam",
}
SCHEDULER_SPECS: dict[str, ComponentSpec] = {
    "linear": {"_target_": "roadseg.training.optim.WarmupDecayLR"},
    "paper": {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 10_000, "gamma": 0.1, "interval": "step"},
}
DEFAULT_LOSS_TARGET = "roadseg.training.losses.BCEDiceLoss"
_LAUNCH_KEYS = ("run_dir", "resume", "paper", "auto")  # composed by Hydra, but not settings of a run


class ComponentConfig(Section):
    """A `_target_`, or null for the built-in component. Undeclared keys are the arguments of the target."""

    model_config = ConfigDict(extra="allow")
    target: str | None = Field(None, alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        """The keys that the schema does not declare."""
        return dict(self.model_extra or {})


class ModelConfig(ComponentConfig):
    """The network, and the scale at which it sees the imagery."""

    target: str = Field(alias="_target_")
    scale: Annotated[float, Field(ge=MIN_SCALE, le=MAX_SCALE)] | Literal["auto"] = "auto"
    road_px: PositiveFloat = 14

    @property
    def network_spec(self) -> ComponentSpec:
        """The network's target and constructor arguments."""
        return {"_target_": self.target, **self.arguments}


class OptimizerConfig(ComponentConfig):
    """The optimizer, and the parameters of the built-in scheduler and loss."""

    name: Literal["shampoo", "adamw", "adam"]
    lr: PositiveFloat
    weight_decay: Annotated[float, Field(ge=0)]
    schedule: Literal["linear", "paper"]
    dice_weight: Annotated[float, Field(ge=0)]


class TrainerConfig(Section):
    """The length of the run and its devices. Undeclared keys are arguments of Lightning's `Trainer`."""

    model_config = ConfigDict(extra="allow")
    max_epochs: PositiveInt
    epoch_samples: Annotated[PositiveInt, Field(le=10**7)]
    batch_size: PositiveInt
    patience: PositiveInt | None
    num_workers: Annotated[int, Field(ge=0, le=256)] | None = None
    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: PositiveInt | Annotated[list[int], Field(min_length=1)] | Literal["auto", -1]
    precision: Literal["auto", 32, "32-true", 16, "16-mixed", "bf16", "bf16-mixed"]


class AugmentConfig(Section):
    """How training crops are cut and augmented."""

    crop_px: Annotated[int, Field(ge=64, le=4096)]
    rotation: Literal["none", "quarter", "steps", "every"]
    flip: bool
    zoom: Fraction
    colour: Fraction
    plain_end: Fraction
    transforms: dict[str, ComponentSpec] = Field(default_factory=dict)


class TrainConfig(Section):
    """All settings of a run. Keys that format version 1 lacks default to what such a run did."""

    seed: Seed
    minutes: PositiveFloat | None
    init: Annotated[str, Field(min_length=1)] | None = None
    data: DataConfig
    model: ModelConfig
    trainer: TrainerConfig
    optimizer: OptimizerConfig
    loss: ComponentConfig = ComponentConfig(_target_=None)
    scheduler: ComponentConfig = ComponentConfig(_target_=None)
    callbacks: dict[str, ComponentSpec] = Field(default_factory=dict)
    augment: AugmentConfig

    @model_validator(mode="after")
    def _validate_leaky_split(self) -> Self:
        has_rotated_copies = self.augment.rotation == "every"
        has_val_fraction = self.data.fold is None and self.data.val_fraction != 0
        if self.data.leaky_split and not (has_rotated_copies and has_val_fraction):
            raise ValueError(
                "data.leaky_split splits rotated copies; use it with experiment=paper, "
                "a data.val_fraction above 0 and no data.fold"
            )
        return self

    @model_validator(mode="after")
    def _validate_targets(self) -> Self:
        specs = {f"callbacks.{name}": spec for name, spec in self.callbacks.items()}
        specs |= {f"augment.transforms.{name}": spec for name, spec in self.augment.transforms.items()}
        for key, spec in specs.items():
            if not spec.get("_target_"):
                raise ValueError(f"{key} has no _target_; name its class with +{key}._target_=CLASS")
        return self

    @property
    def loss_spec(self) -> ComponentSpec:
        """The loss's target and constructor arguments."""
        built_in = {"_target_": DEFAULT_LOSS_TARGET, "dice_weight": self.optimizer.dice_weight}
        return ({"_target_": self.loss.target} if self.loss.target else built_in) | self.loss.arguments

    @property
    def optimizer_spec(self) -> ComponentSpec:
        """The optimizer's target and constructor arguments."""
        optimizer = self.optimizer
        target = optimizer.target or OPTIMIZER_TARGETS[optimizer.name]
        return {"_target_": target, "lr": optimizer.lr, "weight_decay": optimizer.weight_decay, **optimizer.arguments}

    @property
    def scheduler_spec(self) -> ComponentSpec:
        """The scheduler's target and constructor arguments."""
        built_in = SCHEDULER_SPECS[self.optimizer.schedule]
        return ({"_target_": self.scheduler.target} if self.scheduler.target else built_in) | self.scheduler.arguments


def parse_config(values: dict[str, Any], device_type: str = "cpu") -> TrainConfig:
    """Validate composed or stored settings.

    Args:
        values: The settings as nested dictionaries.
        device_type: "cpu" or "cuda". It selects the values that `auto` stands for.

    Raises:
        ConfigError: A key is unknown or a value is not allowed. The message names each one.
    """
    values = _replace_auto_values(values, device_type)
    return parse_section(TrainConfig, "", {key: value for key, value in values.items() if key not in _LAUNCH_KEYS})


def parse_section(schema: type[SectionType], name: str, values: dict[str, Any]) -> SectionType:
    """Validate `values` against `schema`, which describes the settings below `name`.

    Raises:
        ConfigError: A key is unknown or a value is not allowed. The message names each one.
    """
    try:
        return schema(**values)
    except ValidationError as error:
        raise ConfigError(_format_validation_error(error, name)) from None


def flatten_config(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dictionaries as one dictionary with dotted keys."""
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flattened |= flatten_config(value, f"{prefix}{key}.")
        else:
            flattened[f"{prefix}{key}"] = value
    return flattened


def _replace_auto_values(values: dict[str, Any], device_type: str) -> dict[str, Any]:
    values = deepcopy(values)
    table_names = ["init", device_type] if values.get("init") else [device_type]  # the first that has a key wins
    for table_name in table_names:
        for section, replacements in values.get("auto", {}).get(table_name, {}).items():
            for key, replacement in replacements.items():
                if values[section].get(key) == "auto":
                    values[section][key] = replacement
    return values


def _format_validation_error(error: ValidationError, section_name: str) -> str:
    """Return one clause for each key, which lists the alternatives if the key has a union type."""
    reasons = defaultdict(list)
    for detail in error.errors():
        location = (section_name, *detail["loc"]) if section_name else detail["loc"]
        key = ".".join(map(str, location[:2]))
        if detail["type"] == "extra_forbidden":
            reasons[f"{key} is not a setting; "].append("--help lists them")
            continue
        subject = "" if isinstance(detail["input"], dict) else f"{key}={detail['input']} is not allowed: "
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            message = f"{key} is required"
        reasons[subject].append(message[0].lower() + message[1:])
    return "; ".join(subject + ", or ".join(messages) for subject, messages in reasons.items())
