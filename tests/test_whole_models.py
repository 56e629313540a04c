"""arch=custom: any module as an arm."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from satlab.checks.after_training import audit_trained
from satlab.errors import SatlabError
from satlab.evaluation import load_model
from satlab.model.loss import summed_loss
from satlab.model.reports import Reports
from satlab.model.whole import WholeModel
from satlab.spec.whole import measures_of
from satlab.training.optimizers import build_optimizer
from tests.helpers import (
    CANON,
    LOOP,
    ROOT,
    SHAPE,
    SMALL,
    assert_same_run,
    assert_similar_run,
    jobs_of,
    metrics_of,
    nightly_but,
    plan_of,
    press_ctrl_c,
    random_tokens,
    record_of,
    slow_but,
)

RECURRENT = ["--config-dir", ROOT / "examples", "arch=recurrent"]
VOCAB, CONTEXT = 300, 16


def whole(name, **options):
    target = f"arch.target={ROOT}/tests/whole_models.py:{name}"
    return ["arch=custom", target, *(f"arch.{key}={value}" for key, value in options.items())]


def planned(name, *overrides, **options):
    return plan_of(*SHAPE, *whole(name, **options), *overrides)


def products(weights, pairs=0):
    """FLOPs for a token, without the masked half and with it. `pairs` is attention's width."""
    return 6 * weights + 6 * pairs * CONTEXT, 6 * weights + 12 * pairs * CONTEXT


GPT_MATRICES = 2 * (4 * 32 * 32 + 2 * 32 * 64)
LSTM_MATRICES = 4 * 32 * (24 + 32) + 4 * 32 * (32 + 32)
GPT_COUNTS = (
    GPT_MATRICES + 2 * (4 * 32 + 64 + 32 + 4 * 32) + 2 * 32,
    (VOCAB + CONTEXT) * 32,
    products(GPT_MATRICES + VOCAB * 32, pairs=2 * 32),
)
# The non-embedding parameters, those in embeddings, and the FLOPs, all counted by hand.
BY_HAND = {
    "GPT": GPT_COUNTS,
    "GPT arch.manual=true": GPT_COUNTS,
    "GPT arch.dropout=0.1": GPT_COUNTS,
    "Encoder": (
        GPT_MATRICES + 2 * (4 * 32 + 64 + 32 + 4 * 32),
        VOCAB * (32 + 33),
        products(GPT_MATRICES + VOCAB * 32, pairs=2 * 32),
    ),
    "LSTM": (LSTM_MATRICES + 4 * 4 * 32, VOCAB * (24 + 33), products(LSTM_MATRICES + VOCAB * 32)),
    "Conv": (2 * (3 * 32 * 32 + 32), 2 * VOCAB * 32, products(2 * 3 * 32 * 32 + VOCAB * 32)),
    "Routed": (4 * 17 * 16 + 17 * 4, VOCAB * 33, products(16 * (4 + 16 + VOCAB))),
}


@pytest.mark.parametrize("case", BY_HAND)
def test_parameters_and_flops_are_those_counted_by_hand(case):
    counts = planned(*case.split()).counts
    flops = counts.flops_per_token_causal, counts.flops_per_token
    assert (counts.params_non_embedding, counts.params_embedding, flops) == BY_HAND[case]


@pytest.mark.parametrize("case", [case for case in BY_HAND if case != "Routed"])
def test_a_token_uses_every_weight_of_a_dense_model(case):
    counts = planned(*case.split()).counts
    assert counts.params_active == counts.params


def test_a_token_uses_one_expert_of_four():
    counts = planned("Routed").counts
    assert counts.params - counts.params_active == 3 * 16 * 16


@pytest.mark.parametrize(
    ("match", "count"), [("params", "params_non_embedding"), ("flops", "flops_per_token_causal")]
)
def test_matching_varies_the_named_option_and_no_other(match, count):
    plan, vanilla = planned("GPT", f"match={match}", vary="hidden"), plan_of(*SHAPE)
    assert getattr(plan.counts, count) == pytest.approx(getattr(vanilla.counts, count), rel=0.01)
    assert list(plan.model.plugins[0].options) == ["hidden"]


def test_matching_skips_widths_that_the_constructor_refuses():
    plan = planned("GPT", "match=params", vary="[width,hidden]", width=16)
    assert plan.model.plugins[0].options["width"] % 4 == 0
    assert abs(plan.matched.mismatch) <= 0.01


