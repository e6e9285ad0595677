"""The exceptions that roadseg raises for problems that the user can correct."""

from collections.abc import Sequence


class RoadsegError(Exception):
    """Base class. The CLI shows it without a traceback, so its message names the input, the problem and the fix."""


class ClusterError(RoadsegError):
    """The Dask cluster is unreachable, or its workers cannot run the tasks."""


class ConfigError(RoadsegError):
    """A setting, option or argument is unknown, out of range or inconsistent with another."""


class DataError(RoadsegError):
    """An image, label or data set is missing, corrupt, ambiguous or beyond a limit."""


class ModelError(RoadsegError):
    """A network, model file, checkpoint or run directory cannot be built or loaded."""


class OutputError(RoadsegError):
    """An output cannot be written, or writing it would replace existing data."""


class TrackingError(RoadsegError):
    """The MLflow store is unreachable, or lacks the requested run."""


class TrainingError(RoadsegError):
    """Training failed after it started, for example because the loss is not finite."""


def format_truncated_list(names: Sequence[str], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first `max_count` of `names` with `separator`, and append the number of omitted names."""
    text = separator.join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def format_error(error: RoadsegError | OSError) -> str:
    """Return the message that the CLI prints for `error`."""
    if isinstance(error, RoadsegError):
        return f"error: {error}"
    reason = error.strerror or error
    return f"error: {error.filename or 'a file'}: {reason}; check the path, its permissions and the free disk space"
