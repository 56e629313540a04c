"""What the report says in words."""

import shlex
from collections.abc import Iterator
from statistics import fmean

from satlab.runs.folder import CONFIG_FILE
from satlab.study.comparison import Absent, Comparison, Row
from satlab.study.scaling import Scaling

RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "lower": "is lower than",
    "higher": "is higher than",
    "equivalent": "is equivalent to",
    "unresolved": "cannot be told from",
}


def sentence(row: Row) -> str:
    arm, baseline, judgement = row.arm.label, row.baseline.label, row.judgement
    if not judgement:
        return f"{arm} against {baseline}: {row.outcome}."
    paired, caveats = judgement.paired, row.verdict.removeprefix(row.outcome)
    difference = f"Its {row.metric} differs by {paired.mean:+.4f}"
    if (theirs := fmean(map(row.metric.values(row.baseline).__getitem__, paired.by_seed))) > 0:
        difference += f", or {paired.mean / theirs:+.2%}"
    if not judgement.interval:
        return f"{arm} against {baseline}: {row.verdict}. {difference}."
    low, high = judgement.interval
    within = (
        f", within {paired.margin:.3g} by two one-sided tests"
        if row.outcome == "equivalent"
        else ""
    )
    needed = f" A verdict would take {row.seeds_needed} seeds." if row.seeds_needed else ""
    return (
        f"{arm} {RELATIONS[row.outcome]} {baseline}{within}{caveats}. {difference}. Over "
        f"{len(paired.by_seed)} seeds, the interval is {low:+.4f} to {high:+.4f}.{needed}"
    )


def absence(absent: Absent) -> str:
    return f"{absent.label} has no verdict, since {absent.reason}."


def method(comparison: Comparison) -> str:
    margins = " or ".join(dict.fromkeys(f"{r.margin:.3g}" for r in comparison.rows if r.margin))
    margin = "No margin is set, so no arm can be equivalent."
    if margins:
        margin = f"Equivalent means within {margins}, by two one-sided tests."
    return (
        "Differences are arm minus baseline, paired by seed. Intervals are Student's t, at 95% or\n"
        "wider, as Holm's correction for the number of comparisons sets them. Unresolved does not\n"
        f"mean equal. {margin}"
    )


def confound_lines(comparison: Comparison) -> list[str]:
    return [
        f"{row.arm.label} against {row.baseline.label}: {'; '.join(map(str, row.confounds))}."
        for row in comparison.rows
        if row.confounds
    ] or ["None found."]


def scaling_notes(scaling: Scaling) -> Iterator[str]:
    for curve in scaling.curves:
        if curve.refusal:
            yield f"{curve.name} has no scaling fit: {curve.refusal}."
        elif curve.is_at_bound:
            yield f"The fit of {curve.name} ends at a bound, so its parameters have no interval."


def commands(comparison: Comparison) -> list[str]:
    """The commands that train the study again."""
    planned = {
        (r.arm_hash, seed) for one in comparison.sweeps for r in one.roles for seed in r.seeds
    }
    return [sweep.command for sweep in comparison.sweeps] + [
        shlex.join(["satlab", "train", "--config", str(run.folder.path / CONFIG_FILE)])
        for arm in comparison.arms
        for run in arm.runs
        if (run.record.arm_hash, run.record.seed) not in planned
    ]
