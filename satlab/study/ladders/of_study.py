"""The ladders in a study's runs."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from satlab.errors import SatlabError
from satlab.study.arms import Arm
from satlab.study.comparison import Comparison, Row
from satlab.study.ladders.ladder import Pair, Rung, Scale
from satlab.study.ladders.outlook import Outlook, Series, Wanted, look_ahead
from satlab.study.metric import Metric
from satlab.study.scaling import series_obstacle, series_of


def outlook_of(study: Path, comparison: Comparison, wanted: Wanted) -> Outlook:
    metric, notes = comparison.groups[0].metric, []
    if metric.axis:
        note = "There is no forecast from the middle of runs. Leave at.tokens and at.flops out."
        return Outlook(notes=[note] if wanted.is_given else [])
    planned = next((one.forecast for one in reversed(comparison.sweeps) if one.forecast), None)
    if planned and not wanted.is_given and metric == Metric():
        try:
            return outlook_of(study, comparison, wanted._replace(size=planned))
        except SatlabError as error:  # The verdicts do not depend on it.
            notes.append(f"The sweep's forecast could not be made: {error}")
    by_name = dict(series_of(comparison.arms))
    series = {
        name: Series([_rung(arm, metric) for arm in arms], arms[-1], _obstacle(arms))
        for name, arms in by_name.items()
    }
    names = {arm: name for name, arms in by_name.items() for arm in arms}
    rows: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in comparison.rows:
        if row.is_comparable and row.metric == metric and {row.arm, row.baseline} <= names.keys():
            rows[names[row.arm], names[row.baseline]].append(row)
    pairs = [
        Pair.of(arm, baseline, [_both(row) for row in own])
        for (arm, baseline), own in rows.items()
        if arm != baseline and len({row.baseline for row in own}) == len(own)
    ]
    margin = next((row.margin for own in rows.values() for row in own), None)
    outlook = look_ahead(series, pairs, metric, margin, wanted, study)
    for (arm, baseline), own in rows.items():
        if keys := sorted({confound.key for row in own for confound in row.confounds}):
            notes.append(
                f"The trend of {arm} against {baseline} is confounded by {', '.join(keys)}."
            )
    return replace(outlook, notes=[*outlook.notes, *notes])


def _obstacle(arms: list[Arm]) -> str | None:
    for arm in arms:
        if not arm.finished and "diverged" in arm.statuses.values():
            return f"{arm.label} has diverged, and has no finished run"
    return series_obstacle(arms)


def _rung(arm: Arm, metric: Metric) -> Rung:
    return Rung(Scale(arm.flops, arm.first.params, arm.tokens), metric.values(arm))


def _both(row: Row) -> tuple[Rung, Rung]:
    """A plan's later seeds were added for what the earlier ones showed, so they would bias it."""
    own, base = _rung(row.arm, row.metric), _rung(row.baseline, row.metric)
    if plan := row.plan:
        first = plan.seeds[: plan.min]
        own = own._replace(losses={n: loss for n, loss in own.losses.items() if n in first})
    return own, base
