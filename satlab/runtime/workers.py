"""The processes of one run on this node. They end together.

Lightning's launcher would replay a whole sweep in each child. torch's elastic launcher starts each
worker in a session of its own, so they train on and keep the run's lock if it is killed. It also
takes over the signals, and kills workers after a time limit that may cut a large save short.
"""

import io
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Thread

from satlab.data.parallel import usable_cores
from satlab.errors import BAD_INPUT, FAILED, INTERRUPTED
from satlab.log import is_printing, log, to_terminal
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.signals import stop

GRACE_SECONDS = 15  # after one has failed, for the others to record that and end
POLL_SECONDS = 0.05


def python_path(*first: Path) -> dict[str, str]:
    """The environment in which a child imports what this process does."""
    return {"PYTHONPATH": os.pathsep.join(str(path) or "." for path in (*first, *sys.path))}


class Workers:
    def __init__(
        self,
        work: Callable[[RankInfo], int],
        first: RankInfo,
        environment: Mapping[str, str] | None = None,
        log_file: Path | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        """Starts a process for each rank of this node, from `first` on.

        `work` is pickled, and the processes inherit `descriptors`.
        """
        self._resources, self._first = ExitStack(), first
        self._deadline, self._was_asked = float("inf"), False
        self._killed: set[int] = set()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._log_file = log_file
        opened = self._resources.enter_context(log_file.open("a")) if log_file else None
        defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // first.local_size))}
        if not first.meeting:
            folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="satlab-"))
            first = replace(first, meeting=f"file://{folder}/meeting")
            defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        # Inside a user's program, what the workers print is passed on to this process's log.
        output = opened or (None if is_printing() else subprocess.PIPE)
        self._relays: list[Thread] = []
        for index in range(first.local_size):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "satlab.runtime.workers"],
                env={**defaults, **os.environ, **python_path(), **(environment or {})},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                pass_fds=descriptors,
            )
            self._processes.append(process)
            for pipe, level in ((process.stdout, logging.INFO), (process.stderr, logging.WARNING)):
                if pipe:
                    self._relays.append(Thread(target=_relay, args=(pipe, level), daemon=True))
                    self._relays[-1].start()
            rank_info = replace(first, rank=first.rank + index, local_rank=index)
            assert process.stdin
            with suppress(BrokenPipeError):  # `poll` reports its end
                pickle.dump(partial(work, rank_info), process.stdin)

    def poll(self) -> int | None:
        """The run's exit status, or None until all have ended. It passes on a request to stop."""
        if stop.signal and not self._was_asked:
            self._was_asked = True
            for process in self._processes:
                process.terminate()
        codes = [process.poll() for process in self._processes]
        if any(codes):
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        if time.monotonic() > self._deadline:
            self._kill()
        if None in codes:
            return None
        for index, code in enumerate(codes):
            if code and code < 0 and index not in self._killed and not self._was_asked:
                self._report_signal(self._first.rank + index, -code)
        worst = BAD_INPUT if BAD_INPUT in codes else next((code for code in codes if code), 0)
        return worst if worst >= 0 else FAILED

    def is_alive(self) -> bool:
        return any(process.poll() is None for process in self._processes)

    def wait(self) -> int:
        try:
            with stop.deferred():
                while (code := self.poll()) is None:
                    time.sleep(POLL_SECONDS)
            return code
        finally:
            self.close()

    def close(self) -> None:
        self._kill()
        for process in self._processes:
            process.wait()
            if process.stdin:
                process.stdin.close()
        for relay in self._relays:
            relay.join(GRACE_SECONDS)
        self._resources.close()

    def _kill(self) -> None:
        for index, process in enumerate(self._processes):
            if process.poll() is None:
                self._killed.add(index)
                process.kill()

    def _report_signal(self, rank: int, number: int) -> None:
        message = f"satlab train: rank {rank} was ended by {signal.Signals(number).name}. "
        if number == signal.SIGKILL:
            message += (
                "If the system ran out of memory, lower batch.micro, or use "
                "trainer.activation_checkpointing=true or trainer=fsdp. "
            )
        message += "The same command resumes the run."
        if self._log_file:
            with self._log_file.open("a") as file:
                file.write(f"{message}\n")
        else:
            log.error(message)


def _relay(pipe: io.RawIOBase, level: int) -> None:
    """A worker's fault begins with the command's name, and may go on for many lines."""
    with pipe:
        for line in io.BufferedReader(pipe):
            if level == logging.WARNING and line.startswith(b"satlab train: "):
                level = logging.ERROR
            log.log(level, line.decode(errors="replace").rstrip())


def _end_with_parent() -> None:
    os.read(0, 1)  # returns once the parent is gone, however it ended
    os._exit(1)


def main() -> int:
    """A worker calls what it reads on standard input."""
    with stop.listening(), to_terminal():
        # Ctrl-C reaches the parent too, which passes it on, and which counts a second one.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            work = pickle.load(sys.stdin.buffer)
            Thread(target=_end_with_parent, daemon=True).start()
            return int(work())
        except KeyboardInterrupt:
            return INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
