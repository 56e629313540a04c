"""A stage of a distillation, as it is handed to a launcher."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from satlab.distill.pairs.batches import Sentences
from satlab.distill.pairs.bitext import load_bitext
from satlab.distill.records import DistillRecord
from satlab.distill.spec.plan import DistillPlan
from satlab.runs.job import Job


@lru_cache(maxsize=4)
def training_sentences(data: Path) -> Sentences:
    bitext = load_bitext(data)
    return Sentences(bitext, bitext.train.pairs)


@dataclass(frozen=True)
class DistillJob(Job[DistillPlan]):
    """`data` is the prepared pairs, or the run that is the teacher."""

    SETUP = "satlab.distill.training.stage:StageSetup"

    def record(self) -> DistillRecord | None:
        folder = self.folder()
        return folder.read_record_as(DistillRecord) if folder.path.exists() else None

    def with_plan(self, plan: DistillPlan) -> Self:
        """Returns the job of another stage on the same data, with its number of steps set."""
        config, stage = plan.config, plan.stage
        if not config.teacher or stage in ("fit", "splice"):
            return replace(self, plan=plan)
        sentences = training_sentences(self.data)
        epochs = config.finetune.epochs if stage == "finetune" else config.teacher.epochs
        if stage == "scratch":  # as many sentences as the teacher and a fit have seen together
            epochs += plan.fit_sequences / len(sentences)
        steps = math.ceil(epochs * sentences.batches_in_epoch(config.teacher.batch_tokens))
        return replace(self, plan=replace(plan, steps=steps))
