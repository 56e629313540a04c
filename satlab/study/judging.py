"""Take each arm's differences from its baseline, and judge them with all that a study has tried."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from satlab.errors import SatlabError
from satlab.runs.ledger import begun_seeds
from satlab.runs.sweeps import Sweep, read_sweeps
from satlab.study.allowance import (
    is_about_tuning,
    why_it_may_catch_up,
    why_untuned,
    with_allowances_in,
)
from satlab.study.baselines import Pairing, pairing_of, planned_pairs
from satlab.study.confounds import find_confounds
from satlab.study.differences import have_equal_time, same_validation, timing_error
from satlab.study.from_runs import from_runs
from satlab.study.interpolation import at_common_point, nats_per_log_step, read_both, read_values
from satlab.study.looks import Design, Looks, pair_key, read_looks, record_look
from satlab.study.obstacles import why_no_verdict
from satlab.study.results import BITS, LOSS, Arm, Metric, Plan, Results, Seed
from satlab.study.signs import Signs
from satlab.study.statistics import PLANNED_ALPHA, Rule, judge, pair
from satlab.study.verdicts import Comparison, Verdict


def look(study: Path, sweep: Sweep) -> list[Verdict]:
    """Returns the verdict so far of each of the sweep's pairs that has runs."""
    results = from_runs(study, [*read_sweeps(study), sweep])
    (comparison,) = reach_verdicts(results, pairing_of(results, planned_pairs(sweep)), [Metric()])
    return comparison.verdicts


def reach_verdicts(
    results: Results,
    pairing: Pairing,
    metrics: Sequence[Metric],
    primary: str | None = None,
    margin: float | None = None,
    tests: Collection[str] = (),
) -> list[Comparison]:
    """Returns a comparison for each metric, and records in a study that they have been seen.

    The `primary` metric comes first, and `margin` is for it. If it was named beforehand, it is
    corrected alone, and the others together. Otherwise all are one family.
    """
    # Only a hash tells a pair again at a later look, so an outside table has no record.
    looks = read_looks(results.path) if results.is_recorded else Looks()
    tried = set(looks.tried(but={arm.hash for arm in results.superseded}))
    if not primary and any(sweep.plan for sweep in results.sweeps):
        primary = LOSS  # which the plan has named beforehand
    first, *others = sorted(metrics, key=lambda metric: metric.name != primary)
    comparisons = [compare_in(first, results, pairing, looks, margin, tests)]
    comparisons += [compare_in(metric, results, pairing, looks, None, tests) for metric in others]
    named = looks.primary
    wanted = first.key if first.name == primary else primary
    if not named and all(metric == wanted for _, metric in tried):  # Nothing else has been seen.
        named = wanted
    keys = {metric for _, metric in tried} | {comparison.asked.key for comparison in comparisons}
    secondary = keys - {named} if named else set()
    judged: dict[Metric, Comparison] = {}
    for family in (keys - secondary, secondary):
        own = [comparison for comparison in comparisons if comparison.asked.key in family]
        earlier = {(key, metric) for key, metric in tried if metric in family}
        judged |= {c.asked: c for c in _judge_family(own, earlier, family is secondary)}
    comparisons = [judged[comparison.asked] for comparison in comparisons]
    if results.is_recorded:
        seen = [
            (pair_key(verdict), Design.of(verdict, [comparison.asked.key]))
            for comparison in comparisons
            for verdict in comparison.verdicts
            if verdict.interval
        ]
        if seen:
            record_look(results.path, seen, named)
    return comparisons


