import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from satlab.model import Cache
from satlab.model.context import make_context
from tests.helpers import ARCHS, SHAPE, VARIANTS, plan_of, random_tokens, scrambled_model
from tests.model.reference import reference_logits

EXACT = {"rtol": 1e-9, "atol": 1e-10}
VARIANTS = [
    *VARIANTS,
    "arch.tied_head=false",
    "arch.values=pool size.layers=4",
    "arch.values=pool size.layers=4 arch.pool.layers=3 arch.gate.enters=output",
    "arch=moe",
    "arch=moe arch.moe={top_k:1,normalise:false}",
    "arch=moe arch.moe={router:sigmoid,shared:true,scale:2.5,experts:5,top_k:3}",
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_equal_the_naive_reference(variant):
    config, model = plan_of(*SHAPE, variant).config, scrambled_model(variant)
    tokens, weights = random_tokens(7), dict(model.named_parameters())
    ours = model(tokens[None])[0]
    theirs = reference_logits(weights, config, tokens)
    assert_close(ours, theirs, **EXACT)
    # grad() also fails if either side leaves a parameter unused.
    gradients = [
        torch.autograd.grad(F.cross_entropy(logits[:-1], tokens[1:]), list(weights.values()))
        for logits in (ours, theirs)
    ]
    assert_close(*gradients, **EXACT)


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_decoding_equals_the_whole_pass(variant):
    model, tokens = scrambled_model(variant), random_tokens(2, 12)
    whole = model(tokens)
    for sizes in ([12], [5, 4, 3], [1] * 12):
        cache = Cache()
        pieces = [model(piece, cache=cache) for piece in tokens.split(sizes, dim=1)]
        assert_close(torch.cat(pieces, dim=1), whole, **EXACT)


@pytest.mark.parametrize("arch", ARCHS)
def test_packed_documents_equal_separate_ones(arch):
    model, tokens = scrambled_model(f"arch={arch}"), random_tokens(2, 10)
    lengths = [[3, 1, 6], [8, 2]]
    documents = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in lengths])
    separate = torch.stack(
        [
            torch.cat([model(document[None])[0] for document in row.split(sizes)])
            for row, sizes in zip(tokens, lengths, strict=True)
        ]
    )
    assert_close(model(tokens, documents=documents), separate, **EXACT)
    assert not torch.allclose(model(tokens), separate, atol=1e-3)

    cache = Cache()
    model(tokens[:, :5], documents=documents[:, :5], cache=cache)
    assert_close(model(tokens[:, 5:], documents=documents, cache=cache), separate[:, 5:], **EXACT)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("length", [16, 300])  # either side of the CPU's switch to bf16 attention
def test_bf16_stays_close_to_float32(arch, length):
    model, tokens = scrambled_model(f"arch={arch}", dtype=torch.float32), random_tokens(1, length)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(tokens)
    exact = model(tokens)
    assert 0 < (mixed - exact).norm() / exact.norm() < 0.02


def test_rope_keeps_the_last_position_in_bf16():
    spec, length = plan_of("size=130m").model, 4096
    with torch.autocast("cpu", torch.bfloat16):
        context = make_context(spec, torch.zeros(1, length, 1, dtype=torch.bfloat16), 0, None)
    angles = torch.tensor(
        [(length - 1) / 10_000 ** (i / 32) for i in range(32)], dtype=torch.float64
    )
    assert_close(context.cos[-1, 0].double(), angles.cos(), rtol=0, atol=1e-7)
    assert_close(context.sin[-1, 0].double(), angles.sin(), rtol=0, atol=1e-7)
