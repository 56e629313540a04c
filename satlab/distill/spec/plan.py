"""The stages of a distillation. Each is a run, and names those that it builds on by their weights.

teacher -> a fit for each site -> their splice, or its fine-tuning
        -> the same students from scratch
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from satlab.distill.spec.config import SITES, DistillConfig, Site, Stage
from satlab.distill.spec.students import Students, shape_students
from satlab.spec.definition import NOT_DEFINING, other_settings, within
from satlab.spec.plan import BasePlan

ONLY_FOR_SCORING = {"beam", "trust_plugins"}
# `definition` holds what these come to, for the stages that they affect. Any other key defines all.
BY_STAGE = {
    "run", "teacher", "control", "finetune", "optim", "schedule",
    "budget.steps", "batch.sequences", "trainer.precision",
    *within("student", "sites layers method cross size hidden context rates"),
    *within("pairs", "name source target val_source val_target test_source test_target encoding"),
    *within("pairs", "path subset folder revision split val_split test_split direction"),
    *within("pairs", "max_length min_count"),
}  # fmt: skip


class Source(NamedTuple):
    """A finished run."""

    path: Path
    arm_hash: str
    seed: int
    weights: str  # their hash, so that nothing built on them outlives a retraining

    def identity(self) -> dict[str, Any]:
        return {"arm_hash": self.arm_hash, "seed": self.seed, "weights": self.weights}


@dataclass(frozen=True)
class DistillPlan(BasePlan):
    """Sources are filled in as they finish, and a translator's steps once its data is known."""

    config: DistillConfig
    students: tuple[Students, ...]
    teacher: Source | None = None
    fits: tuple[Source, ...] = ()

    @property
    def stage(self) -> Stage:
        if not self.students:
            return "teacher"
        if self.config.control in ("scratch", "finetune"):
            return self.config.control
        return "fit" if len(self.students) == 1 else "splice"

    def definition(self, data_fingerprint: str) -> dict[str, Any]:
        config, stage = self.config, self.stage
        found: dict[str, Any] = {
            "stage": stage,
            "data": data_fingerprint,
            "steps": self.steps,
            "precision": config.trainer.precision,
            "students": [shape.model_dump(mode="json") for shape in self.students],
        }
        if config.teacher and config.pairs:
            own_seed = {"seed"} if stage == "teacher" else set()
            found["teacher"] = config.teacher.model_dump(exclude_defaults=True, exclude=own_seed)
            found["max_length"] = config.pairs.max_length
        if self.teacher:
            found["teacher_run"] = self.teacher.identity()
        if stage == "fit":
            found["batch_sequences"] = config.batch.sequences
        if stage == "fit" and config.control != "mean":
            recipe = {"optim", "schedule"}
            found |= config.model_dump(mode="json", include=recipe, exclude_defaults=True)
        if stage in ("splice", "finetune"):
            planned = [plan.definition(data_fingerprint) for plan in self.needed_fits()]
            found["fits"] = [fit.identity() for fit in self.fits] or planned
        if stage == "finetune":
            found["finetune"] = config.finetune.model_dump()
        if stage == "scratch":
            found["fit_sequences"] = self.fit_sequences
        if others := other_settings(config, NOT_DEFINING | ONLY_FOR_SCORING | BY_STAGE):
            found["other"] = others
        return found

    @property
    def student_params(self) -> int:
        return sum(students.params for students in self.students)

    @property
    def fit_sequences(self) -> int:
        return (self.config.budget.steps or 0) * self.config.batch.sequences

    def needed_teacher(self) -> "DistillPlan":
        config = self.config
        assert config.teacher
        changes = {"seed": config.teacher.seed, "control": "none"}
        if self.students:  # the teacher is others' too, so it is never started afresh for one
            changes |= {"arm": None, "fresh": False, "student": self._only()}
        return DistillPlan(config.model_copy(update=changes), 0, ())

    def needed_fits(self) -> list["DistillPlan"]:
        if self.stage not in ("splice", "finetune"):
            return []
        control = "mean" if self.config.control == "mean" else "none"
        plans = []
        for students in self.students:
            changes = {"arm": None, "control": control, "student": self._only(students.site)}
            config = _at_own_rate(self.config.model_copy(update=changes))
            plans.append(DistillPlan(config, config.budget.steps or 0, (students,), self.teacher))
        return plans

    def with_rates(self, rates: dict[Site, float]) -> "DistillPlan":
        """Returns the plan with the rates of its fits, so that its stored config repeats them."""
        student = self.config.student.model_copy(update={"rates": dict.fromkeys(SITES) | rates})
        return replace(self, config=self.config.model_copy(update={"student": student}))

    def _only(self, *sites: Site) -> Any:
        student = self.config.student
        method = student.method if "encoder" in sites else "alr"
        layers = {site: own for site, own in student.layers.items() if site in sites}
        return student.model_copy(update={"sites": sites, "method": method, "layers": layers})


def plan_distillation(config: DistillConfig, students: Sequence[Students]) -> DistillPlan:
    plan = DistillPlan(config, 0, tuple(students))
    if plan.stage != "fit":
        return plan.needed_teacher() if plan.stage == "teacher" else plan
    return replace(plan, config=_at_own_rate(config), steps=config.budget.steps or 0)


def translator_students(config: DistillConfig) -> list[Students]:
    assert config.teacher and config.pairs
    every, width = tuple(range(config.teacher.layers)), config.teacher.d_model
    return [
        shape_students(
            config,
            site,
            config.student.layers.get(site, every),
            config.pairs.max_length,
            width,
            width,
        )
        for site in config.student.sites
    ]


def _at_own_rate(config: DistillConfig) -> DistillConfig:
    """Returns the config of a fit, with the rate that is set for its one site."""
    rate = config.student.rates.get(config.student.sites[0]) or config.optim.lr
    changes = {
        "optim": config.optim.model_copy(update={"lr": rate}),
        "student": config.student.model_copy(update={"rates": dict.fromkeys(SITES)}),
    }
    return config.model_copy(update=changes)
