import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from satlab.checks import contract
from satlab.evaluation import load_model
from satlab.model import Transformer
from tests.helpers import ROOT, SHAPE, SMALL, plan_of, press_ctrl_c, record_of, slow_but, trace_of
from tests.plugins import Convolved

KINDS = {"Gelu": "ffn", "Projected": "values", "LayerScale": "residual", "PlainAttention": "mixers"}


def plugged(name, key=None, source="tests.plugins", **options):
    settings = {"target": f"{source}:{name}", **options}
    return [
        f"arch.{key or KINDS.get(name, 'mixers')}={name}",
        *(f"+arch.plugins.{name}.{option}={value}" for option, value in settings.items()),
    ]


ALL_KINDS = [override for name in KINDS for override in plugged(name)]


@pytest.fixture(autouse=True)
def short_bf16_check(monkeypatch):
    monkeypatch.setattr(contract, "BF16_CONTEXT", 2048)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("match", slow_but(["flops"], ["params", "flops"]))
def test_each_kind_is_measured_and_matched(name, match):
    plan, vanilla = (plan_of(f"match={match}", *overrides) for overrides in (plugged(name), []))
    with torch.device("meta"):
        model, tokens = Transformer(plan.model), torch.zeros(1, 128, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens).sum().backward()
    assert sum(parameter.numel() for parameter in model.parameters()) == plan.counts.params
    assert counter.get_total_flops() == 128 * plan.counts.flops_per_token
    measure = "params_non_embedding" if match == "params" else "flops_per_token_causal"
    assert getattr(plan.counts, measure) == pytest.approx(
        getattr(vanilla.counts, measure), rel=0.01
    )


@pytest.mark.parametrize("groups", [1, 4, 32])
def test_a_convolution_costs_six_flops_for_each_weight(groups):
    spec = plan_of(*SHAPE, *plugged("Convolved", groups=groups)).model
    assert Convolved.count(spec, 0, 16, groups=groups).work == 6 * 32 * 4 * 32 // groups


def test_a_wrong_declared_count_is_not_trained(satlab):
    result = satlab("train", *SMALL, *plugged("Faulty", fault="counts"), "audit=false")
    assert "Correct the plug-in's `count`" in result.err
    assert not list(Path().glob("runs/*/*-seed*"))


def test_the_contract_reaches_beyond_an_undeclared_chunk():
    with pytest.raises(contract.Breach, match="sees the future"):
        contract.check_causality(plan_of(*SHAPE, *plugged("LeakyChunks")).model)


def test_a_reference_that_never_runs_does_not_pass():
    with pytest.raises(contract.Breach, match="checks nothing"):
        contract.check_reference(plan_of(*SHAPE, *plugged("IdleReference", key="values")).model)


def test_measured_counts_equal_those_of_the_same_built_in_mixer():
    options = "arch=satformer arch.qk_norm=false size.kv_heads=2 match=depth"
    assert plan_of(options, *plugged("PlainAttention")).counts == plan_of(options).counts


def test_a_plug_in_is_charged_for_the_keys_that_its_average_token_sees(satlab):
    def attention(*overrides):
        body = plan_of(*SHAPE, "seq_len=256", *overrides).counts.body
        return (body.work - body.masked_work) / (3 * 12 * 32)  # layers, FLOPs a key and width

    assert attention(*plugged("PlainAttention")) == 128
    assert attention(*plugged("ShortAttention")) == 9
    Path("declared.py").write_text(
        "from satlab.model import Cost, Mixer\n"
        "class Declared(Mixer):\n"
        "    @classmethod\n"
        "    def count(cls, spec, index, seq_len):\n"
        "        return Cost(work=12 * spec.d_model * seq_len)\n"
    )
    assert attention(*plugged("Declared", source="declared.py")) == 128


@pytest.mark.slow
def test_all_four_kinds_keep_the_contract_together(satlab):
    result = satlab("audit", *SHAPE, *ALL_KINDS, "contract=true")
    assert result.code == 0, result


@pytest.mark.parametrize(("name", "check"), list(contract.checks("aot_eager")))
def test_each_check_of_the_contract_catches_its_fault(name, check):
    sound, faulty = (
        plan_of(*SHAPE, *plugged("Faulty", fault=fault)).model for fault in ("null", name)
    )
    assert check(sound)
    with pytest.raises(
        torch._dynamo.exc.TorchDynamoException if name == "compile" else contract.Breach
    ):
        check(faulty)


