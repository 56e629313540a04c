"""From train's arguments to finished runs. The command and `satlab.train` both come here."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from satlab.config.compose import Composer, composer_for
from satlab.config.launchers import own_launcher
from satlab.config.overrides import take_text
from satlab.data.prepare import prepare_all
from satlab.errors import FAILED, SatlabError
from satlab.launch import cluster
from satlab.launch.job import run_task
from satlab.launch.rank import CODES
from satlab.log import log
from satlab.runs.folder import CONFIG_FILE, RunFolder, open_run
from satlab.runs.task import Task
from satlab.spec.plan import RunPlan, make_plan
from satlab.spec.text import dump_config
from satlab.sweep.arguments import repeating
from satlab.sweep.dry_run import dry_run
from satlab.sweep.jobs import plan_jobs
from satlab.sweep.rounds import run_sweep
from satlab.training.extension import check_extension, extend_plan


class Outcome(NamedTuple):
    exit_status: int
    tasks: Sequence[Task] = ()


def train(arguments: argparse.Namespace) -> Outcome:
    config_file, overrides, resumed = _starting_point(arguments)
    only_looks = arguments.dry_run or arguments.cfg
    with composer_for(config_file, arguments.config_dir, not only_looks) as composer:
        planned = plan_jobs(composer, overrides, arguments.multirun)
        plans = [extend_plan(j.plan) if j.plan.config.extend else j.plan for j in planned.jobs]
        if arguments.cfg:
            log.info(_as_yaml(composer, plans, arguments.cfg))
            return Outcome(0)
        is_sweep = own_launcher(composer) is not None or planned.is_sweep
        for note in planned.notes:
            log.info(f"Note: {note}")
        if arguments.dry_run:
            log.info(dry_run(planned, plans, composer))
            if seeds := planned.seeds:
                each = sum(plan.tokens * plan.counts.flops_per_token for plan in plans) / seeds.min
                most = min(each * seeds.max, seeds.flops or math.inf)
                log.info(f"With every seed that it may add, its runs take {most:.3g} FLOPs.")
            return Outcome(0)
        if is_sweep and (outer := cluster.outer_rank()) and outer.size > 1:
            raise SatlabError(
                "The processes that torchrun or srun starts train one run together. Start a sweep "
                "by itself: it starts each job's processes, here or with hydra/launcher=slurm."
            )
        corpora = prepare_all([plan.config for plan in plans])
        tasks = [
            _as_it_began(Task(plan, corpus.folder.absolute(), corpus.fingerprint), composer)
            for plan, corpus in zip(plans, corpora, strict=True)
        ]
        for task in tasks:
            if task.plan.config.extend:
                check_extension(task)
            if resumed:
                _check_same_run(task, resumed)
        if is_sweep:
            return Outcome(*run_sweep(composer, planned, tasks, repeating("train", arguments)))
        code = run_task(tasks[0])
        return Outcome(FAILED if code == CODES["diverged"] else code, tasks)


def _as_it_began(task: Task[RunPlan], composer: Composer) -> Task[RunPlan]:
    """A plug-in's run from the first release goes on under the rules that it began with."""
    config = task.plan.config
    if not task.plan.model.plugins or config.plugin_rules == 1 or config.fresh or config.extend:
        return task
    if task.record() or not any(task.study.glob("*-seed*")):
        return task
    reference = composer.reference(config.match.reference)
    try:
        plan = make_plan(config.model_copy(update={"plugin_rules": 1}), reference)
    except SatlabError:  # Then no such run can exist.
        return task
    if not (earlier := replace(task, plan=plan)).record():
        return task
    log.warning(
        f"Warning: {earlier.folder().path} began with plugin_rules=1, which overwrites a part's "
        "own initial values and charges it for idle experts. It goes on that way. Use another "
        "study for the corrected arm."
    )
    return earlier


def _as_yaml(composer: Composer, plans: list[RunPlan], part: str) -> str:
    """One document for each job. `--config` takes such a document back."""
    if part == "hydra":
        return composer.hydra_yaml().rstrip()
    hydras = composer.hydra_yaml() if part == "all" else ""
    jobs = [hydras + dump_config(plan.config.model_dump(mode="json")) for plan in plans]
    return "---\n".join(jobs).rstrip()


def _starting_point(
    arguments: argparse.Namespace,
) -> tuple[Path | None, list[str], RunFolder | None]:
    """The stored config, if any; the overrides; and the run that `run=` names."""
    resumed, overrides = take_text(arguments.overrides, "run")
    extended, _ = take_text(overrides, "extend")
    if not (named := resumed or extended):
        return arguments.config, overrides, None
    if arguments.config or (resumed and extended):
        raise SatlabError("run=, extend= and --config each say where to start. Give only one.")
    folder = open_run(named)
    study = folder.path.resolve().parent
    beside = [f"runs_dir={study.parent}", f"study={study.name}"]
    return folder.path / CONFIG_FILE, [*beside, *overrides], folder if resumed else None


def _check_same_run(task: Task, folder: RunFolder) -> None:
    if task.folder().path.resolve() != folder.path.resolve():
        changed = task.differences(folder.read_record())
        raise SatlabError(
            f"This would not be the run in {folder.path}: it differs in "
            f"{', '.join(changed) or 'its folder'}. To start from that run's settings, use "
            f"--config {folder.path / CONFIG_FILE}"
        )
