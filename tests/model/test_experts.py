import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

from satlab.model.grouped import grouped_linear
from satlab.model.reports import Reports
from satlab.model.step_reports import StepReports
from tests.helpers import SHAPE, plan_of, random_tokens, scrambled_model
from tests.model.test_transformers_parity import CONFIG, their_name


def their_experts(ffn):
    fused = torch.cat((ffn.gate, ffn.up), dim=1)
    return {
        "gate.weight": ffn.router.weight,
        "experts.gate_up_proj": fused,
        "experts.down_proj": ffn.down,
    }


def test_the_model_is_qwen3_moe():
    ours, tokens = scrambled_model("arch=moe", dtype=torch.float32), random_tokens(2, 12)
    options = {"moe_intermediate_size": 48, "num_experts": 8, "num_experts_per_tok": 2}
    theirs = transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**CONFIG, **options, num_key_value_heads=2, norm_topk_prob=True)
    )
    weights = {their_name(k): w for k, w in ours.named_parameters() if ".ffn." not in k}
    for n, block in enumerate(ours.blocks):
        weights |= {f"model.layers.{n}.mlp.{k}": w for k, w in their_experts(block.ffn).items()}
    theirs.load_state_dict(weights | {"lm_head.weight": ours.embedding})
    found, expected = ours(tokens), theirs(tokens).logits
    assert_close(found, expected)
    for logits in (found, expected):
        F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    assert_close(ours.embedding.grad, theirs.model.embed_tokens.weight.grad)
    ffn, mlp = ours.blocks[0].ffn, theirs.model.layers[0].mlp
    assert_close(ffn.router.weight.grad, mlp.gate.weight.grad)
    assert_close(ffn.down.grad, mlp.experts.down_proj.grad)


def test_the_sigmoid_router_with_its_bias_and_shared_expert_is_deepseek_v3s():
    options = "arch=moe arch.moe={router:sigmoid,shared:true,scale:2.5}"
    ours = scrambled_model(options, dtype=torch.float32).blocks[0].ffn.eval()
    generator = torch.Generator().manual_seed(0)
    ours.bias.normal_(std=0.2, generator=generator)
    config = transformers.DeepseekV3Config(
        hidden_size=32, moe_intermediate_size=48, n_routed_experts=8, num_experts_per_tok=2,
        n_group=1, topk_group=1, routed_scaling_factor=2.5,
    )  # fmt: skip
    theirs = DeepseekV3MoE(config)
    shared = {
        f"shared_experts.{name}_proj.weight": getattr(ours.shared, name).weight
        for name in ("gate", "up", "down")
    }
    theirs.load_state_dict(
        their_experts(ours) | shared | {"gate.e_score_correction_bias": ours.bias}
    )
    x = torch.randn(2, 9, 32, generator=generator)
    assert_close(ours(x), theirs(x))


def stepped(model, tokens):
    """The parts' losses and metrics for one step, and the first router's logits."""
    logits, reports, step = [], Reports(), StepReports(tokens.numel())
    with model.blocks[0].ffn.router.register_forward_hook(lambda *call: logits.append(call[2])):
        model.hidden_states(tokens, reports=reports)
    loss = step.add(torch.zeros(()), reports, tokens)
    return loss, step.finish(model, ranks=1), logits[0]


def test_the_balance_loss_and_the_z_loss_are_those_of_transformers():
    model = scrambled_model("arch=moe arch.moe={balance:loss,loss_weight:0.5,z_loss:0.25}")
    loss, metrics, logits = stepped(model, random_tokens(3, 11))
    by_sequence = [load_balancing_loss_func((row,), 8, 2).item() / 2 for row in logits]
    assert metrics["parts/ffn/balance_loss/layer00"] == pytest.approx(0.5 * sum(by_sequence) / 3)
    expected = 0.25 * router_z_loss_func(logits).item()
    assert metrics["parts/ffn/z_loss/layer00"] == pytest.approx(expected)
    own = [value for name, value in metrics.items() if "_loss/" in name]
    assert (len(own), loss.item()) == (6, pytest.approx(sum(own)))
    assert not model.blocks[0].ffn.bias.any()


def test_the_bias_moves_against_the_load():
    model = scrambled_model("arch=moe arch.moe.bias_rate=0.01")
    loss, metrics, logits = stepped(model, random_tokens(3, 11))
    uses = torch.bincount(logits.topk(2).indices.flatten(), minlength=8).double()
    assert_close(model.blocks[0].ffn.bias, 0.01 * (66 / 8 - uses).sign())
    assert metrics["parts/ffn/imbalance/layer00"] == pytest.approx(uses.max() / (66 / 8) - 1)
    assert loss == 0


def test_equal_experts_are_one_swiglu_and_an_idle_one_has_a_gradient_of_zeros():
    ffn = scrambled_model("arch=moe arch.moe.shared=true").blocks[0].ffn.eval()
    with torch.no_grad():
        for name in ("gate", "up", "down"):
            getattr(ffn, name).copy_(getattr(ffn.shared, name).weight)
    x = torch.randn(1, 1, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert_close(ffn(x), 2 * ffn.shared(x))
    ffn(x).sum().backward()
    assert ffn.down.grad.flatten(1).any(1).sum() == 2


def test_torchs_grouped_product_equals_the_loop():
    generator = torch.Generator().manual_seed(0)
    x, weights = (
        torch.randn(shape, generator=generator, requires_grad=True)
        for shape in ((11, 8), (4, 16, 8))
    )
    ends = torch.tensor([3, 3, 10, 11], dtype=torch.int32)
    fast, plain = (grouped_linear(x, weights, ends, fast) for fast in (True, False))
    assert_close(fast, plain)
    assert_close(*(torch.autograd.grad(y.square().sum(), (x, weights)) for y in (fast, plain)))


def test_counts_at_130m_and_by_torchs_counter():
    counts = plan_of(
        "size=130m match=depth size.d_ff=768 arch=moe arch.moe.experts=32 arch.moe.top_k=4"
    ).counts
    assert (counts.params, counts.params_active) == (673_671_808, 128_674_432)
    arm = "arch=moe arch.moe.shared=true"
    sparse, dense = (plan_of(*SHAPE, override).counts for override in (arm, "arch.ffn=none"))
    ffn, x = scrambled_model(arm).blocks[0].ffn.eval(), torch.ones(1, 1, 32, dtype=torch.float64)
    formulas = {
        torch.ops.satlab_model_grouped.products: lambda x, w, *_, **__: 2 * x[0] * w[1] * w[2]
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        ffn(x)
    assert 3 * 3 * counter.get_total_flops() == sparse.flops_per_token - dense.flops_per_token


@pytest.mark.parametrize("size", ["tiny", "130m"])
@pytest.mark.parametrize("held", ["match.count=total", "match.count=active", "match=flops"])
def test_matching_keeps_the_depth_and_holds_what_was_asked(size, held):
    ours, vanilla = (plan_of(f"size={size}", held, override) for override in ("arch=moe", ""))
    assert len(ours.model.layers) == len(vanilla.model.layers)
    measure = {
        "match.count=total": lambda counts: counts.params_non_embedding,
        "match.count=active": lambda counts: counts.params_active - counts.embedding,
        "match=flops": lambda counts: counts.flops_per_token_causal,
    }[held]
    assert measure(ours.counts) == pytest.approx(measure(vanilla.counts), rel=0.01)
