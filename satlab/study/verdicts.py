"""Judge each arm against its baseline."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from satlab.errors import SatlabError
from satlab.runs.sweeps import Sweep
from satlab.study.allowance import is_about_tuning, why_untuned, with_allowances_in
from satlab.study.baselines import Pairing
from satlab.study.confounds import Confound, find_confounds, is_matched, same_validation
from satlab.study.interpolation import at_common_point, read_both, read_values
from satlab.study.results import BITS, BROKEN, LOSS, Arm, Metric, Plan, Results, Seed
from satlab.study.statistics import (
    DECIDED,
    MAX_SEEDS,
    Judgement,
    Paired,
    judge,
    judge_look,
    pair,
    planned_level,
    text_variance,
)

WITHOUT_VERDICT = {
    "one seed": "no verdict from one seed",
    "too few seeds": "no verdict before the first round of seeds has finished",
    "no variation": "no verdict, since every seed gives the same difference",
}
AT_THESE_RATES = "at these learning rates"
IF_UNTUNED = {"better": "ahead", "worse": "behind", "equivalent": "close"}


class Errors(NamedTuple):
    """The standard errors of a mean difference."""

    seeds: float  # on which its interval rests
    text: float  # which further seeds would not lower

    @property
    def text_share(self) -> float:
        return self.text**2 / (self.text**2 + self.seeds**2)


@dataclass(frozen=True)
class Verdict:
    """One arm against its baseline, in one metric. As text, it is the outcome with its caveats."""

    arm: Arm
    baseline: Arm
    metric: Metric  # bits per byte, where the two have different tokenizers
    margin: float | None  # in the units of its metric
    plan: Plan | None  # that chose the number of either one's seeds
    expected_seeds: set[Seed]
    is_comparable: bool
    confounds: list[Confound]
    claim: str | None
    # Whether it is meant to hold at each arm's best rates, and any reasons why it does not.
    is_about_tuning: bool
    untuned: list[str]
    paired: Paired | None = None
    baseline_mean: float | None = None  # over the seeds that are paired
    judgement: Judgement | None = None
    is_secondary: bool = False

    def __str__(self) -> str:
        # A verdict gets quoted without the report's notes, so it carries its caveats.
        if self.judgement and self.caveats:
            return f"{self.outcome} ({', '.join(self.caveats)})"
        return self.outcome

    @property
    def both(self) -> tuple[Arm, Arm]:
        return self.arm, self.baseline

    @property
    def is_tuned(self) -> bool:
        """Whether its interval allows for what either arm might gain at its best rates."""
        return self.is_about_tuning and not self.untuned

    @property
    def hashes(self) -> tuple[str, str]:
        return self.arm.hash, self.baseline.hash

    @property
    def outcome(self) -> str:
        if self.is_unstable:
            return "unstable"
        if self.judgement:
            return outcome_in_words(self.judgement, self.metric, bool(self.untuned))
        if not self.is_comparable:
            return "not comparable"
        return "no finished seed in common" if self.arm.is_recorded else "no seed in common"

    @property
    def divergences(self) -> tuple[int, int]:
        """On how many of the comparison's seeds the arm has diverged, and the baseline."""
        ours, theirs = (
            sum(arm.statuses.get(seed) == "diverged" for seed in self.expected_seeds)
            for arm in self.both
        )
        return ours, theirs

    @property
    def is_unstable(self) -> bool:
        """Whether its survivors would favour, or excuse, the side that has diverged more."""
        ours, theirs = self.divergences
        if not self.judgement or ours == theirs:
            return False
        word = outcome_in_words(self.judgement, self.metric, is_untuned=False)
        return word in ("equivalent", "better" if ours > theirs else "worse")

    @property
    def is_decided(self) -> bool:
        return self.judgement is not None and self.judgement.outcome in DECIDED

    @property
    def paired_seeds(self) -> list[Seed]:
        return list(self.paired.by_seed) if self.paired else []

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        return self.judgement.shown_interval if self.judgement else None

    @property
    def seeds_needed(self) -> str:
        if not self.judgement or self.judgement.outcome != "unresolved":
            return ""
        if seeds := self.judgement.seeds_needed:
            return f"about {seeds}"
        return "" if self.needs_trials else f"over {MAX_SEEDS:,}"

    @property
    def needs_trials(self) -> bool:
        """Whether the allowance for tuning is what keeps it open."""
        if not (found := self.judgement) or found.outcome != "unresolved" or not self.is_tuned:
            return False
        is_out_of_reach = not found.seeds_needed and found.paired.as_trained.seeds_needed(
            found.alpha
        )
        return bool(is_out_of_reach or found.blocking_sides())

    @cached_property
    def caveats(self) -> list[str]:
        caveats = [AT_THESE_RATES] if self.untuned and self.is_decided else []
        if self.confounds:
            caveats.append("confounded")
        if self.arm.is_recorded and not is_matched(self.arm, self.baseline):
            caveats.append("unmatched")
        broken = [row for row in (*self.arm.rows, *self.baseline.rows) if row.status in BROKEN]
        for status in BROKEN:
            if status == "diverged" and self.is_unstable:
                ours, theirs = self.divergences
                caveats.append(f"{ours} of {len(self.expected_seeds)} diverged against {theirs}")
            elif number := sum(row.status == status for row in broken):
                caveats.append(f"{number} {status}")
        missing = self.expected_seeds - {row.seed for row in broken} - set(self.paired_seeds)
        # The notes list a recorded arm's missing seeds, so only an interval needs the caveat.
        if missing and (self.interval or not self.arm.is_recorded):
            caveats.append(f"{len(missing)} missing")
        if self.is_secondary:
            caveats.append("secondary")
        return caveats

    @cached_property
    def errors(self) -> Errors | None:
        """The standard errors of a difference in the final validation loss, from two seeds on."""
        is_final_loss = self.metric.name == LOSS and not self.metric.axis
        if not is_final_loss or not self.arm.is_recorded or not self.paired:
            return None
        seeds = self.paired_seeds
        ours, theirs = (
            [run.stretches for run in side.runs if run.record.seed in seeds]
            for side in (self.arm, self.baseline)
        )
        if not self.paired.is_testable or not all([*ours, *theirs]):
            return None
        variance = text_variance(ours, theirs)
        if variance is None:
            return None
        return Errors(self.paired.spread / math.sqrt(len(seeds)), math.sqrt(variance))


