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
from satlab.study.ladders.forecast import Forecast, Range
from satlab.study.ladders.ladder import Rung, Scale

FORECASTS_FORMAT = 1
FORECASTS_FILE = "forecasts.json"
REMEDY = "Restore it, or move it away and go on without the earlier forecasts."
# A run is the one that was forecast if its counts are this close.
SAME_WITHIN = 0.05


class Stored(BaseModel):
    made: date
    metric: str
    arm: str
    target: Scale
    baseline: str | None = None  # if it is of a difference
    baseline_target: Scale | None = None
    largest_fitted: float  # in FLOPs
    forecast: Range


class Score(NamedTuple):
    stored: Stored
    real: float
    seeds: int

    @property
    def error(self) -> float:
        return self.stored.forecast.value - self.real

    @property
    def is_covered(self) -> bool:
        return self.stored.forecast.low <= self.real <= self.stored.forecast.high


def store_forecasts(folder: Path, new: Sequence[Stored]) -> None:
    """Add to the file, and keep all else that it holds, such as a user's remarks."""
    if not new:
        return
    content = _content(folder)
    content["forecasts"] += [forecast.model_dump(mode="json") for forecast in new]
    with suppress(PermissionError):  # A study may be read-only.
        write_json((folder / FORECASTS_FILE).resolve(), content)


def not_yet_kept(
    kept: Sequence[Stored], metric: str, forecasts: Sequence[Forecast]
) -> list[Stored]:
    """The forecasts that are new, and whose run the ladder does not have yet."""
    known, today = {_key(one) for one in kept}, datetime.now(UTC).date()
    new = []
    for one in forecasts:
        largest = one.ladder.rungs[-1].scale.flops
        loss = Stored(
            made=today,
            metric=metric,
            arm=one.ladder.name,
            target=one.target,
            largest_fitted=largest,
            forecast=one.loss,
        )
        gaps = (
            {
                "target": gap.target,
                "baseline": gap.baseline,
                "baseline_target": gap.baseline_target,
                "forecast": gap.nats,
            }
            for gap in one.differences
        )
        if not _at(one.ladder.rungs, one.target):
            made = (loss, *(loss.model_copy(update=gap) for gap in gaps))
            new += [stored for stored in made if _key(stored) not in known]
    return new


def score(stored: Sequence[Stored], rungs: dict[str, list[Rung]]) -> list[Score]:
    """`rungs` has all of each arm's results, with every seed that has finished."""
    scores = []
    for one in stored:
        losses = _at(rungs.get(one.arm, []), one.target)
        if one.baseline and one.baseline_target:
            base = _at(rungs.get(one.baseline, []), one.baseline_target)
            losses = {seed: loss - base[seed] for seed, loss in losses.items() if seed in base}
        if losses:
            scores.append(Score(one, fmean(losses.values()), len(losses)))
    return scores


def _at(rungs: Sequence[Rung], target: Scale) -> dict[int, float]:
    for rung in rungs:
        counts = [(a, b) for a, b in zip(rung.scale, target, strict=True) if a and b]
        # Beside parameters and tokens, the target's FLOPs are only an estimate.
        if all(abs(own / wanted - 1) <= SAME_WITHIN for own, wanted in counts[1:] or counts):
            return dict(rung.losses)
    return {}


def _key(one: Stored) -> tuple[object, ...]:
    return (
        one.metric,
        one.arm,
        one.baseline,
        one.target,
        one.largest_fitted,
        round(one.forecast.value, 6),
    )


def read_forecasts(folder: Path) -> list[Stored]:
    try:
        return list(map(Stored.model_validate, _content(folder)["forecasts"]))
    except (ValidationError, KeyError, TypeError):
        raise SatlabError(f"{folder / FORECASTS_FILE} is damaged. {REMEDY}") from None


def _content(folder: Path) -> dict[str, Any]:
    if not (path := folder / FORECASTS_FILE).exists():
        return {"format": FORECASTS_FORMAT, "forecasts": []}
    return read_json(path, FORECASTS_FORMAT, REMEDY)
