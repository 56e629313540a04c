"""A process that `Workers` starts. It calls what it reads on standard input."""

import os
import pickle
import signal
import sys
from threading import Thread

from satlab.errors import INTERRUPTED
from satlab.log import to_terminal
from satlab.runtime.signals import stop


def _end_with_parent() -> None:
    os.read(0, 1)  # returns once the parent is gone, however it ended
    os._exit(1)


def main() -> int:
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