def outcome_in_words(judgement: Judgement, metric: Metric, is_untuned: bool) -> str:
    """Say `better` or `worse` where the metric has a known direction, and the arms are tuned."""
    word = WITHOUT_VERDICT.get(judgement.outcome, judgement.outcome)
    if word in ("lower", "higher") and metric.better:
        word = "better" if word == metric.better else "worse"
    return IF_UNTUNED.get(word, word) if is_untuned else word


@dataclass(frozen=True)
class Group:
    """A baseline, and the verdicts against it."""

    baseline: Arm
    metric: Metric
    verdicts: list[Verdict]

    @property
    def arms(self) -> list[Arm]:
        return [self.baseline, *(verdict.arm for verdict in self.verdicts)]

    def values(self, arm: Arm) -> dict[Seed, float]:
        """Returns each seed's value. Between records it is the baseline's plus the paired
        difference, so that two arms' values share the error of interpolating."""
        values = read_values(self.metric, arm)
        if not self.metric.axis:
            return values
        for verdict in self.verdicts:
            if verdict.arm is arm and verdict.paired and verdict.metric == self.metric:
                base, gaps = read_values(self.metric, self.baseline), verdict.paired.by_seed
                values |= {seed: base[seed] + gaps[seed] for seed in gaps.keys() & base.keys()}
        return values


