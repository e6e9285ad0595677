"""Running prediction tasks on a Dask cluster."""

import logging
import pickle
import secrets
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

import cv2
import dask
from distributed import Client, Future, KilledWorker, LocalCluster, WorkerPlugin, get_worker

from roadseg.errors import ClusterError, RoadsegError, format_truncated_list
from roadseg.geo.gdal import create_gdal_env
from roadseg.parallel import Item, Result, run_single_threaded
from roadseg.prediction.model import Model

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 15
WORKER_TIMEOUT_S = 600  # a batch system may take minutes to start the first worker
QUEUED_TASKS_PER_THREAD = 3
MIN_BATCHES_PER_THREAD = 4
LOCAL_CLUSTER_SETTINGS = {
    # Dask always listens on an HTTP port. Without routes, it serves nothing there.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


class SharedValue(WorkerPlugin):
    """A value that the scheduler sends once to each worker, including one that joins or restarts later.

    Each worker thread unpickles its own copy, so threads share neither an inference session nor a dataset handle.
    """

    def __init__(self, value: object) -> None:
        self._content = pickle.dumps(value)

    def setup(self, worker: object) -> None:
        """Prepare a worker process."""
        cv2.setNumThreads(0)  # each task has one thread
        self._thread_state = threading.local()

    def get_value(self) -> Any:
        """Return the calling thread's copy."""
        if not hasattr(self._thread_state, "value"):
            self._thread_state.value = pickle.loads(self._content)
        return self._thread_state.value


class ClusterExecutor:
    """An `Executor` whose tasks run on Dask workers. Dask repeats the tasks of a worker that dies."""

    def __init__(self, client: Client, model: Model, model_name: str) -> None:
        self.model = model
        self._client = client
        self._model_name = model_name

    def count_worker_threads(self) -> int:
        """Return the number of tasks that the cluster can run at once."""
        return max(1, sum(self._client.nthreads().values()))

    def verify_shared_directory(self, directory: Path) -> None:
        """Raise `ClusterError` unless every worker sees the files in `directory`."""
        with tempfile.NamedTemporaryFile(dir=directory.absolute(), prefix=".") as probe:
            is_visible = self._client.run(Path.exists, Path(probe.name), on_error="ignore")
        if addresses := [address for address in is_visible if not is_visible[address]]:
            raise ClusterError(
                f"the workers {format_truncated_list(addresses)} cannot access {directory.absolute()}; "
                "-o must be on a file system that they mount at the same path"
            )

    def map(
        self, function: Callable[[Model, Item], Result], items: Iterable[Item], max_batch_size: int = 1
    ) -> Generator[Result, None, None]:
        """See `Executor.map`. Only a few tasks for each worker thread exist at a time, which bounds memory."""
        if isinstance(items, Sized) and not len(items):
            return
        thread_count = self.count_worker_threads()
        item_count = len(items) if isinstance(items, Sized) else 1
        batch_size = min(max_batch_size, ceil(item_count / thread_count / MIN_BATCHES_PER_THREAD))
        remaining_items = iter(items)
        futures: deque[Future] = deque()
        with _share_value(self._client, function) as function_name:
            while batch := list(islice(remaining_items, batch_size)):
                futures.append(self._client.submit(run_batch, self._model_name, function_name, batch, pure=False))
                if len(futures) > QUEUED_TASKS_PER_THREAD * thread_count:
                    thread_count = self.count_worker_threads()  # workers may have joined
                while futures and (len(futures) > QUEUED_TASKS_PER_THREAD * thread_count or futures[0].done()):
                    yield from _get_results(futures.popleft())
            while futures:
                yield from _get_results(futures.popleft())


def run_batch(model_name: str, function_name: str, items: list[Any]) -> list[Any] | Exception:
    """Apply a shared function on a worker. An expected error is returned, because Dask would log its traceback."""
    plugins: dict[str, Any] = get_worker().plugins
    if function_name not in plugins or model_name not in plugins:
        return ClusterError("a worker has not received the model; run the command again")
    shared_model, shared_function = plugins[model_name], plugins[function_name]
    try:
        with run_single_threaded(), create_gdal_env():
            return [shared_function.get_value()(shared_model.get_value(), item) for item in items]
    except (RoadsegError, OSError) as error:
        return error


def _get_results(future: Future) -> list[Any]:
    try:
        results = future.result()
    except KilledWorker as error:
        raise ClusterError("one task ended several workers in turn; give each worker thread 1 GB of memory") from error
    except Exception as error:
        if future.status == "error":
            raise
        raise ClusterError(f"the connection to the scheduler was lost; run the command again ({error})") from error
    if isinstance(results, Exception):
        raise results
    return list(results)


@contextmanager
def _share_value(client: Client, value: object) -> Iterator[str]:
    name = f"roadseg-{secrets.token_hex(8)}"
    client.register_plugin(SharedValue(value), name)
    try:
        yield name
    finally:
        if client.status == "running":
            client.unregister_worker_plugin(name)


@contextmanager
def open_cluster(model: Model, worker_count: int | None, scheduler_address: str | None) -> Iterator[ClusterExecutor]:
    """Join the cluster at `scheduler_address` or, without one, start `worker_count` single-threaded processes.

    Raises:
        ClusterError: The scheduler is unreachable, has no workers, or lacks roadseg.
    """
    with ExitStack() as stack:
        cluster = scheduler_address or stack.enter_context(_start_local_cluster(worker_count))
        try:
            client = stack.enter_context(Client(cluster, timeout=CONNECT_TIMEOUT_S, set_as_default=False))
            if not client.nthreads():
                logger.info("Waiting for a worker to join the cluster")
                client.wait_for_workers(1, timeout=WORKER_TIMEOUT_S)
            model_name = stack.enter_context(_share_value(client, model))
        except (OSError, ValueError, ImportError) as error:
            raise ClusterError(
                f"the Dask cluster {scheduler_address or 'on this machine'} is not usable; check the address, and that "
                f"its scheduler and workers are running with this version of roadseg ({error})"
            ) from error
        yield ClusterExecutor(client, model, model_name)


@contextmanager
def _start_local_cluster(worker_count: int | None) -> Iterator[LocalCluster]:
    with (
        tempfile.TemporaryDirectory(prefix="roadseg-") as directory,
        dask.config.set(LOCAL_CLUSTER_SETTINGS, temporary_directory=directory),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # a free port, since 8787 may be in use
            security=True,  # temporary TLS credentials, since a connection lets any local user run code on a worker
            memory_limit=None,  # a worker stores no results that it could spill, so pausing it would never end
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster
