"""Each arm against its baseline, and what a reader must know before trusting the result."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from satlab.errors import SatlabError
from satlab.runs.sweeps import SeedPlan, Sweep
from satlab.study.arms import Arm
from satlab.study.confounds import Confound, find_confounds
from satlab.study.contrast import Contrast
from satlab.study.differences import is_matched
from satlab.study.metric import BITS, BROKEN, LOSS, Metric
from satlab.study.midway import read_both
from satlab.study.sequential import judge_look, level_of_each_look
from satlab.study.statistics import ALPHA, Judgement, Paired, judge, pair


@dataclass(frozen=True)
class Row:
    arm: Arm
    baseline: Arm
    metric: Metric  # bits per byte, where the two have different tokenizers
    is_comparable: bool
    confounds: list[Confound]
    claim: str | None
    margin: float | None  # in the units of its metric
    plan: SeedPlan | None  # that chose the number of either one's seeds
    has_planned_baseline: bool
    paired: Paired | None = None
    baseline_mean: float | None = None
    judgement: Judgement | None = None
    is_secondary: bool = False

    @property
    def hashes(self) -> tuple[str, str]:
        return self.arm.first.arm_hash, self.baseline.first.arm_hash

    @property
    def expected_seeds(self) -> set[int]:
        """Under a plan, a baseline has further seeds for the sake of other arms."""
        ours, theirs = set(self.arm.statuses), set(self.baseline.statuses)
        if self.plan:
            return ours & theirs & set(self.plan.seeds)
        return ours if self.has_planned_baseline else ours | theirs

    @property
    def contrast(self) -> Contrast:
        return Contrast(
            self.arm.label,
            self.baseline.label,
            self.metric,
            self.judgement,
            self.baseline_mean,
            self.margin,
            list(self._caveats()),
            self.claim,
            Contrast.obstacle if self.is_comparable else "not comparable",
        )

    def _caveats(self) -> Iterator[str]:
        if self.confounds:
            yield "confounded"
        if not is_matched(self.arm, self.baseline):
            yield "unmatched"
        sides = (self.arm.statuses, self.baseline.statuses)
        for end in BROKEN:
            if number := sum(status == end for side in sides for status in side.values()):
                yield f"{number} {end}"
        if self.paired and self.judgement and self.judgement.interval:
            broken = {seed for side in sides for seed, status in side.items() if status in BROKEN}
            if missing := self.expected_seeds - broken - self.paired.by_seed.keys():
                yield f"{len(missing)} missing"
        if self.is_secondary:
            yield "secondary"


@dataclass(frozen=True)
class Group:
    baseline: Arm
    metric: Metric
    rows: list[Row]

    @property
    def arms(self) -> list[Arm]:
        return [self.baseline, *(row.arm for row in self.rows)]

    def values(self, arm: Arm) -> dict[int, float]:
        """Each seed's value. Between records it is the baseline's plus the paired difference, so
        that two arms' values share the error of interpolating."""
        values = self.metric.values(arm)
        for row in self.rows:
            if row.arm is arm and row.paired and row.metric == self.metric and self.metric.axis:
                base, gaps = self.metric.values(self.baseline), row.paired.by_seed
                values |= {seed: base[seed] + gaps[seed] for seed in gaps.keys() & base.keys()}
        return values


class Absent(NamedTuple):
    """An arm that a sweep asked for, and that is in no comparison."""

    label: str
    reason: str
    claim: str | None


@dataclass(frozen=True)
class Comparison:
    arms: list[Arm]
    sweeps: Sequence[Sweep]
    groups: list[Group]
    absent: list[Absent]

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    @property
    def contrasts(self) -> list[Contrast]:
        return [row.contrast for row in self.rows]


def pair_up(
    arms: list[Arm],
    sweeps: Sequence[Sweep],
    by_baseline: dict[Arm, list[Arm]],
    metric: Metric,
    margin: float | None = None,
    tests: Collection[str] = (),
) -> Comparison:
    """The differences in one metric, which are not yet judged."""
    groups = []
    for baseline, others in by_baseline.items():
        own = metric.settled([baseline, *others])
        rows = [_paired(_row(arm, baseline, own, sweeps, margin, tests)) for arm in others]
        groups.append(Group(baseline, own, rows))
    if metric.amount and not any(metric.values(arm) for arm in arms):
        raise SatlabError(
            f"No run has records of {metric.name} on both sides of {metric.amount:g}. "
            f"Try at.{metric.axis}=common."
        )
    return Comparison(arms, sweeps, groups, list(_absent(arms, sweeps, groups)))


