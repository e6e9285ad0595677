"""Files that appear under their final name only when complete."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path in the directory of `path`, and rename it to `path` unless the block raises.

    Raises:
        OSError: The file cannot be written. Its `filename` is `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A process id is not unique: threads share one, and containers reuse them.
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)  # ENOSPC carries no file name
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically, creating its parent directories. Text is encoded as UTF-8."""
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