def test_without_options_to_vary_it_stays_as_it_is_and_says_how_far_off_it_is():
    plan = planned("Conv", "match=params")
    off = BY_HAND["Conv"][0] / plan_of(*SHAPE).counts.params_non_embedding - 1
    assert f"{off:+.2%} against vanilla (not matched" in plan.match_report()


def test_a_whole_model_can_be_the_reference(tmp_path):
    (tmp_path / "arch").mkdir()
    target = f"{ROOT}/tests/whole_models.py:GPT"
    (tmp_path / "arch/gpt.yaml").write_text(f"defaults: [custom, _self_]\ntarget: {target}\n")
    (job,) = jobs_of(*SHAPE, "match=params match.reference=gpt", config_dir=tmp_path).jobs
    assert job.plan.counts.params_non_embedding == pytest.approx(GPT_COUNTS[0], rel=0.01)


def under_muon(plan):
    model = WholeModel(plan.model)
    groups = build_optimizer(model, plan.config.optim, "32-true").param_groups
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    chosen = {weight for group in groups if "muon_momentum" in group for weight in group["params"]}
    return {name for name, weight in model.module.named_parameters() if weight in chosen}


def test_muon_gets_no_embedding_even_where_a_matrix_has_its_shape():
    matrices = under_muon(planned("GPT", "optim=muon", hidden=VOCAB, layers=1))
    names = ("attn.qkv", "attn.out", "mlp.0", "mlp.2")
    assert matrices == {f"transformer.h.0.{name}.weight" for name in names}
    assert under_muon(planned("Open", "optim=muon")) == {"layers.0.weight", "layers.1.weight"}


def test_the_config_corrects_roles_and_blocks_and_only_roles_change_the_arm():
    plain = planned("Open", "optim=muon")
    roles = planned("Open", "optim=muon", "arch.roles.vectors=layers.0")
    blocks = planned("Open", "optim=muon", "arch.roles.blocks=layers.1")
    assert under_muon(roles) == {"layers.1.weight"}
    assert measures_of(plain.model).blocks == ("layers.0", "layers.1")
    assert measures_of(blocks.model).blocks == ("layers.1",)
    assert plain.arm_hash("") == blocks.arm_hash("") != roles.arm_hash("")


def test_the_initial_values_follow_from_the_seed_alone():
    spec = planned("GPT").model
    first = WholeModel(spec, seed=3).state_dict()
    torch.rand(5)
    assert_close(WholeModel(spec, seed=3).state_dict(), first, rtol=0, atol=0)
    other = WholeModel(spec, seed=4).state_dict()
    assert not torch.equal(other["module.lm_head.weight"], first["module.lm_head.weight"])


def loss_and_gradients(model, tokens):
    loss = summed_loss(model.hidden_states(tokens[:, :-1]), model.head, tokens[:, 1:]).objective
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("gives", ["log-probabilities", "raised"])
def test_satlab_normalises_whatever_scores_it_gets(gives):
    tokens = random_tokens(2, CONTEXT)
    models = (WholeModel(planned("LSTM", gives=own).model) for own in (gives, "scores"))
    assert_close(*(loss_and_gradients(model, tokens) for model in models))


def test_the_padding_of_a_vocabulary_gets_no_probability():
    model, tokens = WholeModel(planned("GPT", pad_to=64).model), random_tokens(2, CONTEXT)
    inputs, targets = tokens[:, :-1], tokens[:, 1:].contiguous()
    logits, _ = model.module(inputs, targets)
    assert logits.shape[-1] == 320
    expected = F.cross_entropy(logits[..., :VOCAB].mT, targets, reduction="sum")
    assert_close(loss_and_gradients(model, tokens)[0], expected)


