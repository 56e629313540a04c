"""sacreBLEU, with a bootstrap over the test sentences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU

RESAMPLES = 1000
ORDERS = 4


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class Resampled(NamedTuple):
    """Every system of one test set gets the same resamples, so their ratios are paired."""

    value: float
    draws: NDArray[np.float64]

    def interval(self) -> Interval:
        return Interval(self.value, *np.percentile(self.draws, [2.5, 97.5]).tolist())

    def share_of(self, other: "Resampled") -> Interval | None:
        if not other.value or not other.draws.all():
            return None
        return Resampled(self.value / other.value, self.draws / other.draws).interval()


def resampled_bleu(hypotheses: Sequence[str], references: Sequence[str]) -> Resampled:
    metric, count = BLEU(effective_order=True), len(references)  # which changes no count
    scores = (metric.sentence_score(h, [r]) for h, r in zip(hypotheses, references, strict=True))
    statistics = np.array([[s.sys_len, s.ref_len, *s.counts, *s.totals] for s in scores])
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    draws = np.array(list(map(_bleu, (weights @ statistics).tolist())))
    return Resampled(_bleu(statistics.sum(0).tolist()), draws)


def signature() -> str:
    return str(BLEU(references=[["."]]).get_signature())


def _bleu(sums: list[int]) -> float:
    own_length, reference_length, *ngrams = sums
    matches, totals = ngrams[:ORDERS], ngrams[ORDERS:]
    return BLEU.compute_bleu(matches, totals, own_length, reference_length, "exp").score
