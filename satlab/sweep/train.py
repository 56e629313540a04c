"""From train's arguments to finished runs. The command and `satlab.train` both come here."""

import argparse
import math
from collections.abc import Sequence
from typing import NamedTuple

from satlab.config.compose import Composer, composer_for
from satlab.config.launchers import own_launcher
from satlab.data.prepare import prepare_all
from satlab.errors import FAILED, SatlabError
from satlab.launch import cluster
from satlab.launch.job import run_task
from satlab.launch.rank import CODES
from satlab.log import log
from satlab.runs.copies import save_copies
from satlab.runs.restore import with_known_hashes
from satlab.runs.task import Task
from satlab.spec.plan import RunPlan
from satlab.spec.text import dump_config
from satlab.sweep.arguments import repeating
from satlab.sweep.dry_run import dry_run
from satlab.sweep.jobs import plan_jobs
from satlab.sweep.rounds import run_sweep
from satlab.sweep.stored_runs import (
    check_same_run,
    data_of_stored_run,
    data_of_study,
    name_replaced_runs,
    starting_point,
)
from satlab.training.extension import check_extension, extend_plan


class Outcome(NamedTuple):
    exit_status: int
    tasks: Sequence[Task] = ()


def train(arguments: argparse.Namespace) -> Outcome:
    config_file, overrides, resumed = starting_point(arguments)
    only_looks = arguments.dry_run or arguments.cfg
    with composer_for(config_file, arguments.config_dir, not only_looks) as composer:
        if composer.received:
            composer.received.is_run = arguments.config is None
        planned = plan_jobs(composer, overrides, arguments.multirun)
        plans = [extend_plan(j.plan) if j.plan.config.extend else j.plan for j in planned.jobs]
        if not resumed:
            plans = with_known_hashes(plans, may_write=not only_looks)
        if arguments.cfg:
            log.info(_as_yaml(composer, plans, arguments.cfg))
            return Outcome(0)
        is_sweep = own_launcher(composer) is not None or planned.is_sweep
        for note in planned.notes:
            log.info(f"Note: {note}")
        if arguments.dry_run:
            log.info(dry_run(planned, plans, composer))
            if seeds := planned.seeds:
                each = sum(plan.tokens * plan.flops_per_token for plan in plans) / seeds.min
                most = min(each * seeds.max, seeds.flops or math.inf)
                log.info(f"With every seed that it may add, its runs take {most:.3g} FLOPs.")
            return Outcome(0)
        if is_sweep and (outer := cluster.outer_rank()) and outer.size > 1:
            raise SatlabError(
                "The processes that torchrun or srun starts train one run together. Start a sweep "
                "by itself: it starts each job's processes, here or with hydra/launcher=slurm."
            )
        kept = data_of_stored_run(arguments, config_file, plans)
        corpora = kept or prepare_all([plan.config for plan in plans], find_kept=data_of_study)
        tasks = [
            Task(plan, corpus.folder.absolute(), corpus.fingerprint)
            for plan, corpus in zip(plans, corpora, strict=True)
        ]
        for task in tasks:
            if task.plan.config.extend:
                check_extension(task)
            if resumed:
                check_same_run(task, resumed)
                save_copies(resumed.path, task.plan.all_plugins)
        name_replaced_runs(tasks)
        if is_sweep:
            return Outcome(*run_sweep(composer, planned, tasks, repeating("train", arguments)))
        code = run_task(tasks[0])
        return Outcome(FAILED if code == CODES["diverged"] else code, tasks)


def _as_yaml(composer: Composer, plans: list[RunPlan], part: str) -> str:
    """One document for each job. `--config` takes such a document back."""
    if part == "hydra":
        return composer.hydra_yaml().rstrip()
    hydras = composer.hydra_yaml() if part == "all" else ""
    jobs = [hydras + dump_config(plan.config.model_dump(mode="json")) for plan in plans]
    return "---\n".join(jobs).rstrip()