@dataclass(frozen=True)
class Comparison:
    """Every verdict in one metric."""

    results: Results
    pairing: Pairing
    metrics: dict[Arm, Metric]  # by baseline, since each group has its own `common` point
    verdicts: list[Verdict]

    @property
    def metric(self) -> Metric:
        return self.metrics[self.pairing.baselines[0]]

    @cached_property
    def groups(self) -> list[Group]:
        groups = {base: Group(base, metric, []) for base, metric in self.metrics.items()}
        for verdict in self.verdicts:
            groups[verdict.baseline].verdicts.append(verdict)
        return list(groups.values())


def reach_verdicts(
    results: Results,
    pairing: Pairing,
    metrics: Sequence[Metric],
    primary: str | None = None,
    margin: float | None = None,
    tests: Collection[str] = (),
) -> list[Comparison]:
    """Returns a comparison for each metric. The primary one comes first, and `margin` is for it.

    A primary metric is corrected alone, and the others together. With none, all are one family.
    """
    if not primary and any(sweep.plan for sweep in results.sweeps) and Metric() in metrics:
        primary = LOSS  # which the plan has named beforehand
    first, *others = sorted(metrics, key=lambda metric: metric.name != primary)
    main = _compare(results, pairing, first, margin, tests)
    further = [_compare(results, pairing, metric, None, tests) for metric in others]
    if primary:
        return [*_judge_family([main]), *_judge_family(further, is_secondary=True)]
    return _judge_family([main, *further])


def _compare(
    results: Results, pairing: Pairing, metric: Metric, margin: float | None, tests: Collection[str]
) -> Comparison:
    """Take the paired differences in one metric, without judging them yet."""
    groups = {baseline: [baseline] for baseline in pairing.baselines}
    for arm, baseline in pairing.pairs:
        groups[baseline].append(arm)
    metrics = {baseline: at_common_point(metric, arms) for baseline, arms in groups.items()}
    verdicts, count = [], len(pairing.pairs) + len(pairing.absent)
    for arm, base in pairing.pairs:
        verdict = _with_differences(_set_up(results, arm, base, metrics[base], margin, tests))
        if verdict.paired and verdict.is_tuned:
            paired = with_allowances_in(
                verdict.metric, verdict.paired, verdict.both, results.arms, count
            )
            verdict = replace(verdict, paired=paired)
        verdicts.append(verdict)
    if metric.amount and not any(read_values(metric, arm) for arm in results.arms):
        raise SatlabError(
            f"No run has records of {metric.name} on both sides of {metric.amount:g}. "
            f"Try at.{metric.axis}=common."
        )
    return Comparison(results, pairing, metrics, verdicts)


def _judge_family(comparisons: list[Comparison], is_secondary: bool = False) -> list[Comparison]:
    """Judge the differences of all these comparisons, with one correction for their number."""
    family = [v for comparison in comparisons for v in comparison.verdicts if v.is_comparable]
    size = len(family) + sum(len(comparison.pairing.absent) for comparison in comparisons)
    fixed = {id(v): v.paired for v in family if v.paired and not v.plan}
    judgements = dict(zip(fixed, judge(list(fixed.values()), size - len(fixed)), strict=True))
    for verdict in family:
        if verdict.paired and (plan := verdict.plan):
            # Leaving arms out later must not ease the test.
            level = min(planned_level(plan.min, plan.max, size), plan.level)
            judgements[id(verdict)] = judge_look(verdict.paired, level, plan.min)

    def judged(verdict: Verdict) -> Verdict:
        return replace(verdict, judgement=judgements.get(id(verdict)), is_secondary=is_secondary)

    return [
        replace(comparison, verdicts=list(map(judged, comparison.verdicts)))
        for comparison in comparisons
    ]


def _with_differences(verdict: Verdict) -> Verdict:
    if not verdict.is_comparable:
        return verdict
    plan = verdict.plan
    ours, theirs, slack = read_both(verdict.metric, verdict.arm, verdict.baseline)
    if plan and plan.seeds is not None:
        ours = {seed: value for seed, value in ours.items() if seed in plan.seeds}
    if not (paired := pair(ours, theirs, verdict.margin)):
        return verdict
    if plan and len(paired.by_seed) > plan.max:
        raise SatlabError(
            f"{verdict.arm.label} has {len(paired.by_seed)} seeds, and the plan allows at most "
            f"{plan.max}. The rule holds only up to the number that was fixed beforehand."
        )
    baseline_mean = fmean(theirs[seed] for seed in paired.by_seed)
    return replace(verdict, paired=replace(paired, slack=slack), baseline_mean=baseline_mean)


