"""End this rank when another has failed or gone silent. NCCL itself would wait on and on."""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Thread

import torch.distributed as dist

from satlab.errors import summarise
from satlab.log import log
from satlab.runtime.rank_info import RankInfo

BEAT_SECONDS = 1.0
SILENT_BEATS = 40  # counted, not timed, so that a job that was suspended is not taken for dead
CLOSING_SECONDS = 10
FAULT = "fault"


class Watchdog:
    """Each rank counts up in the store, and watches the next rank's count."""

    def __init__(self, store: dist.Store, rank_info: RankInfo) -> None:
        self.on_fault: Callable[[str], None] = lambda _fault: None
        self._store, self._rank_info = store, rank_info
        self._watched = (rank_info.rank + 1) % rank_info.size
        self._standing_down, self._closing = Event(), Event()
        self._ending = Lock()  # or one thread could exit while another records the fault
        self._silence = 0
        # Two threads, since a call to a store whose node has vanished does not return.
        self._beats = Thread(target=self._exchange_beats, daemon=True)
        self._beats.start()
        Thread(target=self._count_silence, daemon=True).start()
        # A thread that returns from the store while Python shuts down aborts the process.
        atexit.register(self.close)

    def stand_down(self) -> None:
        """Stop watching, but keep the heartbeat for the ranks that are still at work."""
        with self._ending:
            self._standing_down.set()

    def close(self) -> None:
        self.stand_down()
        self._closing.set()
        self._beats.join(CLOSING_SECONDS)
        atexit.unregister(self.close)

    def announce(self, error: Exception) -> tuple[str, bool]:
        """The run's first fault, and whether that is this error and not a consequence of it."""
        self.stand_down()
        is_lost = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        own = f"Rank {self._rank_info.rank} {'lost another' if is_lost else 'failed'}: "
        own += summarise(error)
        first = self._publish(own)
        return first, first == own and not is_lost

    def _publish(self, fault: str) -> str:
        with suppress(dist.DistError):
            return self._store.compare_set(FAULT, "", fault).decode()
        return fault

    def _exchange_beats(self) -> None:
        seen = 0
        try:
            while not self._store.check([FAULT]):
                self._store.add(f"beats{self._rank_info.rank}", 1)
                if (beats := self._store.add(f"beats{self._watched}", 0)) != seen:
                    seen, self._silence = beats, 0
                if self._closing.wait(BEAT_SECONDS):
                    return
            self._end(self._store.get(FAULT).decode())
        except (dist.DistError, OSError):
            self._end("The first node has stopped answering")

    def _count_silence(self) -> None:
        while not self._standing_down.wait(BEAT_SECONDS):
            self._silence += 1
            if self._silence > SILENT_BEATS:
                self._end(f"Rank {self._watched} has stopped answering")

    def _end(self, fault: str) -> None:
        with self._ending:
            if self._standing_down.is_set():
                return
            try:
                if self._rank_info.local_rank == 0:
                    log.error(f"satlab train: {fault}.")
                self.on_fault(fault)
            finally:
                os._exit(1)  # the main thread may be inside a collective that will never end
