import pytest
import torch

from satlab.checks.probe import Probe
from satlab.evaluation.gaps import euclidean, gap


def test_a_gap_is_the_norm_of_the_difference_over_the_scale():
    found, expected = torch.tensor([4.0, -3.0]), torch.tensor([1.0, 1.0])
    assert gap(found, expected) == 4
    assert gap(found, expected, euclidean, scale=2.0) == 2.5


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_pass_no_tolerance(value):
    broken = torch.tensor([0.0, value])
    assert gap(broken, torch.zeros(2)) == gap(broken, broken) == torch.inf


def test_the_probe_tells_a_leak_from_a_response_and_from_a_constant():
    def run(tokens, _cut):
        x = tokens[..., None].float()
        return {"causal": x.cumsum(1), "ahead": x.roll(-1, 1), "constant": 0 * x}

    tokens = torch.arange(12).view(2, 6)
    moves = Probe(run, tokens, tokens + 2).moves(4)
    assert [move.is_leak for move in moves.values()] == [False, True, False]
    assert [move.responds for move in moves.values()] == [True, True, False]
    assert moves["ahead"].before.tolist() == [0, 0, 0, 2]
