"""Which arm each one is compared with. In a grid, that is the baseline of its own cell."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from satlab.errors import SatlabError, suggest
from satlab.runs.sweeps import Sweep
from satlab.study.arms import Arm

DEFAULT = "vanilla"
MIN_LADDER = 4


def group_by_baseline(
    arms: list[Arm], sweeps: Sequence[Sweep], name: str | None
) -> dict[Arm, list[Arm]]:
    """Arms whose baseline has no run yet are left out."""
    by_hash = {arm.first.arm_hash: arm for arm in arms}
    pairs = list(dict.fromkeys(_pairs(sweeps, name)))
    if all(own == baseline for own, baseline in pairs) and len(pairs) != 1:
        if name is None and len(pairs) == len({arm.flops for arm in arms}) >= MIN_LADDER:
            return {arm: [] for arm in arms}  # One arm's ladder can be fitted without a baseline.
        named = next((sweep.baseline for sweep in reversed(sweeps) if sweep.plan), None)
        return _against_one(arms, pick_baseline(arms, name or named))
    groups: dict[Arm, list[Arm]] = {by_hash[base]: [] for _, base in pairs if base in by_hash}
    if not groups:
        labels = ", ".join(arm.label for arm in arms)
        raise SatlabError(f"The sweep's baseline has no run yet. Give baseline= one of: {labels}.")
    for own, base in pairs:
        if own != base and own in by_hash and base in by_hash:
            groups[by_hash[base]].append(by_hash[own])
    placed = {one for both in pairs for one in both}
    # Arms from outside the sweeps go to the baseline that is nearest in compute.
    for arm in (arm for arm in arms if arm.first.arm_hash not in placed):
        groups[min(groups, key=lambda base: abs(math.log(base.flops / arm.flops)))].append(arm)
    return groups


def planned_pairs(sweep: Sweep) -> list[tuple[str, str]]:
    """The comparisons that a sweep sets out to make. Its baseline may be given by its label."""
    pairs = list(_pairs([sweep], None))
    for base in (role for role in sweep.roles if role.cell and role.label == sweep.baseline):
        pairs += [(role.arm_hash, base.arm_hash) for role in sweep.roles]
    return [(own, base) for own, base in dict.fromkeys(pairs) if own != base]


def _pairs(sweeps: Sequence[Sweep], name: str | None) -> Iterator[tuple[str, str]]:
    """The hashes of an arm and its baseline."""
    for sweep in reversed(sweeps):
        baseline = name or sweep.baseline or DEFAULT
        wanted = {*((role.name, baseline) for role in sweep.roles), *(() if name else sweep.pairs)}
        for role, base in product(sweep.roles, repeat=2):
            if (role.name, base.name) in wanted and base.cell.items() <= role.cell.items():
                yield role.arm_hash, base.arm_hash


def _against_one(arms: list[Arm], baseline: Arm) -> dict[Arm, list[Arm]]:
    return {baseline: [arm for arm in arms if arm is not baseline]}


def pick_baseline(arms: list[Arm], name: str | None) -> Arm:
    """Find it by label or hash. With no name, it is the only arm or the one labelled vanilla."""
    labels = [arm.label for arm in arms]
    if name is None and len(arms) == 1:
        return arms[0]
    wanted = name or DEFAULT
    found = [arm for arm in arms if wanted in (arm.label, arm.first.arm_hash)]
    found = found or [arm for arm in arms if any(run.record.arm == wanted for run in arm.runs)]
    if len(found) == 1:
        return found[0]
    if found:
        raise SatlabError(
            f"{len(found)} different arms are labelled {wanted}. "
            f"Give baseline= one of: {', '.join(arm.label for arm in found)}."
        )
    if name is None:
        raise SatlabError(f"Give baseline= one of: {', '.join(labels)}.")
    raise SatlabError(f"The baseline {name} is not an arm of this study. {suggest(name, labels)}")
