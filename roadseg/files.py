"""Listing the files of a directory or a zip archive, and computing their checksums."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from roadseg.errors import DataError

MLFLOW_DIRECTORY_NAMES = {"mlruns", "mlartifacts"}
CONTACT_SHEET_DIRECTORY_NAME = "checks"
CONTACT_SHEET_COMMENT = b"roadseg contact sheet"
JPEG_HEADER_BYTES = 64
# Stored digests depend on these three values.
CHUNK_BYTES = 2**16
CHECKSUM_SAMPLE_COUNT = 32
CHECKSUM_SAMPLE_BYTES = 4096


@dataclass(frozen=True, order=True)
class FileInfo:
    """A file in a directory or a zip archive.

    Attributes:
        name: The path relative to the listed root, with forward slashes.
        path: The path that GDAL opens.
        size: The size in bytes, or -1 for a broken link.
        crc: The CRC-32 that a zip archive stores, or None for a plain file.
    """

    name: str
    path: str
    size: int
    crc: int | None = None

    @property
    def suffix(self) -> str:
        """The last suffix of the name, in lower case."""
        return PurePosixPath(self.name).suffix.lower()

    def compute_checksum(self, chunk_stride: int = 1) -> int:
        """Return the CRC-32 of the whole file or, of a plain file, of one in every `chunk_stride` chunks."""
        if self.crc is not None:
            return self.crc
        checksum = 0
        with open(self.path, "rb", buffering=0) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
                stream.seek((chunk_stride - 1) * CHUNK_BYTES, os.SEEK_CUR)
        return checksum

    def compute_sampled_checksum(self, max_complete_bytes: int) -> int:
        """Return the CRC-32 of the file or, if it exceeds `max_complete_bytes`, of evenly spaced samples of it."""
        if self.crc is not None or self.size <= max_complete_bytes:
            return self.compute_checksum()
        checksum = self.size & 0xFFFFFFFF
        with open(self.path, "rb", buffering=0) as stream:
            for index in range(CHECKSUM_SAMPLE_COUNT):
                stream.seek((self.size - CHECKSUM_SAMPLE_BYTES) * index // (CHECKSUM_SAMPLE_COUNT - 1))
                checksum = zlib.crc32(stream.read(CHECKSUM_SAMPLE_BYTES), checksum)
        return checksum


def resolve_gdal_path(path: str) -> Path | zipfile.Path:
    """Convert a path that GDAL opens, which may point into a zip archive, to one that Python opens."""
    match = re.fullmatch(r"/vsizip/{(.+)}/(.+)", path)
    if not match:
        return Path(path)
    archive_path, member_name = match.groups()
    return _open_archive(archive_path, os.stat(archive_path).st_mtime_ns) / member_name


@lru_cache(maxsize=2)
def _open_archive(path: str, modification_time_ns: int) -> zipfile.Path:
    """Open a zip archive. `modification_time_ns` is only part of the cache key."""
    return zipfile.Path(path)


def read_text(path: str) -> str:
    """Read a UTF-8 or UTF-16 file, with or without a byte order mark. Undecodable bytes become U+FFFD."""
    content = resolve_gdal_path(path).read_bytes()
    return content.decode(json.detect_encoding(content), errors="replace")


def parse_json(path: str, text: str, object_hook: Callable[[dict], Any] | None = None) -> Any:
    """Parse `text`, the content of the file at `path`.

    Raises:
        DataError: The text is not JSON.
    """
    try:
        return json.loads(text, object_hook=object_hook, strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as JSON ({error}); correct it, or export it again") from error


def read_head(path: str, byte_count: int) -> bytes:
    """Read up to the first `byte_count` bytes of a file."""
    with resolve_gdal_path(path).open("rb") as stream:
        return stream.read(byte_count)


def find_sidecar(path: str, *suffixes: str) -> Path | zipfile.Path | None:
    """Return the first existing file with the stem of `path` and one of `suffixes`, in lower or upper case."""
    stem = os.path.splitext(path)[0]
    for suffix in suffixes:
        for spelling in (suffix, suffix.upper()):
            if is_existing_file(stem + spelling):
                return resolve_gdal_path(stem + spelling)
    return None


def is_existing_file(path: str) -> bool:
    """Return whether a path that GDAL opens is a file. It avoids pathlib, which slows the opening of small rasters."""
    return resolve_gdal_path(path).is_file() if path.startswith("/vsizip/") else os.path.isfile(path)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_run_directory(directory: Path) -> bool:
    try:
        content = json.loads((directory / "run.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and {"format_version", "mlflow_run_id"} <= content.keys()


def _is_contact_sheet(path: Path) -> bool:
    if path.parent.name != CONTACT_SHEET_DIRECTORY_NAME or not path.is_file():
        return False
    return CONTACT_SHEET_COMMENT in read_head(str(path), JPEG_HEADER_BYTES)


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below `directory` in sorted order, following links.

    Hidden files, run directories, MLflow's directories and contact sheets are omitted.

    Args:
        directory: The directory to list.
        ancestors: The resolved directories that the recursion has entered, by which it detects a cycle of links.
    """
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if _is_hidden(entry.name):
            continue
        path = Path(entry)
        if not entry.is_dir():
            if not _is_contact_sheet(path):
                yield path
        elif entry.name not in MLFLOW_DIRECTORY_NAMES and not _is_run_directory(path):
            yield from walk_files(path, (*ancestors, resolved))


def list_files(root: Path) -> list[FileInfo]:
    """List the files of a data set.

    Args:
        root: A directory or a zip archive.

    Returns:
        The files, sorted by name, without those that `walk_files` omits.

    Raises:
        DataError: `root` does not exist, or is neither a directory nor a complete zip archive.
    """
    if root.is_dir():
        return sorted(get_file_info(path, path.relative_to(root).as_posix()) for path in walk_files(root))
    if not root.exists():
        raise DataError(f"{root} does not exist; give the directory or zip archive that holds the images and labels")
    return sorted(_list_archive(root))


def get_file_info(path: Path, name: str | None = None) -> FileInfo:
    """Describe the plain file at `path`. `name` defaults to its base name."""
    size = path.stat().st_size if path.exists() else -1
    return FileInfo(name or path.name, str(path.absolute()), size)


def _list_archive(path: Path) -> Iterator[FileInfo]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile as error:
        raise DataError(
            f"{path} is neither a directory nor a complete zip archive; extract it, or download it again"
        ) from error
    for member in members:
        name = member.filename.replace("\\", "/")
        if not name.endswith("/") and not any(map(_is_hidden, name.split("/"))):
            yield FileInfo(name, f"/vsizip/{{{path.absolute()}}}/{name}", member.file_size, member.CRC)
