"""Mirror a run's metrics in one W&B run, online or offline."""

import os
import secrets
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import wandb

from satlab.errors import SatlabError, counted, summarise
from satlab.log import log
from satlab.outputs import set_aside
from satlab.runs.claims import claim
from satlab.runs.evaluations import saved_findings
from satlab.runs.folder import RunFolder
from satlab.runs.metrics import Record
from satlab.runs.record import BaseRecord
from satlab.spec.config import BaseConfig

LOSSES = ("train_loss", "val_loss")
AXES = ("tokens", "flops")
# These fields of a run's record join its config in W&B.
FROM_RECORD = {
    "arm", "arm_hash", "params", "params_active", "params_non_embedding", "flops_per_token",
    "flops_per_token_causal", "steps", "data_fingerprint", "data_sources", "stage", "precision",
    "code", "libraries", "hardware", "kernels", "definition",
}  # fmt: skip
MAX_JOB_TYPE, MAX_GROUP = 64, 128
START_SECONDS = 30  # which a node without internet waits before it goes offline
COUNTING_WAITS = (0, 2, 8)  # in seconds, for W&B to count what it has received
UPLOAD_SECONDS = 60  # at the end; W&B itself would wait for a server that is down for ever


class WandbLog:
    """Mirrors a run in W&B. metrics.jsonl is the record, so no fault of W&B's stops training."""

    def __init__(
        self,
        folder: RunFolder,
        config: BaseConfig,
        record: BaseRecord,
        save_record: Callable[[], None] | None = None,
    ) -> None:
        """Only the holder of the run's claim gives `save_record`."""
        self._folder, self._config, self._record = folder, config, record
        self._save_record = save_record or self._save_id
        self._run: wandb.Run | None = None

    def begin_training(self) -> None:
        # metrics.jsonl is sent again below. Files of an earlier start would only repeat steps,
        # and after a kill they lack what W&B had not yet flushed. They are kept all the same,
        # since a user's callback may have logged what no other file has.
        folder = self._folder.path
        if stale := sorted(folder.glob(f"wandb/offline-run-*-{self._record.wandb_id}")):
            set_aside(folder, [f"wandb/{path.name}" for path in stale])
        with self._tolerated():
            self._open(self._start())
        self._log_earlier_steps()

    def add_evaluations(self, step: int) -> None:
        """Write a complete summary, since an offline upload replaces the earlier one."""
        with self._tolerated():
            self._open(run := self._start())
            if not run.offline:
                self._log_earlier_steps()
            run.summary.update(self._summary(step))
        self.finish(self._record.status, {})

    def upload(self) -> int:
        """Send what W&B lacks, and return that number of steps. Raises what W&B does."""
        try:
            run = self._init_online()
            self._open(run)
            records = self._folder.metrics.read()
            new = [record for record in records if record["step"] >= self._first_new_step]
            for record in new:
                run.log(_with_axes(record), step=record["step"], commit=True)
            run.summary.update(self._summary(self._record.checkpoint_step))
            run.summary["status"] = self._record.status
            path = run.path
            run.finish(exit_code=0 if self._record.status in ("finished", "running") else 1)
        except BaseException:
            _release()
            raise
        self._check_upload(path, len(records))
        return len(new)

    def _check_upload(self, path: str, steps: int) -> None:
        """W&B's client gives up on a lost part without an error, and no step can be replaced."""
        for wait in COUNTING_WAITS:
            time.sleep(wait)
            held = wandb.Api(timeout=UPLOAD_SECONDS).run(path).history_line_count
            # A run that has gone back to a checkpoint is behind W&B for a while.
            if held == steps or (held > steps and not self._record.is_done):
                return
        raise SatlabError(
            f"W&B's run {path} holds {counted(held, 'step')}, and metrics.jsonl {steps:,}. If that "
            "stays so, delete the run in W&B and repeat this command."
        )

    def _open(self, run: wandb.Run) -> None:
        """A resumed run loses its metrics' definitions, unless they are sent again."""
        self._run = run
        # The server keeps what it has. `run.step` would say 0 until a first step is logged.
        self._first_new_step = run.summary.get("_step", -1) + 1 if run.resumed else 0
        run.define_metric("*", step_metric="step")
        for loss in LOSSES:
            for axis in AXES:
                run.define_metric(f"by_{axis}/{loss}", step_metric=axis)

    def _log_earlier_steps(self) -> None:
        for earlier in self._folder.metrics.read():
            self.log(earlier)

    def _summary(self, step: int) -> dict[str, Any]:
        """The last step's figures, and the evaluations of that step's checkpoint."""
        findings = saved_findings(self._folder, step)
        summary: dict[str, Any] = {}
        for name, finding in findings.items():
            summary |= {f"eval/{key}": value for key, value in finding.get("metrics", {}).items()}
            for suffix, kind in (("png", wandb.Image), ("html", wandb.Html)):
                if (path := self._folder.eval / f"{name}.{suffix}").exists():
                    summary[f"eval/{path.name.replace('.', '_')}"] = kind(str(path))
        for last in self._folder.metrics.read(most=2)[-1:]:
            summary |= last
        return summary

    def log(self, record: Record) -> None:
        if not self._run or record["step"] < self._first_new_step:
            return
        with self._tolerated():
            self._run.log(_with_axes(record), step=record["step"], commit=True)

    def finish(self, status: str, figures: Record) -> None:
        if not self._run:
            return
        with self._tolerated():
            self._run.summary.update(figures | {"status": status})
            offline = self._run.offline
            self._run.finish(exit_code=0 if status == "finished" else 1)
            if offline:
                files = shlex.quote(str(self._folder.path / "wandb"))
                study = self._folder.path.parent
                keys = shlex.join([f"study={study.name}", f"runs_dir={study.parent}"])
                log.info(
                    f"W&B ran offline. To upload the study: satlab sync {keys}\n"
                    f"Or this run alone: wandb sync {files}/offline-run-*"
                )

    @contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # those of its service, sockets and mailbox have no common base
            self._run = None
            log.warning(
                f"Warning: W&B has stopped ({summarise(error)}). satlab goes on, and the run's "
                "folder has every figure.",
            )
            _release()

    def _start(self) -> wandb.Run:
        mode = self._config.logger.mode
        if mode == "auto" and os.environ.get("WANDB_MODE") == "disabled":
            return self._init("disabled")
        if mode == "offline" or (mode == "auto" and _offline_by_wandb_settings()):
            return self._init("offline")
        try:
            if wandb.login(prompt=False, verify=False):
                run = self._init_online()
                log.info(f"W&B: {run.url}")
                return run
            if mode == "online":
                log.warning("Warning: W&B has no key, so it runs offline. Use `wandb login`.")
        except wandb.Error as error:
            log.warning(f"Warning: W&B did not start online, so it runs offline. It said: {error}")
        return self._init("offline")

    def _save_id(self) -> None:
        record = self._record
        with claim(self._folder.home, record.seed, record.arm_hash):
            stored = self._folder.read_any_record()
            self._folder.write_record(stored.model_copy(update={"wandb_id": record.wandb_id}))

    def _init_online(self) -> wandb.Run:
        """W&B refuses a deleted run's id for ever, so such a run gets a new one."""
        try:
            return self._init("online")
        except wandb.Error as error:
            _release()
            if "deleted" not in str(error):
                raise
        self._record.wandb_id = secrets.token_hex(6)
        self._save_record()
        log.info(f"W&B's run has been deleted, so this one is now {self._record.wandb_id}.")
        try:
            return self._init("online")
        except wandb.Error:
            _release()
            raise

    def _init(self, mode: Literal["online", "offline", "disabled"]) -> wandb.Run:
        config, record = self._config, self._record
        facts = record.model_dump(include=FROM_RECORD)
        return wandb.init(
            project=config.logger.project,
            entity=config.logger.entity,
            id=record.wandb_id,
            name=f"{record.arm}-seed{record.seed}",
            group=config.study[:MAX_GROUP],
            job_type=record.arm[:MAX_JOB_TYPE],
            config=config.model_dump(mode="json") | facts,
            dir=self._folder.path.resolve(),  # W&B's service has a working folder of its own
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                finish_timeout=UPLOAD_SECONDS,
                init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", START_SECONDS)),
            ),
        )


def _with_axes(record: Record) -> Record:
    """A W&B metric has one x-axis, so each loss is logged once more for each further axis."""
    losses = [loss for loss in LOSSES if loss in record]
    return record | {f"by_{axis}/{loss}": record[loss] for loss in losses for axis in AXES}


def _release() -> None:
    """After a failure, W&B's service keeps the run's id, and would refuse it as being in use."""
    with suppress(Exception):
        wandb.teardown()


def _offline_by_wandb_settings() -> bool:
    """Whether the user has run `wandb offline`, or set WANDB_MODE=offline."""
    return wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
