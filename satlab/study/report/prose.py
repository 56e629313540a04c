"""What the report says in words."""

import shlex
from collections.abc import Sequence

from satlab.runs.folder import CONFIG_FILE
from satlab.runs.sweeps import Sweep
from satlab.study.baselines import Absent
from satlab.study.report.findings import Findings
from satlab.study.results import BITS, Results
from satlab.study.verdicts import Verdict

RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "lower": "is lower than",
    "higher": "is higher than",
    "equivalent": "is equivalent to",
    "unstable": "gets the verdict unstable against",
    "ahead": "is ahead of",
    "behind": "is behind",
    "close": "is close to",
    "unresolved": "does not differ significantly from",
}


def sentence(verdict: Verdict) -> str:
    arm, baseline, judgement = verdict.arm.label, verdict.baseline.label, verdict.judgement
    if not judgement:
        return f"{arm} against {baseline}: {verdict.outcome}."
    paired, caveats = judgement.paired, str(verdict).removeprefix(verdict.outcome)
    difference = f"Its {verdict.metric} differs by {paired.mean:+.4f}"
    if verdict.baseline_mean and verdict.baseline_mean > 0:
        difference += f", or {paired.mean / verdict.baseline_mean:+.2%}"
    if not verdict.interval:
        return f"{arm} against {baseline}: {verdict}. {difference}."
    low, high = verdict.interval
    within = f", within {paired.margin:.3g}" if judgement.outcome == "equivalent" else ""
    if within and not judgement.is_sequential:
        within += " by two one-sided tests"
    needed = f" A verdict would take {verdict.seeds_needed} seeds." if verdict.seeds_needed else ""
    return (
        f"{arm} {RELATIONS[verdict.outcome]} {baseline}{within}{caveats}. {difference}. Over "
        f"{len(paired.by_seed)} seeds, the confidence interval is {low:+.4f} to {high:+.4f}."
        f"{needed}"
    )


def absence(absent: Absent) -> str:
    return f"{absent.label} has no verdict, since {absent.reason}."


def method(verdicts: Sequence[Verdict]) -> str:
    """Say how the verdicts were reached."""
    judgements = [verdict.judgement for verdict in verdicts if verdict.judgement]
    levels = sorted({1 - judgement.alpha for judgement in judgements if judgement.is_sequential})
    is_fixed = not levels or any(not judgement.is_sequential for judgement in judgements)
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
    if len({verdict.metric.name for verdict in verdicts if verdict.metric.name != BITS}) > 1:
        if any(verdict.is_secondary for verdict in verdicts):
            lines.append("The secondary metrics are corrected together, apart from the primary.")
        else:
            lines.append("The correction covers all the metrics.")
    if any(verdict.is_tuned for verdict in verdicts):
        lines.append(
            "For tuned arms, each end of an interval also allows for what the arm on that side "
            "might still gain at its best values."
        )
    if any(verdict.untuned for verdict in verdicts):
        lines.append(
            "Untuned arms are only ahead, behind or close, at the learning rates that ran."
        )
    lines.append("Unresolved does not mean equal.")
    if any(verdict.seeds_needed for verdict in verdicts):
        lines.append("The seeds needed are an estimate for 80% power.")
    margins = " or ".join(
        dict.fromkeys(f"{verdict.margin:.3g}" for verdict in verdicts if verdict.margin)
    )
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


def confound_lines(findings: Findings) -> list[str]:
    if not findings.results.is_recorded:
        return ["Not checked."]
    found: dict[tuple[str, str], list[str]] = {}
    for arm, baseline, confound in findings.confounds:
        found.setdefault((arm, baseline), []).append(str(confound))
    return [
        f"{arm} against {baseline}: {'; '.join(confounds)}."
        for (arm, baseline), confounds in found.items()
    ] or ["None found."]


def claims(sweeps: Sequence[Sweep]) -> list[str]:
    return list(dict.fromkeys(sweep.claim for sweep in sweeps if sweep.claim))


def commands(results: Results) -> list[str]:
    """Returns the commands that train the study again."""
    roles = (role for sweep in results.sweeps for role in sweep.roles)
    planned = {(role.arm_hash, seed) for role in roles for seed in role.seeds}
    return [sweep.command for sweep in results.sweeps] + [
        shlex.join(["satlab", "train", "--config", str(run.folder.path / CONFIG_FILE)])
        for arm in results.arms
        for run in arm.runs
        if (run.record.arm_hash, run.record.seed) not in planned
    ]
