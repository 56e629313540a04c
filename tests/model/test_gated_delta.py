"""What the suite for every mixer does not ask of Gated DeltaNet."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from satlab.evaluation import load_model
from satlab.model import Cache
from satlab.model.context import make_context
from satlab.model.init import initialise
from satlab.model.mixers.delta_rule import delta_rule
from satlab.model.mixers.gated_delta import GatedDelta
from satlab.spec.built_in import MIXERS
from tests.helpers import SHAPE, plan_of, random_tokens, scrambled_model
from tests.kernels.helpers import by_delta_rule


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def chunked_rule(q, *rest):
    return delta_rule(q, *rest, make_context(plan_of(*SHAPE).model, q, 0, None), None)


def test_a_layer_of_twelve_heads_of_64_has_the_known_count():
    spec = plan_of("size=130m arch.mixers=gated_delta match=depth").model
    with torch.device("meta"):
        built = sum(parameter.numel() for parameter in GatedDelta(spec, 0).parameters())
    assert built == MIXERS["gated_delta"].cost(spec, 0, 4096).params == 2_976_856


def test_its_heads_start_with_memories_from_long_to_short():
    many_heads = "size.d_model=256 size.heads=128 size.kv_heads=1"
    mixer = GatedDelta(plan_of(*SHAPE, "arch.mixers=gated_delta", many_heads).model, 0)
    initialise(mixer, seed=0)
    rates, deltas = mixer.A_log.exp(), F.softplus(mixer.dt_bias)
    assert 0.01 <= rates.min() < 1 and 15 < rates.max() <= 16
    assert 0.001 <= deltas.min() < 0.002 and 0.05 < deltas.max() <= 0.1


def test_a_key_reads_the_last_value_that_was_written_under_it():
    """With beta = 1 and no decay the state is a dictionary. A scan would add the values up."""
    slots, v = random_tokens(150, vocab_size=8), drawn(1, 150, 1, 5)
    keys = F.one_hot(slots).float()[None, :, None]
    first_key, ones = keys[:, :1].expand_as(keys), torch.ones(1, 150, 1)
    last_write = (torch.arange(150) * (slots == slots[0])).cummax(0).values
    assert_close(chunked_rule(first_key, keys, v, 0 * ones, ones), v[:, last_write])


@pytest.mark.parametrize("log_decay", [0.0, -0.05, -200.0])
def test_nearly_equal_keys_keep_float32s_accuracy_under_autocast(log_decay):
    """They make the triangular system as hard as it gets. The last decay would overflow in exp."""
    q = F.normalize(drawn(1, 200, 1, 16), dim=-1)
    k = F.normalize(1 + 0.05 * drawn(1, 200, 1, 16, seed=1), dim=-1)
    decay, beta = torch.full((1, 200, 2), log_decay), torch.full((1, 200, 2), 0.99)
    operands = [z.requires_grad_() for z in (q, k, drawn(1, 200, 2, 16, seed=2), decay, beta)]
    with torch.autocast("cpu", torch.bfloat16):
        ours = chunked_rule(*operands)
    exact = by_delta_rule(*(z.double() for z in operands)).float()
    assert_close(ours, exact, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(y.square().sum(), operands) for y in (ours, exact)]
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_it_runs_with_weights_in_bf16_as_an_export_may_be_loaded():
    model = scrambled_model("arch.mixers=gated_delta size.layers=1", dtype=torch.float32)
    exact, rounded = model(random_tokens(1, 70)), model.bfloat16()(random_tokens(1, 70))
    assert (rounded - exact).norm() < 0.03 * exact.norm()


@torch.no_grad()
def test_the_cache_follows_the_rows_that_are_selected():
    model, cache = scrambled_model("arch.mixers=gated_delta"), Cache()
    tokens, rows = random_tokens(3, 75), torch.tensor([2, 0, 0, 2])
    model(tokens[:, :70], cache=cache)
    cache.select(rows)
    assert_close(model(tokens[rows, 70:], cache=cache), model(tokens[rows])[:, 70:])


@pytest.mark.slow
def test_a_trained_hybrid_generates_and_exports(satlab, train, private_modules):
    hybrid = ["arch=satformer", "arch.mixers=[gated_delta,full]", "mask_documents=true"]
    folder = train(*hybrid, "optim=muon", "trainer.activation_checkpointing=true")
    assert satlab("generate", f"run={folder}", "max_tokens=8").code == 0
    assert satlab("export", f"run={folder}", "out=exported").code == 0
    exported = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    tokens = random_tokens(2, 70)
    assert_close(exported(tokens).logits, load_model(folder)(tokens), rtol=0, atol=0)
