"""Open a stage's run, and train it."""

import math

import torch

from satlab.distill.pairs.bitext import load_bitext
from satlab.distill.record import DistillRecord
from satlab.distill.scoring import count_params
from satlab.distill.training.fitting import StudentFit
from satlab.distill.training.memory import lay_out
from satlab.distill.training.task import DistillTask
from satlab.distill.training.translation import Translation, blank_translator
from satlab.files import write_json
from satlab.log import log
from satlab.runs.claims import Claim
from satlab.runs.folder import RunFolder
from satlab.runtime import hardware
from satlab.runtime.world import World
from satlab.training.active_run import ActiveRun, create_folder, new_record, note_changes
from satlab.training.fit import fit
from satlab.training.settings import Settings

VALIDATIONS, MIN_STEPS_BETWEEN = 10, 100
WORDS_FILE = "words.json"
FIT_REMEDY = "The run resumes with a lower batch.micro, which changes no result."
TRANSLATOR_REMEDY = "Lower teacher.batch_tokens or student.size."


def train_stage(task: DistillTask, world: World, claim: Claim | None) -> DistillRecord:
    plan, record = task.plan, task.record()
    config, asked = plan.config, plan.config.trainer.precision
    precision = hardware.best_precision(world.device) if asked == "auto" else asked
    settings = Settings(
        device_name=hardware.device_name(world.device),
        precision=record.precision if record else precision,
        compile=False,
        layout=lay_out(plan, hardware.total_memory(world.device) * task.memory_share),
        val_every=config.val_every or max(MIN_STEPS_BETWEEN, math.ceil(plan.steps / VALIDATIONS)),
        memory_remedy=FIT_REMEDY if plan.stage == "fit" else TRANSLATOR_REMEDY,
        has_passes=plan.stage == "fit",
        host_share=task.host_share,
        has_plugins=bool(config.run),  # as its teacher may
    )
    record = record or _create(task, world, settings)
    note_changes(record, world, settings)
    if plan.stage == "splice":
        return record
    log.info(f"{record.params:,} parameters, {plan.steps:,} steps.")
    if any(one.sees_future for one in plan.students):
        log.info(
            "Note: this student sees the future in training, so only decoding scores it fairly."
        )
    run = ActiveRun(plan, task.data, world, claim, task.folder(), record, settings)
    fit(run, StudentFit if plan.stage == "fit" else Translation)
    return record


def _create(task: DistillTask, world: World, settings: Settings) -> DistillRecord:
    plan, bitext = task.plan, None if task.plan.config.run else load_bitext(task.data)
    params = sum(students.params for students in plan.students)
    if bitext and plan.stage not in ("fit", "splice"):
        with torch.device("meta"):
            params = count_params(blank_translator(plan, bitext))
    origin = bitext.origin if bitext else task.data.name
    record = new_record(
        DistillRecord, task, world, settings, stage=plan.stage, origin=origin, params=params
    )
    if plan.stage == "splice":  # which only names its fits
        record.status = "finished"

    def fill(draft: RunFolder) -> None:
        if bitext and plan.stage == "teacher":
            words = {"source": bitext.source_words, "target": bitext.target_words}
            write_json(draft.path / WORDS_FILE, words)

    create_folder(task, record, fill)
    return record