def _set_up(
    results: Results,
    arm: Arm,
    baseline: Arm,
    metric: Metric,
    margin: float | None,
    tests: Collection[str],
) -> Verdict:
    """Gather all that is settled before any difference is taken: unit, margin, plan, confounds."""
    sweeps = list(reversed(results.sweeps))
    ours, theirs = ([s for s in sweeps if _holds(s, side)] for side in (arm, baseline))
    shared = [sweep for sweep in ours if _holds(sweep, baseline)]
    if not margin and metric.name == LOSS:  # A sweep's own margin is in nats.
        margin = next((sweep.margin for sweep in shared or sweeps if sweep.margin), None)
    plan = _plan_of(shared[:1] or [*ours, *theirs]) or results.plan
    expected = _expected_seeds(arm, baseline, plan, any(sweep.plan for sweep in theirs))
    is_comparable, confounds = True, []
    if arm.is_recorded:
        same_tokens, same_text = same_validation(arm, baseline)
        if metric.name == LOSS and same_text and not same_tokens:
            metric, margin = replace(metric, name=BITS), margin and _in_bits(margin, baseline)
        if metric.needs_same_text:
            is_comparable = same_tokens or (metric.name == BITS and same_text)
        intended = {*tests, *(key for sweep in ours for key in sweep.tests)}
        confounds = find_confounds(arm, baseline, metric, intended)
    claim = _claim(shared, arm, baseline)
    is_about = is_about_tuning((arm, baseline), metric)
    untuned = why_untuned((arm, baseline), metric) if is_about else []
    settled = margin, plan, expected, is_comparable, confounds, claim, is_about, untuned
    return Verdict(arm, baseline, metric, *settled)


def _holds(sweep: Sweep, arm: Arm) -> bool:
    return any(role.arm_hash == arm.hash for role in sweep.roles)


def _plan_of(sweeps: Sequence[Sweep]) -> Plan | None:
    for sweep in sweeps:
        if plan := sweep.plan:
            return Plan(plan.min, plan.max, plan.seeds, plan.level, sweep.margin)
    return None


def _expected_seeds(
    arm: Arm, baseline: Arm, plan: Plan | None, is_baseline_planned: bool
) -> set[Seed]:
    """Returns the seeds that should be paired. A planned baseline has more, for other arms."""
    ours, theirs = set(arm.statuses), list(baseline.statuses)
    if not plan:
        return ours if is_baseline_planned else ours.union(theirs)
    if plan.seeds is not None:
        return ours.intersection(theirs, plan.seeds)
    # The plan's seeds are unknown, so expect the baseline's up to the last one that the arm has.
    with suppress(TypeError):  # Seeds of several types keep the table's order.
        theirs = sorted(theirs)
    last = max((n for n, seed in enumerate(theirs, start=1) if seed in ours), default=0)
    return ours.union(theirs[:last])


def _claim(sweeps: Sequence[Sweep], arm: Arm, baseline: Arm) -> str | None:
    """Returns what a sweep claims of the arm, if this is that sweep's own baseline."""
    names = [arm.label, *(name for role in arm.roles for name in (role.label, role.name))]
    claiming = (s for s in sweeps if s.baseline in {role.name for role in baseline.roles})
    return next((s.claims[name] for s in claiming for name in names if name in s.claims), None)


def _in_bits(nats: float, baseline: Arm) -> float | None:
    """Convert nats per token to bits per byte, at the baseline's rate."""
    losses, bits = baseline.final(LOSS), baseline.final(BITS)
    return nats * fmean(bits.values()) / fmean(losses.values()) if losses else None
