"""Read batches before they are needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

# Each has a thread of its own, so reading one may take this many steps without holding any up.
STEPS_AHEAD = 4

Loaded = TypeVar("Loaded")


def prefetched(load: Callable[[int], Loaded], steps: Iterable[int]) -> Iterator[Loaded]:
    """`load` of each step, in order. An error is raised only when its own step is reached."""
    pool, left = ThreadPoolExecutor(STEPS_AHEAD, "satlab-prefetch"), iter(steps)
    try:
        pending = deque(pool.submit(load, step) for step in islice(left, STEPS_AHEAD))
        while pending:
            loaded = pending.popleft().result()
            pending.extend(pool.submit(load, step) for step in islice(left, 1))
            yield loaded
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
