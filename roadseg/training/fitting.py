"""Building the Lightning objects of a run from its settings, and fitting them."""

import difflib
import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from roadseg.config import TrainConfig, TrainerConfig
from roadseg.errors import ConfigError, TrainingError
from roadseg.networks import SupportsFit
from roadseg.training.checkpoints import AtomicCheckpointIO, create_early_stopping, get_hyperparameters
from roadseg.training.components import build_component, disable_downloads
from roadseg.training.datamodule import RoadDataModule
from roadseg.training.devices import select_precision
from roadseg.training.export import verify_network
from roadseg.training.module import DirectFitModule, RoadSegmentationModule
from roadseg.training.optim import build_optimizer, build_scheduler
from roadseg.training.split_batch import SplitBatches

DIRECT_FIT_BATCH_COUNT = 20  # a network with `fit` is solved already, so these batches only measure its loss
BUILT_IN_NETWORKS = ("fpn.FPN", "segnet.SegNet", "segnet.StridedSegNet", "logistic.Logistic")
ROADSEG_ERROR_PREFIX = "roadseg.errors."


def build_module(config: TrainConfig, will_load_weights: bool) -> RoadSegmentationModule:
    """Build the module of a run, and verify a network that the test suite does not cover.

    Args:
        config: The settings.
        will_load_weights: Whether stored weights will replace the initial ones, so that nothing need be downloaded.

    Raises:
        ConfigError: A component cannot be built.
        ModelError: The network or its export does not work.
    """
    arguments = get_hyperparameters(config)
    if will_load_weights:
        arguments["network"] = disable_downloads(arguments["network"])
    torch.manual_seed(config.seed)
    module = RoadSegmentationModule(**arguments)
    if isinstance(module.network, SupportsFit):
        module = DirectFitModule(**arguments)
    encoder = config.model.arguments.get("encoder")
    if encoder or config.model.target.removeprefix("roadseg.networks.") not in BUILT_IN_NETWORKS:
        verify_network(module.network, config.model.target + (f" with model.encoder={encoder}" if encoder else ""))
    return module


def build_datamodule(config: TrainConfig) -> RoadDataModule:
    """Build the data module of a run. It has not read any data yet."""
    return RoadDataModule(
        scale=config.model.scale,
        road_px=config.model.road_px,
        batch_size=config.trainer.batch_size,
        epoch_samples=config.trainer.epoch_samples,
        augment=config.augment,
        seed=config.seed,
        num_workers=config.trainer.num_workers,
        **config.data.model_dump(),
    )


