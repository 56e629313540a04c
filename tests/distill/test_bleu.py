import random

import pytest
from sacrebleu.metrics import BLEU

from satlab.distill.report.bleu import resampled_bleu

draws = random.Random(0)
REFERENCES = [" ".join(draws.choices("abcdefgh", k=draws.randint(1, 15))) for _ in range(300)]


def damaged(share):
    kept = ([word for word in line.split() if draws.random() > share] for line in REFERENCES)
    return list(map(" ".join, kept))


def test_the_score_and_its_interval_are_sacrebleus():
    hypotheses = damaged(0.2)
    theirs = BLEU().corpus_score(hypotheses, [REFERENCES], n_bootstrap=1000)
    value, low, high = resampled_bleu(hypotheses, REFERENCES).interval()
    assert value == pytest.approx(theirs.score, abs=1e-9)
    assert (high - low) / 2 == pytest.approx(theirs._ci, rel=0.15)


def test_a_share_is_paired_and_needs_a_teacher_that_scores():
    teacher, silent = (resampled_bleu(h, REFERENCES) for h in (damaged(0.2), [""] * 300))
    assert teacher.share_of(teacher) == (1, 1, 1)
    share = resampled_bleu(damaged(0.4), REFERENCES).share_of(teacher)
    assert share.low < share.value < share.high < 1
    assert teacher.share_of(silent) is None
