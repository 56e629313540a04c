import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from satlab.errors import SatlabError
from satlab.spec.config import Pin
from satlab.spec.counts import count
from satlab.spec.matching import match
from tests.helpers import ARCHS, jobs_of, plan_of, slow_but

PAPERS_CONTROL = "arch=san_ffn size=24m match=flops match.causal_flops=false"


def shape_of(*overrides):
    model = plan_of(*overrides).model
    return len(model.layers), model.d_model, model.d_ff


def test_an_arm_within_tolerance_keeps_its_shape():
    assert shape_of("arch=satformer size=130m") == (11, 768, 3072)


def test_layers_turn_first_and_then_the_feed_forward():
    assert shape_of("arch=san size=130m") == (44, 768, 0)
    assert shape_of(PAPERS_CONTROL) == (10, 512, 1856)
    assert shape_of(PAPERS_CONTROL, "match.vary=[layers] match.tolerance=0.05") == (10, 512, 2048)


def test_the_thin_deep_control_is_matched_by_width():
    model = plan_of("arch=san_ffn size=24m match.pin.layers=20").model
    assert (len(model.layers), model.d_model, model.d_ff) == (20, 256, 768)
    assert (model.head_dim, model.heads, model.kv_heads) == (64, 4, 2)


def test_a_pinned_arm_reports_its_mismatch():
    plan = plan_of(PAPERS_CONTROL, "match.pin={layers:9,d_ff:2048}")
    assert plan.matched.mismatch == pytest.approx(375_914_496 / 396_361_728 - 1)
    assert "-5.16%" in plan.match_report()
    assert "outside the tolerance" in plan.match_report()


def test_arch_overrides_never_reach_the_reference():
    plan = plan_of("arch.ffn=none")
    assert (len(plan.model.layers), plan.matched.reference.d_ff) == (13, 384)


def test_the_counting_options_change_who_matches():
    arm = "arch=san size=130m match=flops match.tolerance=0.05"
    assert shape_of(arm)[0] == 25
    assert shape_of(arm, "match.causal_flops=false")[0] == 20
    total = plan_of("arch=san_ffn size=24m match.pin.layers=20 match.count_embedding=true")
    assert total.counts.params == pytest.approx(24_130_580, rel=0.01)


def test_arms_at_matched_flops_do_the_same_work():
    def work(model, context=4096):
        """Counted by hand. Token t attends to t + 1 keys, which is half the context on average."""
        width, layers = model.d_model, len(model.layers)
        matrices = layers * (4 * width**2 + 3 * width * model.d_ff) + model.vocab_size * width
        return 6 * matrices + layers * 12 * width * context / 2

    san, vanilla = (plan_of("size=130m match=flops", arch) for arch in ("arch=san", ""))
    assert work(san.model) == san.flops_per_token == pytest.approx(work(vanilla.model), rel=0.01)
    budget = plan_of("size=130m budget.flops=1e19")
    assert budget.steps == 1e19 // (work(budget.model) * budget.config.batch.tokens)


def test_a_refusal_names_overrides_that_work():
    arm = "arch=san size.layers=1 size.d_ff=200 match.vary=[layers]"
    with pytest.raises(SatlabError, match="No shape of san") as refusal:
        plan_of(arm)
    offers = re.findall(r"([-+][\d.]+)% +(.*)", str(refusal.value))
    assert len(offers) == 3
    for percent, overrides in offers:
        assert 100 * plan_of(arm, overrides).matched.mismatch == pytest.approx(
            float(percent), abs=1e-3
        )


@pytest.mark.parametrize(
    "size", slow_but(["tiny"], ["tiny", "24m", "130m", "340m", "760m", "1.3b"])
)
def test_every_shipped_architecture_can_be_matched(size):
    for job in jobs_of(f"size={size} arch={','.join(ARCHS)} match=params,flops").jobs:
        assert abs(job.plan.matched.mismatch) <= 0.01


@cache
def config_of(arch):
    return plan_of(f"arch={arch}").config


@st.composite
def problems(draw):
    config = config_of(draw(st.sampled_from(ARCHS)))
    kv_heads, head_dim = draw(st.integers(1, 6)), draw(st.sampled_from([8, 32, 64]))
    heads = kv_heads * draw(st.integers(1, 3))
    size = {
        "d_model": heads * head_dim,
        "heads": heads,
        "kv_heads": kv_heads,
        "layers": draw(st.integers(2, 30)),
        "d_ff": heads * head_dim * draw(st.integers(1, 4)),
    }
    options = {
        "name": draw(st.sampled_from(["params", "flops"])),
        "causal_flops": draw(st.booleans()),
        "vary": tuple(draw(st.permutations(["layers", "ffn", "width"]))[: draw(st.integers(0, 3))]),
        "tolerance": draw(st.sampled_from([0.0005, 0.01, 0.05])),
        "pin": Pin(layers=draw(st.sampled_from([None, None, None, 6]))),
    }
    update = {
        "size": config.size.model_copy(update=size),
        "match": config.match.model_copy(update=options),
        "seq_len": draw(st.sampled_from([16, 256, 4096])),
    }
    return config.model_copy(update=update), config_of(draw(st.sampled_from(ARCHS))).arch


@settings(max_examples=500)
@given(problems())
def test_the_solver_meets_its_tolerance_or_refuses_clearly(problem):
    config, reference = problem
    options, size = config.match, config.size
    try:
        matched = match(config, reference, None)
    except SatlabError as refusal:
        assert not options.pin.layers
        offered = [float(n) / 100 for n in re.findall(r"([-+][\d.]+)% +match.pin", str(refusal))]
        assert offered
        assert all(abs(mismatch) >= options.tolerance - 1e-5 for mismatch in offered)
        return
    flops = "flops_per_token_causal" if options.causal_flops else "flops_per_token"
    field = "params_non_embedding" if options.name == "params" else flops
    arm, target = (
        getattr(count(m, config.seq_len), field) for m in (matched.model, matched.reference)
    )
    model = matched.model
    assert matched.mismatch == pytest.approx(arm / target - 1)
    assert options.pin.layers or abs(arm - target) <= options.tolerance * target
    assert model.head_dim == size.d_model // size.heads
    assert model.d_ff == 0 or model.d_ff >= model.d_model
    if options.pin.layers or "layers" not in options.vary:
        assert len(model.layers) == (options.pin.layers or size.layers)
    if "width" not in options.vary:
        assert model.d_model == size.d_model
        assert "ffn" in options.vary or model.d_ff in (0, size.d_ff)
