import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import simulate_fixed
from satlab.study.laws import Law, fit_law
from satlab.study.scaling import estimate, estimate_multiple
from satlab.study.statistics import Paired, judge, pair


def paired(differences, margin=None):
    return Paired(dict(enumerate(differences)), margin)


def test_one_comparison_is_a_paired_t_test():
    arm, baseline = {0: 2.1, 1: 2.6, 2: 2.35, 3: 2.0, 9: 0}, {3: 2.2, 2: 2.4, 1: 2.7, 0: 2.3, 8: 9}
    expected = stats.ttest_rel([2.1, 2.6, 2.35, 2.0], [2.3, 2.7, 2.4, 2.2])
    (found,), (mirrored,) = judge([pair(arm, baseline)]), judge([pair(baseline, arm)])
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert found.p_holm == pytest.approx(expected.pvalue)
    assert (found.outcome, mirrored.outcome) == ("lower", "higher")


def test_holm_steps_down_and_stops_at_the_first_that_fails():
    def with_p(p):  # three seeds of spread 1
        return paired(stats.t.isf(p / 2, 2) / 3**0.5 + np.array([-1, 0, 1]))

    found = judge(list(map(with_p, [0.01, 0.04, 0.03, 0.005])))
    assert [judged.p_holm for judged in found] == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert [judged.outcome for judged in found] == ["higher", "unresolved", "unresolved", "higher"]
    assert [judged.interval[0] > 0 for judged in found] == [True, False, False, True]
    assert judge([with_p(0.03)], pending=1)[0].outcome == "unresolved"


def test_equivalence_is_two_one_sided_tests():
    gaps = [0.004, -0.001, 0.003, 0.0]
    sides = (
        stats.ttest_1samp(gaps, m, alternative=a) for m, a in ((-0.005, "greater"), (0.005, "less"))
    )
    assert paired(gaps, 0.005).p_equivalent() == pytest.approx(max(side.pvalue for side in sides))
    outcomes = [judge([paired(gaps, margin)])[0].outcome for margin in (0.005, 0.004, None)]
    assert outcomes == ["equivalent", "unresolved", "unresolved"]


def test_one_seed_and_equal_differences_give_no_verdict():
    found = judge([paired([-1.0], 5), paired([0.3 - 0.2, 0.4 - 0.3], 5)])
    assert [(judged.outcome, judged.interval) for judged in found] == [
        ("one seed", None),
        ("no variation", None),
    ]


def test_the_san_papers_three_seeds_are_unresolved():
    san, control = [2.0711, 2.0646, 2.0698], [2.0656, 2.1137, 2.0644]
    assert (
        judge([pair(dict(enumerate(san)), dict(enumerate(control)), 0.01)])[0].outcome
        == "unresolved"
    )


def test_the_seeds_needed_give_a_verdict_four_times_in_five():
    (found,) = judge([paired([-0.5, 0.5, 1.5])])
    assert found.seeds_needed == 34  # Cohen's table, for an effect of half a standard deviation
    draws = np.random.default_rng(0).normal(0.5, 1, (4000, 34))
    assert np.mean(stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05) == pytest.approx(
        0.8, abs=0.03
    )
    few = paired([5, 6, 7]).seeds_needed(0.05 / 28)
    draws = np.random.default_rng(0).normal(6, 1, (4000, few))
    assert np.mean(stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05 / 28) > 0.8
    assert judge([paired([-1, 0, 1])])[0].seeds_needed is None
    assert judge([paired([-1, 0, 1], 0.5)])[0].seeds_needed == 36


def test_equal_arms_get_a_verdict_one_time_in_twenty():
    assert simulate_fixed([0], 1, 4000) == pytest.approx((0.95, 0.05), abs=0.012)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truths", "noise"),
    [
        pytest.param([0] * 4, 1, id="equal arms share the 5%"),
        pytest.param([1], 0.1, id="at the margin, and clearly different"),
        pytest.param([1] * 4, 0.3, id="at the margin, where equivalence is tested"),
        pytest.param([0, 0, 1, -1], 0.3, id="equal arms beside both margins"),
        pytest.param([0, 9, 9], 1, id="clear effects ease the test of an equal arm"),
        pytest.param([0.3, 1], 0.1, id="an effect within the margin"),
    ],
)
def test_intervals_cover_and_false_verdicts_are_rare(truths, noise):
    coverage, mistakes = simulate_fixed(truths, noise, 4000)
    assert coverage > 0.95 - 0.011  # three standard errors of the simulation
    assert mistakes < 0.05 + 0.011


def test_a_scaling_fit_finds_its_law_and_the_compute_to_match():
    flops = np.geomspace(1e18, 1e21, 4)
    truth, twice_as_good = (Law(1.7, 0.9, 0.15, unit, 0) for unit in (1e19, 5e18))
    fits = [fit_law(flops, law.loss(flops)) for law in (truth, twice_as_good)]
    assert (fits[0].floor, fits[0].exponent) == pytest.approx((1.7, 0.15), rel=1e-4)
    assert estimate_multiple({0: fits[1]}, {0: fits[0]}, 1e20).mean == pytest.approx(2, rel=1e-4)
    assert estimate_multiple({0: truth._replace(floor=0)}, {0: truth}, 1e21) is None

    draws, covered = np.random.default_rng(0), []
    for _ in range(150):
        base, arm = (
            {seed: fit_law(flops, law.loss(flops) + draws.normal(0, 0.004, 4)) for seed in range(3)}
            for law in (truth, twice_as_good)
        )
        exponent = estimate({seed: law.exponent for seed, law in base.items()}).interval
        ratio = estimate_multiple(arm, base, 1e20).interval
        covered += [exponent[0] < 0.15 < exponent[1], ratio[0] < 2 < ratio[1]]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.04)
