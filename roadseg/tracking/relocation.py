"""Updating a SQLite store after its project directory was moved or copied.

MLflow stores artifact locations as absolute paths, and has no API that changes them, so this module uses SQL.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

ARTIFACT_DIRECTORY_NAME = "mlruns"
LOCK_TIMEOUT_S = 30
# A table, its column, and the condition for rows that may still receive artifacts.
LOCATION_COLUMNS = (
    ("experiments", "artifact_location", "TRUE"),
    ("runs", "artifact_uri", "status != 'FINISHED'"),
    ("logged_models", "artifact_location", "FALSE"),
    ("model_versions", "storage_location", "FALSE"),
    ("model_versions", "source", "FALSE"),
)


def relocate_artifacts(database_path: Path) -> bool:
    """Point the store at the `mlruns` directory that was moved or copied with it.

    If the old project directory is gone and its artifacts are nowhere near the database, only the locations of future
    artifacts change. Finished runs keep theirs, since those may be on a disk that is not mounted.

    Returns:
        Whether a location changed.
    """
    if not os.access(database_path, os.W_OK):
        return False
    candidates = [directory / ARTIFACT_DIRECTORY_NAME for directory in database_path.resolve().parents]
    with closing(sqlite3.connect(database_path, timeout=LOCK_TIMEOUT_S)) as connection, connection:
        locations = connection.execute("SELECT artifact_location FROM experiments").fetchall()
        roots = {Path(location).parent for (location,) in locations if location and Path(location).is_absolute()}
        for old_root in roots - {candidates[0]}:
            if old_root.name != ARTIFACT_DIRECTORY_NAME:  # the user chose this location
                continue
            new_root = _find_artifact_root(connection, old_root, candidates)
            if new_root and new_root != old_root:
                _replace_root(connection, old_root, new_root, includes_finished=True)
            elif not old_root.parent.exists():
                _replace_root(connection, old_root, candidates[0], includes_finished=False)
        return connection.total_changes > 0


def has_run(database_path: Path, run_id: str | None) -> bool:
    """Return whether `database_path` is an MLflow database with the run `run_id`. Nothing is created or changed."""
    try:
        with closing(sqlite3.connect(f"{database_path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            return bool(connection.execute("SELECT 1 FROM runs WHERE run_uuid = ?", [run_id]).fetchone())
    except sqlite3.DatabaseError:
        return False


def _find_artifact_root(connection: sqlite3.Connection, old_root: Path, candidates: list[Path]) -> Path | None:
    """Return the first of `candidates` that holds the artifacts of a run that is recorded below `old_root`."""
    locations = [Path(uri) for (uri,) in connection.execute("SELECT artifact_uri FROM runs") if uri]
    relative_paths = [location.relative_to(old_root) for location in locations if location.is_relative_to(old_root)]
    for root in filter(os.path.isdir, candidates):
        if any(os.path.isdir(root / path) for path in relative_paths):
            return root
    return None


def _replace_root(connection: sqlite3.Connection, old_root: Path, new_root: Path, includes_finished: bool) -> None:
    prefixes = {"old": f"{old_root.as_posix()}/", "new": f"{new_root.as_posix()}/"}
    for table, column, is_unfinished in LOCATION_COLUMNS:
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE instr({column}, :old) = 1 AND {'TRUE' if includes_finished else is_unfinished}",
            prefixes,
        )