def build_trainer(
    config: TrainConfig,
    module: RoadSegmentationModule,
    device_type: str,
    callbacks: Sequence[L.Callback] = (),
    run_logger: Logger | None = None,
    **arguments: Any,
) -> L.Trainer:
    """Build the trainer of a run.

    Args:
        config: The settings. Their `+trainer.X` and `+callbacks.X` are added to everything else.
        module: The module to fit.
        device_type: "cpu" or "cuda".
        callbacks: The callbacks that record the run.
        run_logger: The logger that records the run.
        **arguments: Further arguments of `Trainer`.

    Raises:
        ConfigError: `Trainer` or a callback rejects an argument.
    """
    settings = config.trainer
    is_direct_fit = isinstance(module, DirectFitModule)
    automatic_precision = "32-true" if is_direct_fit else select_precision(device_type)
    defaults = {
        "accelerator": device_type,
        "devices": settings.devices,
        "precision": automatic_precision if settings.precision == "auto" else settings.precision,
        "max_epochs": 1 if is_direct_fit else -1 if config.minutes else settings.max_epochs,
        "limit_train_batches": DIRECT_FIT_BATCH_COUNT if is_direct_fit else None,
        "num_sanity_val_steps": 0,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    user_arguments = _build_user_arguments(settings)
    arguments = defaults | arguments | user_arguments
    arguments["strategy"] = _select_strategy(user_arguments.get("strategy"), settings, device_type)
    # Under Slurm too, a job is one process tree that handles its own signals.
    plugins = [AtomicCheckpointIO(), LightningEnvironment()]
    arguments["plugins"] = [*plugins, *_convert_to_list(user_arguments.get("plugins"))]
    user_loggers = [item for item in _convert_to_list(user_arguments.get("logger")) if isinstance(item, Logger)]
    arguments["logger"] = [*_convert_to_list(run_logger), *user_loggers] or False
    arguments["callbacks"] = [
        *(build_component(spec, f"callbacks.{name}") for name, spec in config.callbacks.items()),
        *_convert_to_list(user_arguments.get("callbacks")),
        *([] if is_direct_fit else [SplitBatches()]),
        *([create_early_stopping(settings.patience)] if settings.patience else []),
        *callbacks,
    ]
    try:
        return L.Trainer(**arguments)
    except (MisconfigurationException, ValueError, TypeError, AttributeError) as error:
        keys = ", ".join([*(f"trainer.{key}" for key in user_arguments), *(f"callbacks.{n}" for n in config.callbacks)])
        raise ConfigError(f"Lightning's Trainer rejects {keys or 'the trainer settings'}: {error}") from error


def verify_components(config: TrainConfig, module: RoadSegmentationModule, device_type: str) -> None:
    """Build each component that the settings name, so that an error appears before the run has a directory.

    Raises:
        ConfigError: A component rejects its arguments, or the loss does not return a scalar.
    """
    trainer = build_trainer(config, module, device_type)
    for name, spec in config.augment.transforms.items():
        build_component(spec, f"augment.transforms.{name}")
    if not isinstance(module, DirectFitModule):
        any_step_count = math.inf if config.minutes else 1000
        optimizer = build_optimizer(module.network, config.optimizer_spec)
        build_scheduler(optimizer, config.scheduler_spec, trainer, lambda: any_step_count)
    try:
        loss = module.loss(torch.zeros(2, 1, 32, 32), torch.ones(2, 1, 32, 32))
        float(loss.detach())
    except Exception as error:  # a third-party loss may raise anything
        raise ConfigError(
            f"loss._target_={config.loss.target} must map logits and a mask of shape (N, 1, H, W) to a scalar ({error})"
        ) from error


def run_fit(
    trainer: L.Trainer, module: RoadSegmentationModule, datamodule: RoadDataModule, checkpoint_path: Path | None
) -> None:
    """Fit `module`, resuming from `checkpoint_path` if it is given.

    Raises:
        TrainingError: The GPU's memory is exhausted, or the loss has diverged.
        KeyboardInterrupt: The process received SIGINT or SIGTERM.
    """
    try:
        trainer.fit(module, datamodule, ckpt_path=checkpoint_path, weights_only=True)
    except SystemExit:  # Lightning's form of both signals
        raise KeyboardInterrupt from None
    except (MisconfigurationException, ValueError) as error:
        if isinstance(error, ValueError) and "val_check_interval" not in str(error):
            raise
        raise ConfigError(f"Lightning rejects the trainer or callback settings: {error}") from error
    except torch.OutOfMemoryError as error:
        raise TrainingError(_format_memory_error(datamodule)) from error
    except (ProcessRaisedException, ProcessExitedException) as error:
        last_line = str(error).strip().splitlines()[-1]
        if last_line.startswith("torch.OutOfMemoryError"):
            raise TrainingError(_format_memory_error(datamodule)) from error
        if last_line.startswith(ROADSEG_ERROR_PREFIX):
            raise TrainingError(last_line.partition(": ")[2]) from error
        raise  # with the whole traceback of the process that failed
    finally:
        for process in getattr(trainer.strategy.launcher, "procs", []):  # Lightning would leave DDP's running
            process.kill()


def _format_memory_error(datamodule: RoadDataModule) -> str:
    return (
        f"the GPU is out of memory; lower trainer.batch_size (now {datamodule.batch_size}) or augment.crop_px "
        f"(now {datamodule.augment_config.crop_px}), or set trainer.accelerator=cpu"
    )


def _build_user_arguments(settings: TrainerConfig) -> dict[str, Any]:
    """Return the `+trainer.X` settings, with any `_target_` among them built."""
    arguments = dict(settings.model_extra or {})
    known_names = [*inspect.signature(L.Trainer).parameters, *TrainerConfig.model_fields]
    for name in arguments.keys() - set(known_names):
        matches = difflib.get_close_matches(name, known_names, 1)
        hint = f"; did you mean trainer.{matches[0]}?" if matches else ""
        raise ConfigError(f"trainer.{name} is not an argument of Lightning's Trainer{hint}")
    if arguments.get("enable_checkpointing") is False or arguments.get("barebones"):
        raise ConfigError("a run exports its best checkpoint; drop trainer.enable_checkpointing and trainer.barebones")
    if arguments.get("overfit_batches"):
        raise ConfigError("trainer.overfit_batches needs fixed batches, but crops are random; use fewer images instead")
    return build_component({"_target_": "builtins.dict", **arguments}, "trainer") if arguments else {}


def _select_strategy(strategy: Any, settings: TrainerConfig, device_type: str) -> Any:
    """Make DDP spawn its processes. Lightning's default would run the command line again, sweep included."""
    if isinstance(strategy, str) and strategy.startswith("ddp") and not strategy.startswith(("ddp_spawn", "ddp_fork")):
        return strategy.replace("ddp", "ddp_spawn", 1)
    if strategy not in (None, "auto"):
        return strategy
    devices = settings.devices
    if devices in ("auto", -1):
        devices = torch.cuda.device_count() if device_type == "cuda" else 1
    device_count = len(devices) if isinstance(devices, list) else int(devices)
    return "ddp_spawn" if device_count > 1 else "auto"


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
