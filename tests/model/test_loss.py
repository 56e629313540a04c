import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from satlab.model import loss
from satlab.model.loss import summed_loss, token_losses
from satlab.spec.model import CPU_CHUNK_TOKENS, UNSCORED
from tests.helpers import random_tokens

VOCAB, PADDED_VOCAB = 200, 256


@pytest.fixture(params=["in steps", "at once", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "at once":
        monkeypatch.setattr(loss, "_fused_softmax", lambda: loss._softmax_at_once)
    return request.param != "in steps"


def problem(length, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2, length, 8, generator=generator, dtype=dtype, requires_grad=True)
    head = torch.randn(VOCAB, 8, generator=generator, dtype=dtype, requires_grad=True)
    targets = random_tokens(2, length, vocab_size=VOCAB)
    targets[0, ::5] = UNSCORED
    return hidden, head, targets


def plain_losses(hidden, head, targets, z_loss):
    logits = hidden @ head.T
    each = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return each, each.sum() + z_loss * logits.logsumexp(-1)[targets != UNSCORED].square().sum()


@pytest.mark.parametrize("length", [1, CPU_CHUNK_TOKENS, CPU_CHUNK_TOKENS + 77])
@pytest.mark.parametrize("z_loss", [0.0, 0.01])
def test_the_chunked_and_padded_loss_and_its_gradients_equal_the_plain_ones(
    length, z_loss, compiled
):
    hidden, head, targets = problem(length)
    each, objective = plain_losses(hidden, head, targets, z_loss)
    sums = summed_loss(hidden, head, targets, z_loss, compiled)
    assert_close(token_losses(hidden, head, targets), each.detach())
    assert_close((sums.objective, sums.cross_entropy), (objective, each.sum()))
    assert_close(
        *(torch.autograd.grad(0.3 * total, (hidden, head)) for total in (sums.objective, objective))
    )


@pytest.mark.parametrize("length", [100, 600], ids=["one chunk", "several"])
def test_bf16_gradients_stay_close(compiled, length):
    hidden, head, targets = problem(length, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = summed_loss(hidden, head, targets, 1e-4, compiled).objective
    exact = plain_losses(hidden, head, targets, 1e-4)[1]
    assert mixed.item() == pytest.approx(exact.item(), rel=1e-3)
    for ours, theirs in zip(
        *(torch.autograd.grad(x, (hidden, head)) for x in (mixed, exact)), strict=True
    ):
        assert 0 < (ours - theirs).norm() / theirs.norm() < 0.02


def test_the_full_logits_never_exist():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, head, targets = problem(4 * CPU_CHUNK_TOKENS)
    with RecordSizes():
        summed_loss(hidden, head, targets).objective.backward()
    assert max(sizes) == CPU_CHUNK_TOKENS * PADDED_VOCAB


@pytest.mark.parametrize("gap", [59.0, 61.0, 500.0])
def test_a_target_too_unlikely_for_float32_keeps_its_loss(gap):
    hidden, head = torch.tensor([[gap]], requires_grad=True), torch.tensor([[1.0], [0.0]])
    sums = summed_loss(hidden, head, torch.tensor([1]))
    sums.objective.backward()
    assert (sums.cross_entropy.item(), hidden.grad.item()) == pytest.approx((gap, 1.0))
