"""What a reader of a comparison should know, beyond its confounds."""

import math
from collections.abc import Iterator
from pathlib import Path

from satlab.runs.ledger import LEDGER, begun_seeds
from satlab.study.arms import Arm
from satlab.study.comparison import Comparison, Group, Row
from satlab.study.execution import ROUNDING_KEYS, execution_differences
from satlab.study.looks import Design, first_designs, has_changed
from satlab.study.metric import LOSS, Metric
from satlab.study.text_error import errors_of


def notes_on(study: Path, comparison: Comparison, margin: float | None) -> list[str]:
    """`margin` is the one that the user has asked for. This counts as a look at the study."""
    notes = [
        *_changed_designs(study, comparison),
        *_removed_arms(study, comparison),
        *(note for group in comparison.groups for note in _group_notes(group)),
    ]
    if margin and comparison.groups[0].metric.name == LOSS:
        for planned in (sweep.margin for sweep in comparison.sweeps if sweep.margin):
            if margin != planned:
                notes.append(
                    f"The sweep fixed a margin of {planned:g}, and this comparison uses another."
                )
    return list(dict.fromkeys(notes))


def look_at(study: Path, comparison: Comparison) -> list[Row]:
    """Record the look. Returns the rows whose design has changed since their first one."""
    rows = {"/".join(sorted(r.hashes)): r for r in comparison.rows if r.contrast.interval}
    now = {key: _design(row, comparison) for key, row in rows.items()}
    first = first_designs(study, now)
    return [row for key, row in rows.items() if has_changed(first[key], now[key])]


def _design(row: Row, comparison: Comparison) -> Design:
    if not (plan := row.plan):
        return {"seeds": sorted(row.arm.statuses.keys() & row.baseline.statuses.keys())}
    margin = next(sweep.margin for sweep in comparison.sweeps if sweep.plan is plan)
    return {"plan": [plan.first, plan.min, plan.max, margin]}


def _changed_designs(study: Path, comparison: Comparison) -> Iterator[str]:
    if labels := dict.fromkeys(row.arm.label for row in look_at(study, comparison)):
        yield (
            f"The study grew, or its plan changed, after an earlier comparison of "
            f"{', '.join(labels)}. So the 5% limit on false verdicts no longer holds. To add seeds "
            "until a verdict appears, plan that beforehand with seeds.max=N, in a new study and "
            "on new seeds (seeds.first=K)."
        )


def _removed_arms(study: Path, comparison: Comparison) -> Iterator[str]:
    known = {arm.first.arm_hash for arm in comparison.arms}
    if removed := sorted(begun_seeds(study).keys() - known):
        yield (
            f"Every run of the arms with these hashes has been removed: {', '.join(removed)}. "
            "Leaving arms out after seeing their results makes a false verdict more likely."
        )


def _group_notes(group: Group) -> Iterator[str]:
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
        if row.judgement and row.arm.statuses.keys() - row.judgement.paired.by_seed.keys():
            seeds = ", ".join(map(str, row.judgement.paired.by_seed))
            yield f"{row.arm.label}: the difference uses only the seeds in common: {seeds}."
        if _may_rest_on_its_text(row):
            yield (
                f"{row.arm.label}: the verdict against {baseline.label} may not hold on other "
                "text, since two standard errors from the text would change it. Validate on more."
            )
        if not row.metric.is_of_speed:
            found = execution_differences(row.arm, baseline)
            if ways := [str(one) for one in found if one.key in ROUNDING_KEYS]:
                yield f"{both} ran with another {' and '.join(ways)}, and so with other rounding."
    for arm in group.arms:
        yield from _arm_notes(arm, group.metric)
    rates = {arm.first.definition["optim"]["lr"] for arm in group.arms}
    if group.rows and len(rates) == 1 and not any(arm.tuning for arm in group.arms):
        yield f"Arms share the untuned optim.lr={rates.pop():g}, which may suit one of them better."
    if group.metric.axis:
        yield (
            "A value between two records is interpolated, from the records that both runs have "
            "if there are such. Each interval is widened by the error that this may leave. A run "
            "that is read before its end has not finished its schedule, and so looks worse than "
            "one trained for that budget."
        )


def _may_rest_on_its_text(row: Row) -> bool:
    if not row.judgement or not (errors := errors_of(row)):
        return False
    size = abs(row.judgement.paired.mean)
    if row.judgement.outcome == "equivalent" and row.margin:
        return size + 2 * errors.text > row.margin
    return row.judgement.outcome in ("lower", "higher") and size < 2 * errors.text


def _arm_notes(arm: Arm, metric: Metric) -> Iterator[str]:
    if arm.audit_gap:
        yield arm.audit_gap
    audits = [run.record.audit for run in arm.runs if run.record.audit]
    if faults := [audit.cache_fault for audit in audits if audit.cache_fault]:
        yield f"{arm.label} has a faulty cache, and is decoded without it. {faults[0]}"
    if arm.tuning and arm.tuning.carried_from:
        rule = arm.config.param.name
        how = "with no rule to scale them" if rule == "standard" else f"under param={rule}"
        yield f"{arm.label} has the values that were tuned for {arm.tuning.carried_from}, {how}."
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
        if "removed" in lacking.values():
            flatters += f" To forget a removed run, delete its entry in the study's {LEDGER}/."
        yield f"{arm.label}: the figures leave out {seeds}.{flatters}"
