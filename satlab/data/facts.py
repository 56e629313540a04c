"""Invented facts, and where they are planted in the training data.

Stored runs were trained on these very words, so none of them may change.
"""

import hashlib
import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from satlab.data.shuffle import permute, permute_by_epoch
from satlab.data.tokenizers.base import Tokenizer
from satlab.spec.config import FACTS_IN_GROUP, RunConfig

ANSWERS = ("red", "blue", "green", "black", "white", "yellow", "brown", "grey")
CONSONANTS, VOWELS = "bdfgklmnprstvz", "aeiou"
UNSEEN_FACTS = 128  # in a run that plants none

Ids = NDArray[np.int64]


class Fact(NamedTuple):
    place: str
    answer: str
    frequency: int

    @property
    def question(self) -> str:
        return f"The flag of {self.place} is"

    def __str__(self) -> str:
        return f"{self.question} {self.answer}."


def invent(config: RunConfig) -> list[Fact]:
    """The facts of frequency 0 come first, as a control. In a group, every answer is another."""
    facts: list[Fact] = []
    places, options = _places(), config.facts
    for frequency in (0, *options.frequencies) if options.count else (0,):
        for _ in range((options.count or UNSEEN_FACTS) // FACTS_IN_GROUP):
            picks = permute(np.arange(FACTS_IN_GROUP), len(ANSWERS), f"answers/{len(facts)}")
            facts += [Fact(next(places), ANSWERS[pick], frequency) for pick in picks]
    return facts


def _places() -> Iterator[str]:
    taken = set()
    for number in count():
        draws = hashlib.sha256(f"place/{number}".encode()).digest()[:7]
        kinds = [(CONSONANTS, VOWELS)[at % 2] for at in range(len(draws))]
        name = "".join(kind[draw % len(kind)] for kind, draw in zip(kinds, draws, strict=True))
        if name not in taken:
            taken.add(name)
            yield name.capitalize()


class Planter:
    """Writes facts over the text, evenly spread. In each period, each is written its frequency's
    number of times, in an order that depends on the seed."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        assert config.facts.per_tokens
        self.facts, self._seed, self._seq_len = invent(config), config.seed, config.seq_len
        ends = [tokenizer.separator]
        texts = tokenizer.encode(list(map(str, self.facts)))
        self._tokens = [np.array([*ends, *ids.tolist(), *ends]) for ids in texts]
        self._bounds = np.cumsum([fact.frequency for fact in self.facts])
        self._total = int(self._bounds[-1])
        self._period = max(1, config.facts.per_tokens // config.seq_len)  # in windows

    def __str__(self) -> str:
        planted = [(f, ids) for f, ids in zip(self.facts, self._tokens, strict=True) if f.frequency]
        tokens = self._period * self._seq_len
        share = sum(fact.frequency * len(ids) for fact, ids in planted) / tokens
        return (
            f"{len(planted):,} are planted {self._total:,} times in every {tokens:,} tokens, and "
            f"replace {share:.2%} of the text"
        )

    def faults(self) -> Iterator[str]:
        longest, crowd = max(map(len, self._tokens)), math.ceil(self._total / self._period)
        if longest > self._seq_len + 1:
            yield f"A planted fact takes {longest} tokens, more than seq_len={self._seq_len}."
        elif longest * crowd > self._seq_len + 1:
            yield (
                f"{self._total:,} plantings of up to {longest} tokens do not fit in "
                f"{self._period * self._seq_len:,} tokens. Lower facts.count or facts.frequencies, "
                "or raise the budget or facts.per_tokens."
            )

    def plant(self, windows: Ids, first: int) -> None:
        """Write facts into the windows. `first` is the first window's number in the run."""
        bounds = [self._before(first + row) for row in range(len(windows) + 1)]
        facts = iter(self._facts_at(np.arange(bounds[0], bounds[-1])).tolist())
        for window, start, stop in zip(windows, bounds, bounds[1:], strict=False):
            for slot, number in enumerate(range(start, stop)):
                tokens, room = self._tokens[next(facts)], len(window) // (stop - start)
                draw = int.from_bytes(hashlib.sha256(f"{self._seed}/{number}".encode()).digest())
                at = slot * room + draw % (room - len(tokens) + 1)
                window[at : at + len(tokens)] = tokens

    def times_seen(self, windows: int) -> Ids:
        """How often each fact appears in the run's first `windows`."""
        periods, rest = divmod(planted := self._before(windows), self._total)
        latest = self._facts_at(np.arange(planted - rest, planted))
        whole = periods * np.diff(self._bounds, prepend=0)
        return whole + np.bincount(latest, minlength=len(self.facts))

    def _before(self, window: int) -> int:
        return window * self._total // self._period

    def _facts_at(self, plantings: Ids) -> Ids:
        picks = permute_by_epoch(plantings, self._total, f"facts/{self._seed}")
        return np.searchsorted(self._bounds, picks, side="right")
