"""What the report says in words."""

import shlex
from collections.abc import Iterator, Sequence

from satlab.runs.folder import CONFIG_FILE
from satlab.study.comparison import Absent, Comparison
from satlab.study.contrast import Contrast
from satlab.study.metric import BITS
from satlab.study.scaling import Scaling

RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "lower": "is lower than",
    "higher": "is higher than",
    "equivalent": "is equivalent to",
    "unresolved": "does not differ significantly from",
}


def sentence(contrast: Contrast) -> str:
    arm, baseline, judgement = contrast.arm, contrast.baseline, contrast.judgement
    if not judgement:
        return f"{arm} against {baseline}: {contrast.outcome}."
    paired, caveats = judgement.paired, contrast.verdict.removeprefix(contrast.outcome)
    difference = f"Its {contrast.metric} differs by {paired.mean:+.4f}"
    if contrast.baseline_mean and contrast.baseline_mean > 0:
        difference += f", or {paired.mean / contrast.baseline_mean:+.2%}"
    if not contrast.interval:
        return f"{arm} against {baseline}: {contrast.verdict}. {difference}."
    low, high = contrast.interval
    within = f", within {paired.margin:.3g}" if contrast.outcome == "equivalent" else ""
    if within and not judgement.is_sequential:
        within += " by two one-sided tests"
    needed = (
        f" A verdict would take {contrast.seeds_needed} seeds." if contrast.seeds_needed else ""
    )
    return (
        f"{arm} {RELATIONS[contrast.outcome]} {baseline}{within}{caveats}. {difference}. Over "
        f"{len(paired.by_seed)} seeds, the confidence interval is {low:+.4f} to {high:+.4f}."
        f"{needed}"
    )


def absence(absent: Absent) -> str:
    return f"{absent.label} has no verdict, since {absent.reason}."


def method(contrasts: Sequence[Contrast]) -> str:
    """How the verdicts were reached."""
    judgements = [one.judgement for one in contrasts if one.judgement]
    levels = sorted({1 - one.alpha for one in judgements if one.is_sequential})
    is_fixed = not levels or any(not one.is_sequential for one in judgements)
    lines = ["Differences are arm minus baseline, paired by seed."]
    if is_fixed:
        lines.append(
            "Confidence intervals are Student's t. They are at 95% or wider, by Holm's correction "
            "for the number of comparisons."
        )
    if levels:
        lines.append(
            "Where seeds were added until a verdict appeared, intervals are Student's t at "
            f"{' or '.join(f'{level:.2%}' for level in levels)}. In 95% of studies, all such "
            "confidence intervals then hold after every round of seeds."
        )
    if len({one.metric.name for one in contrasts if one.metric.name != BITS}) > 1:
        if any("secondary" in one.caveats for one in contrasts):
            lines.append("The secondary metrics are corrected together, apart from the primary.")
        else:
            lines.append("The correction covers all the metrics.")
    lines.append("Unresolved does not mean equal.")
    if any(one.seeds_needed for one in contrasts):
        lines.append("The seeds needed are an estimate for 80% power.")
    margins = " or ".join(dict.fromkeys(f"{one.margin:.3g}" for one in contrasts if one.margin))
    if not margins:
        lines.append("No margin is set, so no arm can be equivalent.")
    elif is_fixed:
        lines.append(
            f"Equivalent means within {margins}, by two one-sided tests, and has their narrower "
            "interval beside it."
        )
    else:
        lines.append(f"Equivalent means that the interval lies within {margins}.")
    return " ".join(lines)


def confound_lines(comparisons: Sequence[Comparison]) -> list[str]:
    found: dict[tuple[str, str], list[str]] = {}
    for row in (row for one in comparisons for row in one.rows if row.confounds):
        found.setdefault((row.arm.label, row.baseline.label), []).extend(map(str, row.confounds))
    return [
        f"{arm} against {baseline}: {'; '.join(dict.fromkeys(confounds))}."
        for (arm, baseline), confounds in found.items()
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
