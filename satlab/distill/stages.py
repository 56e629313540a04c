"""What a distillation needs, round by round: teachers, fits, and then what builds on the fits."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from satlab.config.compose import Composer
from satlab.config.launchers import launcher_of
from satlab.distill.models.loading import as_source
from satlab.distill.pairs.bitext import load_bitext, prepare_pairs
from satlab.distill.spec.config import Pairs
from satlab.distill.spec.plan import DistillPlan, Source
from satlab.distill.training.job import DistillJob
from satlab.distill.tuning import tuning_rounds
from satlab.log import log
from satlab.runs.folder import RunFolder, open_run
from satlab.runs.job import ArmKey, Job, RunKey
from satlab.runs.study import list_runs, study_path
from satlab.runs.sweeps import save_sweep
from satlab.runs.tuning import Tuning
from satlab.spec.config import RATE
from satlab.sweep.jobs import PlannedSweep
from satlab.sweep.roles import sweeps_of, tuned_fields
from satlab.sweep.rounds import Rounds, run_rounds
from satlab.sweep.tune_block import with_values


def _is_finished(job: DistillJob) -> bool:
    return job.status() == "finished"


class Stages:
    """Launches a distillation. Its state is in the run folders, so the same command resumes it."""

    def __init__(self, composer: Composer, planned: PlannedSweep[DistillPlan]) -> None:
        self.composer, self.planned = composer, planned
        self.outcomes: Counter[str] = Counter()
        self.launched: dict[RunKey, DistillJob] = {}
        self.tunings: dict[ArmKey, Tuning] = {}  # by the fit's arm before it has its rate
        self.source = cache(lambda path: as_source(RunFolder(path)))
        self._prepare = cache(self._prepare_pairs)

    def run(self, command: str) -> list[DistillJob]:
        """Returns the jobs that have finished, with the teachers and fits that the arms needed."""
        statuses = run_rounds(self._rounds(command), launcher_of(self.composer))
        ended = [statuses.pop(key) for key in self.launched]
        of_trials = [
            status for status in statuses.values() if status not in ("finished", "diverged")
        ]
        untuned = ["diverged" for tuning in self.tunings.values() if tuning.is_lost]
        self.outcomes = Counter([*ended, *of_trials, *untuned]) + self.outcomes
        return [job for job in self.launched.values() if _is_finished(job)]

    def _rounds(self, command: str) -> Rounds:
        jobs = self.planned.jobs
        arms = {number: self._with_data(job.plan) for number, job in enumerate(jobs)}
        teachers = {
            n: arm.with_plan(arm.plan.needed_teacher())
            for n, arm in arms.items()
            if arm.plan.config.teacher
        }
        asked_first = sorted(teachers, key=lambda n: bool(arms[n].plan.students))
        yield self._new(teachers[n] for n in asked_first)
        taught = {n: self._taught(arm, teachers.get(n)) for n, arm in arms.items()}
        ready = {n: arm for n, arm in taught.items() if arm}

        own_fits = {n: arm for n, arm in ready.items() if arm.plan.stage == "fit"}
        needs = {n: list(map(arm.with_plan, arm.plan.needed_fits())) for n, arm in ready.items()}
        fits = [*own_fits.values(), *(fit for own in needs.values() for fit in own)]
        yield from self._tuning_rounds(fits)
        yield self._new(filter(None, map(self._tuned, fits)))

        final = {n: self._final(arm, needs[n]) for n, arm in ready.items()}
        yield self._new(filter(None, final.values()))
        numbers = {(job.arm_key, job.seed): n for n, job in enumerate(jobs)}

        def fields_of(asked: Job) -> dict[str, Any]:
            fit = own_fits.get(n := numbers[asked.arm_key, asked.seed])
            if fit and (tuning := self.tunings.get((fit.study, fit.arm_hash))):
                return tuned_fields((final[n] or fit).arm_hash, tuning)
            if job := final.get(n):
                return {"arm_hash": job.arm_hash}
            lacking = "a fit that it needs" if n in ready else "its teacher"
            return {"arm_hash": f"waiting-{asked.arm}", "held_back": f"{lacking} is not finished"}

        for study, sweep in sweeps_of(self.planned, fields_of, command).items():
            save_sweep(study, sweep)
        if waiting := len(jobs) - sum(map(bool, final.values())):
            self.outcomes["held back"] += waiting

    def _prepare_pairs(self, pairs: Pairs, cache_dir: str | None, study: Path) -> Path:
        runs = list_runs(study, may_be_empty=True) if study.is_dir() else []
        path = prepare_pairs(
            pairs, cache_dir, {run.read_any_record().data_fingerprint for run in runs}
        )
        log.info("\n".join(load_bitext(path).summary()))
        return path

    def _with_data(self, plan: DistillPlan) -> DistillJob:
        if pairs := plan.config.pairs:
            study = study_path(plan.config.runs_dir, plan.config.study)
            data = self._prepare(pairs, plan.config.cache_dir, study)
            return DistillJob(plan, data, load_bitext(data).fingerprint).with_plan(plan)
        folder = open_run(str(plan.config.run))
        return DistillJob(plan, folder.path, folder.read_record().data_fingerprint)

    def _taught(self, arm: DistillJob, teacher: DistillJob | None) -> DistillJob | None:
        """Returns the arm with its teacher's weights named, or None while there are none."""
        if arm.plan.stage == "teacher":
            return teacher
        if teacher and not _is_finished(teacher):
            return None
        source: Source = self.source(teacher.folder().path if teacher else arm.data)
        return replace(arm, plan=replace(arm.plan, teacher=source))

    def _tuning_rounds(self, fits: list[DistillJob]) -> Rounds:
        is_given = any(RATE in keys for keys in self.planned.fixed.values())
        if not (tune := self.planned.tune) or is_given:
            return
        arms: dict[ArmKey, DistillJob] = {}
        for fit in fits:
            if fit.plan.config.control != "mean":
                arms.setdefault((fit.study, fit.arm_hash), fit)
        yield from tuning_rounds(arms, tune, self.tunings)

    def _tuned(self, fit: DistillJob) -> DistillJob | None:
        if (key := (fit.study, fit.arm_hash)) not in self.tunings:
            return fit
        values = self.tunings[key].values
        return replace(fit, plan=with_values(fit.plan, values)) if values else None

    def _final(self, arm: DistillJob, needs: list[DistillJob]) -> DistillJob | None:
        if not needs:
            return self._tuned(arm)
        fits = [fit for fit in map(self._tuned, needs) if fit and _is_finished(fit)]
        if len(fits) < len(needs):
            return None
        plan = arm.plan.with_rates({f.plan.students[0].site: f.plan.config.optim.lr for f in fits})
        return replace(
            arm, plan=replace(plan, fits=tuple(self.source(f.folder().path) for f in fits))
        )

    def _new(self, jobs: Iterable[DistillJob]) -> list[DistillJob]:
        """Returns the jobs that no round has had yet, each under the first label it comes with."""
        new: dict[RunKey, DistillJob] = {}
        for job in jobs:
            if job.key not in self.launched:
                new.setdefault(job.key, job)
        self.launched |= new
        return list(new.values())
