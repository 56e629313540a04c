"""Save checkpoints while training goes on."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from satlab.errors import SatlabError
from satlab.log import log
from satlab.runtime.checkpoints import Content, Draft, prune
from satlab.runtime.host_memory import free_host_memory
from satlab.spec.memory import GB
from satlab.training.active_run import ActiveRun

# Pinned memory is handed out in powers of two, so a copy can take twice its size.
MEMORY_MARGIN = 2
# The other ranks are killed soon after one has failed, and this one has yet to say why.
SALVAGE_SECONDS = 5


class Saver:
    """A thread writes each rank's shard. Once all have, the leader gives the checkpoint its name.

    Ranks talk only on their main threads. So each reports `is_busy` with its figures, and all
    call `advance` when none is. One checkpoint is in progress at a time.
    """

    def __init__(self, run: ActiveRun) -> None:
        self._run, self._last_saved = run, time.monotonic()
        self._shards, self._rank = run.settings.layout.shards, run.world.rank
        self._thread = ThreadPoolExecutor(1, "satlab-checkpoint")
        self._work: Future[None] | None = None
        self._draft: Draft | None = None  # until the record names it
        self._is_named = False  # or will be, once the work is done
        self._has_room: bool | None = None
        # The ranks must agree on when to talk, even if their commands differ in this.
        self._every = run.world.from_leader(lambda: run.plan.config.checkpoint)
        self.seconds_between_saves = 60 * (self._every.every_minutes or math.inf)

    @property
    def is_in_progress(self) -> bool:
        return self._draft is not None

    def is_scheduled(self, step: int) -> bool:
        every = self._every.every_steps
        return bool(every and step % every == 0) or step == self._run.settings.pinned_step

    def is_overdue(self) -> bool:
        """Whether this rank's clock asks for a checkpoint."""
        return time.monotonic() - self._last_saved >= self.seconds_between_saves

    def is_busy(self) -> bool:
        """Whether the thread is still writing. If it has failed, this raises its error."""
        if self._work and not self._work.done():
            return True
        self._wait()
        return False

    def begin(self, content: Content, in_background: bool) -> None:
        """Begin a checkpoint, on every rank. Afterwards, the tensors in `content` may change."""
        run, world = self._run, self._run.world
        if run.claim:
            run.claim.check()
        self.finish()
        self._draft = world.from_leader(lambda: Draft.new(run.folder.checkpoints, content["step"]))
        self._is_named = self._shards == 1  # with no other shard to wait for
        in_background = in_background and self._has_room_for(content)
        if self._rank < self._shards:
            if in_background:
                content = _on_host(content)
            elif self._shards > 1:  # a shard is a view of padded storage on this rank's own GPU
                content = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), content)
            self._start(partial(self._write, content))
        if not in_background:
            self.finish()
        self._last_saved = time.monotonic()

    def advance(self) -> None:
        """Take the checkpoint one stage further. No rank may be busy."""
        if self._draft is None:
            return
        if self._is_named:
            self._record()
        else:
            self._is_named = True
            self._start(self._publish)

    def finish(self) -> None:
        """Every rank calls this, and waits until the checkpoint in progress is whole."""
        while self._draft:
            self._wait()
            self._run.world.wait_for_all()
            self.advance()

    def salvage(self) -> None:
        """After a fault the ranks cannot talk, so keep the checkpoint only if it needs no other."""
        if not self._draft or not self._is_named:
            return
        if self._work and self._run.world.size > 1:
            wait([self._work], SALVAGE_SECONDS)
            if not self._work.done():
                return
        with suppress(SatlabError, OSError):  # the first fault is the one to report
            self._wait()
            self._record()

    def close(self) -> None:
        """Abandons any write, since the claim on the run is about to end."""
        if self._draft:
            self._draft.is_abandoned = True
        self._thread.shutdown()

    def _start(self, work: Callable[[], None]) -> None:
        self._work = self._thread.submit(work)

    def _wait(self) -> None:
        if work := self._work:
            wait([work])
            self._work = None
            if work.exception():
                self._draft = None
            work.result()

    def _write(self, content: Content) -> None:
        assert self._draft
        if self._run.claim:
            self._run.folder.metrics.sync()
        self._draft.write(content, self._rank, self._shards)
        if self._shards == 1:
            self._publish()

    def _publish(self) -> None:
        run, draft = self._run, self._draft
        if run.claim and draft:
            run.claim.check()
            draft.publish(self._shards)
            keep = run.plan.config.checkpoint.keep
            prune(run.folder.checkpoints, draft.step, keep, run.settings.pinned_step)

    def _record(self) -> None:
        assert self._draft
        self._run.record.checkpoint_step, self._draft = self._draft.step, None
        self._run.save_record()

    def _has_room_for(self, content: Content) -> bool:
        """Whether a copy fits in memory. That is decided once, since later copies reuse it."""
        if self._has_room is None:
            world = self._run.world
            size = sum(leaf.nbytes for leaf in tree_leaves(content) if isinstance(leaf, Tensor))
            needed = MEMORY_MARGIN * size * min(self._shards, world.rank_info.local_size)
            free = free_host_memory(world.rank_info.local_size, self._run.settings.host_share)
            fits = self._rank >= self._shards or needed < free
            self._has_room = all(world.gather(fits)[0])
            if not self._has_room:
                log.info(
                    "Note: training waits for each checkpoint. Saving in the background needs "
                    f"{needed / GB:.1f} GB of free memory on the host.",
                )
        return self._has_room


def _on_host(content: Content) -> Any:
    def copied(tensor: Tensor) -> Tensor:
        copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return copy.copy_(tensor, non_blocking=True)

    copies = tree_map_only(Tensor, copied, content)
    if any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in tree_leaves(content)):
        torch.cuda.synchronize()
    return copies
