"""What training runs on this machine's device, against the same model in float64 on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from satlab.kernels.slots import kernels_for
from satlab.model import Transformer
from satlab.model.loss import summed_loss
from satlab.runtime import hardware
from satlab.spec.model import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from satlab.training.building import compile_blocks
from tests.helpers import MIXERS, plan_of, random_tokens, scrambled_model
from tests.model.test_loss import plain_losses, problem

pytestmark = [pytest.mark.device, pytest.mark.slow]
# Heads of 32, which a GPU's fused kernels take, and a context beyond every span and chunk.
SHAPE = "arch=satformer size.d_model=128 size.layers=2 seq_len=512"
SPANS = "arch.window=40 arch.block=16 arch.top_blocks=16"  # all, or rounding would choose others


@pytest.mark.parametrize("mixer", MIXERS)
def test_loss_and_gradients_equal_the_plain_ones(mixer):
    device, tokens = hardware.pick_device(), random_tokens(2, 161)
    model = scrambled_model(SHAPE, SPANS, f"arch.mixers={mixer}", "batch.tokens=512")
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    cases = [("32-true", False, 2e-3), ("bf16-mixed", False, 0.15)]
    if device.type == "cuda":  # a CPU takes minutes to compile
        cases += [("32-true", True, 2e-3), ("bf16-mixed", True, 0.15)]
    for precision, compiled, tolerance in cases:
        fast = copy.deepcopy(model).to(device, torch.float32)
        fast.kernels = {mixer: kernels_for(device)}
        if compiled:
            compile_blocks(fast)
        for documents in (None, (inputs < 8).cumsum(1)):
            logits = model(inputs, documents=documents)
            plain = F.cross_entropy(logits.mT, targets, reduction="sum")
            with hardware.autocast(device, precision):
                on_device = None if documents is None else documents.to(device)
                hidden = fast.hidden_states(inputs.to(device), documents=on_device)
                ours = summed_loss(
                    hidden, fast.embedding, targets.to(device), 0, compiled
                ).objective
            assert ours.item() == pytest.approx(plain.item(), rel=tolerance / 50)
            found, expected = (
                torch.autograd.grad(y, list(m.parameters()))
                for y, m in ((ours, fast), (plain, model))
            )
            pairs = [
                (gradient.cpu(), other) for gradient, other in zip(found, expected, strict=True)
            ]
            whole = [torch.cat([g.flatten() for g in side]) for side in zip(*pairs, strict=True)]
            # In float32 each parameter, since a gate's gradient is lost in the norm of all.
            for gradient, other in pairs if precision == "32-true" else [whole]:
                assert (gradient - other).norm() / other.norm() < tolerance


@pytest.mark.parametrize("compiled", [False, True])
def test_the_loss_over_several_chunks_equals_the_plain_one(compiled):
    device = hardware.pick_device()
    chunk = GPU_CHUNK_TOKENS if device.type == "cuda" else CPU_CHUNK_TOKENS
    hidden, head, targets = problem(chunk + 77)
    plain = plain_losses(hidden, head, targets, 0.01)[1]
    states, matrix = (tensor.to(device, torch.float32) for tensor in (hidden, head))
    ours = summed_loss(states, matrix, targets.to(device), 0.01, compiled).objective
    assert ours.item() == pytest.approx(plain.item(), rel=1e-5)
    found, expected = (torch.autograd.grad(y, (hidden, head)) for y in (ours, plain))
    for gradient, other in zip(found, expected, strict=True):
        assert (gradient - other).norm() / other.norm() < 1e-4


def test_a_plug_in_starts_from_the_same_values_on_any_default_device():
    spec = plan_of("arch.ffn=own +arch.plugins.own.target=tests.plugins:Gelu").model
    with hardware.pick_device():  # as Lightning builds a model
        on_device = Transformer(spec, seed=3)
    expected = Transformer(spec, seed=3).state_dict()
    assert_close(on_device.state_dict(), expected, rtol=0, atol=0, check_device=False)