@pytest.mark.parametrize("scale", [1, 2])
def test_the_chunked_loss_is_used_only_where_it_is_the_models_own(scale):
    model, tokens = WholeModel(planned("Open", scale=scale).model), random_tokens(2, CONTEXT)
    assert (model.head is not None) == (scale == 1)
    loss = F.cross_entropy(model.module(tokens[:, :-1]).mT, tokens[:, 1:], reduction="sum")
    expected = loss, torch.autograd.grad(loss, list(model.parameters()))
    assert_close(loss_and_gradients(model, tokens), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("quirk", ["none", "gain", "clamp"])
def test_the_chunked_loss_skips_no_step_that_starts_idle(quirk):
    assert WholeModel(planned("Quirky", quirk=quirk).model).has_head == (quirk == "none")


def test_a_table_of_positions_is_an_embedding_even_if_it_is_square():
    assert under_muon(planned("Quirky", "optim=muon", quirk="none")) == {"left", "right"}


def test_the_factors_of_a_weight_serve_every_token():
    counts = planned("Quirky", "seq_len=64", quirk="none").counts
    assert counts.params_active == counts.params


@pytest.mark.slow
def test_a_model_of_transformers_has_its_balance_loss_weighted_if_a_function_builds_it():
    model, tokens = WholeModel(planned("mixtral").model), random_tokens(1, CONTEXT)
    model.hidden_states(tokens, reports=(reports := Reports()))
    ((_, report),) = reports.by_layer
    own = model.module(tokens, labels=tokens)
    plain = F.cross_entropy(own.logits[0, :-1], tokens[0, 1:])
    assert_close(report.by_token.mean(), own.loss - plain)


@pytest.mark.slow
def test_a_leak_that_opens_late_in_a_long_context_is_found_before_and_after_training(satlab):
    model = [*whole("Quirky", quirk="far"), "seq_len=2048", "batch.tokens=2048"]
    result = satlab("train", *SMALL, *model)
    assert result.code == 2 and "sees the future" in result.err
    record = SimpleNamespace(audit=None)
    audit_trained(WholeModel(plan_of(*SHAPE, *model).model), record, 2048)
    assert "sees the future" in record.audit.fault


REFUSED_IN_PLANNING = {
    "GPT param=mup param.base.d_model=16": "a whole model keeps to itself",
    "GPT objective=custom objective.target=examples/multi_token.py:X": "its own `aux_loss`",
    "GPT mask_documents=true": "GPT takes none",
    "GPT arch.widht=8": "unexpected keyword argument 'widht'",
    "GPT arch.mixers=full": "unexpected keyword argument 'mixers'",
    "GPT arch.vocab_size=8": "follows from the tokenizer",
    "GPT arch.width=30": "could not be built: AssertionError",
    "GPT match=params arch.vary=hiden": "Did you mean hidden",
    "GPT match=params arch.vary=layers arch.width=64": "take one of the nearest",
    "GPT arch.roles.blocks=blocks": "names nothing in the model",
    "Conv arch.fault=scalar trainer=fsdp": "FSDP cannot shard gain",
    "Routed arch.returns=tuple": "would not be trained",
    "Quirky arch.quirk=named_loss": "would not be trained",
    "Quirky arch.quirk=nested_loss": "would not be trained",
    "Block": "cannot be called as Block",
    "Missing": "no class or function Missing",
}


@pytest.mark.parametrize("case", REFUSED_IN_PLANNING)
def test_what_cannot_work_is_refused_while_planning(case):
    with pytest.raises(SatlabError, match=REFUSED_IN_PLANNING[case]):
        planned(*case.split())


def test_no_run_of_a_sweep_starts_if_a_later_one_cannot(satlab):
    result = satlab("train", "-m", *SMALL, *whole("GPT"), "mask_documents=false,true")
    assert result.code == 2 and "GPT takes none" in result.err
    assert not list(Path().glob("runs/*/*-seed*"))


REFUSED_BY_THE_AUDIT = {
    "Conv arch.fault=centred": "sees the future",
    "Conv arch.fault=batch_norm": "in training mode, moved an earlier output",
    "Conv arch.fault=group_norm": "sees the future",
    "Conv arch.fault=rows": "moved another's output",
    "Conv arch.fault=state": "keeps state between calls",
    "Conv arch.fault=dropout": "draws random numbers in evaluation",
    "Conv arch.fault=own_seed": "Every seed gives the same initial values",
    "LSTM arch.gives=probabilities": "gives probabilities",
    "GPT arch.smoothing=0.5": "would not train the rest",
    "Open arch.obeys=false mask_documents=true": "does not keep to mask_documents",
}


@pytest.mark.parametrize("case", REFUSED_BY_THE_AUDIT)
def test_a_model_that_cheats_is_not_trained(satlab, case):
    name, *overrides = case.split()
    result = satlab("train", *SMALL, *whole(name), *overrides)
    assert result.code == 2 and REFUSED_BY_THE_AUDIT[case] in result.err, result
    assert not list(Path().glob("runs/*/*-seed*"))


SOUND = [
    "GPT arch.dropout=0.1 arch.pad_to=64", "GPT arch.manual=true", "LSTM optim=muon", "Encoder",
    "Conv arch.spare=true", "Open mask_documents=true", "Routed optim=muon",
    "GPT trainer.precision=bf16-mixed trainer.activation_checkpointing=true",
]  # fmt: skip


@pytest.mark.parametrize("case", slow_but(["LSTM optim=muon"], SOUND))
def test_a_sound_model_passes_the_audit_learns_and_is_evaluated_as_it_was_trained(
    satlab, train, case
):
    name, *overrides = case.split()
    folder = train(*whole(name), *overrides, "optim.lr=0.01", "data.val_tokens=512", "val_every=1")
    record = record_of(folder)
    assert record["audit"]["outcome"] == "passed"
    assert record["val_loss"] < metrics_of(folder)[0]["val_loss"]
    assert f"{record['val_loss']:.4f}" in satlab("eval", f"run={folder}").out
    assert satlab("generate", f"run={folder}", "prompt=def", f"max_tokens={2 * CONTEXT}").code == 0


@pytest.mark.slow
def test_an_auxiliary_loss_is_trained_and_left_out_of_the_reported_loss(train):
    without, light, heavy = (metrics_of(train(*whole("Routed", weight=w))) for w in (0, 1, 10))
    assert without[0]["train_loss"] == heavy[0]["train_loss"]
    assert heavy[0]["parts_loss"] == pytest.approx(10 * light[0]["parts_loss"])
    assert heavy[0]["grad_norm"] != without[0]["grad_norm"]
    assert heavy[-1]["val_loss"] != without[-1]["val_loss"]


@pytest.mark.slow
def test_a_run_with_dropout_resumes_bit_for_bit(satlab, train, after_step):
    model = whole("GPT", dropout=0.2)
    unbroken = train(*model, "study=unbroken")
    after_step(3, press_ctrl_c)
    broken = train(*model, code=130)
    assert satlab("train", f"run={broken}").code == 0
    assert_same_run(broken, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("name", nightly_but(["Conv"], ["GPT", "Conv"]))
def test_compiling_changes_only_rounding(train, name):
    plain = train(*whole(name), "study=plain")
    assert_similar_run(train(*whole(name), "trainer.compile=true"), plain)


@pytest.mark.slow
def test_what_needs_the_transformers_parts_is_refused_with_its_reason(satlab, train):
    run = train(*whole("Conv"))
    for command in (
        ["eval", f"run={run}", "measure=gates"],
        ["eval", f"run={run}", "measure=depth"],
        ["export", f"run={run}", "out=out"],
        ["distill", f"run={run}", "logger=none"],
        ["audit", *SHAPE, *whole("Conv"), "coordinates=true"],
    ):
        result = satlab(*command)
        assert result.code and "a whole model" in result.err, result
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_a_received_study_needs_trust_holds_no_path_and_repeats(
    satlab, train, tmp_path, monkeypatch
):
    Path("home").mkdir()
    shutil.copy(ROOT / "tests/whole_models.py", "home/own.py")
    train("study=s", "match=params")
    own = ["arch=custom", "arch.target=home/own.py:GPT", "arch.vary=hidden", "match=params"]
    folder = train(*own, "study=s")
    assert satlab("compare", "study=s").code == 0
    files = (path for path in Path("runs/s").rglob("*") if path.is_file())
    assert not [path for path in files if bytes(tmp_path) in path.read_bytes()]

    shutil.rmtree("home")
    shutil.rmtree("runs/.places")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    for command in (["eval", f"run={folder}"], ["repeat", "study=s"]):
        assert "trust_plugins=true" in satlab(*command).err
    assert "2 of 2 runs ended exactly" in satlab("repeat", "study=s", "trust_plugins=true").out


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_the_recurrent_example_gets_a_tuned_verdict_at_matched_parameters(satlab):
    common = [*SMALL, "match=params", "budget.steps=8", "data.val_tokens=512"]
    arms = {"vanilla": ["arch=vanilla"], "recurrent": ["arch=recurrent"]}
    sweep = {"common": common, "arms": arms, "seeds": {"min": 3, "max": 3}, "margin": 0.02}
    Path("s.yaml").write_text(json.dumps(sweep))
    assert satlab("train", *RECURRENT[:2], "sweep=s.yaml").code == 0
    result = satlab("compare", "study=s")
    assert "Model of recurrent: class (Recurrent against satlab's transformer)." in result.out
    assert "confounded" not in result.out and "unmatched" not in result.out

    report = json.loads(Path("runs/s/report.json").read_text())
    (row,) = report["tables"]["verdicts"]
    assert row["verdict"] in ("better", "worse", "equivalent", "unresolved")
    assert math.isfinite(row["difference"])
    assert {own["arm"] for own in report["tables"]["tuned"]} == set(arms)
    assert "the architecture Recurrent(width=32, layers=3, hidden=" in report["methods"]
    sizes = []
    for arm in arms:
        model = load_model(next(Path("runs/s").glob(f"{arm}-seed0-*")))
        sizes.append(sum(weight.numel() for weight in model.parameters()) - VOCAB * 32)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)


@pytest.mark.usefixtures("undrawn")
def test_a_head_that_grows_with_matching_is_a_caveat_unless_matching_counts_it(satlab, train):
    lstm = [*whole("LSTM", layers=1, vary="hidden"), "audit=false", "match.tolerance=0.02"]
    vanilla = record_of(train("match=params"))
    free = record_of(train(*lstm, "match=params", "arm=free"))
    train(*lstm, "match=flops", "arm=counted")
    assert satlab("compare", "study=default").code == 0
    report = json.loads(Path("runs/default/report.json").read_text())
    verdicts = {row["arm"]: row["verdict"] for row in report["tables"]["verdicts"]}
    ratio = (free["params"] - free["params_non_embedding"]) / (VOCAB * 32)
    assert vanilla["params"] - vanilla["params_non_embedding"] == VOCAB * 32
    assert f"{ratio:.2f} times the embedding parameters" in verdicts["free"]
    assert "embedding" not in verdicts["counted"]


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_the_report_says_how_far_a_model_is_from_matched_to_its_baseline(satlab, train):
    train(*whole("GPT"), "match=params", "arm=gpt")
    train(*whole("GPT", dropout=0.1), "match=params", "arm=dropout")
    train("match=params")
    lines = satlab("compare", "study=default", "baseline=gpt").out.splitlines()
    assert "Model of dropout: options.dropout (0.1 against off)." in lines
    assert not [line for line in lines if line.startswith("  dropout against")]
    off = plan_of(*SHAPE).counts.params_non_embedding / GPT_COUNTS[0] - 1
    assert f"  vanilla against gpt: match ({off:+.1%} non-embedding" in "\n".join(lines)


def test_its_bidirectional_twin_is_refused(satlab):
    result = satlab("train", *RECURRENT, *SMALL, "arch.bidirectional=true")
    assert result.code == 2 and "sees the future" in result.err and "grus.0" in result.err


@pytest.mark.slow
def test_an_option_of_a_whole_model_is_tuned_beside_an_arm_without_it(satlab):
    arms = {"vanilla": ["arch=vanilla"], "gpt": whole("GPT")}
    tune = {"arch.options.dropout": [0, 0.1, 0.2]}
    sweep = {"common": [*SMALL, "optim.lr=0.01"], "arms": arms, "tune": tune}
    Path("s.yaml").write_text(json.dumps(sweep))
    result = satlab("train", "sweep=s.yaml", "data.val_tokens=256")
    assert result.code == 0, result
    trials = map(record_of, Path("runs/s").glob("*/gpt*-seed100-*"))
    tried = {own["definition"]["model"]["plugins"][0]["options"]["dropout"] for own in trials}
    assert len(tried) >= 3


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_the_methods_name_a_loop_wrappers_and_switches(satlab, train):
    train()
    switches = ["arch.ffn=gelu", "arch.norm=layer", "arch.positions=learned", "arch.logit_cap=30"]
    train(LOOP, *CANON, *switches, "arm=other")
    assert satlab("compare", "study=default").code == 0
    assert (
        "3 layers of width 32 with a loop that runs 2 of them 2 times, canon before each mixer, "
        "canon before each feed-forward, GELU feed-forwards, LayerNorm, learned positions and a "
        "soft cap of 30 on the logits (other)"
    ) in json.loads(Path("runs/default/report.json").read_text())["methods"]


def test_a_memory_is_not_free_just_because_it_is_an_embedding_module():
    counts = planned("WithMemory").counts
    assert (counts.params, counts.params_non_embedding) == (8 * (VOCAB + 1024 + 50), 8 * 50)
