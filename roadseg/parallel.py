"""Thread parallelism for work that releases the global interpreter lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from roadseg.errors import RoadsegError

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_THREAD_COUNT = 4  # each thread holds a few megapixels, so this also bounds memory

_is_single_threaded = ContextVar("is_single_threaded", default=False)


@contextmanager
def run_single_threaded() -> Iterator[None]:
    """Make `count_available_cpus` return 1 in the calling thread, which runs one of many concurrent tasks."""
    token = _is_single_threaded.set(True)
    try:
        yield
    finally:
        _is_single_threaded.reset(token)


def count_available_cpus() -> int:
    """Return the number of CPUs that this process may use. Unlike `os.cpu_count`, it respects CPU affinity."""
    if _is_single_threaded.get():
        return 1
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, computed in threads. An exception cancels queued items."""
    pool = ThreadPoolExecutor(min(MAX_THREAD_COUNT, count_available_cpus()))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def map_collecting_errors(function: Callable[[Item], Result], items: Iterable[Item], errors: list[str]) -> list[Result]:
    """Apply `function` to `items` in threads. An item that fails adds a message to `errors` instead of a result."""

    def try_item(item: Item) -> tuple[list[Result], list[str]]:
        try:
            return [function(item)], []
        except (RoadsegError, OSError) as error:
            return [], [str(error)]

    results = []
    for item_results, item_errors in thread_map(try_item, items):
        results += item_results
        errors += item_errors
    return results
