"""The content of a stage's run.json."""

from typing import Literal

from satlab.distill.spec.config import Stage
from satlab.runs.record import BaseRecord


class DistillRecord(BaseRecord):
    command: Literal["train", "distill"] = "distill"
    stage: Stage
    origin: str  # of the data, in words

    def _result(self) -> str:
        if self.stage == "fit":
            return f", with {self.val_loss:.1%} of the teacher's variance unexplained"
        return super()._result()

    def _rate_key(self) -> str:
        return {"fit": "optim.lr", "finetune": "finetune.lr"}.get(self.stage, "teacher.lr")
