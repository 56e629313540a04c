"""Which arm each one is compared with. In a grid, that is the baseline of its own cell."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from satlab.errors import SatlabError, suggest
from satlab.runs.sweeps import DEFAULT_BASELINE, Sweep, is_scale
from satlab.study.results import Arm, Results

MIN_LADDER = 4
# An arm and its baseline are of one size if their counts are within this factor.
PAIRED_WITHIN = 1.5


class Absent(NamedTuple):
    """An arm that is in no comparison, and that still counts in the correction."""

    label: str
    reason: str
    claim: str | None
    hash: str


class Pairing(NamedTuple):
    """The comparisons to make, whatever the metric."""

    baselines: list[Arm]
    pairs: list[tuple[Arm, Arm]]  # each an arm and its baseline
    absent: Sequence[Absent] = ()
    # The names of the series that were paired size by size, and a note on each size left over.
    series: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()


def choose_baselines(results: Results, name: str | None = None) -> Pairing:
    """Pair each arm with its baseline. That is the arm `name`, or the sweep's own, or vanilla.

    Arms compare only within one task and difficulty, and those on text come first.
    """
    tasks = sorted(dict.fromkeys(arm.task for arm in results.arms), key=bool)
    if len(tasks) < 2:
        return _choose(results, name)
    known = {arm: _names(arm) for arm in results.arms}
    if name and name not in (names := set().union(*known.values())):
        raise SatlabError(
            f"The baseline {name} is not an arm of this study. {suggest(name, names)}"
        )
    groups: dict[Arm, list[Arm]] = {}
    for task in tasks:
        arms = [arm for arm in results.arms if arm.task == task]
        sweeps = [own[task] for own in map(Sweep.by_task, results.sweeps) if task in own]
        own_name = name if any(name in known[arm] for arm in arms) else None
        found = _choose(replace(results, arms=arms, sweeps=sweeps), own_name)
        groups |= {b: [arm for arm, base in found.pairs if base is b] for b in found.baselines}
    return _pairing(results, groups)


def _names(arm: Arm) -> set[str]:
    in_sweeps = (name for role in arm.roles for name in (role.name, role.label))
    return {arm.label, arm.hash, *(run.record.arm for run in arm.runs), *in_sweeps}


def _choose(results: Results, name: str | None) -> Pairing:
    arms, sweeps = results.arms, results.sweeps
    if results.series and not results.is_recorded:
        return _by_nearest_size(results, name)
    pairs = list(dict.fromkeys(_pairs(sweeps, name)))
    if len(pairs) == 1 or any(own != base for own, base in pairs):
        return _pairing(results, _by_cell(arms, pairs))
    aliases = {
        arm.label: {alias for run in arm.runs for alias in (run.record.arm, run.record.arm_hash)}
        for arm in arms
    }
    is_open = name is None and not any(
        DEFAULT_BASELINE in {label, *own} for label, own in aliases.items()
    )
    cells = [pair for sweep in reversed(sweeps) for pair in _against_defaults(sweep)]
    if is_open and cells:
        return _pairing(results, _by_cell(arms, list(dict.fromkeys(cells))))
    if name is None and len(pairs) >= MIN_LADDER and len(pairs) == len({a.flops for a in arms}):
        # One arm's ladder can be fitted without a baseline.
        return _pairing(results, {arm: [] for arm in arms})
    name = name or next((sweep.baseline for sweep in reversed(sweeps) if sweep.plan), None)
    if name is None and is_open and arms[0].roles:
        # A sweep that has been trained is never left without a baseline.
        first = arms[0].roles[0].name
        is_shared = all(arm.roles and arm.roles[0].name == first for arm in arms)
        return _choose(results, arms[0].label if is_shared else first)
    label = _pick(results, aliases, name)
    baseline = next(arm for arm in arms if arm.label == label)
    return _pairing(results, {baseline: [arm for arm in arms if arm is not baseline]})


def planned_pairs(sweep: Sweep) -> list[tuple[str, str]]:
    """Returns the hashes of each arm and baseline that a sweep sets out to compare."""
    pairs = []
    for part in sweep.by_task().values():
        pairs += [*_pairs([part], None), *_against_defaults(part)]
        # The baseline may also be given by its label, and then serves every cell.
        for base in (role for role in part.roles if role.cell and role.label == part.baseline):
            pairs += [(role.arm_hash, base.arm_hash) for role in part.roles]
    return [(own, base) for own, base in dict.fromkeys(pairs) if own != base]


def pairing_of(results: Results, pairs: Sequence[tuple[str, str]]) -> Pairing:
    """Pair the arms with these hashes, as far as both sides have runs."""
    by_hash = {arm.hash: arm for arm in results.arms}
    groups: dict[Arm, list[Arm]] = {}
    for own, base in pairs:
        if own in by_hash and base in by_hash:
            groups.setdefault(by_hash[base], []).append(by_hash[own])
    return _pairing(results, groups)


def _pairs(sweeps: Sequence[Sweep], name: str | None) -> Iterator[tuple[str, str]]:
    """Yields the hashes of each arm and of the baseline in its cell, newest sweep first."""
    for sweep in reversed(sweeps):
        baseline = name or sweep.baseline or DEFAULT_BASELINE
        wanted = {*((role.name, baseline) for role in sweep.roles), *(() if name else sweep.pairs)}
        for role, base in product(sweep.roles, repeat=2):
            if (role.name, base.name) in wanted and base.cell.items() <= role.cell.items():
                yield role.arm_hash, base.arm_hash


def _against_defaults(sweep: Sweep) -> Iterator[tuple[str, str]]:
    """In a grid of one arm, pair each cell with the cell of defaults at its size and budget."""
    names = {role.name for role in sweep.roles}
    if len(names) > 1 or sweep.baseline not in (None, *names):
        return
    defaults = {key: levels[0] for key, levels in sweep.levels().items() if not is_scale(key)}
    for role, base in product(sweep.roles if defaults else (), repeat=2):
        if base.cell == role.cell | defaults:
            yield role.arm_hash, base.arm_hash


def _pick(results: Results, aliases: Mapping[str, Collection[str]], name: str | None) -> str:
    """Find the baseline's label. With no name, it is the only arm or the one labelled vanilla."""
    labels, wanted = list(aliases), name or DEFAULT_BASELINE
    if name is None and len(labels) == 1:
        return labels[0]
    found = [wanted] if wanted in labels else [key for key in labels if wanted in aliases[key]]
    if len(found) == 1:
        return found[0]
    if found:
        raise SatlabError(
            f"{len(found)} different arms are labelled {wanted}. "
            f"Give baseline= one of: {'; '.join(found)}."
        )
    if name is None:
        raise SatlabError(f"Give baseline= one of: {'; '.join(labels)}.")
    source = "study" if results.is_recorded else "table"
    raise SatlabError(
        f"The baseline {name} is not an arm of this {source}. {suggest(name, labels)}"
    )


