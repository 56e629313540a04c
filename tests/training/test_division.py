import pytest
import torch

from satlab.model import Transformer
from satlab.training.division import buckets, deal
from satlab.training.muon import orthogonalise, orthogonalising_flops
from tests.helpers import plan_of


class EightRanks:
    def size(self):
        return 8


@pytest.mark.parametrize("size", ["130m", "1.3b"])
@pytest.mark.parametrize("arch", ["vanilla", "satformer", "san", "latin"])
def test_no_rank_of_eight_gets_much_more_than_its_share_of_muon(arch, size):
    with torch.device("meta"):
        blocks = Transformer(plan_of(f"arch={arch} size={size}").model).blocks
    matrices = [parameter for parameter in blocks.parameters() if parameter.ndim == 2]
    dealt, waited, whole = [], 0, 0
    for bucket in buckets(matrices, EightRanks()):
        costs = torch.tensor([orthogonalising_flops(matrix.shape) for matrix in bucket])
        owners = torch.tensor(deal(costs.tolist(), 8))
        waited += max(costs[owners == rank].sum() for rank in range(8))
        whole += costs.sum()
        dealt += bucket
    assert list(map(id, dealt)) == list(map(id, matrices))
    assert waited / whole <= 1.3 / 8


@pytest.mark.parametrize("shape", [(48, 16), (16, 48), (8, 8)])
def test_the_cost_of_a_matrix_is_what_torch_counts(shape):
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        orthogonalise(torch.zeros(1, *shape))
    assert orthogonalising_flops(torch.Size(shape)) == counter.get_total_flops()
