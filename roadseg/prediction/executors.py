"""Running the stages of prediction in threads or on a cluster, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from roadseg.parallel import Item, Result, count_available_cpus

if TYPE_CHECKING:
    from roadseg.prediction.model import Model

MAX_WORKER_COUNT = 32


class Executor(Protocol):
    """Runs tasks that use one model."""

    @property
    def model(self) -> "Model":
        """The model, in this process."""

    def count_worker_threads(self) -> int:
        """Return the number of tasks that other processes can run at once, which is 0 without a cluster."""

    def verify_shared_directory(self, directory: Path) -> None:
        """Raise `ClusterError` unless every task can access `directory`."""

    def map(
        self, function: Callable[["Model", Item], Result], items: Iterable[Item], max_batch_size: int = 1
    ) -> Generator[Result, None, None]:
        """Yield `function(model, item)` for each of `items` in order. Closing the generator cancels the rest.

        Args:
            function: A picklable function.
            items: Picklable values, which are consumed lazily.
            max_batch_size: The number of short calls that a cluster may combine into one task.
        """


@dataclass(frozen=True)
class ThreadExecutor:
    """An `Executor` whose tasks run in this process."""

    model: "Model"

    def count_worker_threads(self) -> int:
        """Return 0."""
        return 0

    def verify_shared_directory(self, directory: Path) -> None:
        """Do nothing, since threads share the file system."""

    def map(
        self, function: Callable[["Model", Item], Result], items: Iterable[Item], max_batch_size: int = 1
    ) -> Generator[Result, None, None]:
        """See `Executor.map`."""
        return map_with_prefetch(partial(function, self.model), items)


def map_with_prefetch(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items` in order, computed by one thread per CPU.

    Unlike `Executor.map`, it consumes `items` lazily, and holds at most one more result than it has threads. Closing
    the generator cancels the queued calls, and waits for the running ones.
    """
    worker_count = min(count_available_cpus(), MAX_WORKER_COUNT)
    if worker_count == 1:
        yield from map(function, items)
        return
    futures: deque[Future[Result]] = deque()
    executor = ThreadPoolExecutor(worker_count)
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            while futures and (len(futures) > worker_count or futures[0].done()):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
