"""A turn on the clock: a run that only takes a few steps, and records how long they took."""

from typing import Any, Literal

from satlab.launch.language_model import LanguageModelSetup
from satlab.runs.record import BaseRecord
from satlab.training import callbacks
from satlab.training.module import TrainingModule

LEAST_STEPS, LEAST_SECONDS = 10, 1.0


class TimedModule(TrainingModule):
    def on_train_start(self) -> None:
        super().on_train_start()
        self.reader.seconds_between_reads = LEAST_SECONDS / 2

    @property
    def reads_every_step(self) -> bool:
        """On a GPU, that would make a plug-in look slower than the built-in model beside it."""
        return bool(callbacks.watching(self))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Nothing is validated or saved, since a budget in seconds counts only the steps."""
        if self.reader.unread:
            return
        run, speed = self.run, self.speed
        is_enough = speed.steady_steps >= LEAST_STEPS and speed.steady_seconds >= LEAST_SECONDS
        if run.world.from_leader(lambda: is_enough) or self.is_last_step or self.reader.is_stopping:
            run.record.pace = speed.pace(self.reads_every_step)
            run.record.status = "interrupted" if self.reader.is_stopping else "finished"
            run.save_record()
            self.trainer.should_stop = True
        speed.begin_step()


class TimedRecord(BaseRecord):
    command: Literal["timing"] = "timing"


class TimedSetup(LanguageModelSetup):
    record_type, module_type = TimedRecord, TimedModule
