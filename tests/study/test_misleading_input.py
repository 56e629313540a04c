"""Results that would mislead if they were taken at face value."""

import sys
from pathlib import Path

import pytest

from tests.helpers import SMALL
from tests.study.test_compare import row

BASE = ["3.20", "3.22", "3.21", "3.25", "3.23"]
GOOD = ["3.101", "3.119", "3.110", "3.152", "3.131"]


def table(vanilla, new, more=""):
    lines = [
        f"{arm},{seed},{cell}\n"
        for arm, cells in (("vanilla", vanilla), ("new", new))
        for seed, cell in enumerate(cells)
    ]
    Path("r.csv").write_text(f"arm,seed,val_loss\n{''.join(lines)}{more}")
    return "table=r.csv"


@pytest.mark.parametrize("cell", ["diverged", "inf", sys.float_info.max, "3.4028235e38"])
def test_the_side_that_diverged_more_is_never_better_or_equivalent(compare, cell):
    def verdict(*arms, margin=0.001):
        return row(compare(table(*arms), f"margin={margin}").out, "new")

    assert "unstable (2 of 5 diverged against 0)" in verdict(BASE, [*GOOD[:3], cell, cell])
    assert "unstable (0 of 5 diverged against 1)" in verdict([*GOOD[:4], cell], BASE)
    assert "unstable" in verdict(BASE, ["3.201", "3.219", "3.21", "3.25", cell], margin=0.1)
    assert "worse (1 diverged)" in verdict(GOOD, [*BASE[:4], cell])
    assert "better (2 diverged)" in verdict([*BASE[:4], cell], [*GOOD[:4], cell])


@pytest.mark.parametrize("more", ["vanilla,Mean,3.22\nnew,Mean,3.12\n", "Total,10,31.7\n"])
def test_a_row_that_sums_up_others_is_refused(compare, more):
    assert "summary of other rows" in compare(table(BASE, GOOD, more)).err


def test_a_key_under_test_is_checked_before_any_training(satlab):
    arms = "arms: {vanilla: [optim=custom, 'optim.target=torch.optim:RAdam', optim.eps=1e-3]}"
    for key, code in (("optim.eps", 0), ("optim.epsilon", 2)):
        Path("s.yaml").write_text(f"{arms}\ntests: [{key}]")
        assert satlab("train", "sweep=s.yaml", *SMALL, "--dry-run").code == code
