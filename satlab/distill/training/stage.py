"""What a stage of a distillation brings to its run."""

import math
from typing import Any

import torch

from satlab.distill.models.loading import count_params
from satlab.distill.pairs.bitext import load_bitext
from satlab.distill.records import DistillRecord
from satlab.distill.training.fitting import StudentFit
from satlab.distill.training.job import DistillJob
from satlab.distill.training.memory import lay_out
from satlab.distill.training.translation import Translation, blank_translator
from satlab.files import write_json
from satlab.launch.run import Setup
from satlab.log import log
from satlab.runs.folder import RunFolder
from satlab.runtime import hardware
from satlab.runtime.world import World
from satlab.training.settings import Settings

VALIDATIONS, MIN_STEPS_BETWEEN = 10, 100
WORDS_FILE = "words.json"
FIT_REMEDY = "The run resumes with a lower batch.micro, which changes no result."
TRANSLATOR_REMEDY = "Lower teacher.batch_tokens or student.size."


class StageSetup(Setup):
    record_type = DistillRecord

    def __init__(self, job: DistillJob, world: World) -> None:
        self.plan, self.data, earlier = job.plan, job.data, job.record()
        config, is_fit = job.plan.config, job.plan.stage == "fit"
        self.module_type = StudentFit if is_fit else Translation
        self.bitext = None if config.run else load_bitext(job.data)
        asked = config.trainer.precision
        precision = hardware.best_precision(world.device) if asked == "auto" else asked
        between = max(MIN_STEPS_BETWEEN, math.ceil(job.plan.steps / VALIDATIONS))
        self.settings = Settings(
            device_name=hardware.device_name(world.device),
            precision=earlier.precision if earlier else precision,
            compile=False,
            layout=lay_out(job.plan, hardware.total_memory(world.device) * job.memory_share),
            val_every=config.val_every or between,
            memory_remedy=FIT_REMEDY if is_fit else TRANSLATOR_REMEDY,
            has_passes=is_fit,
            host_share=job.host_share,
            has_plugins=bool(config.run),  # as its teacher may
        )

    def own_fields(self) -> dict[str, Any]:
        plan, bitext = self.plan, self.bitext
        params = plan.student_params
        if bitext and plan.stage not in ("fit", "splice"):
            with torch.device("meta"):
                params = count_params(blank_translator(plan, bitext))
        return {
            "stage": plan.stage,
            "origin": bitext.origin if bitext else self.data.name,
            "params": params,
            "status": "finished" if plan.stage == "splice" else "running",  # It only names fits.
        }

    def fill(self, folder: RunFolder, record: DistillRecord) -> None:
        if self.bitext and self.plan.stage == "teacher":
            words = {"source": self.bitext.source_words, "target": self.bitext.target_words}
            write_json(folder.path / WORDS_FILE, words)

    def begin(self, record: DistillRecord) -> None:
        if record.is_done:
            return
        log.info(f"{record.params:,} parameters, {self.plan.steps:,} steps.")
        if any(students.sees_future for students in self.plan.students):
            log.info(
                "Note: this student sees the future in training, so only decoding scores it fairly."
            )