def judge_together(
    comparisons: Sequence[Comparison], is_secondary: bool = False
) -> list[Comparison]:
    """Judge all their differences as one family."""
    rows = [row for one in comparisons for row in one.rows if row.is_comparable]
    size = len(rows) + sum(len(one.absent) for one in comparisons)
    fixed = {id(row): row.paired for row in rows if row.paired and not row.plan}
    judgements = dict(zip(fixed, judge(list(fixed.values()), size - len(fixed)), strict=True))
    for row in rows:
        if row.paired and (plan := row.plan):
            level = level_of_each_look(plan.min, plan.max, ALPHA / size)
            level = min(level, plan.level)  # Leaving arms out later must not ease the test.
            judgements[id(row)] = judge_look(row.paired, level, plan.min)

    def judged(group: Group) -> Group:
        rows = [
            replace(row, judgement=judgements.get(id(row)), is_secondary=is_secondary)
            for row in group.rows
        ]
        return replace(group, rows=rows)

    return [replace(one, groups=list(map(judged, one.groups))) for one in comparisons]


def _paired(row: Row) -> Row:
    if not row.is_comparable:
        return row
    ours, theirs, slack = read_both(row.metric, row.arm, row.baseline)
    if row.plan:
        ours = {seed: value for seed, value in ours.items() if seed in row.plan.seeds}
    if not (paired := pair(ours, theirs, row.margin)):
        return row
    baseline_mean = fmean(theirs[seed] for seed in paired.by_seed)
    return replace(row, paired=replace(paired, slack=slack), baseline_mean=baseline_mean)


def _row(
    arm: Arm,
    baseline: Arm,
    metric: Metric,
    sweeps: Sequence[Sweep],
    margin: float | None,
    tests: Collection[str],
) -> Row:
    own = [sweep for sweep in reversed(sweeps) if _holds(sweep, arm)]
    shared = [sweep for sweep in own if _holds(sweep, baseline)]
    if not margin and metric.name == LOSS:  # a sweep's own is in nats
        margin = next((sweep.margin for sweep in shared or reversed(sweeps) if sweep.margin), None)
    ours, theirs = arm.first, baseline.first
    same_masking = ours.definition.get("mask_documents") == theirs.definition.get("mask_documents")
    same_tokens = same_masking and ours.val_fingerprint == theirs.val_fingerprint
    same_text = (
        same_masking
        and ours.val_text_fingerprint
        and ours.val_text_fingerprint == theirs.val_text_fingerprint
    )
    if metric.name == LOSS and same_text and not same_tokens:
        metric, margin = replace(metric, name=BITS), margin and _in_bits(margin, baseline)
    is_comparable = same_tokens or not metric.needs_same_text or (metric.name == BITS and same_text)
    names = [arm.label, *(name for role in arm.roles for name in (role.label, role.name))]
    # A claim is about the sweep's own baseline.
    claiming = (one for one in shared if one.baseline in {role.name for role in baseline.roles})
    claim = next(
        (one.claims[name] for one in claiming for name in names if name in one.claims), None
    )
    confounds = find_confounds(
        arm, baseline, metric, {*tests, *(k for one in own for k in one.tests)}
    )
    involved = (*shared, *own, *(one for one in reversed(sweeps) if _holds(one, baseline)))
    plan = next((sweep.plan for sweep in shared[:1] or involved if sweep.plan), None)
    is_planned = any(sweep.plan and _holds(sweep, baseline) for sweep in sweeps)
    return Row(
        arm, baseline, metric, bool(is_comparable), confounds, claim, margin, plan, is_planned
    )


def _holds(sweep: Sweep, arm: Arm) -> bool:
    return any(role.arm_hash == arm.first.arm_hash for role in sweep.roles)


def _in_bits(nats: float, baseline: Arm) -> float | None:
    """Convert nats per token to bits per byte, at the baseline's rate."""
    losses, bits = Metric().values(baseline), Metric(BITS).values(baseline)
    return nats * fmean(bits.values()) / fmean(losses.values()) if losses else None


def _absent(
    arms: Sequence[Arm], sweeps: Sequence[Sweep], groups: Sequence[Group]
) -> Iterator[Absent]:
    known = {arm.first.arm_hash for arm in arms}
    for sweep in sweeps:
        for role in sweep.roles:
            if role.arm_hash not in known:
                known.add(role.arm_hash)
                claim = sweep.claims.get(role.label) or sweep.claims.get(role.name)
                yield Absent(role.label, role.held_back or "it has no run yet", claim)
    placed = {arm for group in groups for arm in group.arms}
    yield from (
        Absent(arm.label, "its baseline has no run", None) for arm in arms if arm not in placed
    )
