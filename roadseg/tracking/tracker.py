"""Recording a run in MLflow. The run directory is the source of truth, so what MLflow misses can be sent later."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from roadseg.errors import TrackingError
from roadseg.history import MONITORED_METRIC, SELECTION_NOTE, History, describe_overfitting
from roadseg.tracking.client import (
    DESCRIPTION_TAG,
    MAX_TAG_LENGTH,
    PARENT_TAG,
    create_client,
    redact_credentials,
    select_run_store,
    wrap_mlflow_errors,
)
from roadseg.tracking.experiments import format_ui_instructions, get_or_create_experiment, save_runs_view
from roadseg.tracking.lineage import get_source_tags, log_dataset
from roadseg.tracking.parent_run import get_or_create_parent_run
from roadseg.tracking.pyfunc import log_model

if TYPE_CHECKING:
    from mlflow import MlflowClient

logger = logging.getLogger(__name__)

Request = Callable[["MlflowClient", str], None]  # takes the client and the id of the run

RETRY_INTERVAL_S = 60
MAX_PARAM_LENGTH = 6000
MAX_PENDING_IMAGES = 16  # if the store is slower than training, older images are dropped
CURVES_FILE_NAME = "curves.png"
ARTIFACT_NAMES = ("split.json", "metrics.json", "model.onnx", "report.html", "validation.jpg", CURVES_FILE_NAME)


class RunTracker:
    """The MLflow run of a run directory.

    After `start`, an outage only delays what is logged. A background thread sends each epoch's metrics and image, in
    order. A pickled copy, as DDP makes, starts a thread of its own.

    Args:
        directory: The run directory.
        name: The name of the run.
        key: A unique tag by which the MLflow run is found again.
        sweep: The name of the run's sweep, if it has one.
        stored_uri: The store that a resumed run was tracked in.
        run_id: The id of a resumed run.

    Raises:
        TrackingError: `stored_uri` is a server that the user has not named.
    """

    def __init__(
        self, directory: Path, name: str, key: str, sweep: str | None, stored_uri: str | None, run_id: str | None
    ) -> None:
        self.run_id = run_id
        self._experiment_id = ""
        self._directory = directory
        self._name = name
        self._key = key
        self._sweep = sweep
        self._uri = select_run_store(stored_uri, directory, run_id)
        self._client: MlflowClient | None = None
        self._executor: ThreadPoolExecutor | None = None
        # The training thread only appends to these two. The rest belongs to the background thread while it runs.
        self._pending_metrics: list[tuple[str, float, int]] = []  # key, value and step
        self._pending_images: deque[tuple[np.ndarray, int]] = deque(maxlen=MAX_PENDING_IMAGES)
        self._last_steps: dict[str, int] = {}  # the last step that the store has, for the keys looked up so far
        self._retry_time = 0.0

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return self.__dict__ | {"_client": None}

    @property
    def public_uri(self) -> str:
        """The URI of the store, without credentials."""
        return redact_credentials(self._uri)

    @property
    def ui_instructions(self) -> str:
        """How to open the runs of this run's experiment in MLflow's UI."""
        return format_ui_instructions(self._uri, self._experiment_id)

    def start(self, params: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        """Create the MLflow run or find it again, and log `params`, `tags`, the data set and `config.yaml`.

        Raises:
            TrackingError: The store is unreachable.
        """
        with wrap_mlflow_errors(self._uri):
            client = self._client = create_client(self._uri, create_database=True)
            from mlflow.entities import Param, RunTag

            run = self._find_run(client) or self._create_run(client)
            run_id = self.run_id = run.info.run_id
            self._experiment_id = run.info.experiment_id
            save_runs_view(client, self._experiment_id)
            if run.info.status != "RUNNING":
                client.update_run(run_id, "RUNNING")
            if "ended_by" in run.data.tags:
                client.delete_tag(run_id, "ended_by")
            new_params = [
                Param(_sanitize_key(key), str(value)[:MAX_PARAM_LENGTH])
                for key, value in params.items()
                if _sanitize_key(key) not in run.data.params
            ]
            tags = {**tags, "run_dir": str(self._directory.absolute())}
            client.log_batch(run_id, params=new_params, tags=[RunTag(key, value) for key, value in tags.items()])
            if "roadseg.data" in tags and not (run.inputs and run.inputs.dataset_inputs):
                log_dataset(client, run_id, params.get("data.root"), tags.get("roadseg.content", tags["roadseg.data"]))
            if (self._directory / "config.yaml").exists():  # now, to fail early if artifacts cannot be stored
                client.log_artifact(run_id, str(self._directory / "config.yaml"))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Log `metrics` at `step` in the background, except those that the store has at this or a later step."""
        self._pending_metrics.extend([(_sanitize_key(key), float(value), step) for key, value in metrics.items()])
        self._submit(self._send_metrics)

    def log_history(self, history: History) -> None:
        """Queue the metrics of earlier epochs, in case the store missed them."""
        rows = [(_sanitize_key(key), value, epoch) for epoch, row in enumerate(history) for key, value in row.items()]
        self._pending_metrics.extend(rows)

    def log_validation_image(self, image: np.ndarray, epoch: int) -> None:
        """Log an (H, W, 3) uint8 image of `epoch` in the background. An outage may drop it."""
        self._pending_images.append((image, epoch))
        self._submit(self._send_images)

    def flush(self) -> None:
        """Wait until the background thread has ended."""
        if self._executor:
            self._executor.shutdown()
            self._executor = None

    def finish(self, history: History, results: Mapping[str, float | None]) -> bool:
        """Log what is still missing, the `results`, the artifacts and the model. Return whether that succeeded."""

        def send(client: "MlflowClient", run_id: str) -> None:
            from mlflow.entities import Metric, RunTag

            self._last_steps.clear()  # DDP's first process has logged through a copy of this tracker
            self.log_history(history)
            self._send_metrics(client, run_id)
            for name in ARTIFACT_NAMES:
                if (self._directory / name).exists():
                    client.log_artifact(run_id, str(self._directory / name))
            if (self._directory / CURVES_FILE_NAME).exists():
                with Image.open(self._directory / CURVES_FILE_NAME) as chart:
                    client.log_image(run_id, chart, key="curves")
            model_id = log_model(client, self._experiment_id, run_id, self._directory / "model.onnx")
            stored_values = client.get_run(run_id).data.metrics
            timestamp_ms = int(time.time() * 1000)
            metrics = [
                Metric(key, float(value), timestamp_ms, 0, model_id=model_id)
                for key, value in results.items()
                if value is not None and value != stored_values.get(key)
            ]
            tags = [RunTag(key, value) for key, value in _create_result_tags(history, results).items()]
            client.log_batch(run_id, metrics, tags=tags)
            client.set_terminated(run_id, "FINISHED")

        self.flush()
        return self._try(send, f"the run directory is complete, and resume={self._directory} sends the rest later")

    def terminate(self, status: str, reason: str) -> None:
        """End the run with the `status` FAILED or KILLED, and tag it with `reason`."""

        def send(client: "MlflowClient", run_id: str) -> None:
            client.set_tag(run_id, "ended_by", reason[:MAX_TAG_LENGTH])
            client.set_terminated(run_id, status)

        self.flush()
        self._try(send, f"the run could not be marked {status}")

    def _find_run(self, client: "MlflowClient") -> Any:
        """Return the active run with this tracker's key, or None if there is none or the user has deleted it."""
        if not re.fullmatch(r"\w+", self._key):  # the key of a stored run is untrusted text
            return None
        if self.run_id:  # it may have begun in another experiment
            experiment_ids = [experiment.experiment_id for experiment in client.search_experiments(max_results=50_000)]
        else:
            experiment_ids = [get_or_create_experiment(client, self._uri)]
        return next(iter(client.search_runs(experiment_ids, f"tags.`roadseg.key` = '{self._key}'")), None)

    def _create_run(self, client: "MlflowClient") -> Any:
        experiment_id = get_or_create_experiment(client, self._uri)
        tags = get_source_tags() | {"roadseg.key": self._key}
        if self._sweep:
            tags["sweep"] = self._sweep
        sweep_directories = [path for path in self._directory.absolute().parents if path.name == self._sweep]
        if sweep_directories and not self.run_id:  # the parent of a deleted run has usually been deleted with it
            tags[PARENT_TAG] = get_or_create_parent_run(client, experiment_id, sweep_directories[0])
        return client.create_run(experiment_id, tags=tags, run_name=self._name)

    def _send_metrics(self, client: "MlflowClient", run_id: str) -> None:
        from mlflow.entities import Metric

        rows = self._pending_metrics.copy()
        unknown_keys = {key for key, _, _ in rows} - self._last_steps.keys()
        stored_keys = client.get_run(run_id).data.metrics if unknown_keys else {}
        for key in unknown_keys:
            stored_metrics = client.get_metric_history(run_id, key) if key in stored_keys else []
            self._last_steps[key] = max((metric.step for metric in stored_metrics), default=-1)
        values = {(key, step): value for key, value, step in rows if step > self._last_steps[key]}
        timestamp_ms = int(time.time() * 1000)
        if values:
            client.log_batch(run_id, [Metric(key, value, timestamp_ms, step) for (key, step), value in values.items()])
        for key, step in values:
            self._last_steps[key] = max(step, self._last_steps[key])
        del self._pending_metrics[: len(rows)]

    def _send_images(self, client: "MlflowClient", run_id: str) -> None:
        while self._pending_images:
            pixels, epoch = self._pending_images.popleft()
            # MLflow stores a PNG, which is several times smaller with a palette.
            image = Image.fromarray(pixels).quantize(method=Image.Quantize.FASTOCTREE)
            client.log_image(run_id, image, key="validation", step=epoch)

    def _submit(self, send: Request) -> None:
        def send_unless_waiting_to_retry() -> None:
            if time.time() >= self._retry_time:
                self._try(send, "training continues, and the missed metrics are sent later")

        self._executor = self._executor or ThreadPoolExecutor(1, "mlflow")
        self._executor.submit(send_unless_waiting_to_retry)

    def _try(self, send: Request, consequence: str) -> bool:
        assert self.run_id, "call start first"
        try:
            with wrap_mlflow_errors(self._uri):
                self._client = self._client or create_client(self._uri)
                send(self._client, self.run_id)
        except TrackingError as error:
            logger.warning("%s; %s", error, consequence)
            self._last_steps.clear()  # a request that timed out may have been stored
            self._retry_time = time.time() + RETRY_INTERVAL_S
            return False
        return True


def _sanitize_key(key: str) -> str:
    """Replace the characters that MLflow rejects in the key of a metric or a parameter."""
    return re.sub(r"[^\w\-. /:]", "_", key)


def _create_result_tags(history: History, results: Mapping[str, float | None]) -> dict[str, str]:
    """Return the overfitting status, and the description that the UI shows above the scores."""
    validated_count = sum(MONITORED_METRIC in row for row in history)
    tags = {"overfits": describe_overfitting(results["overfit_epoch"], validated_count)}
    if validated_count and "f1" in results:
        tags[DESCRIPTION_TAG] = f"F1 {results['f1']:.3f}. {SELECTION_NOTE}"
    return tags
