"""Each arm against its baseline, and what a reader must know before trusting the result."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from satlab.errors import SatlabError
from satlab.runs.sweeps import Sweep
from satlab.study.arms import Arm
from satlab.study.confounds import Confound, find_confounds
from satlab.study.differences import is_matched
from satlab.study.metric import BITS, LOSS, Metric
from satlab.study.statistics import MAX_SEEDS, Judgement, judge, pair

WITHOUT_VERDICT = {
    "one seed": "no verdict from one seed",
    "no variation": "no verdict, since every seed gives the same difference",
}


@dataclass(frozen=True)
class Row:
    arm: Arm
    baseline: Arm
    metric: Metric  # bits per byte, where the two have different tokenizers
    is_comparable: bool
    confounds: list[Confound]
    claim: str | None
    margin: float | None  # in the units of its metric
    judgement: Judgement | None = None

    @property
    def outcome(self) -> str:
        if not self.judgement:
            return "no finished seed in common" if self.is_comparable else "not comparable"
        outcome = self.judgement.outcome
        if outcome in ("lower", "higher") and self.metric.better:
            return "better" if outcome == self.metric.better else "worse"
        return WITHOUT_VERDICT.get(outcome, outcome)

    @property
    def verdict(self) -> str:
        """The verdict has its caveats in it, since it gets quoted without the notes."""
        if not self.judgement:
            return self.outcome
        caveats = ["confounded"] if self.confounds else []
        if not is_matched(self.arm, self.baseline):
            caveats.append("unmatched")
        statuses = [*self.arm.statuses.values(), *self.baseline.statuses.values()]
        caveats += [f"{n} {end}" for end in ("diverged", "failed") if (n := statuses.count(end))]
        return self.outcome + (f" ({', '.join(caveats)})" if caveats else "")

    @property
    def seeds_needed(self) -> str:
        if not self.judgement or self.judgement.outcome != "unresolved":
            return ""
        return f"about {n}" if (n := self.judgement.seeds_needed) else f"over {MAX_SEEDS:,}"


@dataclass(frozen=True)
class Group:
    baseline: Arm
    metric: Metric
    rows: list[Row]

    @property
    def arms(self) -> list[Arm]:
        return [self.baseline, *(row.arm for row in self.rows)]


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
    notes: list[str]

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]


def compare(
    arms: list[Arm],
    sweeps: Sequence[Sweep],
    by_baseline: dict[Arm, list[Arm]],
    metric: Metric,
    margin: float | None = None,
    tests: Collection[str] = (),
) -> Comparison:
    groups = []
    for baseline, others in by_baseline.items():
        own = metric.settled([baseline, *others])
        groups.append(
            Group(
                baseline, own, [_row(arm, baseline, own, sweeps, margin, tests) for arm in others]
            )
        )
    if metric.amount and not any(metric.values(arm) for arm in arms):
        raise SatlabError(
            f"No run has records of {metric.name} on both sides of {metric.amount:g}. "
            f"Try at.{metric.axis}=common."
        )
    rows = [row for group in groups for row in group.rows if row.is_comparable]
    pairs = {
        id(r): pair(r.metric.values(r.arm), r.metric.values(r.baseline), r.margin) for r in rows
    }
    family = {key: paired for key, paired in pairs.items() if paired}
    absent = list(_absent(arms, sweeps, groups))
    pending = len(pairs) - len(family) + len(absent)
    judgements = dict(zip(family, judge(list(family.values()), pending), strict=True))
    groups = [
        replace(group, rows=[replace(row, judgement=judgements.get(id(row))) for row in group.rows])
        for group in groups
    ]
    notes = [note for group in groups for note in _notes(group)]
    for planned in (sweep.margin for sweep in sweeps if sweep.margin and metric.name == LOSS):
        if margin and margin != planned:
            notes.append(
                f"The sweep fixed a margin of {planned:g}, and this comparison uses another."
            )
    return Comparison(arms, sweeps, groups, absent, list(dict.fromkeys(notes)))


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
    return Row(arm, baseline, metric, bool(is_comparable), confounds, claim, margin)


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


def _notes(group: Group) -> Iterator[str]:
    baseline = group.baseline
    for row in group.rows:
        both = f"{row.arm.label} and {baseline.label}"
        if not row.is_comparable:
            yield (
                f"{both} are scored on other tokens (another text, tokenizer or masking), so they "
                "are not compared."
            )
        elif row.metric != group.metric:
            yield f"{both} have different tokenizers, so their difference is in bits per byte."
        if row.judgement and len(row.judgement.paired.by_seed) < len(row.arm.statuses):
            seeds = ", ".join(map(str, row.judgement.paired.by_seed))
            yield f"{row.arm.label}: the difference uses only the seeds in common: {seeds}."
    for arm in group.arms:
        yield from _arm_notes(arm, group.metric)
    rates = {arm.first.definition["optim"]["lr"] for arm in group.arms}
    if group.rows and len(rates) == 1 and not any(arm.tuning for arm in group.arms):
        yield f"Arms share the untuned optim.lr={rates.pop():g}, which may suit one of them better."
    if group.metric.axis:
        yield (
            "A value between two records is interpolated. A run that is read before its end has "
            "not finished its schedule, and so looks worse than one trained for that budget."
        )


def _arm_notes(arm: Arm, metric: Metric) -> Iterator[str]:
    if arm.audit_gap:
        yield arm.audit_gap
    uniform = math.log(arm.first.definition["model"]["vocab_size"])
    if poor := [str(seed) for seed, loss in Metric().values(arm).items() if loss > uniform]:
        yield f"{arm.label} ended worse than a uniform guess on seed {', '.join(poor)}."
    values = metric.values(arm)
    lacking = {
        seed: f"no {metric.name}" if status == "finished" else status
        for seed, status in arm.statuses.items()
        if seed not in values
    }
    if lacking:
        seeds = ", ".join(f"seed {seed} ({why})" for seed, why in lacking.items())
        flatters = ""
        if "diverged" in lacking.values():
            flatters = " Leaving out a diverged run flatters the arm."
        yield f"{arm.label}: the figures leave out {seeds}.{flatters}"
