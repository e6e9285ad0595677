"""Building objects from a `_target_`, and restricting the targets that a stored file may name."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning import Callback
from lightning.pytorch.callbacks import Checkpoint, SpikeDetection
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roadseg.config import ComponentSpec
from roadseg.errors import ConfigError, ModelError, RoadsegError
from roadseg.telemetry import disable_telemetry

TRUSTED_TARGETS_VARIABLE = "ROADSEG_TRUSTED_TARGETS"
FILE_WRITING_CALLBACKS = (Checkpoint, SpikeDetection)  # their arguments could name any path
# Constructor arguments that stop a network from downloading weights that a checkpoint is about to replace.
NO_DOWNLOAD_ARGUMENTS = {"load_encoder_weights": False, "encoder_weights": None}


def build_component(spec: ComponentSpec, key: str, *args: Any, **kwargs: Any) -> Any:
    """Call the `_target_` of `spec`, after building the targets nested in it.

    Args:
        spec: The target and its arguments.
        key: The name of the setting, for error messages.
        *args: Positional arguments that are passed unchanged.
        **kwargs: Keyword arguments that are passed unchanged.

    Raises:
        ConfigError: The target cannot be imported, or it rejects its arguments.
    """
    disable_telemetry()
    try:
        return instantiate(spec, _partial_=True, _convert_="all")(*args, **kwargs)
    except RoadsegError:
        raise
    except Exception as error:  # a third-party constructor may raise anything
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        reason = " ".join(str(cause).split())
        raise ConfigError(f"{key}._target_={spec.get('_target_')} cannot be built: {reason}") from error


def build_network(spec: ComponentSpec) -> nn.Module:
    """Build the network that `spec` describes.

    Raises:
        ConfigError: The target cannot be built, or it does not give a `torch.nn.Module`.
    """
    network = build_component(spec, "model")
    if not isinstance(network, nn.Module):
        raise ConfigError(f"model._target_={spec['_target_']} must give a torch.nn.Module; got {type(network)}")
    return network


def get_parameter_names(spec: ComponentSpec, key: str) -> set[str]:
    """Return the parameter names of the `_target_` of `spec`, which is the setting `key`."""
    return set(inspect.signature(_import_target(spec["_target_"], key)).parameters)


def disable_downloads(spec: ComponentSpec) -> ComponentSpec:
    """Return the `spec` of a network, with arguments that keep it and its nested networks from downloading weights."""
    nested = {name: disable_downloads(value) for name, value in spec.items() if _is_spec(value)}
    parameter_names = get_parameter_names(spec, "model")
    return spec | nested | {name: value for name, value in NO_DOWNLOAD_ARGUMENTS.items() if name in parameter_names}


def validate_stored_targets(values: Any, path: Path) -> None:
    """Refuse stored settings that could run arbitrary code or write elsewhere. The file may come from someone else.

    A stored target must be a public class of an installed package, and a subclass of one of the component types. Any
    other target, such as a factory function or a logger, must be listed in the variable ROADSEG_TRUSTED_TARGETS.

    Args:
        values: Nested dictionaries and lists that will be passed to `build_component`.
        path: The file that they were read from. No module is imported from its directory.

    Raises:
        ModelError: A target is not allowed, or a value contains an interpolation, which could create a target.
    """
    if "${" in repr(values):
        raise ModelError(f"{path} has an interpolation, ${{...}}, in its settings; replace it with its value")
    trusted_targets = os.environ.get(TRUSTED_TARGETS_VARIABLE, "").split(",")
    for spec in _find_specs(values):
        target = str(spec["_target_"])
        if target not in trusted_targets and not _is_component_class(target, path.parent):
            raise ModelError(
                f"{path} names the _target_ {target}, which is not an installed class of a network, loss, optimizer, "
                f"scheduler, transform or callback that writes no files. If you trust it, set "
                f"{TRUSTED_TARGETS_VARIABLE}={target}"
            )


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and value.get("_target_") is not None


def _find_specs(values: Any) -> Iterator[ComponentSpec]:
    if _is_spec(values):
        yield values
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | tuple):
        for value in values:
            yield from _find_specs(value)


def _import_target(target: str, key: str) -> Callable[..., Any]:
    disable_telemetry()
    try:
        return get_object(target)
    except (ImportError, ValueError, InstantiationException) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"{key}._target_={target} cannot be imported; check it and PYTHONPATH ({reason})") from error


def _is_component_class(target: str, stored_directory: Path) -> bool:
    names = target.split(".")
    # Importing a module runs it, so rule out scripts such as `package.__main__`, and code that came with the file.
    if not all(name.isidentifier() and not name.startswith("_") for name in names):
        return False
    is_imported = ".".join(names[:-1]) in sys.modules
    if names[0] in sys.stdlib_module_names or (not is_imported and _may_be_bundled(names[0], stored_directory)):
        return False
    value = _import_target(target, "the stored model")
    if not isinstance(value, type) or issubclass(value, FILE_WRITING_CALLBACKS):
        return False
    base_classes: tuple[type, ...] = (nn.Module, Optimizer, LRScheduler, Callback)
    if albumentations := sys.modules.get("albumentations"):  # imported by now if `target` is one of its transforms
        base_classes += (albumentations.BasicTransform, albumentations.BaseCompose)
    return issubclass(value, base_classes)


def _may_be_bundled(package_name: str, directory: Path) -> bool:
    """Return whether the top-level `package_name` could be imported from `directory`, or is one of its ancestors."""
    if package_name == "roadseg":  # imported already, so its submodules come from this installation
        return False
    directory = directory.resolve()
    for root in (Path(entry).resolve() for entry in sys.path):
        if root == directory and PathFinder.find_spec(package_name, [str(root)]):
            return True
        if directory.is_relative_to(root / package_name):  # any directory is a namespace package
            return True
    return False
