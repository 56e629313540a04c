"""A worker that takes one piece of work after another, and so imports torch only once."""

import ctypes
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from satlab.errors import BAD_INPUT, FAILED, INTERRUPTED
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.signals import stop
from satlab.runtime.workers import GRACE_SECONDS, POLL_SECONDS, Workers


class LastingWorker(Workers):
    """It ends when its work fails, since that may have left the process or its GPU broken."""

    def __init__(self, environment: Mapping[str, str], log_file: Path) -> None:
        """`log_file` gets what the process prints while it starts."""
        self._connection, theirs = Pipe()
        with theirs:
            number = theirs.fileno()
            super().__init__(partial(_serve, number), RankInfo(), environment, log_file, [number])

    def give(self, work: Callable[[RankInfo], int], log_file: Path) -> None:
        self._log_file = log_file
        with suppress(ConnectionError):  # `poll` reports its end
            self._connection.send((pickle.dumps(work), log_file))

    def poll(self) -> int | None:
        """The status of the work that it was given last, or None while that goes on."""
        exit_status = super().poll()
        try:
            if not self._connection.closed and self._connection.poll():
                return int(self._connection.recv())
        except (EOFError, ConnectionError):
            self._connection.close()
        return exit_status

    def can_go_on(self) -> bool:
        """Between two pieces of work it sends nothing, so anything to read means that it ended."""
        return self.is_alive() and not self._connection.closed and not self._connection.poll()

    def close(self) -> None:
        self._connection.close()
        super().close()


def wait_for_any(busy: Iterable[Workers]) -> None:
    """Wait until it is time to poll again. A lasting worker's answer cuts that short."""
    connections = [worker._connection for worker in busy if isinstance(worker, LastingWorker)]
    wait([connection for connection in connections if not connection.closed], POLL_SECONDS)


def dismiss(idle: Sequence[LastingWorker]) -> None:
    """Let them exit in good order, so that W&B and the compiler end their own helpers."""
    with ExitStack() as stack:
        for worker in idle:
            stack.callback(worker.close)
            worker._connection.close()
        deadline = time.monotonic() + GRACE_SECONDS
        while any(worker.is_alive() for worker in idle) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def _serve(descriptor: int, rank_info: RankInfo) -> int:
    os.set_inheritable(descriptor, False)  # A helper that held it would hide this process's end.
    with Connection(descriptor) as connection:
        while True:
            try:
                work, log_file = connection.recv()
            except EOFError:
                return 0
            _print_to(log_file)
            status: int = pickle.loads(work)(rank_info)  # Loading it may print or fail too.
            if status in (FAILED, BAD_INPUT, INTERRUPTED) or stop.signal:
                return status
            _print_to(Path(os.devnull))
            connection.send(status)


def _print_to(path: Path) -> None:
    """Move the descriptors themselves, since C code and child processes write to those."""
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
    with path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
