"""From train's arguments to finished runs. The command and `satlab.train` both come here."""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from satlab.config.compose import Composer, composer_for
from satlab.config.launchers import launcher_of
from satlab.data.prepare import prepare_all
from satlab.errors import FAILED, SatlabError
from satlab.launch import cluster
from satlab.launch.extension import check_extension, extend_plan
from satlab.launch.launcher import BackgroundLauncher
from satlab.launch.ranks import CODES, run_job
from satlab.log import log
from satlab.runs.copies import save_copies
from satlab.runs.job import Job
from satlab.runs.restore import with_known_hashes
from satlab.runs.study import where_to_look
from satlab.spec.plan import RunPlan
from satlab.spec.yaml_files import dump_config
from satlab.sweep.arguments import repeating
from satlab.sweep.card import measure_card
from satlab.sweep.compiling import with_compiling_decided
from satlab.sweep.deciding import TrainingSweep
from satlab.sweep.dry_run import dry_run
from satlab.sweep.equal_time import time_arms, with_timed_steps
from satlab.sweep.jobs import plan_jobs
from satlab.sweep.roles import check_comparable
from satlab.sweep.rounds import UNDER_WAY, run_rounds
from satlab.sweep.stored_runs import (
    check_same_run,
    data_of_stored_run,
    data_of_study,
    name_replaced_runs,
    starting_point,
)


class Outcome(NamedTuple):
    exit_status: int
    jobs: Sequence[Job] = ()


def train(arguments: argparse.Namespace) -> Outcome:
    config_file, overrides, resumed = starting_point(arguments)
    only_looks = arguments.dry_run or arguments.cfg
    with composer_for(config_file, arguments.config_dir, not only_looks) as composer:
        if composer.received:
            composer.received.is_run = arguments.config is None
        planned = plan_jobs(composer, overrides, arguments.multirun)
        plans = [extend_plan(job.plan) for job in planned.jobs]
        if not resumed:
            plans = with_known_hashes(plans, may_write=not only_looks)
        if arguments.cfg:
            log.info(_as_yaml(composer, plans, arguments.cfg))
            return Outcome(0)
        jobs = [replace(job, plan=plan) for job, plan in zip(planned.jobs, plans, strict=True)]
        launcher = launcher_of(composer)
        is_sweep = planned.is_sweep or isinstance(launcher, BackgroundLauncher)
        for note in planned.notes:
            log.info(f"Note: {note}")
        if arguments.dry_run:
            log.info(dry_run(with_timed_steps(replace(planned, jobs=jobs)), composer))
            return Outcome(0)
        if is_sweep and (outer := cluster.outer_rank()) and outer.size > 1:
            raise SatlabError(
                "The processes that torchrun or srun starts train one run together. Start a sweep "
                "by itself: it starts each job's processes, here or with hydra/launcher=slurm."
            )
        kept = data_of_stored_run(arguments, config_file, plans)
        corpora = kept or prepare_all(plans, find_kept=data_of_study)
        jobs = [
            replace(job, data=corpus.folder.absolute(), fingerprint=corpus.fingerprint)
            for job, corpus in zip(jobs, corpora, strict=True)
        ]
        planned = with_compiling_decided(replace(planned, jobs=jobs), launcher)
        if is_sweep:
            check_comparable(planned, corpora)
        if not time_arms(planned, launcher):
            return Outcome(0)
        jobs = (planned := with_timed_steps(planned)).jobs
        for job in jobs:
            if job.plan.config.extend:
                check_extension(job)
            if resumed:
                check_same_run(job, resumed)
                save_copies(resumed.path, job.plan.all_plugins)
        name_replaced_runs(jobs)
        if not is_sweep:
            code = run_job(jobs[0])
            return Outcome(FAILED if code == CODES["diverged"] else code, jobs)
        # Only now, since a timing's threads and ranks must not follow the number of runs.
        launcher = launcher.sized_for(jobs)
        command = repeating("train", arguments)
        sweep = TrainingSweep(planned, command, launcher, composer.reference)
        run_rounds(sweep.rounds(), launcher, sweep.statuses, sweep.certain_jobs)
        measure_card(planned, sweep.runs(), launcher)
        return Outcome(_sum_up(sweep), sweep.runs())


def _sum_up(sweep: TrainingSweep) -> int:
    """Say how the runs have ended, and return the exit status."""
    runs, where = sweep.runs(), where_to_look(sweep.planned.jobs[0].plan.config)
    statuses = sweep.statuses
    # Two jobs are one run if their data come to the same tokens, so a key may repeat.
    ended = Counter(statuses.get(job.key, "waiting") for job in runs)
    # A trial that diverges only rules a value out.
    others = {statuses[key] for key in statuses.keys() - {job.key for job in runs}} - {"diverged"}
    if runs:
        log.info(f"\nRuns: {', '.join(f'{n} {status}' for status, n in ended.items())}.")
    if UNDER_WAY & {*ended, *others}:
        log.info(f"To follow them: satlab status {where}")
    if runs:
        log.info(f"To compare them: satlab compare {where}")
    has_failed = {*ended, *others} - {"finished", *UNDER_WAY}
    return FAILED if has_failed or any(own.tuning.is_lost for own in sweep.searches.values()) else 0


def _as_yaml(composer: Composer, plans: list[RunPlan], part: str) -> str:
    """One document for each job. `--config` takes such a document back."""
    if part == "hydra":
        return composer.hydra_yaml().rstrip()
    hydras = composer.hydra_yaml() if part == "all" else ""
    jobs = [hydras + dump_config(plan.config.model_dump(mode="json")) for plan in plans]
    return "---\n".join(jobs).rstrip()
