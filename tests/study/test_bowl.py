"""The fit of the trials, the interval that allows for it, and both in simulated studies."""

import math

import numpy as np
import pytest

from benchmarks.tuning import CASES, REGIMES, measure, trials_on_a_ladder
from satlab.runs.tuning import Axis, Trial, Tuning
from satlab.study.bowl import Gain, bowl_of
from satlab.study.statistics import Paired, judge, judge_look
from satlab.sweep import search

KEYS = ("optim.lr", "optim.adam_lr")


def searched(loss_at, keys=KEYS[:1]):
    """`loss_at` takes the doublings from the start, and gives None for divergence."""
    tuning = Tuning(axes={key: Axis(start=1, step=2) for key in keys}, seed=100)
    while trials := search.first_trials(tuning):
        for trial in trials:
            trial.loss = loss_at(*tuning.point(trial.values))
            trial.status = "diverged" if trial.loss is None else "finished"
        tuning.trials += trials
    return tuning, search.best_values(tuning)


@pytest.mark.parametrize("best", [-9.3, -0.4, 0.3, 5.6])
def test_the_best_rate_is_found_between_the_trials_however_far_away(best):
    _, values = searched(lambda x: 4 + 0.01 * (x - best) ** 2)
    assert math.log2(values["optim.lr"]) == pytest.approx(best, abs=0.1)


def test_two_keys_that_interact_are_fitted_together():
    tuning, values = searched(lambda x, y: 4 + 0.01 * ((x + 0.5 * y - 1) ** 2 + (y + 1) ** 2), KEYS)
    assert tuning.point(values) == pytest.approx([1.5, -1], abs=0.2)


@pytest.mark.parametrize("beyond", [None, 7.0])
def test_a_search_closes_in_on_a_cliff_and_stays_on_its_safe_side(beyond):
    _, values = searched(lambda x: 4 - 0.01 * x if x <= 1.7 else beyond)
    assert 1.4 < math.log2(values["optim.lr"]) <= 1.7


def test_a_search_that_only_diverges_ends():
    tuning, values = searched(lambda _: None)
    assert (values, len(tuning.trials)) == (None, search.most_first_trials(1))


def test_the_gain_is_the_height_above_the_lowest_point_and_its_bound_grows_with_the_noise():
    points = np.linspace(-1, 1, 9)

    def gain(noise):
        losses = 4 + 0.02 * points**2 + noise * np.random.default_rng(0).standard_normal(9)
        trials = [
            Trial(values={"optim.lr": 2**x}, status="finished", loss=loss)
            for x, loss in zip(points, losses, strict=True)
        ]
        tuning = Tuning(axes={"optim.lr": Axis(start=1, step=2)}, seed=100, trials=trials)
        return bowl_of(tuning).gain([0.5], 1e-4, 0.02, [])

    assert gain(0).likely == pytest.approx(0.02 * 0.5**2, rel=0.1)
    assert gain(0).most < 0.006 < 0.01 < gain(0.01).most


def test_each_arms_gain_widens_its_own_end_and_the_tests_agree_with_the_interval():
    gaps = dict(enumerate([-0.10, -0.11, -0.09, -0.10]))
    plain = Paired(gaps)
    low, high = plain.interval()
    assert Paired(gaps, gains=(Gain(0.02, 0.02), Gain())).interval() == pytest.approx(
        (low - 0.02, high)
    )
    for most in np.linspace(0.02, 0.2, 19):
        paired = Paired(gaps, margin=0.2, gains=(Gain(), Gain(0.02, most)))
        assert paired.interval()[0] == low
        assert (judge([paired])[0].outcome == "lower") == (paired.interval()[1] < 0)
        assert (paired.p_equivalent() < 0.05) == (max(map(abs, paired.interval(0.1))) < 0.2)
    blocked = judge_look(Paired(gaps, gains=(Gain(), Gain(0.02, 0.2))), 0.01, 3)
    assert (blocked.outcome, blocked.blocking_sides()) == ("unresolved", [1])


@pytest.mark.slow
@pytest.mark.parametrize(("case", "most_runs"), [(CASES[0], 20), (CASES[1], 28)], ids=str)
def test_simulated_studies_reach_their_targets(case, most_runs):
    false, found, runs = measure(case, REGIMES["1M"], 60)
    # Each limit allows two standard errors of so short a simulation.
    assert (false <= 0.05 + 0.056, found >= 0.95 - 0.056, runs <= most_runs + 1.5) == (True,) * 3


@pytest.mark.slow
def test_a_later_size_takes_about_three_trials():
    draws = np.random.default_rng(0)
    assert np.mean([trials_on_a_ladder(REGIMES["124M"], 1, draws) for _ in range(8)]) < 4.5
