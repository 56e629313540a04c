"""A paragraph for a paper's methods, from what the runs have recorded."""

from collections.abc import Callable, Iterator

from satlab.errors import counted
from satlab.runs.tuning import show
from satlab.study.caveats import UNCHECKED
from satlab.study.report.findings import Findings
from satlab.study.report.prose import method
from satlab.study.results import Arm


def methods_paragraph(findings: Findings) -> str:
    results, tests = findings.results, method(findings.verdicts)
    if not results.is_recorded:
        return f"We compared the results in {results.path.name} with satlab. {tests} {UNCHECKED}"
    sentences = [*_training(results.arms), *_tuning(results.arms), *_seeds(findings), tests]
    if keys := sorted({confound.key for _, _, confound in findings.confounds}):
        sentences.append(f"Some comparisons are confounded by {', '.join(keys)}.")
    if findings.has_grown:
        sentences.append(
            "The design was changed after results had been seen, which the intervals ignore."
        )
    return " ".join(dict.fromkeys(sentences))


def _by_arm(arms: list[Arm], describe: Callable[[Arm], object]) -> str:
    """Returns one phrase if it holds for all arms, or else each phrase with its own arms."""
    labels: dict[str, list[str]] = {}
    for arm in arms:
        labels.setdefault(str(describe(arm)), []).append(arm.label)
    if len(labels) == 1:
        return next(iter(labels))
    return " or ".join(f"{phrase} ({', '.join(own)})" for phrase, own in labels.items())


def _training(arms: list[Arm]) -> Iterator[str]:
    def origins(arm: Arm) -> str:
        return " and ".join(source.origin for source in arm.record.data_sources.values())

    def optimizer(arm: Arm) -> str:
        optim = arm.record.definition["optim"]
        rest = f", and {optim['adam_lr']:g} for Adam" if optim.get("adam_lr") else ""
        name = optim.get("target", optim)["name"]
        return f"{name} at a peak learning rate of {optim['lr']:g}{rest}"

    def matching(arm: Arm) -> str:
        return f"{arm.record.match['reference']} in {arm.record.match['measure']}"

    def precision(arm: Arm) -> str:
        return " and ".join(sorted({run.record.precision for run in arm.runs}))

    def validation(arm: Arm) -> str:
        return f"{sum(source.val_tokens for source in arm.record.data_sources.values()):,}"

    versions = sorted({run.record.code.version for arm in arms for run in arm.runs})
    yield f"We trained {counted(len(arms), 'arm')} with satlab {' and '.join(versions)}."
    worst = max(abs(arm.record.match["mismatch"]) for arm in arms)
    yield f"They were matched to {_by_arm(arms, matching)}, to within {worst:.1%}."
    hidden = "leave out" if arms[0].record.causal_flops else "include"
    yield f"Counts of FLOPs {hidden} the part of attention that the causal mask hides."
    yield (
        f"A run took {_by_arm(arms, lambda arm: f'{arm.tokens:,}')} tokens of "
        f"{_by_arm(arms, origins)}, with a context of "
        f"{_by_arm(arms, lambda arm: arm.record.definition['seq_len'])} and batches of "
        f"{_by_arm(arms, lambda arm: format(arm.record.definition['batch_tokens'], ','))} tokens."
    )
    schedule = _by_arm(arms, lambda arm: arm.record.definition["schedule"]["name"])
    yield (
        f"The optimiser was {_by_arm(arms, optimizer)}, the schedule {schedule}, and the "
        f"precision {_by_arm(arms, precision)}."
    )
    yield f"The validation loss is over {_by_arm(arms, validation)} held-out tokens."


def _tuning(arms: list[Arm]) -> Iterator[str]:
    def effort(arm: Arm) -> str:
        if not (tuning := arm.tuning):
            return "no tuning"
        if tuning.is_carried:
            return f"the values of its smallest size, under {arm.config.param.name} parametrisation"
        trials = counted(len(tuning.whole_trials), "whole run")
        if not tuning.whole_trials:
            trials = f"{len(tuning.trials)} trials of {tuning.trials[0].steps:,} steps"
        return f"{trials} on seed {tuning.seed} to tune {' and '.join(tuning.axes)}"

    def chosen(arm: Arm) -> str:
        return show(arm.tuning.values or {}, " and ") if arm.tuning else "nothing"

    yield f"Each arm got {_by_arm(arms, effort)}."
    if any(arm.bowl and arm.tuning and not arm.tuning.is_frozen for arm in arms):
        yield "Its values are the lowest point of a quadratic fit to those runs' validation losses."
    if any(arm.tuning and len(arm.tuning.axes) > 1 for arm in arms):
        yield f"Tuning chose {_by_arm(arms, chosen)}."


def _seeds(findings: Findings) -> Iterator[str]:
    arms = findings.results.arms
    for plan in (sweep.plan for sweep in findings.results.sweeps if sweep.plan):
        kind = "the last plan" if findings.has_grown else "a plan fixed beforehand"
        limit = f" or {plan.flops:.3g} FLOPs were spent" if plan.flops else ""
        yield (
            f"By {kind}, each comparison got from {plan.min} to {plan.max} seeds, "
            f"and no more once it was decided{limit}."
        )
    yield f"The number of finished seeds was {_by_arm(arms, lambda arm: len(arm.finished))}."
    others = [status for arm in arms for status in arm.statuses.values() if status != "finished"]
    if others:
        listed = ", ".join(f"{others.count(status)} {status}" for status in sorted(set(others)))
        yield f"These runs did not finish: {listed}."
