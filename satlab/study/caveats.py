"""The notes of a report: what a reader should know before trusting its verdicts."""

import math
from collections.abc import Iterator, Sequence

from satlab.runs.ledger import LEDGER, begun_seeds
from satlab.study.differences import differ_in_tokenizer, execution_differences
from satlab.study.interpolation import read_values
from satlab.study.results import BITS, LOSS, Arm, Metric, Results
from satlab.study.verdicts import Comparison, Group, Verdict

# These change a loss by rounding only, which a note is enough for.
ROUNDING_KEYS = ("device", "libraries.torch")
UNCHECKED = (
    "satlab has only the table, so it could not check for confounds: whether the arms had the same "
    "size, budget, data, validation text and tuning, whether equal seeds saw equal batches, and "
    "whether any run was left out."
)
UNPLANNED = (
    "The verdicts hold only if the number of seeds was fixed beforehand. If seeds were added until "
    "a verdict appeared, give the most that was allowed, as seeds.max=N."
)


def notes_on(comparison: Comparison, margin: float | None) -> list[str]:
    """List the notes on one metric's verdicts. `margin` is the user's own."""
    results = comparison.results
    if not results.is_recorded:
        return [UNCHECKED, *([] if results.plan else [UNPLANNED]), *comparison.pairing.notes]
    notes = [
        *_unplanned(comparison.verdicts),
        *_retired_arms(results),
        *_removed_arms(results),
        *_superseded_arms(results),
        *(note for group in comparison.groups for note in _group_notes(group)),
    ]
    if margin and comparison.asked.name == LOSS:
        for planned in (sweep.margin for sweep in results.sweeps if sweep.margin):
            if margin != planned:
                notes.append(
                    f"The sweep fixed a margin of {planned:g}, and this comparison uses another."
                )
    return notes


def untuned_notes(verdicts: Sequence[Verdict]) -> Iterator[str]:
    reasons = (reason for v in verdicts if v.is_comparable for reason in v.untuned)
    if listed := "; ".join(dict.fromkeys(reasons)):
        yield f"Other learning rates may change these results, since {listed}."


def direction_notes(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Ask for the direction of each column of an outside table whose name does not give it."""
    for comparison in comparisons:
        metric = comparison.metric
        if not metric.better and not comparison.results.is_recorded:
            yield f"To say which direction of {metric.name} is better, add better=lower or higher."


def _unplanned(verdicts: Sequence[Verdict]) -> Iterator[str]:
    if labels := dict.fromkeys(verdict.arm.label for verdict in verdicts if verdict.is_unplanned):
        yield (
            f"The seeds of {', '.join(labels)} are not those that were planned at the first "
            "comparison: some were added, or have not ended. So the test is much stricter. To add "
            "seeds at a lower price, plan that beforehand with seeds.max=N."
        )


def _retired_arms(results: Results) -> Iterator[str]:
    if labels := dict.fromkeys(arm.label for arm in results.retired if arm.has_results):
        yield f"Retired, and still counted in the correction: {', '.join(labels)}."


def _removed_arms(results: Results) -> Iterator[str]:
    known = {arm.hash for arm in (*results.arms, *results.superseded, *results.retired)}
    if removed := sorted(begun_seeds(results.path).keys() - known):
        yield (
            f"Every run of the arms with these hashes has been removed: {', '.join(removed)}. "
            "They still count in the correction."
        )


def _superseded_arms(results: Results) -> Iterator[str]:
    if labels := dict.fromkeys(arm.label for arm in results.superseded):
        yield (
            f"{', '.join(labels)} first trained seeds at other values, which tuning has replaced. "
            "Those runs are left out, and count in the cost of tuning."
        )


def _group_notes(group: Group) -> Iterator[str]:
    baseline = group.baseline
    for verdict in group.verdicts:
        both = f"{verdict.arm.label} and {baseline.label}"
        if not verdict.is_comparable:
            yield (
                f"{both} are scored on other tokens (another text, tokenizer or masking), so they "
                "are not compared. Arms with other data need one data.val_path."
            )
        elif differ_in_tokenizer(verdict.arm, baseline) and verdict.metric.name == BITS:
            yield f"{both} have different tokenizers, so the differences are in bits per byte."
            if any(confound.key.startswith("budget.") for confound in verdict.confounds):
                yield "For an equal budget across tokenizers, give budget.bytes or budget.flops."
        if verdict.judgement and verdict.arm.statuses.keys() - verdict.paired_seeds:
            seeds = ", ".join(map(str, verdict.paired_seeds))
            yield f"{verdict.arm.label}: the difference uses only the seeds in common: {seeds}."
        if verdict.needs_trials:
            yield (
                f"{verdict.arm.label}: against {baseline.label}, more seeds alone would hardly "
                "help, since the doubt about the best learning rates is too large."
            )
        if _may_rest_on_its_text(verdict):
            yield (
                f"{verdict.arm.label}: the verdict against {baseline.label} may not hold on other "
                "text, since two standard errors from the text would change it. Validate on more."
            )
        if not verdict.metric.is_of_speed:
            found = execution_differences(verdict.arm, baseline)
            if ways := [str(setting) for setting in found if setting.key in ROUNDING_KEYS]:
                yield f"{both} ran with another {' and '.join(ways)}, and so with other rounding."
    for arm in group.arms:
        yield from _arm_notes(arm, group.metric)
    if group.metric.axis:
        yield (
            "A value between two records is interpolated, from the records that both runs have "
            "if there are such. Each interval is widened by the error that this may leave. A run "
            "that is read before its end has not finished its schedule, and so looks worse than "
            "one trained for that budget."
        )


def _may_rest_on_its_text(verdict: Verdict) -> bool:
    if not verdict.judgement or not (errors := verdict.errors):
        return False
    size = abs(verdict.judgement.paired.mean)
    if verdict.judgement.outcome == "equivalent" and verdict.margin:
        return size + 2 * errors.text > verdict.margin
    return verdict.judgement.outcome in ("lower", "higher") and size < 2 * errors.text


def _arm_notes(arm: Arm, metric: Metric) -> Iterator[str]:
    if arm.audit_gap:
        yield arm.audit_gap
    if faults := [audit.cache_fault for audit in arm.audits if audit.cache_fault]:
        yield f"{arm.label} has a faulty cache, and is decoded without it. {faults[0]}"
    uniform = math.log(arm.record.definition["model"]["vocab_size"])
    poor = [str(seed) for seed, loss in arm.final(LOSS).items() if loss > uniform]
    if poor and not arm.task:  # whose held-out rows may be harder than those of training
        yield f"{arm.label} ended worse than a uniform guess on seed {', '.join(poor)}."
    values = read_values(metric, arm)
    if not values and arm.why_lacking(metric.name):  # which its verdict says
        return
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
