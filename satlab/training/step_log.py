"""Where a step's figures go: metrics.jsonl, W&B and the terminal."""

from satlab.errors import SatlabError
from satlab.runs.metrics import Record, is_reserved
from satlab.training.active_run import ActiveRun
from satlab.training.progress import Progress
from satlab.training.wandb_log import WandbLog


class StepLog:
    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._wandb: WandbLog | None = None
        self._progress: Progress | None = None
        self._noted: Record = {}  # by callbacks, since the last record

    def open(self) -> None:
        run = self._run
        if run.plan.config.logger.name == "wandb" and run.world.is_leader:
            self._wandb = WandbLog(run.folder, run.plan.config, run.record, run.save_record)
            self._wandb.begin_training()

    def show_progress(self, step: int) -> None:
        self._progress = Progress(step, self._run.plan.steps)

    def note(self, name: str, value: float) -> None:
        if is_reserved(name):
            raise SatlabError(f"A callback logs {name}, which is satlab's own metric. Rename it.")
        self._noted[name] = value

    def add(self, record: Record, is_logged: bool) -> None:
        """A step at which a callback has noted something is logged in any case."""
        if is_logged or self._noted:
            record, self._noted = record | self._noted, {}
            if self._run.claim:
                self._run.claim.check()
                self._run.folder.metrics.append(record)
            if self._wandb:
                self._wandb.log(record)
        if self._progress:
            self._progress.update(record)

    def close(self) -> None:
        """What callbacks noted at the end of training joins the last step's record."""
        run = self._run
        if self._progress:
            self._progress.close()
        final = self._noted if run.record.status == "finished" else {}
        if final and run.claim:
            run.folder.metrics.add_to_last(final)
        if self._wandb:
            self._wandb.finish(run.record.status, final)
