"""Launch what the arms need, in waves: teachers, fits, and then what builds on the fits."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from satlab.config.compose import Composer
from satlab.distill.models.loading import as_source
from satlab.distill.pairs.bitext import load_bitext, prepare_pairs
from satlab.distill.spec.config import Pairs
from satlab.distill.spec.plan import DistillPlan, Source
from satlab.distill.training.task import DistillTask
from satlab.log import log
from satlab.runs.folder import RunFolder, open_run
from satlab.runs.study import list_runs, study_path
from satlab.runs.sweeps import Tuning
from satlab.sweep.jobs import Jobs
from satlab.sweep.launching import launch
from satlab.sweep.rounds import ArmKey, State, record_sweep, role_fields, tune_rates
from satlab.sweep.tuning import with_values

Key = tuple[Path, str]  # a run's study, and its name there


def _key(task: DistillTask) -> Key:
    return task.study, task.key


def _is_finished(task: DistillTask) -> bool:
    return bool((record := task.record()) and record.status == "finished")


class Stages:
    """Where it stands follows from the run folders, so the same command goes on from there."""

    def __init__(self, composer: Composer, planned: Jobs[DistillPlan]) -> None:
        self.composer, self.planned = composer, planned
        self.outcomes: Counter[str] = Counter()
        self.launched: dict[Key, DistillTask] = {}
        self.tunings: dict[ArmKey, State] = {}  # by the fit's arm before it has its rate
        self.source = cache(lambda path: as_source(RunFolder(path)))
        self._prepare = cache(self._prepare_pairs)

    def run(self, command: str) -> list[DistillTask]:
        """The runs that are finished, with those that the arms only needed."""
        jobs = self.planned.jobs
        arms = {number: self._with_data(job.plan) for number, job in enumerate(jobs)}
        teachers = {
            n: arm.with_plan(arm.plan.needed_teacher())
            for n, arm in arms.items()
            if arm.plan.config.teacher
        }
        asked_first = sorted(teachers, key=lambda n: bool(arms[n].plan.students))
        self._launch(teachers[n] for n in asked_first)
        taught = {n: self._taught(arm, teachers.get(n)) for n, arm in arms.items()}
        ready = {n: arm for n, arm in taught.items() if arm}

        own_fits = {n: arm for n, arm in ready.items() if arm.plan.stage == "fit"}
        needs = {n: list(map(arm.with_plan, arm.plan.needed_fits())) for n, arm in ready.items()}
        fits = [*own_fits.values(), *(fit for own in needs.values() for fit in own)]
        self._tune(fits)
        self._launch(filter(None, map(self._tuned, fits)))

        final = {n: self._final(arm, needs[n]) for n, arm in ready.items()}
        self._launch(filter(None, final.values()))
        numbers = {
            ((arms[n].study, job.arm), job.plan.config.seed): n for n, job in enumerate(jobs)
        }

        def fields_of(key: ArmKey, seed: int) -> dict[str, Any]:
            fit = own_fits.get(n := numbers[key, seed])
            if fit and (fit.study, fit.arm_hash) in self.tunings:
                return role_fields(final[n] or fit, self.tunings[fit.study, fit.arm_hash], True)
            if task := final.get(n):
                return role_fields(task, None, False)
            lacking = "a fit that it needs" if n in ready else "its teacher"
            return {"arm_hash": f"waiting-{key[1]}", "held_back": f"{lacking} is not finished"}

        record_sweep(self.planned, fields_of, command)
        if waiting := len(jobs) - sum(map(bool, final.values())):
            self.outcomes["held back"] += waiting
        return [task for task in self.launched.values() if _is_finished(task)]

    def _prepare_pairs(self, pairs: Pairs, cache_dir: str | None, study: Path) -> Path:
        runs = list_runs(study, may_be_empty=True) if study.is_dir() else []
        path = prepare_pairs(
            pairs, cache_dir, {run.read_any_record().data_fingerprint for run in runs}
        )
        log.info("\n".join(load_bitext(path).summary()))
        return path

    def _with_data(self, plan: DistillPlan) -> DistillTask:
        if pairs := plan.config.pairs:
            study = study_path(plan.config.runs_dir, plan.config.study)
            data = self._prepare(pairs, plan.config.cache_dir, study)
            return DistillTask(plan, data, load_bitext(data).fingerprint).with_plan(plan)
        folder = open_run(str(plan.config.run))
        return DistillTask(plan, folder.path, folder.read_record().data_fingerprint)

    def _taught(self, arm: DistillTask, teacher: DistillTask | None) -> DistillTask | None:
        """The arm with its teacher's weights named, or None while there are none."""
        if arm.plan.stage == "teacher":
            return teacher
        if teacher and not _is_finished(teacher):
            return None
        source: Source = self.source(teacher.folder().path if teacher else arm.data)
        return replace(arm, plan=replace(arm.plan, teacher=source))

    def _tune(self, fits: list[DistillTask]) -> None:
        if not self.planned.sweep or not (tune := self.planned.sweep.tune):
            return
        arms: dict[ArmKey, DistillTask] = {}
        for fit in fits:
            if fit.plan.config.control != "mean":
                arms.setdefault((fit.study, fit.arm_hash), fit)
        if arms:
            self.tunings, outcomes = tune_rates(self.composer, arms, tune)
            del outcomes["finished"]
            self.outcomes += outcomes

    def _tuned(self, fit: DistillTask) -> DistillTask | None:
        if (key := (fit.study, fit.arm_hash)) not in self.tunings:
            return fit
        if not isinstance(found := self.tunings[key], Tuning):
            return None
        return replace(fit, plan=with_values(fit.plan, found.values))

    def _final(self, arm: DistillTask, needs: list[DistillTask]) -> DistillTask | None:
        if not needs:
            return self._tuned(arm)
        fits = [fit for fit in map(self._tuned, needs) if fit and _is_finished(fit)]
        if len(fits) < len(needs):
            return None
        plan = arm.plan.with_rates({f.plan.students[0].site: f.plan.config.optim.lr for f in fits})
        return replace(
            arm, plan=replace(plan, fits=tuple(self.source(f.folder().path) for f in fits))
        )

    def _launch(self, tasks: Iterable[DistillTask]) -> None:
        """Launch each run once, under the first label that it comes with."""
        new: dict[Key, DistillTask] = {}
        for task in tasks:
            if _key(task) not in self.launched:
                new.setdefault(_key(task), task)
        self.launched |= new
        if new:
            self.outcomes += launch(self.composer, list(new.values()))