def test_a_breach_fails_the_command(satlab):
    result = satlab("audit", *SHAPE, *plugged("Faulty", fault="cache"), "contract=true")
    assert result.code == 1
    assert re.findall(r"(\w+) +FAILED", result.out) == ["cache"]


def test_a_mixer_that_ignores_documents_is_refused_only_where_they_are_masked(satlab, train):
    blind = plugged("Faulty", fault="documents")
    assert "context.first" in satlab("train", *SMALL, *blind, "mask_documents=true").err
    assert train(*blind)


def test_torchs_own_init_follows_the_seed_and_leaves_the_global_generator_alone():
    spec, before = plan_of(*SHAPE, *plugged("Gelu")).model, torch.get_rng_state()
    first, other = Transformer(spec, seed=1), Transformer(spec, seed=2)
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(3)
    beside_others = Transformer(plan_of(*SHAPE, *ALL_KINDS).model, seed=1)
    weights = [
        [block.ffn.layers[0].weight for block in m.blocks] for m in (first, beside_others, other)
    ]
    assert_close(weights[0], weights[1], rtol=0, atol=0)
    assert not torch.equal(weights[0][0], weights[2][0])
    assert not torch.equal(weights[0][0], weights[0][1])


@pytest.mark.slow
def test_a_run_with_dropout_resumes_exactly_and_evaluates_to_its_loss(satlab, train, after_step):
    overrides = [*ALL_KINDS, "+arch.plugins.Gelu.dropout=0.3", "val_every=2", "seed=4"]
    unbroken = train(*overrides, "study=unbroken")
    after_step(3, press_ctrl_c)
    broken = train(*overrides, code=130)
    assert satlab("train", "--config", broken / "config.yaml").code == 0
    assert trace_of(broken) == trace_of(unbroken)
    assert satlab("eval", f"run={broken}").code == 0
    evaluated = json.loads((broken / "eval/loss.json").read_text())["val_loss"]
    assert evaluated == pytest.approx(record_of(broken)["val_loss"], rel=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_an_edit_makes_a_new_arm_and_the_old_run_still_opens(satlab, train):
    source = Path(shutil.copy(ROOT / "tests/plugins.py", "Año 1, mine.py"))
    old = train(*plugged("Gelu", source=source))
    source.write_text(source.read_text().replace("nn.GELU", "nn.ReLU"))
    new = train(*plugged("Gelu", source=source))
    assert record_of(old)["arm_hash"] != record_of(new)["arm_hash"]
    assert "trust_plugins=true" in satlab("eval", f"run={old}").err
    loss = f"{record_of(old)['val_loss']:.4f}"
    assert loss in satlab("eval", f"run={old}", "trust_plugins=true").out
    assert "GELU" in str(load_model(old, trust_plugins=True))
    source.unlink()
    assert satlab("compare", f"baseline={record_of(old)['arm_hash']}").code == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (plugged("Gelu", source="absent.py"), "absent.py cannot be read"),
        (plugged("Absent"), "has no class or function Absent"),
        (plugged("NoPart"), "must be a subclass of Mixer"),
        (plugged("Gelu", key="mixers"), "is a feed-forward. Use arch.ffn"),
        (plugged("Gelu", droput=0.1), "unexpected keyword argument 'droput'"),
        (plugged("Crashing"), r"Crashing could not be counted.*plugins.py, line \d+"),
        ([*plugged("Faulty"), "arch=satformer"], "its mixer Faulty has none"),
        (
            [
                *plugged("Faulty"),
                "arch=satformer",
                "arch.mixers=[full,Faulty]",
                "arch.gate.last_layers=1",
            ],
            "last_layers=1 leaves no reader",
        ),
        (["+arch.plugins.x.target=Gelu"], "should read file.py:Name"),
        (["--config-dir", "absent"], "no folder"),
    ],
)
def test_bad_input_gets_a_message(satlab, overrides, message):
    result = satlab("describe", *overrides)
    assert result.code == 2
    assert re.search(message, result.err)
