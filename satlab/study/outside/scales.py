"""A table whose arms have rows at several sizes or budgets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from satlab.errors import SatlabError
from satlab.study.ladders.ladder import Pair, Rung, Scale
from satlab.study.ladders.outlook import Series
from satlab.study.outside.reading import Rows
from satlab.study.sequential import MIN_SEEDS

# An arm's run and its baseline's are of one size if their counts are within this factor.
PAIRED_WITHIN = 1.5


class TableLadders(NamedTuple):
    labels: list[str] | None  # of each row, with its size
    compared: list[tuple[str, str]]  # the labels of an arm and its baseline, at each size
    series: dict[str, Series]
    pairs: list[Pair]
    notes: list[str]


def scales_of(rows: Rows, source: str) -> list[Scale] | None:
    """Each row's scale, if the table has a ladder. FLOPs = 6 x params x tokens fills a gap."""
    params, tokens, flops = (rows.numbers.get(key) for key in ("params", "tokens", "flops"))
    if len(set(rows.runs)) == len(rows.runs) or not (flops or (params and tokens)):
        return None
    if not all(0 < one < math.inf for column in (params, tokens, flops) for one in column or ()):
        raise SatlabError(f"In {source}, every row needs params, tokens and flops above 0.")
    if params and flops and not tokens:  # The parameters tell which rows share a size.
        tokens = [c / (6 * n) for c, n in zip(flops, params, strict=True)]
    if not params or not tokens:
        return [Scale(one) for one in flops or ()]
    flops = flops or [6 * n * d for n, d in zip(params, tokens, strict=True)]
    return [Scale(*one) for one in zip(flops, params, tokens, strict=True)]


def ladders_of(
    rows: Rows,
    scales: Sequence[Scale],
    metric: str,
    arms: Sequence[tuple[str, str]],
    has_plan: bool,
) -> TableLadders:
    """`arms` has each arm with its baseline."""
    rungs, compared, pairs = _rungs(rows, scales, metric), [], []
    notes = []
    for arm, baseline in arms:
        both = _paired(rungs[arm], rungs[baseline])
        compared += [(_label(arm, own.scale), _label(baseline, base.scale)) for own, base in both]
        for own in (own for own in rungs[arm] if not any(own is one for one, _ in both)):
            notes.append(
                f"{_label(arm, own.scale)} is not compared, since {baseline} has no run within "
                f"{PAIRED_WITHIN} times its counts. To pair runs by compute alone, give only flops."
            )
        pair = Pair.of(arm, baseline, both)
        if has_plan:  # Later seeds were added for what the earlier ones showed.
            pair = Pair(*(side.with_seeds(side.seeds[:MIN_SEEDS]) for side in pair))
        pairs.append(pair)
    labels = [_label(arm, scale) for (arm, _), scale in zip(rows.runs, scales, strict=True)]
    series = {arm: Series(own, obstacle=_obstacle(own)) for arm, own in rungs.items()}
    return TableLadders(labels, compared, series, pairs, notes)


def _obstacle(rungs: Sequence[Rung]) -> str | None:
    """A size without any result may be where the arm breaks down."""
    empty = next((rung for rung in rungs if not rung.losses), None)
    return empty and f"none of its runs at {empty.scale} has a result"


def _label(arm: str, scale: Scale) -> str:
    if scale.params:
        return f"{arm},params={scale.params:.6g},tokens={scale.tokens:.6g}"
    return f"{arm},flops={scale.flops:.6g}"


def _rungs(rows: Rows, scales: Sequence[Scale], metric: str) -> dict[str, list[Rung]]:
    losses: defaultdict[str, dict[Scale, dict[int | str, float]]] = defaultdict(dict)
    for (arm, seed), scale, loss in zip(rows.runs, scales, rows.numbers[metric], strict=True):
        own = losses[arm].setdefault(scale, {})
        if math.isfinite(loss):
            own[seed] = loss
    return {arm: [Rung(*one) for one in own.items()] for arm, own in losses.items()}


def _paired(ours: Sequence[Rung], theirs: Sequence[Rung]) -> list[tuple[Rung, Rung]]:
    """Rungs that are each other's nearest, since matched arms differ a little in their counts."""

    def distance(one: Rung, other: Rung) -> float:
        counts = [(a, b) for a, b in zip(one.scale, other.scale, strict=True) if a and b]
        # Arms with equal parameters and tokens may differ widely in FLOPs.
        return max(abs(math.log(a / b)) for a, b in counts[1:] or counts)

    def nearest(rung: Rung, among: Sequence[Rung]) -> Rung:
        return min(among, key=lambda other: distance(rung, other))

    pairs = [(own, nearest(own, theirs)) for own in ours]
    return [
        (own, base)
        for own, base in pairs
        if nearest(base, ours) is own and distance(own, base) <= math.log(PAIRED_WITHIN)
    ]
