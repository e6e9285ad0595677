"""The files of a run, and the lock that keeps a second process out of them."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from roadseg import atomic
from roadseg.config import TrainConfig, parse_config
from roadseg.errors import ModelError, OutputError

FORMAT_VERSION = 2  # of run directories and checkpoints


@dataclass
class RunDirectory:
    """A run's directory, and the fields of its `run.json`.

    Attributes:
        path: The directory.
        name: The name of the run in MLflow.
        choices: The choice in each of Hydra's config groups.
        sweep: The name of the sweep that the run is a job of.
        key: A tag by which the MLflow run is found again, even if its id was never saved.
        data: A digest of the data set's files.
        tracking_uri: The MLflow store, without credentials.
        mlflow_run_id: The id of the MLflow run.
        format_version: The version that the run began with.
    """

    path: Path
    name: str
    choices: dict[str, str]
    sweep: str | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    data: str | None = None
    tracking_uri: str | None = None
    mlflow_run_id: str | None = None
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Open the run in `path`.

        Raises:
            ModelError: `run.json` is missing, corrupt or of a newer format version.
        """
        with _wrap_read_errors(path):
            fields = json.loads((path / "run.json").read_bytes())
            validate_format_version(fields["format_version"], path)
            return cls(path, **fields)

    def save(self) -> None:
        """Write `run.json`."""
        self.write_json("run.json", {key: value for key, value in asdict(self).items() if key != "path"})

    def read_json(self, name: str) -> Any:
        """Return the content of the JSON file `name`."""
        with _wrap_read_errors(self.path):
            return json.loads((self.path / name).read_bytes())

    def write_json(self, name: str, content: Any) -> None:
        """Write `content` to the JSON file `name`."""
        atomic.write_file(self.path / name, json.dumps(content, indent=2) + "\n")

    def write_config(self, config: TrainConfig) -> None:
        """Write `config.yaml`."""
        text = yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)
        atomic.write_file(self.path / "config.yaml", text)

    @property
    def is_finished(self) -> bool:
        """Whether `metrics.json`, the last file that a run writes, exists."""
        return (self.path / "metrics.json").exists()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory, hold its lock, and delete the temporary files of a process that was killed.

        Raises:
            OutputError: Another process holds the lock.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            acquired_lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise OutputError(f"{self.path} is in use by a running process; wait for it, or stop it") from None
        with acquired_lock:
            for temporary_path in self.path.glob(".*.partial"):
                temporary_path.unlink()
            yield


def read_stored_config(directory: Path) -> TrainConfig:
    """Return the settings in the `config.yaml` of `directory`. It may be someone else's, so nothing is interpolated.

    Raises:
        ModelError: The file is missing or corrupt.
        ConfigError: It holds a setting that is not allowed.
    """
    with _wrap_read_errors(directory):
        return parse_config(yaml.safe_load((directory / "config.yaml").read_bytes()))


def validate_format_version(version: int, path: Path) -> None:
    """Raise a `ModelError` if a later release wrote `path`."""
    if version > FORMAT_VERSION:
        raise ModelError(f"{path} has format version {version}, expected at most {FORMAT_VERSION}; upgrade roadseg")


def generate_run_path() -> Path:
    """Return a new path below `runs/`. Its random suffix separates runs that start within one second."""
    return Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")


def validate_unused(path: Path) -> None:
    """Raise an `OutputError` unless `path` is absent or a directory without visible files."""
    if not path.exists():
        return
    if not path.is_dir() or any(not child.name.startswith(".") for child in path.iterdir()):
        raise OutputError(
            f"{path} exists and is not an empty directory; choose another run_dir, or continue a run with resume="
        )


@contextmanager
def _wrap_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ModelError(
            f"{error.filename} does not exist; give the directory of a run, or of one job of a sweep"
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise ModelError(
            f"{directory} has a corrupt JSON or YAML file; restore it, or start a new run ({error})"
        ) from error
