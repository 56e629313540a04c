"""forecasts.json: every forecast that was made, so that the real run can later judge it."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from satlab.errors import SatlabError
from satlab.files import read_json, write_json
from satlab.study.forecast import Forecast, Range
from satlab.study.laws import Rung
from satlab.study.results import Scale, Seed

FORECASTS_FORMAT = 1
FORECASTS_FILE = "forecasts.json"
REMEDY = "Restore it, or move it away and go on without the earlier forecasts."
# A run is the one that was forecast if its counts are this close.
SAME_WITHIN = 0.05


class StoredForecast(BaseModel):
    made: date
    metric: str
    arm: str
    target: Scale
    baseline: str | None = None  # if it is of a difference
    baseline_target: Scale | None = None
    largest_fitted: float  # in FLOPs
    forecast: Range


class Score(NamedTuple):
    """An earlier forecast beside the real run's result."""

    stored: StoredForecast
    real: float
    seeds: int

    @property
    def error(self) -> float:
        return self.stored.forecast.value - self.real

    @property
    def is_covered(self) -> bool:
        return self.stored.forecast.low <= self.real <= self.stored.forecast.high


def read_forecasts(folder: Path) -> list[StoredForecast]:
    try:
        return list(map(StoredForecast.model_validate, _content(folder)["forecasts"]))
    except (ValidationError, KeyError, TypeError):
        raise SatlabError(f"{folder / FORECASTS_FILE} is damaged. {REMEDY}") from None


def store_forecasts(folder: Path, new: Sequence[StoredForecast]) -> None:
    """Add to the file, and keep all else that it holds, such as a user's remarks."""
    if not new:
        return
    content = _content(folder)
    content["forecasts"] += [forecast.model_dump(mode="json") for forecast in new]
    with suppress(PermissionError):  # A study may be read-only.
        write_json((folder / FORECASTS_FILE).resolve(), content)


def not_yet_kept(
    kept: Sequence[StoredForecast], metric: str, forecasts: Sequence[Forecast]
) -> list[StoredForecast]:
    """Returns the forecasts that are new, and whose run the ladder does not have yet."""
    known, today = {_key(forecast) for forecast in kept}, datetime.now(UTC).date()
    new = []
    for forecast in forecasts:
        largest = forecast.ladder.rungs[-1].scale.flops
        loss = StoredForecast(
            made=today,
            metric=metric,
            arm=forecast.ladder.name,
            target=forecast.target,
            largest_fitted=largest,
            forecast=forecast.loss,
        )
        gaps = (
            {
                "target": gap.target,
                "baseline": gap.baseline,
                "baseline_target": gap.baseline_target,
                "forecast": gap.nats,
            }
            for gap in forecast.differences
        )
        if not _losses_at(forecast.ladder.rungs, forecast.target):
            made = (loss, *(loss.model_copy(update=gap) for gap in gaps))
            new += [stored for stored in made if _key(stored) not in known]
    return new


def score_forecasts(stored: Sequence[StoredForecast], rungs: dict[str, list[Rung]]) -> list[Score]:
    """Set each forecast against its real run, if that is among the arm's `rungs` by now."""
    scores = []
    for forecast in stored:
        losses = _losses_at(rungs.get(forecast.arm, []), forecast.target)
        if forecast.baseline and forecast.baseline_target:
            base = _losses_at(rungs.get(forecast.baseline, []), forecast.baseline_target)
            losses = {seed: loss - base[seed] for seed, loss in losses.items() if seed in base}
        if losses:
            scores.append(Score(forecast, fmean(losses.values()), len(losses)))
    return scores


def _losses_at(rungs: Sequence[Rung], target: Scale) -> dict[Seed, float]:
    for rung in rungs:
        if all(abs(ratio - 1) <= SAME_WITHIN for ratio in rung.scale.ratios(target)):
            return dict(rung.losses)
    return {}


def _key(stored: StoredForecast) -> tuple[object, ...]:
    return (
        stored.metric,
        stored.arm,
        stored.baseline,
        stored.target,
        stored.largest_fitted,
        round(stored.forecast.value, 6),
    )


def _content(folder: Path) -> dict[str, Any]:
    if not (path := folder / FORECASTS_FILE).exists():
        return {"format": FORECASTS_FORMAT, "forecasts": []}
    return read_json(path, FORECASTS_FORMAT, REMEDY)
