"""Work in threads, with results in order. tiktoken, hashlib and NumPy release the interpreter."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

# Each has a thread of its own, so reading one may take this many steps without holding any up.
STEPS_AHEAD = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Under Slurm or taskset, a process may use fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, per_worker: int = 4
) -> Generator[Result]:
    """Yield each item's result, while up to `per_worker` further items wait for each thread.

    An error, in the work or in reading an item, comes only after the results before it. So a
    consumer who stops early sees the same for any number of workers.
    """
    pool = ThreadPoolExecutor(workers, "satlab-map")
    futures = _submit_each(pool, work, items)
    try:
        pending = deque(islice(futures, per_worker * workers))
        while pending:
            result = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def prefetched(
    load: Callable[[int], Result], steps: Iterable[int], at_once: int = 1
) -> Iterator[Result]:
    """Load the next batches while the present ones train, for a caller who takes some `at_once`."""
    return map_in_order(load, steps, STEPS_AHEAD, per_worker=math.ceil(at_once / STEPS_AHEAD))


def _submit_each(
    pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    try:
        for item in items:
            yield pool.submit(work, item)
    except Exception as error:
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield failed