def compare_in(
    asked: Metric,
    results: Results,
    pairing: Pairing,
    looks: Looks,
    margin: float | None,
    tests: Collection[str],
) -> Comparison:
    """Take the paired differences in one metric, without judging them yet."""
    groups = {baseline: [baseline] for baseline in pairing.baselines}
    for arm, baseline in pairing.pairs:
        groups[baseline].append(arm)
    metric = asked
    is_loss = asked.name == LOSS and results.is_recorded
    if is_loss and any(same_validation(*both) == (False, True) for both in pairing.pairs):
        metric = replace(asked, name=BITS)  # The same text has other tokens.
    metrics = {base: at_common_point(metric.for_arm(base), arms) for base, arms in groups.items()}
    verdicts, count = [], len(pairing.pairs) + len(pairing.absent)
    for arm, base in pairing.pairs:
        verdict = _set_up(results, arm, base, metrics[base], tests)
        own_margin = margin or (verdict.margin if asked.name == LOSS else None)
        if verdict.is_on_task:
            own_margin = None  # No few seeds could show that two shares are close.
        elif own_margin and metric != asked:
            own_margin = _in_bits(own_margin, base)
        verdict = _with_differences(replace(verdict, margin=own_margin))
        if paired := verdict.paired:
            if paired.is_exact:
                verdict = replace(verdict, is_about_tuning=False, untuned=[])
            if verdict.is_tuned:
                paired = with_allowances_in(
                    verdict.metric, paired, verdict.both, results.arms, count
                )
            verdict = replace(verdict, paired=replace(paired, rule=_rule(verdict, looks)))
        verdicts.append(verdict)
    if metric.amount and not any(read_values(metric.for_arm(arm), arm) for arm in results.arms):
        raise SatlabError(
            f"No run has records of {metric.name} on both sides of {metric.amount:g}. "
            f"Try at.{metric.axis}=common."
        )
    return Comparison(results, pairing, metrics, verdicts, asked)


def _rule(verdict: Verdict, looks: Looks) -> Rule:
    plan = verdict.plan
    if not verdict.arm.is_recorded:
        return Rule("planned", PLANNED_ALPHA, plan.min, plan.max) if plan else Rule()
    ours, theirs = (arm.statuses for arm in verdict.both)
    shared = verdict.expected_seeds & ours.keys() & theirs.keys()
    diverged = [seed for seed in shared if "diverged" in (ours[seed], theirs[seed])]
    design = looks.pairs.get(pair_key(verdict)) or Design.of(verdict)
    return design.rule([*verdict.paired_seeds, *diverged])


def _judge_family(
    comparisons: list[Comparison], earlier: set[tuple[str, str]], is_secondary: bool
) -> list[Comparison]:
    """Judge the differences of all these comparisons, with one correction for their number."""
    if not comparisons:
        return []
    family = [v for comparison in comparisons for v in comparison.verdicts if v.is_comparable]
    size = sum(verdict.is_tested for verdict in family) + _others_tried(comparisons, earlier)
    paired = {id(verdict): verdict.paired for verdict in family if verdict.paired}
    pending = size - sum(not own.is_exact for own in paired.values())
    judgements = dict(zip(paired, judge(list(paired.values()), pending), strict=True))

    def judged(verdict: Verdict) -> Verdict:
        judgement = judgements.get(id(verdict))
        verdict = replace(
            verdict, judgement=judgement, is_secondary=is_secondary and not verdict.is_exact
        )
        if verdict.is_about_tuning and (loser := verdict.loser_of_task):
            return replace(verdict, untuned=[*verdict.untuned, *why_it_may_catch_up(loser)])
        return verdict

    return [
        replace(comparison, verdicts=list(map(judged, comparison.verdicts)), family_size=size)
        for comparison in comparisons
    ]


