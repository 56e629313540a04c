"""`satlab distill`"""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from satlab.config.compose import Composer, composer_for
from satlab.config.launchers import launcher_of
from satlab.distill.planning import DISTILL, plan_arm
from satlab.distill.spec.config import DistillConfig
from satlab.distill.spec.plan import DistillPlan
from satlab.distill.training.memory import check_memory
from satlab.distill.tuning import check_tune
from satlab.errors import FAILED, SatlabError
from satlab.files import digest
from satlab.launch import cluster
from satlab.launch.slurm import SlurmLauncher
from satlab.runs.evaluations import AuditOutcome
from satlab.runs.folder import RunFolder
from satlab.runs.study import list_runs, study_command, study_path, where_to_look
from satlab.spec.memory import GB
from satlab.study.report.formats import Table, as_text, columns_from
from satlab.sweep import arguments as flags
from satlab.sweep.jobs import expand
from satlab.sweep.rounds import UNDER_WAY

HELP = """\
keys (defaults first; docs/configuration.md has them all):
  pairs=generated|files|hf|iwslt2017    the default is a small synthetic task
  pairs.source=FILE  pairs.target=FILE  for files; also pairs.val_source, .test_source and so on
  pairs.max_length=N                    longer sentences are counted and left out
  teacher.layers, .d_model, .epochs     it is trained once, and shared by a study's students
  run=DIR                               or a trained language model as the teacher
  student.sites=encoder|decoder|cross|all|none|[a,b]    student.layers=all|[0,2]
  student.method=alr|alrr|aslr|elr      for the encoder
  student.cross=causal|paper            the paper's sees the future in training
  student.size=m|xs|s|l                 or student.hidden=N; with run=, also student.context=N
  control=none|mean|scratch|finetune
  optim.lr=X  budget.steps=N  batch.sequences=N         of the students' fit
  beam=1  seed=0  study=distill  sweep=NAME|FILE  fresh=true  hydra/launcher=slurm|parallel

The same command resumes what is unfinished, and skips what is finished.

example:
  satlab distill -m student.sites=encoder,decoder,cross control=none,mean
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser)
    parser.add_argument("--dry-run", action="store_true", help="list the arms, with their sizes")


CONFIG = DistillConfig  # for the commands that read any run's


def run(arguments: argparse.Namespace) -> int:
    return cluster.interruptible(partial(_run, arguments))


def _run(arguments: argparse.Namespace) -> int:
    if (outer := cluster.outer_rank()) and outer.size > 1:
        raise SatlabError("Each stage trains on one device. Start one process, and no more.")
    with composer_for(arguments.config, arguments.config_dir, command=DISTILL) as composer:
        plan = partial(plan_arm, composer)
        planned = expand(composer, plan, arguments.overrides, arguments.multirun)
        plans = [job.plan for job in planned.jobs]
        check_tune(planned)
        for note in (*planned.notes, *_idle_keys(planned.given_keys, plans)):
            print(f"Note: {note}")
        if arguments.dry_run:
            print(_listing(plans))
            return 0
        _check_one_scoring([job.plan.config for job in planned.asked])
        _check_studies(plans)
        _check_sizes(composer, plans)

        # Imported only now, since they load torch.
        from satlab.distill.scoring import score_all
        from satlab.distill.stages import Stages

        stages = Stages(composer, planned)
        finished = stages.run(flags.repeating("distill", arguments))
    print()
    score_all(finished, stages.source)
    for study in dict.fromkeys(job.study for job in stages.launched.values()):
        if list_runs(study, may_be_empty=True):  # its first job may still be in a queue
            print(f"\n{compare(study)}")
    print(f"Runs: {', '.join(f'{n} {status}' for status, n in stages.outcomes.items())}.")
    if UNDER_WAY & set(stages.outcomes):
        print(f"To follow them: satlab status {where_to_look(plans[0].config)}")
        print("The same command goes on from here.")
    return FAILED if {"failed", "diverged"} & set(stages.outcomes) else 0


def compare(study: Path) -> str:
    """Write the study's report, and return its main tables."""
    from satlab.distill.report.files import report_distillation  # loads matplotlib

    return report_distillation(study)


def audit(folder: RunFolder, trust_plugins: bool) -> AuditOutcome:
    from satlab.distill.scoring import audit_run  # loads torch

    return audit_run(folder, trust_plugins)


def _idle_keys(keys: set[str], plans: list[DistillPlan]) -> Iterator[str]:
    if "seed" in keys and not any(plan.students for plan in plans):
        yield "seed is the students'. For another teacher, give teacher.seed."
    if all(plan.stage != "finetune" for plan in plans):
        for key in sorted(key for key in keys if key.startswith("finetune.")):
            yield f"{key} has no effect without control=finetune."


def _check_one_scoring(configs: list[DistillConfig]) -> None:
    """Refuse arms that differ only in their scoring, since they are one run under two labels."""
    tests = {"test_source", "test_target", "test_split"}
    if len({digest([c.beam, c.pairs and c.pairs.model_dump(include=tests)]) for c in configs}) > 1:
        raise SatlabError(
            "One command scores with one beam and one choice of test set. Run it again with the "
            "other, which trains nothing anew."
        )


def _check_studies(plans: list[DistillPlan]) -> None:
    for study in {study_path(plan.config.runs_dir, plan.config.study) for plan in plans}:
        runs = list_runs(study, may_be_empty=True) if study.is_dir() else []
        if runs and study_command(study) != "distill":
            runs[0].read_record()  # which says so if it is only damaged
            raise SatlabError(
                f"{study} holds runs of `satlab train`, whose report this one would replace. "
                "Give another study."
            )


def _check_sizes(composer: Composer, plans: list[DistillPlan]) -> None:
    """Check the memory before any teacher is trained. A job checks again on its own device."""
    if isinstance(launcher_of(composer), SlurmLauncher):
        return
    from satlab.runtime import hardware

    faults: list[str] = []
    for plan in plans:
        try:
            check_memory(plan, hardware.total_memory(hardware.pick_device()))
        except SatlabError as error:
            faults += error.faults
    if faults:
        raise SatlabError(*faults)


def _listing(plans: list[DistillPlan]) -> str:
    rows = [
        [
            plan.config.label,
            plan.config.seed,
            plan.stage,
            " + ".join(f"{students.params_per_layer:,}" for students in plan.students),
            plan.student_params,
            check_memory(plan, math.inf).total(1) / GB,
        ]
        for plan in plans
    ]
    columns = columns_from(
        "arm", "seed:d", "stage", "students' parameters per layer:s", "in all:,", "GB to train:,.1f"
    )
    return as_text(Table("arms", "Arms", columns, rows))
