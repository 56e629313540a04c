"""Work in threads, with results in order. tiktoken, hashlib and NumPy release the interpreter."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Under Slurm or taskset, a process may use fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result]:
    """Reads only a few items ahead. An error in reading one comes after the results before it,
    so that a consumer who stops early sees the same for any number of workers."""
    pending: deque[Future[Result]] = deque()
    remaining, failure = iter(items), None
    pool = ThreadPoolExecutor(workers)
    try:
        while True:
            try:
                pending.append(pool.submit(work, next(remaining)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            while pending and (pending[0].done() or len(pending) > 4 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure
    finally:
        pool.shutdown(cancel_futures=True)
