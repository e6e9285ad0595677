"""Composing settings from Hydra overrides as people type them, and explaining Hydra's errors."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import ConfigCompositionException, HydraException, InstantiationException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from roadseg.config import CONFIG_MODULE, TrainConfig, flatten_config, parse_config
from roadseg.errors import ConfigError

HYDRA_VERSION_BASE = "1.3"
CONFIG_GROUPS = ("model", "experiment", "search")
# Values that are taken literally, because Hydra's grammar rejects or converts much of what paths and SQL contain.
SINGLE_TEXT_KEYS = {"run_dir", "data.where"}  # never split at commas
TEXT_KEYS = SINGLE_TEXT_KEYS | {
    "data.aoi",
    "data.images",
    "data.labels",
    "data.layer",
    "data.root",
    "data.test_root",
    "init",
    "resume",
}
# Lists that may be typed without brackets, and whose colors and class names need no quotes.
LIST_KEYS = {"data.bands", "data.ignore_value", "data.road_value"}


def quote_text(text: str) -> str:
    """Return `text` as a Hydra string that OmegaConf does not interpolate."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + "\\'" * len(match[2]), text)
    return f"'{text}'"


def normalize_override(override: str, is_sweep: bool = False) -> str:
    """Rewrite a typed `key=value` in Hydra's grammar.

    Args:
        override: The argument as the user typed it.
        is_sweep: Whether commas separate the values of a sweep. A path that exists is never split.
    """
    key, separator, value = override.partition("=")
    if not separator:
        return override
    if re.match(r"\+\w+\.", key):  # +trainer.precision=... must work although the key has a default
        key = f"+{key}"
    name = key.lstrip("+")
    is_quoted = re.fullmatch(r"""(['"]).*\1""", value)
    if value == "null" or is_quoted:
        return f"{key}={value}"
    if name in LIST_KEYS:
        has_quoted_item = re.search(r"""(^|[\[,])\s*['"]""", value)
        if not has_quoted_item:
            value = re.sub(r"[^\[\],]+", lambda item: _quote_unless_number(item[0].strip()), value)
        value = value if value.startswith("[") else f"[{value}]"
    elif name in TEXT_KEYS:
        texts = _split_paths(value) if is_sweep and name not in SINGLE_TEXT_KEYS else [value]
        value = ",".join(text if text == "null" else quote_text(text) for text in texts)
    return f"{key}={value}"


def _quote_unless_number(text: str) -> str:
    try:
        float(text)
    except ValueError:
        return quote_text(text) if text else text
    return text


def _split_paths(value: str) -> list[str]:
    """Split at each comma that is not part of the name of an existing path."""
    parts = value.split(",")
    paths = []
    while parts:
        part_count = len(parts)
        while part_count > 1 and not Path(",".join(parts[:part_count])).expanduser().exists():
            part_count -= 1
        paths.append(",".join(parts[:part_count]))
        parts = parts[part_count:]
    return paths


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    """Parse overrides that are in Hydra's grammar."""
    return OverridesParser.create().parse_overrides(list(overrides))


def compose_values(overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the settings that typed `overrides` give, and the choice in each config group.

    Raises:
        ConfigError: An override does not parse, or names an unknown key.
    """
    normalized = [normalize_override(override) for override in overrides]
    with wrap_hydra_errors(), _initialize_hydra():
        config = hydra.compose("train", normalized, return_hydra_config=True)
        choices = {group: str(config.hydra.runtime.choices[group]) for group in CONFIG_GROUPS}
        OmegaConf.set_struct(config, False)
        del config["hydra"]
        return resolve_values(config), choices


def compose_config(overrides: Sequence[str]) -> TrainConfig:
    """Return the validated settings that typed `overrides` give on a CPU."""
    return parse_config(compose_values(overrides)[0])


def resolve_values(config: DictConfig) -> dict[str, Any]:
    """Return `config` as plain dictionaries, with its interpolations resolved."""
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


@contextmanager
def _initialize_hydra() -> Iterator[None]:
    """Point Hydra at roadseg's settings, and afterwards restore the state of a caller that uses Hydra itself."""
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module(CONFIG_MODULE, version_base=HYDRA_VERSION_BASE):
            yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra


def suggest_key(key: str, suffix: str = "") -> str:
    """Return a clause that proposes the setting nearest to the unknown `key`, followed by `suffix`."""
    values = compose_values([])[0]
    del values["auto"]
    known_keys = [*flatten_config(values), *CONFIG_GROUPS]
    matches = [name for name in known_keys if re.search(rf"(^|[._]){re.escape(key)}$", name)]
    matches = matches or difflib.get_close_matches(key, known_keys, 1)
    return f"did you mean {matches[0]}{suffix}?" if matches else "--help lists them"


@contextmanager
def wrap_hydra_errors() -> Iterator[None]:
    """Raise the errors of Hydra and OmegaConf as `ConfigError`, with a one-line message."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(_format_hydra_error(error)) from error


def _format_hydra_error(error: Exception) -> str:
    text = str(error).strip()
    first_line = text.splitlines()[0]
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        return f"{group}={choice} is unknown; choose from {', '.join(error.options)}"
    unknown_key = re.match(r"Could not override '(.+?)'", text)
    if isinstance(error, ConfigCompositionException) and unknown_key:
        key = unknown_key[1]
        hint = suggest_key(key)
        if key.partition(".")[0] in ("trainer", "model", "optimizer", "loss", "scheduler", "callbacks"):
            hint += f" (to pass a new argument, write +{key}=VALUE)"
        return f"{key} is not a setting; {hint}"
    if isinstance(error, InstantiationException):  # of a launcher or a sweeper
        return " ".join(text.split())
    if text.startswith("Ambiguous value"):
        return f"{first_line}; to sweep over several values, add -m. A list is written as [1,2], and a decimal as 0.5"
    return f"{first_line}; settings are written as key=value, and --help lists them"
