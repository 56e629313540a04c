"""Requests to stop: Ctrl-C, SIGTERM, and the warnings that Slurm sends before a time limit."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import current_thread, main_thread

from satlab.errors import SatlabError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class StopRequest:
    signal: int = 0  # the first that came
    _is_deferred: bool = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Make each signal raise KeyboardInterrupt, except within `deferred`."""
        numbers = SIGNALS if current_thread() is main_thread() else ()  # as Python demands
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            self.signal = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only note a signal, so that the loop can finish its step and save."""
        was_deferred, self._is_deferred = self._is_deferred, True
        try:
            yield
        finally:
            self._is_deferred = was_deferred

    def _handle(self, number: int, _frame: object) -> None:
        # Only Ctrl-C insists. The others come twice when both Slurm and a parent pass them on.
        insists = number == signal.SIGINT and bool(self.signal)
        is_first, self.signal = not self.signal, self.signal or number
        if insists or (is_first and not self._is_deferred):
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            os.write(2, b"\nFinishing the step and saving. Ctrl-C again stops at once.\n")


stop = StopRequest()  # one for the process, as its handlers are


def is_caused_by_stop(error: Exception) -> bool:
    """A signal also reaches helpers such as the compiler, whose end then shows as an error."""
    return bool(stop.signal) and not isinstance(error, SatlabError | OSError)
