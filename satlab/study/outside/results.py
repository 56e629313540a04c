"""Results by arm and seed, from the rows of a table, and their verdicts."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from satlab.errors import SatlabError, suggest
from satlab.study.contrast import Contrast
from satlab.study.metric import Metric
from satlab.study.sequential import MIN_SEEDS, judge_look, level_of_each_look
from satlab.study.statistics import ALPHA, Paired, judge

KEYS = ("arm", "seed")
# Each arm's value by seed. It is NaN for a run that gave none, as one that diverged.
Results = dict[str, dict[Any, float]]


def check_columns(columns: Sequence[Any], metrics: Sequence[str], source: str) -> None:
    names = list(map(str, columns))
    for name in (*KEYS, *metrics):
        if name not in names:
            raise SatlabError(f"{source} has no column {name}. {suggest(name, names)}")
        if names.count(name) > 1:
            raise SatlabError(f"{source} has two columns called {name}. Rename one.")


def by_arm(rows: Iterable[tuple[str, Any, float]], source: str) -> Results:
    results: Results = {}
    for arm, seed, value in rows:
        if seed in results.setdefault(arm, {}):
            raise SatlabError(
                f"{source} has two rows for seed {seed} of {arm}. Keep one row for each run, and "
                "give each setting an arm of its own. Sizes need the columns params and tokens."
            )
        results[arm][seed] = value if math.isfinite(value) else math.nan
    if not results:
        raise SatlabError(f"{source} has no rows.")
    _check_spelling(results, source)
    return results


def _check_spelling(results: Results, source: str) -> None:
    """A slip in an arm's name would take that run out of its arm, and change the verdict."""
    seen: dict[str, str] = {}
    for arm, own in results.items():
        plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", arm).casefold())
        twin = seen.setdefault(plain, arm)
        if twin != arm and own.keys().isdisjoint(results[twin]):
            raise SatlabError(
                f"{source} has the arms {twin!r} and {arm!r}, which share no seed. If they are "
                "one arm, spell them alike. Otherwise give them more distinct names."
            )


def contrasts_of(
    results: Mapping[Metric, Results],
    pairs: Sequence[tuple[str, str]],
    margins: Mapping[Metric, float | None],
    max_seeds: int | None,
    caveats: Sequence[str] = (),
) -> list[list[Contrast]]:
    """For each metric, each arm against its baseline. All are judged as one family."""
    found: dict[tuple[Metric, str], Paired] = {}
    for metric, arms in results.items():
        for arm, baseline in pairs:
            own, base = arms[arm], arms[baseline]
            gaps = {seed: own[seed] - base[seed] for seed in own if seed in base}
            gaps = {seed: gap for seed, gap in gaps.items() if not math.isnan(gap)}
            if gaps:
                found[metric, arm] = Paired(gaps, margins.get(metric))
    size = len(pairs) * len(results)
    if max_seeds and found:
        _check_within_plan(found, max_seeds)
        level = level_of_each_look(MIN_SEEDS, max_seeds, ALPHA / size)
        judgements = [judge_look(paired, level, MIN_SEEDS) for paired in found.values()]
    else:
        judgements = judge(list(found.values()), size - len(found))
    judged = dict(zip(found, judgements, strict=True))

    def contrast(metric: Metric, arm: str, base_name: str) -> Contrast:
        own, base, judgement = (
            results[metric][arm],
            results[metric][base_name],
            judged.get((metric, arm)),
        )
        used = judgement.paired.by_seed.keys() if judgement else set()
        # Where seeds were added until a verdict, the baseline has more for the sake of others.
        expected = own.keys() | base.keys()
        if max_seeds:
            expected = own.keys() | _up_to_last(list(base), own.keys())
        missing = expected - used
        mean = fmean(base[seed] for seed in used) if used else None
        flags = [f"{len(missing)} missing", *caveats] if missing else caveats
        return Contrast(
            arm, base_name, metric, judgement, mean, margins.get(metric), flags,
            obstacle="no seed in common",
        )  # fmt: skip

    return [[contrast(metric, *pair) for pair in pairs] for metric in results]


def pairs_against(arms: Collection[str], baseline: str | None) -> list[tuple[str, str]]:
    name = _baseline(list(arms), baseline)
    return [(arm, name) for arm in arms if arm != name]


def _up_to_last(seeds: list[Any], own: Collection[Any]) -> set[Any]:
    """Those of `seeds` that come no later than the last of `own`."""
    with suppress(TypeError):  # Seeds of several types keep the table's order.
        seeds = sorted(seeds)
    return set(seeds[: max((n + 1 for n, seed in enumerate(seeds) if seed in own), default=0)])


def _baseline(arms: list[str], name: str | None) -> str:
    if (name or "vanilla") in arms:
        return name or "vanilla"
    if name is None and len(arms) == 1:
        return arms[0]
    if name is None:
        raise SatlabError(f"Give baseline= one of: {', '.join(arms)}.")
    raise SatlabError(f"The baseline {name} is not an arm of this table. {suggest(name, arms)}")


def _check_within_plan(found: Mapping[tuple[Metric, str], Paired], max_seeds: int) -> None:
    for (_, arm), paired in found.items():
        if len(paired.by_seed) > max_seeds:
            raise SatlabError(
                f"{arm} has {len(paired.by_seed)} seeds, and the plan allows at most {max_seeds}. "
                "The rule holds only up to the number that was fixed beforehand."
            )
