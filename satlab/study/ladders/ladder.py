"""One arm's results at several sizes or budgets, whatever trained it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, linear_regression
from typing import Any, NamedTuple, Self


class Scale(NamedTuple):
    """How large a run is. A table may give only its compute."""

    flops: float
    params: float | None = None
    tokens: float | None = None

    def times(self, multiple: float, to_params: float = 0.5) -> "Scale":
        """That multiple of the compute. The parameters grow by its power `to_params`."""
        params = self.params and self.params * multiple**to_params
        tokens = self.tokens and self.tokens * multiple ** (1 - to_params)
        return Scale(self.flops * multiple, params, tokens)

    def __str__(self) -> str:
        if self.params and self.tokens:
            return f"{self.params:.3g} parameters, {self.tokens:.3g} tokens, {self.flops:.3g} FLOPs"
        return f"{self.flops:.3g} FLOPs"


class Rung(NamedTuple):
    scale: Scale
    losses: Mapping[Any, float]  # by seed

    @property
    def loss(self) -> float:
        return fmean(self.losses.values())


@dataclass(frozen=True)
class Ladder:
    name: str
    rungs: list[Rung]  # by compute, each with the same seeds
    has_sizes: bool  # False if only its budget grows, or if its parameters are unknown

    @classmethod
    def of(cls, name: str, rungs: Sequence[Rung]) -> Self:
        """A seed counts only if every rung has it, or its luck would pass for a trend."""
        rungs = sorted((rung for rung in rungs if rung.losses), key=lambda rung: rung.scale.flops)
        ladder = cls(name, rungs, len({rung.scale.params for rung in rungs}) > 1)
        first = rungs[0].losses if rungs else {}
        return ladder.with_seeds([n for n in first if all(n in rung.losses for rung in rungs)])

    @property
    def seeds(self) -> list[Any]:
        return list(self.rungs[0].losses) if self.rungs else []

    @property
    def sizes(self) -> list[float]:
        return sorted(set(map(self._size, self.rungs)))

    @property
    def largest(self) -> list[Rung]:
        size = max(map(self._size, self.rungs), default=None)
        return [rung for rung in self.rungs if self._size(rung) == size]

    @property
    def tokens_growth(self) -> float:
        """The power of the parameters that its tokens grow as. That is the ladder's path."""
        return self._path()[0] if self.has_sizes else 1.0

    @property
    def flops_growth(self) -> float:
        """The power of the parameters that a token's FLOPs grow as, between the two largest sizes.

        It is below 1 while attention's share of the FLOPs is falling.
        """
        smaller = self.without_largest().largest
        if not self.has_sizes or not smaller:
            return 1.0
        (flops, params, tokens), top = smaller[-1].scale, self.largest[-1].scale
        assert params and tokens and top.params and top.tokens
        return math.log(top.flops / top.tokens / (flops / tokens)) / math.log(top.params / params)

    def along_path(self, scale: Scale, multiple: float) -> Scale:
        """That multiple of its compute, shared between parameters and tokens as on the ladder."""
        return scale.times(multiple, 1 / (1 + max(0, self.tokens_growth)) if self.has_sizes else 0)

    def off_path(self, scale: Scale) -> float:
        """The logarithm of a run's tokens, over those that the ladder's path has at its size."""
        if not self.has_sizes or not scale.params or not scale.tokens:
            return 0.0
        power, offset = self._path()
        return math.log(scale.tokens) - power * math.log(scale.params) - offset

    def _path(self) -> tuple[float, float]:
        counts = [(rung.scale.params or 1, rung.scale.tokens or 1) for rung in self.rungs]
        logs = ([math.log(one) for one in column] for column in zip(*counts, strict=True))
        power, offset = linear_regression(*logs)
        return power, offset

    def without_largest(self) -> Self:
        largest = self.largest
        return replace(self, rungs=[rung for rung in self.rungs if rung not in largest])

    def with_seeds(self, seeds: Sequence[Any]) -> Self:
        rungs = [Rung(one.scale, {seed: one.losses[seed] for seed in seeds}) for one in self.rungs]
        return replace(self, rungs=rungs)

    def _size(self, rung: Rung) -> float:
        return rung.scale.params if self.has_sizes and rung.scale.params else rung.scale.flops


class Pair(NamedTuple):
    """An arm and its baseline. Their rungs correspond one to one, and have the same seeds."""

    arm: Ladder
    baseline: Ladder

    @classmethod
    def of(cls, arm: str, baseline: str, rungs: Sequence[tuple[Rung, Rung]]) -> "Pair":
        ended = [(own, base) for own, base in rungs if own.losses and base.losses]
        ended.sort(key=lambda both: both[1].scale.flops)
        ours, theirs = ([both[side] for both in ended] for side in (0, 1))
        own, base = replace(Ladder.of(arm, ours), rungs=ours), Ladder.of(baseline, theirs)
        seeds = [seed for seed in base.seeds if all(seed in rung.losses for rung in ours)]
        return cls(own.with_seeds(seeds), base.with_seeds(seeds))

    def gaps(self, seed: Any) -> list[float]:
        both = zip(self.arm.rungs, self.baseline.rungs, strict=True)
        return [own.losses[seed] - base.losses[seed] for own, base in both]
