"""All that a study's or a table's ladders say about larger runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from satlab.errors import SatlabError
from satlab.study.arms import Arm
from satlab.study.ladders import stored
from satlab.study.ladders.forecast import Forecast, make_forecasts
from satlab.study.ladders.ladder import Ladder, Pair, Rung, Scale
from satlab.study.ladders.trends import Trend, find_trends
from satlab.study.metric import Metric

# The scale that an arm has at a named size, with these tokens or else the size's own. Without an
# arm it is vanilla's. Sizes are config files, which this package cannot read.
AtSize = Callable[[Arm | None, str, float | None], Scale]


class Wanted(NamedTuple):
    """The run to forecast, as the user has named it."""

    at_size: AtSize
    size: str | None = None
    flops: float | None = None
    params: float | None = None
    tokens: float | None = None

    @property
    def is_given(self) -> bool:
        return bool(self.size or self.flops or self.params or self.tokens)

    def scale(self, largest: Scale, arm: Arm | None) -> Scale:
        if self.size:
            return self.at_size(arm, self.size, self.tokens)
        if self.flops:
            return largest.times(self.flops / largest.flops)
        if not largest.params or not largest.tokens:
            raise SatlabError("The table has no params and tokens, so give forecast.flops.")
        params = self.params or largest.params
        tokens = self.tokens or largest.tokens * params / largest.params
        flops = largest.flops * params / largest.params * tokens / largest.tokens
        return Scale(flops, params, tokens)


class Series(NamedTuple):
    """An arm's results at every size and budget."""

    rungs: list[Rung]
    largest_arm: Arm | None = None  # None in a table
    obstacle: str | None = None  # to any forecast


@dataclass(frozen=True)
class Outlook:
    metric: Metric = field(default_factory=Metric)
    ladders: list[Ladder] = field(default_factory=list)
    trends: list[Trend] = field(default_factory=list)
    forecasts: list[Forecast] = field(default_factory=list)
    scores: list[stored.Score] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def look_ahead(
    series: dict[str, Series],
    pairs: Sequence[Pair],
    metric: Metric,
    margin: float | None,
    wanted: Wanted,
    folder: Path,
) -> Outlook:
    """Forecasts are stored in `folder`, and earlier ones there are scored."""
    ladders = [Ladder.of(name, own.rungs) for name, own in series.items()]
    refused = {name: own.obstacle for name, own in series.items() if own.obstacle}
    refused |= {one.name: "none of its runs has finished" for one in ladders if not one.rungs}
    able = [one for one in ladders if one.name not in refused]
    forecasts: list[Forecast] = []
    notes = []
    if wanted.is_given and not series:
        notes.append("There is no forecast, since no arm has runs at several sizes or budgets.")
    elif wanted.is_given and metric.better != "lower":
        notes.append(f"There is no forecast, since {metric.name} is no loss that should fall.")
    elif wanted.is_given:
        targets = {one.name: _target(one, wanted, series[one.name].largest_arm) for one in able}
        sound = [pair for pair in pairs if all(side.name in targets for side in pair)]
        forecasts, more = make_forecasts(able, sound, targets)
        notes += [f"{name} has no forecast, since {why}." for name, why in (refused | more).items()]
    for one in able:
        if left_out := {seed for rung in series[one.name].rungs for seed in rung.losses} - {
            *one.seeds
        }:
            seeds = ", ".join(sorted(map(str, left_out)))
            notes.append(
                f"{one.name}: trends and forecasts leave out seed {seeds}, which some sizes lack."
            )
    rungs = {name: own.rungs for name, own in series.items()}
    scores = stored.score(stored.keep(folder, forecasts), rungs)
    drawn = [one for one in able if one.seeds]
    return Outlook(metric, drawn, find_trends(pairs, margin), forecasts, scores, notes)


def _target(ladder: Ladder, wanted: Wanted, arm: Arm | None) -> Scale:
    """Where only the budget grows, more compute means more tokens."""
    largest = ladder.rungs[-1].scale
    if wanted.flops and not ladder.has_sizes:
        tokens = largest.tokens and largest.tokens * wanted.flops / largest.flops
        return Scale(wanted.flops, largest.params, tokens)
    return wanted.scale(largest, arm)
