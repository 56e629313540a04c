"""The fast paths against plain torch, which other tests hold to a naive reference."""

from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.testing import assert_close

from satlab.kernels import flex
from satlab.kernels.slots import GPU_KERNELS
from satlab.model import Cache
from satlab.model.context import make_context
from satlab.model.kernels import Kernels, KeyRange, Visible
from tests.helpers import MIXERS, SHAPE, plan_of, random_tokens, scrambled_model, slow_but
from tests.kernels.helpers import kernels_on_cpu

SPANS = "seq_len=512 batch.tokens=512 arch.window=270 arch.block=24 arch.top_blocks=3"
LENGTH = 389  # a prime, over three tiles


def model_of(mixer, **options):
    return scrambled_model(f"arch=satformer arch.mixers={mixer} size.layers=2", SPANS, **options)


def documents_of(length):
    starts = torch.tensor([[1, 2, 7, 128, 131], [100, length, length, length, length]])
    return (torch.arange(length)[:, None] >= starts[:, None]).sum(-1)


def results(model, tokens, documents):
    logits = model(tokens, documents=documents)
    return logits, torch.autograd.grad(logits.logsumexp(-1).mean(), list(model.parameters()))


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("packed", slow_but([True], [False, True]))
def test_a_mixer_gives_the_same_logits_and_gradients_with_its_kernel(mixer, packed):
    model, tokens, calls = model_of(mixer), random_tokens(2, LENGTH), []
    documents = documents_of(LENGTH) if packed else None
    expected = results(model, tokens, documents)

    def counted(kernel, *arguments):
        calls.append(kernel)
        return kernel(*arguments)

    model.kernels = {mixer: Kernels(*(partial(counted, kernel) for kernel in GPU_KERNELS))}
    with kernels_on_cpu():
        assert_close(results(model, tokens, documents), expected, rtol=1e-8, atol=1e-9)
    # Unmasked attention over everything is torch's flash kernel already.
    assert bool(calls) == (packed or mixer not in ("full", "gated", "differential"))


@pytest.mark.slow
def test_torchs_own_flex_attention_agrees(monkeypatch):
    mixer = "nsa"  # whose branches are a compression, a selection and a window
    # torch refuses a CPU, for which it has no compiled backward pass.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_compiled", lambda: torch.compile(flex._attend, backend="aot_eager"))
    model, tokens = model_of(mixer, dtype=torch.float32), random_tokens(2, 150)
    expected = results(model, tokens, documents_of(150))
    model.kernels = {mixer: GPU_KERNELS}
    assert_close(results(model, tokens, documents_of(150)), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["full", "nsa"])
@torch.no_grad()
def test_inductors_cpu_kernel_which_does_skip_tiles_agrees(mixer, monkeypatch):
    # Unlike the GPU's, this kernel cannot be compiled together with the making of its mask.
    monkeypatch.setattr(flex, "_compiled", lambda: flex._attend)
    monkeypatch.setattr(flex, "flex_attention", torch.compile(flex.flex_attention, dynamic=False))
    model, tokens = model_of(mixer, dtype=torch.float32), random_tokens(2, LENGTH)
    expected = model(tokens, documents=documents_of(LENGTH))
    model.kernels = {mixer: GPU_KERNELS}
    assert_close(model(tokens, documents=documents_of(LENGTH)), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("document", "window", "partly", "wholly"),
    [(4096, 4096, 32, 32 * 31 // 2), (1024, 4096, 32, 4 * 8 * 7 // 2), (4096, 512, 60, 90)],
)
def test_only_tiles_with_a_visible_key_are_visited(document, window, partly, wholly):
    positions = torch.arange(4096)[None]
    oldest = torch.maximum(positions // document * document, positions - window + 1)
    mask = flex.block_mask(Visible((KeyRange(oldest, positions),)), 1, 4096, 4096, 1)
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (partly, wholly)


def test_evaluation_and_decoding_keep_to_plain_torch():
    model, tokens = model_of("sliding"), random_tokens(1, 9)
    expected = model(tokens)
    model.kernels = {"sliding": Kernels(attention=lambda q, *_: torch.zeros_like(q))}
    assert not torch.allclose(model(tokens), expected)
    assert_close(model(tokens, cache=Cache()), expected)
    assert_close(model.eval()(tokens), expected)


@pytest.mark.parametrize("kernels", [Kernels(), GPU_KERNELS])
@pytest.mark.parametrize("window", [None, 1, 5, 1000])
def test_context_attend_is_softmax_attention_by_its_definition(kernels, window):
    generator, documents = torch.Generator().manual_seed(0), documents_of(140)
    q, k, v = (
        torch.randn(2, 140, *shape, dtype=torch.float64, generator=generator)
        for shape in ((4, 6), (2, 6), (2, 10))
    )
    back = torch.arange(140)[:, None] - torch.arange(140)
    visible = (documents[:, :, None] == documents[:, None]) & (back >= 0) & (back < (window or 140))
    scores = 0.3 * torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, dim=2))
    weights = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, dim=2))
    context = make_context(plan_of(*SHAPE).model, q, 0, documents)._replace(kernels=kernels)
    with kernels_on_cpu():
        assert_close(context.attend(q, k, v, window=window, scale=0.3), expected)


def test_context_attend_refuses_tensors_that_it_would_misread():
    x = torch.zeros(1, 9, 4, 8)
    context = make_context(plan_of(*SHAPE).model, x, 0, None)
    with pytest.raises(ValueError, match=r"\[batch, time, heads, size\]"):
        context.attend(*[x.transpose(1, 2)] * 3)
    with pytest.raises(ValueError, match="9 queries and 12 keys"):  # the cached keys are missing
        make_context(plan_of(*SHAPE).model, x, 3, None).attend(x, x, x)
    with pytest.raises(ValueError, match="window of 1 or more"):
        context.attend(x, x, x, window=0)
