"""Mirror a run's metrics in one W&B run, online or offline."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import wandb

from satlab.errors import summarise
from satlab.log import log
from satlab.runs.folder import RunFolder
from satlab.runs.metrics import Record
from satlab.runs.record import BaseRecord
from satlab.spec.config import BaseConfig

LOSSES = ("train_loss", "val_loss")
AXES = ("tokens", "flops")
MAX_JOB_TYPE, MAX_GROUP = 64, 128
UPLOAD_SECONDS = 60  # at the end; W&B itself would wait for a server that is down for ever


class WandbLog:
    """metrics.jsonl is the record, so no fault of W&B's stops the training."""

    def __init__(self, folder: RunFolder, config: BaseConfig, record: BaseRecord) -> None:
        self._folder, self._config, self._record = folder, config, record
        self._run: wandb.Run | None = None

    def begin_training(self) -> None:
        # metrics.jsonl is sent again below. Files of an earlier start would only repeat steps,
        # and after a kill they lack what W&B had not yet flushed.
        for stale in self._folder.path.glob("wandb/offline-run-*"):
            shutil.rmtree(stale)
        with self._tolerated():
            self._run = run = self._start()
            self._first_new_step = run.step  # online, the server keeps what it already has
            run.define_metric("*", step_metric="step")
            for loss in LOSSES:
                for axis in AXES:
                    run.define_metric(f"by_{axis}/{loss}", step_metric=axis)
        for earlier in self._folder.metrics.read():
            self.log(earlier)

    def add_evaluations(self, metrics: dict[str, float], files: Sequence[Path]) -> None:
        """Write a complete summary, since an offline upload replaces the earlier one."""
        with self._tolerated():
            self._run = run = self._start()
            kinds: dict[str, Any] = {".png": wandb.Image, ".html": wandb.Html}
            media = {
                f"eval/{path.name.replace('.', '_')}": kinds[path.suffix](str(path))
                for path in files
                if path.suffix in kinds
            }
            figures = {f"eval/{name}": value for name, value in metrics.items()}
            for last in self._folder.metrics.read()[-1:]:
                figures |= last
            run.summary.update(figures | media)
        self.finish(self._record.status, {})

    def log(self, record: Record) -> None:
        if not self._run or record["step"] < self._first_new_step:
            return
        # A W&B metric has one x-axis, so each loss is logged once more for each further axis.
        copies = {
            f"by_{axis}/{loss}": record[loss] for loss in LOSSES if loss in record for axis in AXES
        }
        with self._tolerated():
            self._run.log(record | copies, step=record["step"], commit=True)

    def finish(self, status: str, figures: Record) -> None:
        if not self._run:
            return
        with self._tolerated():
            self._run.summary.update(figures | {"status": status})
            offline = self._run.offline
            self._run.finish(exit_code=0 if status == "finished" else 1)
            if offline:
                files = shlex.quote(str(self._folder.path / "wandb"))
                log.info(f"W&B ran offline. To upload: wandb sync {files}/offline-run-*")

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
            with suppress(Exception):
                wandb.teardown()  # so that a sweep's next job gets a new service

    def _start(self) -> wandb.Run:
        mode = self._config.logger.mode
        if mode == "auto" and os.environ.get("WANDB_MODE") == "disabled":
            return self._init("disabled")
        if mode == "offline" or (mode == "auto" and _offline_by_wandb_settings()):
            return self._init("offline")
        try:
            if wandb.login(prompt=False, verify=False):
                run = self._init("online")
                log.info(f"W&B: {run.url}")
                return run
            if mode == "online":
                log.warning("Warning: W&B has no key, so it runs offline. Use `wandb login`.")
        except wandb.Error as error:
            log.warning(f"Warning: W&B did not start online, so it runs offline. It said: {error}")
        return self._init("offline")

    def _init(self, mode: Literal["online", "offline", "disabled"]) -> wandb.Run:
        config, record = self._config, self._record
        facts = {
            "arm",
            "arm_hash",
            "params",
            "params_active",
            "params_non_embedding",
            "flops_per_token",
            "steps",
        }
        facts |= {"data_fingerprint", "data_sources", "stage"}
        facts |= {"precision", "code", "libraries", "hardware", "kernels", "definition"}
        full_config: dict[str, Any] = config.model_dump(mode="json") | record.model_dump(
            include=facts
        )
        return wandb.init(
            project=config.logger.project,
            entity=config.logger.entity,
            id=record.wandb_id,
            name=f"{record.arm}-seed{record.seed}",
            group=config.study[:MAX_GROUP],
            job_type=record.arm[:MAX_JOB_TYPE],
            config=full_config,
            dir=self._folder.path.resolve(),  # W&B's service has a working folder of its own
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", finish_timeout=UPLOAD_SECONDS),
        )


def _offline_by_wandb_settings() -> bool:
    """Whether the user has run `wandb offline`, or set WANDB_MODE=offline."""
    return wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