def _others_tried(comparisons: list[Comparison], earlier: set[tuple[str, str]]) -> int:
    """Count the comparisons of earlier commands, and one for each arm that has had none."""
    results, pairing = comparisons[0].results, comparisons[0].pairing
    comparisons = [
        c for c in comparisons if not c.asked.is_size or any(v.is_tested for v in c.verdicts)
    ]
    if not results.is_recorded:
        return len(comparisons) * len(pairing.absent)
    now = {(pair_key(v), c.asked.key) for c in comparisons for v in c.verdicts}
    kept = {arm.hash for arm in (*results.arms, *results.superseded, *results.retired)}
    left_out = {absent.hash for absent in pairing.absent} | {
        arm.hash for arm in results.retired if arm.has_results
    }
    left_out |= begun_seeds(results.path).keys() - kept
    seen = {(arm_hash, metric) for key, metric in earlier for arm_hash in key.split("/")}
    unseen = {(arm_hash, c.asked.key) for arm_hash in left_out for c in comparisons} - seen
    return len(earlier - now) + len(unseen)


def _with_differences(verdict: Verdict) -> Verdict:
    if not verdict.is_comparable:
        return verdict
    if obstacle := why_no_verdict(verdict.both, verdict.metric):
        own = verdict.baseline.final(verdict.metric.name).values()
        return replace(verdict, obstacle=obstacle, baseline_mean=fmean(own) if own else None)
    plan = verdict.plan
    ours, theirs, slack = read_both(verdict.metric, verdict.arm, verdict.baseline)
    if plan and plan.seeds is not None:
        ours = {seed: value for seed, value in ours.items() if seed in plan.seeds}
    if not (paired := pair(ours, theirs, verdict.margin)):
        return verdict
    if verdict.is_on_task:
        paired = Signs(paired.by_seed)
    if plan and len(paired.by_seed) > plan.max:
        raise SatlabError(
            f"{verdict.arm.label} has {len(paired.by_seed)} seeds, and the plan allows at most "
            f"{plan.max}. The rule holds only up to the number that was fixed beforehand."
        )
    baseline_mean = fmean(theirs[seed] for seed in paired.by_seed)
    slack += _timing_slack(verdict)
    paired = replace(paired, slack=slack, is_exact=_is_exact(verdict.metric, ours, theirs))
    return replace(verdict, paired=paired, baseline_mean=baseline_mean)


def _timing_slack(verdict: Verdict) -> float:
    """An error in the timing gives every seed too many steps or too few, so no seed reveals it."""
    metric, (arm, baseline) = verdict.metric, verdict.both
    is_final_loss = metric.name in (LOSS, BITS) and not metric.axis
    if not is_final_loss or not have_equal_time(arm, baseline) or arm.tokens == baseline.tokens:
        return 0.0
    nats = timing_error(arm, baseline) * max(map(nats_per_log_step, verdict.both))
    return nats if metric.name == LOSS else _in_bits(nats, baseline) or 0.0


def _is_exact(metric: Metric, *sides: dict[Seed, float]) -> bool:
    """A size must be the same on every seed. A single seed shows that only for satlab's own."""
    is_shown = metric.is_of_inference or all(len(side) > 1 for side in sides)
    return metric.is_size and is_shown and all(len(set(side.values())) == 1 for side in sides)


def _set_up(
    results: Results, arm: Arm, baseline: Arm, metric: Metric, tests: Collection[str]
) -> Verdict:
    """Gather all that is settled before any difference is taken. The margin is the sweep's."""
    sweeps = list(reversed(results.sweeps))
    ours, theirs = ([s for s in sweeps if _holds(s, side)] for side in (arm, baseline))
    shared = [sweep for sweep in ours if _holds(sweep, baseline)]
    margin = next((sweep.margin for sweep in shared or sweeps if sweep.margin), None)
    plan = _plan_of(shared[:1] or [*ours, *theirs]) or results.plan
    expected = _expected_seeds(arm, baseline, plan, any(sweep.plan for sweep in theirs))
    is_comparable, confounds = True, []
    if arm.is_recorded:
        same_tokens, same_text = same_validation(arm, baseline)
        if metric.needs_same_text:
            is_comparable = same_tokens or (metric.stem == BITS and same_text)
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
            return Plan(plan.min, plan.max, plan.seeds, sweep.margin)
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
