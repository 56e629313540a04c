"""From train's arguments to finished runs. The command and `satlab.train` both come here."""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from satlab.config.compose import Composer, composer_for
from satlab.config.launchers import launcher_of
from satlab.data.prepare import prepare_all
from satlab.errors import FAILED, SatlabError
from satlab.launch import cluster
from satlab.launch.extension import check_extension, extend_plan
from satlab.launch.launcher import BackgroundLauncher, Launcher
from satlab.launch.ranks import CODES, run_job
from satlab.log import log
from satlab.runs.copies import save_copies
from satlab.runs.job import ArmKey, Job
from satlab.runs.restore import with_known_hashes
from satlab.runs.study import where_to_look
from satlab.runs.sweeps import Sweep, Tuning, save_sweep
from satlab.spec.plan import RunPlan
from satlab.spec.yaml_files import dump_config
from satlab.sweep.arguments import repeating
from satlab.sweep.branches import branch_rounds, on_trunks
from satlab.sweep.deciding import check_plan, seed_rounds
from satlab.sweep.dry_run import dry_run
from satlab.sweep.jobs import PlannedSweep, plan_jobs, tuned_arms
from satlab.sweep.roles import sweeps_of, tuned_fields
from satlab.sweep.rounds import UNDER_WAY, Rounds, run_rounds
from satlab.sweep.stored_runs import (
    check_same_run,
    data_of_stored_run,
    data_of_study,
    name_replaced_runs,
    starting_point,
)
from satlab.sweep.tuning import References, SearchState, Trials, Tune, with_values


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
            log.info(dry_run(replace(planned, jobs=jobs), composer))
            return Outcome(0)
        if is_sweep and (outer := cluster.outer_rank()) and outer.size > 1:
            raise SatlabError(
                "The processes that torchrun or srun starts train one run together. Start a sweep "
                "by itself: it starts each job's processes, here or with hydra/launcher=slurm."
            )
        kept = data_of_stored_run(arguments, config_file, plans)
        corpora = kept or prepare_all([plan.config for plan in plans], find_kept=data_of_study)
        jobs = [
            replace(job, data=corpus.folder.absolute(), fingerprint=corpus.fingerprint)
            for job, corpus in zip(jobs, corpora, strict=True)
        ]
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
        command = repeating("train", arguments)
        sweep = TrainingSweep(replace(planned, jobs=jobs), command, launcher, composer.reference)
        return Outcome(sweep.run(), sweep.runs)


def _as_yaml(composer: Composer, plans: list[RunPlan], part: str) -> str:
    """One document for each job. `--config` takes such a document back."""
    if part == "hydra":
        return composer.hydra_yaml().rstrip()
    hydras = composer.hydra_yaml() if part == "all" else ""
    jobs = [hydras + dump_config(plan.config.model_dump(mode="json")) for plan in plans]
    return "---\n".join(jobs).rstrip()


@dataclass
class TrainingSweep:
    """Says what a sweep needs, round by round: trials, then seeds and their branches."""

    planned: PlannedSweep[RunPlan]  # with its data prepared
    command: str
    launcher: Launcher
    references: References
    searches: dict[ArmKey, SearchState] = field(default_factory=dict)
    runs: list[Job] = field(default_factory=list)  # all that it has asked for, but the trials

    def run(self) -> int:
        """Returns the exit status."""
        statuses = run_rounds(self.rounds(), self.launcher)
        # Two jobs are one run if their data come to the same tokens, so a key may repeat.
        keys = [job.key for job in self.runs]
        ended = Counter(statuses.get(key, "waiting") for key in keys)
        if self.runs:
            where = where_to_look(self.runs[0].plan.config)
            log.info(f"\nRuns: {', '.join(f'{n} {status}' for status, n in ended.items())}.")
            if UNDER_WAY & set(ended):
                log.info(f"To follow them: satlab status {where}")
            log.info(f"To compare them: satlab compare {where}")
        # A trial that diverges only rules a value out.
        of_trials = {statuses[key] for key in statuses.keys() - keys} - {"diverged"}
        has_failed = {*ended, *of_trials} - {"finished", *UNDER_WAY}
        return FAILED if has_failed or None in self.searches.values() else 0

    def rounds(self) -> Rounds:
        planned, jobs = self.planned, self.planned.jobs
        if planned.seeds:  # so that a plan without a comparison costs no tuning trial
            check_plan(self._sweeps(jobs))
        if planned.sweep and planned.sweep.tune:
            yield from self._tuning_rounds(planned.sweep.tune)
            jobs = self._with_tuned_values(jobs)
        sweeps = self._sweeps(jobs)
        if self.searches:
            jobs = [job for job in jobs if isinstance(self.searches[job.arm_key], Tuning)]
        by_seeds: Iterable[Sequence[Job]] = [jobs]
        if planned.seeds:
            by_seeds = seed_rounds(jobs, planned.seeds, sweeps, self.launcher)
        else:
            for study, sweep in sweeps.items():
                save_sweep(study, sweep)
        for runs in by_seeds:
            self.runs += runs
            yield from branch_rounds(runs) if planned.has_branches else [runs]

    def _tuning_rounds(self, tune: Tune) -> Rounds:
        arms, in_place = {job.arm_key: job for job in self.planned.jobs}, tuned_arms(self.planned)
        tried = {key: job for key, job in arms.items() if in_place[job.arm] == job.arm}
        trials = Trials(tried, tune, self.references)
        yield from trials.rounds()
        for key, job in arms.items():
            source = (job.study, in_place[job.arm])
            self.searches[key] = state = trials.states[source]
            if source != key and isinstance(state, Tuning):
                label = tried[source].plan.config.label
                self.searches[key] = state.model_copy(update={"carried_from": label})

    def _with_tuned_values(self, jobs: list[Job[RunPlan]]) -> list[Job[RunPlan]]:
        plans = []
        for job in jobs:
            if isinstance(found := self.searches[job.arm_key], Tuning):
                plans.append(with_values(job.plan, found.values, self.references))
            else:
                plans.append(job.plan)
        if self.planned.has_branches:  # Tuning may have set the warm-up anew.
            plans = on_trunks(plans)
        return [replace(job, plan=plan) for job, plan in zip(jobs, plans, strict=True)]

    def _sweeps(self, jobs: list[Job[RunPlan]]) -> dict[Path, Sweep]:
        arms = {job.arm_key: job for job in jobs}

        def fields_of(asked: Job) -> dict[str, Any]:
            job = arms[asked.arm_key]
            if self.searches:
                return tuned_fields(job, self.searches[job.arm_key])
            return {"arm_hash": job.arm_hash}

        return sweeps_of(self.planned, fields_of, self.command)
