"""The code and the data set that a run used, as MLflow's UI shows them."""

import json
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient

GENERIC_DIRECTORY_NAMES = {"data", "dataset", "images", "train", "training"}
MAX_DIGEST_LENGTH = 36  # MLflow's limit
GIT_TIMEOUT_S = 5


def get_source_tags() -> dict[str, str]:
    """Return the tags of the Source column. The commit is that of roadseg's clone, or else of the working directory."""
    tags = {"mlflow.source.name": "roadseg train", "mlflow.source.type": "LOCAL"}
    source_directory = Path(__file__).parents[2]
    repository = source_directory if (source_directory / ".git").exists() else Path.cwd()
    try:
        output = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=repository, stderr=subprocess.DEVNULL, text=True, timeout=GIT_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):  # git is not installed, or this is not a repository
        return tags
    return tags | {"mlflow.source.git.commit": output.strip()}


def get_dataset_name(root: str | None) -> str:
    """Return the name of the data set in `root`, with its parent's if its own is generic, as in `epfl/training`."""
    if not root:
        return "synthetic"
    path = Path(root).expanduser().resolve()
    return f"{path.parent.name}/{path.name}" if path.name.lower() in GENERIC_DIRECTORY_NAMES else path.name


def log_dataset(client: "MlflowClient", run_id: str, root: str | None, digest: str) -> None:
    """Record the data set in `root`, or the synthetic one, as the training input of a run."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    source = json.dumps({"uri": root or "synthetic"})
    dataset = Dataset(get_dataset_name(root), digest[:MAX_DIGEST_LENGTH], "local", source)
    client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])