def _by_cell(arms: list[Arm], pairs: Sequence[tuple[str, str]]) -> dict[Arm, list[Arm]]:
    """Group the arms by the baselines that their sweeps gave them, where those have a run."""
    by_hash = {arm.hash: arm for arm in arms}
    groups: dict[Arm, list[Arm]] = {by_hash[base]: [] for _, base in pairs if base in by_hash}
    if not groups:
        labels = "; ".join(arm.label for arm in arms)
        raise SatlabError(f"The sweep's baseline has no run yet. Give baseline= one of: {labels}.")
    for own, base in pairs:
        if own != base and own in by_hash and base in by_hash:
            groups[by_hash[base]].append(by_hash[own])
    placed = {arm_hash for both in pairs for arm_hash in both}
    # Arms from outside the sweeps go to the baseline that is nearest in compute.
    for arm in (arm for arm in arms if arm.hash not in placed):
        groups[min(groups, key=lambda base: abs(math.log(base.flops / arm.flops)))].append(arm)
    return groups


def _pairing(results: Results, groups: Mapping[Arm, list[Arm]]) -> Pairing:
    pairs = [(arm, baseline) for baseline, arms in groups.items() for arm in arms]
    placed = {*groups, *(arm for arm, _ in pairs)}
    absent = list(_without_runs(results))
    for arm in results.arms:
        if arm not in placed:
            absent.append(Absent(arm.label, "its baseline has no run", None, arm.hash))
    return Pairing(list(groups), pairs, absent)


def _without_runs(results: Results) -> Iterator[Absent]:
    known = {run.record.arm_hash for arm in results.arms for run in arm.runs}
    for sweep in results.sweeps:
        for role in sweep.roles:
            if role.arm_hash not in known:
                known.add(role.arm_hash)
                claim = sweep.claims.get(role.label) or sweep.claims.get(role.name)
                reason = role.held_back or "it has no run yet"
                yield Absent(role.label, reason, claim, role.arm_hash)


def _by_nearest_size(results: Results, name: str | None) -> Pairing:
    """Pair the sizes that are each other's nearest, since matched arms differ a little."""
    baseline = _pick(results, dict.fromkeys(results.series, ()), name)
    theirs = results.series[baseline]
    others = [series for series in results.series if series != baseline]
    pairs, notes = [], []
    for ours in (results.series[series] for series in others):
        for arm in ours:
            base = _nearest(arm, theirs)
            if _nearest(base, ours) is arm and _distance(arm, base) <= math.log(PAIRED_WITHIN):
                pairs.append((arm, base))
            else:
                notes.append(
                    f"{arm.label} is not compared, since {baseline} has no run within "
                    f"{PAIRED_WITHIN} times its counts. To pair runs by compute alone, give only "
                    "flops."
                )
    return Pairing(theirs, pairs, series=[(series, baseline) for series in others], notes=notes)


def _nearest(arm: Arm, among: Sequence[Arm]) -> Arm:
    return min(among, key=lambda other: _distance(arm, other))


def _distance(arm: Arm, other: Arm) -> float:
    assert arm.scale and other.scale
    return max(abs(math.log(ratio)) for ratio in arm.scale.ratios(other.scale))
