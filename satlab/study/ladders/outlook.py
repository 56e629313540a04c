"""All that a study's or a table's ladders say about larger runs."""

from collections.abc import Callable, Iterator, Sequence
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

    def scale(self, ladder: Ladder, arm: Arm | None) -> Scale:
        """What is not given follows the ladder's path from its largest run."""
        largest, power = ladder.rungs[-1].scale, ladder.tokens_growth
        if self.flops:
            return ladder.along_path(largest, self.flops / largest.flops)
        params, tokens = self.params, self.tokens
        if self.size:
            _, params, tokens = named = self.at_size(arm, self.size, self.tokens)
            if arm:
                return named
        if not largest.params or not largest.tokens:
            raise SatlabError("The table has no params and tokens, so give forecast.flops.")
        # Another trainer may count FLOPs in another way, so they are scaled from its own.
        params = params or largest.params
        tokens = tokens or largest.tokens * (params / largest.params) ** power
        wider = (params / largest.params) ** ladder.flops_growth
        return Scale(largest.flops * wider * tokens / largest.tokens, params, tokens)


class Series(NamedTuple):
    """An arm's results at every size and budget."""

    rungs: list[Rung]
    largest_arm: Arm | None = None  # None in a table
    obstacle: str | None = None  # to any trend or forecast


@dataclass(frozen=True)
class Outlook:
    metric: Metric = field(default_factory=Metric)
    ladders: list[Ladder] = field(default_factory=list)
    trends: list[Trend] = field(default_factory=list)
    forecasts: list[Forecast] = field(default_factory=list)
    scores: list[stored.Score] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # These are stored once the report is written, so that a refusal leaves nothing behind.
    unsaved: list[stored.Stored] = field(default_factory=list)


def look_ahead(
    series: dict[str, Series],
    pairs: Sequence[Pair],
    metric: Metric,
    margin: float | None,
    wanted: Wanted,
    folder: Path,
) -> Outlook:
    """The earlier forecasts that `folder` holds are scored too."""
    ladders = [Ladder.of(name, own.rungs) for name, own in series.items()]
    blocked = {name: own.obstacle for name, own in series.items() if own.obstacle}
    able = [one for one in ladders if one.rungs and one.name not in blocked]
    paired = {side.name for pair in pairs for side in pair}
    notes = [
        f"{name} has no trend and no forecast, since {why}."
        for name, why in blocked.items()
        if wanted.is_given or name in paired
    ]
    notes += [note for one in able for note in _left_out(one, series[one.name].rungs)]
    sound = [pair for pair in pairs if {side.name for side in pair} <= {one.name for one in able}]
    forecasts: list[Forecast] = []
    if wanted.is_given and not series:
        notes.append("There is no forecast, since no arm has runs at several sizes or budgets.")
    elif wanted.is_given and metric.better != "lower":
        notes.append(f"There is no forecast, since {metric.name} is no loss that should fall.")
    elif wanted.is_given:
        forecasts, refused = make_forecasts(
            able, sound, lambda one: wanted.scale(one, series[one.name].largest_arm)
        )
        notes += _cautions(forecasts)
        notes += [f"{name} has no forecast, since {why}." for name, why in refused.items()]
    rungs = {name: own.rungs for name, own in series.items()}
    kept = stored.read_forecasts(folder)
    unsaved = stored.not_yet_kept(kept, metric.name, forecasts)
    made = [forecast for forecast in (*kept, *unsaved) if forecast.metric == metric.name]
    scores = stored.score(made, rungs)
    drawn = [one for one in able if one.seeds]
    return Outlook(metric, drawn, find_trends(sound, margin), forecasts, scores, notes, unsaved)


def _cautions(forecasts: Sequence[Forecast]) -> Iterator[str]:
    targets = {one.ladder.name: one.target for one in forecasts}
    for one in forecasts:
        name = one.ladder.name
        if len(one.ladder.seeds) == 1:
            yield f"{name} has one seed, so its forecast takes the scatter about its law for noise."
        for gap in one.differences:
            if (gap.target, gap.baseline_target) != (one.target, targets[gap.baseline]):
                yield (
                    f"The difference of {name} from {gap.baseline} is forecast at {gap.target}, "
                    "which follows from the runs that both have."
                )


def _left_out(ladder: Ladder, rungs: Sequence[Rung]) -> Iterator[str]:
    if seeds := {seed for rung in rungs for seed in rung.losses} - set(ladder.seeds):
        listed = ", ".join(sorted(map(str, seeds)))
        yield f"{ladder.name}: trends and forecasts leave out seed {listed}, which some sizes lack."
    for rung in (rung for rung in rungs if not rung.losses):
        yield f"{ladder.name}: trends and forecasts leave out {rung.scale}, which has no result."
